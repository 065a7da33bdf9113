"""Process 1 of the cluster's namespaces. If any program exits, this process and the whole cluster end.

`python -m hack.native.node PROGRAMS_FOLDER SANDBOX_IMAGE FD:HOST:PORT...`
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from hack.native import cgroups, programs
from hack.native.layout import (
    ADMIN_KUBECONFIG,
    CONFIG,
    CONTAINERD_ROOT,
    NODE_IP,
    NODE_STATE,
    READY,
    SERVICE_RANGE,
)
from hack.paths import BIN, LOGS, MODELS, MODELS_ON_NODE
from hack.process import HackError, run, succeeds, tail, wait_until
from hack.settings import NODE

# The kubelet sets these, and no namespace separates them from the host's.
_HOST_WIDE_SYSCTLS = (
    "kernel/keys/root_maxbytes",
    "kernel/keys/root_maxkeys",
    "kernel/panic",
    "kernel/panic_on_oops",
    "vm/overcommit_memory",
    "vm/panic_on_oom",
)
_API = "kube-apiserver"
_CTR = ("ctr", "--namespace", "k8s.io")
_KUBECTL = (str(BIN / "kubectl"), f"--kubeconfig={ADMIN_KUBECONFIG}", "--cache-dir=/run/kubectl")


class Programs:
    """The node's running programs, by name. Each writes to its own log file."""

    def __init__(self) -> None:
        self.running: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: Sequence[str], descriptors: Sequence[int] = ()) -> None:
        with (LOGS / f"{name}.log").open("ab") as log:
            self.running[name] = subprocess.Popen(command, stdout=log, stderr=log, pass_fds=descriptors)

    def stop(self, name: str) -> None:
        process = self.running.pop(name)
        process.terminate()
        process.wait()

    def check(self) -> None:
        """Raise HackError, with the end of the program's log, if any program has exited."""
        for name, process in self.running.items():
            if process.poll() is not None:
                raise HackError(f"{name} ended:\n{tail((LOGS / f'{name}.log').read_text(), 10)}")

    def wait_until(self, condition: Callable[[], bool], what: str) -> None:
        """Wait for a condition, and fail at once if a program exits in the meantime."""

        def check() -> bool:
            self.check()
            return condition()

        wait_until(check, what, 180)


def _bind(source: Path, target: Path, options: str = "bind") -> None:
    source.mkdir(parents=True, exist_ok=True)
    target.mkdir(exist_ok=True)
    run("mount", "-o", options, source, target)


def isolate_files() -> None:
    """Mount the cluster's own folders, sysctls and resolv.conf over the host's, in this mount namespace."""
    run("mount", "--make-rprivate", "/")
    cgroups.mount_inside()
    run("mount", "-t", "tmpfs", "tmpfs", "/run")
    _bind(NODE_STATE / "lib", Path("/var/lib"))
    _bind(LOGS, Path("/var/log"))
    _bind(CONTAINERD_ROOT, Path("/var/lib/containerd"))
    _bind(MODELS, MODELS_ON_NODE, "bind,ro")
    for name in _HOST_WIDE_SYSCTLS:
        real, copy = Path("/proc/sys", name), Path("/run", name.replace("/", "."))
        copy.write_text(real.read_text())
        run("mount", "--bind", copy, real)
    resolver = Path("/etc/resolv.conf").resolve()
    if resolver.is_relative_to("/run"):  # systemd-resolved's, which the new /run hides
        resolver.parent.mkdir(parents=True, exist_ok=True)
        resolver.touch()
    run("mount", "--bind", CONFIG / "resolv.conf", resolver)
    run("mount", "--make-rshared", "/")


def create_network() -> None:
    """Set the host name, and create the pods' bridge with the node's address and the route to Services."""
    socket.sethostname(NODE)
    for change in (
        "link set lo up",
        # With a fixed address, the bridge does not take on the MAC address of the newest pod.
        "link add cni0 address 02:00:0a:f4:00:01 type bridge",
        f"address add {NODE_IP}/16 dev cni0",
        "link set cni0 up",
        f"route add {SERVICE_RANGE} dev cni0",
    ):
        run("ip", *change.split())
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")


def start_containerd(node: Programs) -> None:
    """Start containerd with the cached images, after deleting the previous cluster's containers."""

    def start(config: str) -> None:
        node.start("containerd", ["containerd", "--config", str(CONFIG / config)])
        node.wait_until(lambda: succeeds(*_CTR, "version"), "containerd")

    start("containerd-offline.toml")
    if containers := run(*_CTR, "containers", "list", "--quiet").split():
        run(*_CTR, "containers", "delete", *containers)
    node.stop("containerd")
    for leftovers in ("io.containerd.grpc.v1.cri", "io.containerd.runtime.v2.task"):
        shutil.rmtree(CONTAINERD_ROOT / leftovers, ignore_errors=True)
    start("containerd.toml")


def main(programs_folder: str, sandbox_image: str, *routes: str) -> None:
    """Set up the node, start Kubernetes, create the READY file, and then watch the programs."""
    if os.getpid() != 1:
        raise HackError("this rearranges mounts and networks: start it with `make up`, never by hand")
    # The last folder is for the runtime of the pretend GPUs, which needs a python3.
    os.environ["PATH"] = f"{programs_folder}:/usr/sbin:/usr/bin:/sbin:/bin:{Path(sys.executable).parent}"
    for name, contents in programs.files(sandbox_image).items():
        (CONFIG / name).parent.mkdir(parents=True, exist_ok=True)
        (CONFIG / name).write_text(contents)
    isolate_files()
    create_network()

    kubeadm = f"--config={CONFIG}/kubeadm.yaml"
    run("kubeadm", "init", "phase", "certs", "all", kubeadm)
    run("kubeadm", "init", "phase", "kubeconfig", "all", kubeadm, f"--kubeconfig-dir={CONFIG}")

    node = Programs()
    listeners = [int(route.partition(":")[0]) for route in routes]
    node.start("relay", [sys.executable, "-m", "hack.native.relay", *routes], listeners)
    for name, arguments in programs.STORAGE_AND_API.items():
        node.start(name, [name, *arguments])
    start_containerd(node)
    node.wait_until(lambda: succeeds(*_KUBECTL, "get", "--raw", "/readyz"), "the API server")
    # `kubectl logs` and `exec` need the API server to have access to the kubelet.
    grant = ("--clusterrole=system:kubelet-api-admin", "--user=kube-apiserver-kubelet-client")
    run(*_KUBECTL, "create", "clusterrolebinding", "apiserver-to-kubelet", *grant)
    for name, arguments in programs.API_CLIENTS.items():
        node.start(name, [name, *arguments])
    node_ready = ("wait", "--for=condition=Ready", f"node/{NODE}", "--timeout=5s")
    node.wait_until(lambda: succeeds(*_KUBECTL, *node_ready), "the node")
    node.wait_until(lambda: succeeds(*_KUBECTL, "get", "serviceaccount", "default"), "the controllers")
    READY.touch()

    while True:
        ended, status = os.wait()  # process 1 inherits every orphan, and must reap it
        if ended == node.running[_API].pid and os.waitstatus_to_exitcode(status) == -signal.SIGKILL:
            # A test killed the API server. Restart it, as kind would.
            node.start(_API, [_API, *programs.STORAGE_AND_API[_API]])
        node.check()


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except HackError as failure:
        sys.exit(str(failure))
