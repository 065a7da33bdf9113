"""vLLM's own multi-node mode: the head is node 0, and each worker pod is one more."""

from roundhouse.api.errors import SpecError
from roundhouse.api.status import Reason
from roundhouse.engines.engine import MultiNode
from roundhouse.engines.scripts import load_script
from roundhouse.settings import parsing
from roundhouse.settings.command import Command
from roundhouse.settings.environment import POD_IP_VARIABLE, Unescaped
from roundhouse.settings.values import Settings, WorkerPods

_MASTER_PORT = 29501

# A vLLM worker gives up on a head that is slow to start, and does not notice when the head ends. So worker.sh
# waits for the head's port, and ends the worker when it closes. The script's flags come last, and so win.
_WORKER_SCRIPT = load_script(__package__, "worker.sh").rstrip()

_FROM_WORKERS = "Roundhouse sets it from workers; leave it out"
_USE_REPLICAS = "a group holds one copy of the model; use replicas for more"
_DATA_PARALLEL_SUFFIXES = (
    "size",
    "size-local",
    "rank",
    "start-rank",
    "address",
    "backend",
    "hybrid-lb",
    "external-lb",
)

SYNONYMS = {
    "-n": "--nnodes",
    "-r": "--node-rank",
    "-pcp": "--prefill-context-parallel-size",
    "-dpl": "--data-parallel-size-local",
    "-dpn": "--data-parallel-rank",
    "-dpr": "--data-parallel-start-rank",
    "-dpa": "--data-parallel-address",
    "-dpb": "--data-parallel-backend",
    "-dph": "--data-parallel-hybrid-lb",
    "-dpe": "--data-parallel-external-lb",
}


def translate_head(settings: Settings, command: Command) -> None:
    """Add the flags that make the head node 0 of a multi-node vLLM. Does nothing without workers."""
    if not settings.workers:
        return
    _check_same_devices(settings)
    command.flag(None, "--nnodes", 1 + sum(len(each.hosts) for each in settings.workers))
    command.flag(None, "--node-rank", 0)
    command.flag(None, "--master-addr", Unescaped(settings.head_host))
    command.flag(None, "--master-port", settings.group_port or _MASTER_PORT)
    command.variable(None, "VLLM_HOST_IP", Unescaped(f"$({POD_IP_VARIABLE})"))


def _check_same_devices(head: Settings) -> None:
    """Raise SpecError unless every worker pod has the same kind and number of devices as the head."""
    if head.family == "qaic":
        problem = "Qualcomm's vLLM runs a model on one machine; use accelerator.count"
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, f"workers: {problem}")
    for index, pods in enumerate(head.workers):
        if pods.family != head.family:
            problem = (
                f"vLLM needs one kind of device, but these have {pods.family} and the head {head.family}"
            )
        elif pods.devices != head.devices:
            problem = f"vLLM needs as many devices in each pod, but these have {pods.devices}"
            problem += f" and the head {head.devices}"
        else:
            continue
        fix = "make them alike, or set engine: llamacpp"
        raise SpecError(Reason.UNSUPPORTED_ACCELERATOR, f"workers[{index}].accelerator: {problem}; {fix}")


def _translate_worker(settings: Settings, pods: WorkerPods, command: Command) -> None:
    """Turn `command`, a copy of the head's command, into the command of the worker pods `pods`.

    Each pod's `--node-rank` is computed by worker.sh: ROUNDHOUSE_FIRST_RANK plus the pod's ordinal in its
    StatefulSet.
    """
    earlier = settings.workers[: settings.workers.index(pods)]
    command.group_port = settings.group_port or _MASTER_PORT
    command.program = ["bash", "-pc", _WORKER_SCRIPT, "worker"]
    command.remove_flag("--node-rank")
    command.flag(None, "--headless")
    command.variable(None, "ROUNDHOUSE_LEADER", Unescaped(f"{settings.head_host}:{command.group_port}"))
    command.variable(None, "ROUNDHOUSE_FIRST_RANK", 1 + sum(len(each.hosts) for each in earlier))


def _parse_executor(text: str) -> str:
    """Return the value of --distributed-executor-backend. Raise ValueError unless it is `mp`.

    `mp` is vLLM's multiprocessing executor. Others, such as Ray, do not work with Roundhouse's workers.
    """
    if text != "mp":
        raise ValueError("workers use vLLM's own multi-node mode, which is mp; leave it out")
    return text


MULTI_NODE = MultiNode(
    translate_worker=_translate_worker,
    has_symmetric_workers=True,
    refused_flags=dict.fromkeys(("--nnodes", "--node-rank", "--master-addr", "--headless"), _FROM_WORKERS)
    | {f"--data-parallel-{name}": _USE_REPLICAS for name in _DATA_PARALLEL_SUFFIXES},
    flag_settings={
        "--master-port": ("group_port", parsing.port),
        "--prefill-context-parallel-size": ("context_parallel", parsing.count),
        "--distributed-executor-backend": ("executor", _parse_executor),
    },
)
