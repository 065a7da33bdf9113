"""llama.cpp over several pods: a head that holds the model file, and RPC workers that lend it devices."""

from collections.abc import Mapping
from importlib.resources import files

from roundhouse.api.config import Family
from roundhouse.api.errors import SpecError
from roundhouse.api.status import Reason
from roundhouse.engines.engine import Spreading
from roundhouse.settings.command import Command
from roundhouse.settings.environment import Unescaped
from roundhouse.settings.values import Settings, WorkerPods

PORT = 50052
MOST_DEVICES = 15  # ggml schedules over 16 backends, and the CPU is one
VERBOSITY = 4
"""The lowest that logs where the model went. Prompts and answers appear from 5."""

VARIANT = "rpc"
VERSION = "0.3.36"  # of the source package in images/llamacpp-rpc.Dockerfile
IMAGES: Mapping[Family, str] = {
    "cpu": f"localhost/roundhouse-llamacpp-rpc:{VERSION}",
    "nvidia": f"localhost/roundhouse-llamacpp-rpc:{VERSION}-cuda",
}

_HEAD_SCRIPT = files(__package__).joinpath("head.sh").read_text()
_WORKER_SCRIPT = files(__package__).joinpath("worker.sh").read_text()


def device_count(settings: Settings) -> int:
    """The head's and the workers' together."""
    return settings.devices + sum(_devices_by_worker(settings))


def _devices_by_worker(settings: Settings) -> list[int]:
    """A worker without devices lends its CPU as one."""
    return [pods.devices or 1 for pods in settings.workers for _ in pods.hosts]


def head(settings: Settings, command: Command) -> None:
    """Call it before any other flag: the script takes `--rpc` to be the first."""
    if (count := device_count(settings)) > MOST_DEVICES:
        message = (
            f"workers: llama.cpp takes at most {MOST_DEVICES} devices, but head and workers have {count}"
        )
        raise SpecError(Reason.INVALID_SPEC, message)
    script = command.file("llamacpp_head.sh", _HEAD_SCRIPT)
    counts = ",".join(map(str, _devices_by_worker(settings)))
    command.program = ["bash", "-p", script, str(settings.devices), counts]
    addresses = (f"{host}:{PORT}" for pods in settings.workers for host in pods.hosts)
    command.flag(None, "--rpc", Unescaped(",".join(addresses)))
    command.image_variant = VARIANT
    # A backtrace would push the cause of an abort out of the pod's termination message.
    command.variable(None, "GGML_NO_BACKTRACE", 1)


def _worker(settings: Settings, pods: WorkerPods, command: Command) -> None:
    command.program = ["bash", "-p", command.file("llamacpp_worker.sh", _WORKER_SCRIPT), str(pods.devices)]
    command.flag(None, "--host", "0.0.0.0")
    command.flag(None, "--port", PORT)
    if pods.keeps_cache:
        command.flag(None, "--cache")
        command.variable(None, "LLAMA_CACHE", command.weights.cache_folder("rpc"))
    if settings.cuda_graphs is False:
        command.variable(None, "GGML_CUDA_DISABLE_GRAPHS", 1)
    command.variable(None, "GGML_NO_BACKTRACE", 1)
    command.image_variant = VARIANT
    command.group_port = PORT
    # A connection would queue behind the head's, which is the only one that a worker serves.
    command.ready_check = ["grep", "-q", f":{PORT:04X} 00000000:0000 0A", "/proc/net/tcp"]


_WRITES_RPC = "Roundhouse writes the list from `workers`"
_NAMES_DEVICES = (
    "every device of the head and the workers is used; give one a share of 0 in options.tensorSplit"
)

SPREADING = Spreading(
    worker=_worker,
    refused={"--rpc": _WRITES_RPC, "--device": _NAMES_DEVICES},
    refused_variables={"LLAMA_ARG_RPC": _WRITES_RPC, "LLAMA_ARG_DEVICE": _NAMES_DEVICES},
)
