"""`ps`, `load` and `unload`, from a kubeconfig alone."""

import json
import re
import subprocess
import sys

import yaml

from hack import cluster
from hack.clients import kubectl
from hack.paths import KUBECONFIG
from hack.process import wait_until
from hack.settings import NAMESPACE, NODE
from tests.support.gateway.process import environment


def roundhouse(*arguments, **variables):
    command = [sys.executable, "-m", "roundhouse", *arguments]
    variables = environment(**{"KUBECONFIG": str(KUBECONFIG)} | variables)
    return subprocess.run(command, env=variables, capture_output=True, text=True, timeout=120)


def test_unload_load_and_ps(space, admin_key):
    space.serve("smol", aliases=["org/small"], scaling={"idleTimeout": "1h"})
    unloaded = roundhouse("unload", f"smol@{space.name}")
    assert f"smol@{space.name} is unloaded" in unloaded.stdout, unloaded.stderr
    wait_until(lambda: not space.pods("smol"), "the pod to stop", 30)

    loaded = roundhouse("load", "org/small", "-n", space.name)
    assert re.fullmatch(rf"smol@{space.name} is ready on {NODE} after [\d.]+ s\n", loaded.stdout), (
        loaded.stderr
    )
    assert re.search(r"[\d.]+ s  \w+: ", loaded.stderr)

    assert re.search(rf"\n{space.name} +smol +llamacpp .* {NODE} ", roundhouse("ps", "-A").stdout)
    direct = {"ROUNDHOUSE_URL": cluster.GATEWAY_URL, "ROUNDHOUSE_API_KEY": admin_key, "KUBECONFIG": "/none"}
    (entry,) = json.loads(roundhouse("ps", "-n", space.name, "-o", "json", **direct).stdout)
    assert space.pods("smol")[0]["metadata"]["name"] in [pod["name"] for pod in entry["pods"]]

    missing = roundhouse("load", "absent", **direct)
    assert missing.returncode == 2
    assert "'absent' does not exist" in missing.stderr


def test_each_missing_permission_is_named(space, tmp_path):
    """The permissions that docs/cli.md lists are needed, and are enough."""
    space.kubectl("create", "serviceaccount", "user")
    config = yaml.safe_load(KUBECONFIG.read_text())
    config["users"][0]["user"] = {"token": space.kubectl("create", "token", "user").strip()}
    (path := tmp_path / "config").write_text(yaml.safe_dump(config))
    home, label = f"--namespace={NAMESPACE}", f"test={space.name}"
    steps = [
        ("may not list pods", ["--verb=list", "--resource=pods"]),
        (
            "may not read the Secret",
            ["--verb=get", "--resource=secrets", "--resource-name=roundhouse-admin-key"],
        ),
        ("may not port-forward", ["--verb=get,create", "--resource=pods/portforward"]),
    ]
    try:
        for number, (words, rule) in enumerate(steps):
            refused = roundhouse("ps", KUBECONFIG=str(path))
            assert refused.returncode == 1
            assert words in refused.stderr
            name = f"{space.name}-{number}"
            kubectl(home, "create", "role", name, *rule)
            kubectl(
                home, "create", "rolebinding", name, f"--role={name}", f"--serviceaccount={space.name}:user"
            )
            kubectl(home, "label", "role,rolebinding", name, label)
        allowed = roundhouse("ps", KUBECONFIG=str(path))
        assert allowed.returncode == 0, allowed.stderr
    finally:
        kubectl(home, "delete", "roles,rolebindings", f"--selector={label}")
