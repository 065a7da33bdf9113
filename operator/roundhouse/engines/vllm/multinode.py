"""vLLM's own multi-node mode: the head is node 0, and each worker pod is one more."""

from roundhouse.api.errors import SpecError
from roundhouse.api.status import Reason
from roundhouse.engines.engine import Spreading
from roundhouse.settings import parsing
from roundhouse.settings.command import Command
from roundhouse.settings.environment import POD_IP_VARIABLE, POD_NAME_VARIABLE, Unescaped
from roundhouse.settings.values import Settings, WorkerPods

_MASTER_PORT = 29501

# vLLM gives up on a leader that is slow to start, and does not notice one that has ended. So the script
# waits for the leader's port, and ends the worker when that closes. Its flags come last, and so win.
_WORKER_SCRIPT = f"""leader=$ROUNDHOUSE_LEADER
echo "Waiting for the leader at $leader"
port=/dev/tcp/${{leader/:/\\/}}
until timeout 3 bash -pc ': <"$0"' "$port" && exec 3<"$port"; do sleep 1; done 2>/dev/null
{{ read -r _ <&3; echo "The leader has ended"; kill $$; sleep 5; kill -9 $$; }} &
rank=$((ROUNDHOUSE_FIRST_RANK + ${{{POD_NAME_VARIABLE}##*-}}))
exec vllm serve "$@" --node-rank "$rank" --api-server-count 0 3<&-"""

_FROM_WORKERS = "Roundhouse sets it from workers; leave it out"
_USE_REPLICAS = "a group holds one copy of the model; use replicas for more"
_DATA_PARALLEL = (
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


def translate(settings: Settings, command: Command) -> None:
    """The head's part. Each worker's command begins as a copy of the head's."""
    if not settings.workers:
        return
    _check_alike(settings)
    command.flag(None, "--nnodes", 1 + sum(len(each.hosts) for each in settings.workers))
    command.flag(None, "--node-rank", 0)
    command.flag(None, "--master-addr", Unescaped(settings.head_host))
    command.flag(None, "--master-port", settings.group_port or _MASTER_PORT)
    command.variable(None, "VLLM_HOST_IP", Unescaped(f"$({POD_IP_VARIABLE})"))


def _check_alike(head: Settings) -> None:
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


def _worker(settings: Settings, pods: WorkerPods, command: Command) -> None:
    earlier = settings.workers[: settings.workers.index(pods)]
    command.group_port = settings.group_port or _MASTER_PORT
    command.program = ["bash", "-pc", _WORKER_SCRIPT, "worker"]
    command.withdraw("--node-rank")
    command.flag(None, "--headless")
    command.variable(None, "ROUNDHOUSE_LEADER", Unescaped(f"{settings.head_host}:{command.group_port}"))
    command.variable(None, "ROUNDHOUSE_FIRST_RANK", 1 + sum(len(each.hosts) for each in earlier))


def _without_ray(text: str) -> str:
    if text != "mp":
        raise ValueError("workers use vLLM's own multi-node mode, which is mp; leave it out")
    return text


SPREADING = Spreading(
    worker=_worker,
    are_peers=True,
    refused=dict.fromkeys(("--nnodes", "--node-rank", "--master-addr", "--headless"), _FROM_WORKERS)
    | {f"--data-parallel-{name}": _USE_REPLICAS for name in _DATA_PARALLEL},
    settings={
        "--master-port": ("group_port", parsing.port),
        "--prefill-context-parallel-size": ("context_parallel", parsing.count),
        "--distributed-executor-backend": ("executor", _without_ray),
    },
)
