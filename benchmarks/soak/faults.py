"""Carries out one step's kills and freezes, and waits until the cluster has recovered from them."""

import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress

from msgspec.structs import replace

from benchmarks.soak import processes, signals
from benchmarks.soak.processes import Pods
from benchmarks.soak.records import Fault, Process, Target
from benchmarks.soak.sizes import Step
from hack import cluster
from hack.process import HackError, wait_until
from roundhouse.api.objects import Pod
from roundhouse.api.standby import EngineState

_RECOVERY_SECONDS = 120
_SWAP_BEGINS_SECONDS = 5
_MID_SWAP_TRIES = 10


def inject(namespace: str, step: Step, pods: Pods) -> list[Fault]:
    """Carry out a step, and return its faults. `pods` comes from `wait_until_ready`."""
    victims = {target: _choose(target, pods[target]) for target in (*step.kill, *step.freeze) if pods[target]}
    found = {target: processes.process_of(target, pod) for target, pod in victims.items()}
    found[Target.API_SERVER] = processes.api_server()

    with _swap_held_up(namespace) if step.in_mid_swap else nullcontext() as suspending:
        faults = [_kill(found[target]) for target in step.kill]
    faults += _freeze([found[target] for target in step.freeze], step.seconds)

    wait_until(processes.api_server_is_ready, "the API server", _RECOVERY_SECONDS, interval=0.5)
    if suspending:
        _wait_for_swap_back(namespace, suspending, pods[Target.MEMBER])
    killed = [processes.container_id(victims[target]) for target in step.kill if target in victims]
    wait_until_ready(namespace, without=killed)
    return faults


def wait_until_ready(namespace: str, without: Sequence[str] = ()) -> Pods:
    """Wait until all pods are ready, and none has a container whose id is in `without`. Return the pods."""
    pods: Pods = {}

    def are_ready() -> bool:
        pods.update(processes.list_pods(namespace))
        containers = {processes.container_id(pod) for group in pods.values() for pod in group}
        return processes.are_ready(pods) and containers.isdisjoint(without)

    try:
        wait_until(are_ready, "all pods to be ready", _RECOVERY_SECONDS, interval=0.5)
    except HackError as failure:
        raise HackError(f"{failure}\n{cluster.describe_pods(namespace)}") from None
    return pods


def _choose(target: Target, pods: Sequence[Pod]) -> Pod:
    """Return the pod to hit. The oldest gateway is spared, so that its memory can be followed to the end."""
    if target is Target.GATEWAY:
        return pods[-1]
    # The kubelet delays each further restart of the same pod.
    return min(
        pods, key=lambda pod: (not pod.is_serving, sum(c.restart_count for c in pod.container_statuses))
    )


def _kill(process: Process) -> Fault:
    began_at = time.time()
    signals.kill(cluster.backend().inside(), process.pids)
    return Fault(process=process, began_at=began_at, hit_at=time.time())


def _freeze(victims: Sequence[Process], seconds: float) -> list[Fault]:
    faults = []
    with ExitStack() as thaw:
        for process in victims:
            began_at = time.time()
            thaw.enter_context(signals.frozen(cluster.backend().inside(), process.pids))
            faults.append(Fault(process=process, began_at=began_at, hit_at=time.time()))
        time.sleep(seconds)
    return [replace(fault, thawed_at=time.time()) for fault in faults]


def _member_states(namespace: str) -> dict[str, EngineState]:
    return {pod.name: pod.engine_state for pod in processes.list_pods(namespace)[Target.MEMBER]}


def _wait_for_state(namespace: str, pod: Pod, state: EngineState, seconds: float) -> bool:
    """Return whether the member's pod reaches the state in time."""
    with suppress(HackError):
        wait_until(lambda: _member_states(namespace).get(pod.name) is state, state, seconds)
        return True
    return False


@contextmanager
def _swap_held_up(namespace: str) -> Iterator[Pod]:
    """Keep a swap at its step `suspending`, by freezing the member that is awake. Yields the member's pod."""
    for _ in range(_MID_SWAP_TRIES):
        pod = _choose(Target.MEMBER, wait_until_ready(namespace)[Target.MEMBER])
        with signals.frozen(cluster.backend().inside(), processes.pids_of(pod)):
            if _wait_for_state(namespace, pod, EngineState.SUSPENDING, _SWAP_BEGINS_SECONDS):
                yield pod
                return
        time.sleep(1)  # The member still had a request, and the next swap waits for that.
    raise HackError("no member began to suspend")


def _wait_for_swap_back(namespace: str, suspending: Pod, members: Sequence[Pod]) -> None:
    """Wait until an interrupted swap and the next one have ended. Raises if a member has lost its pod."""
    has_resumed = _wait_for_state(namespace, suspending, EngineState.AWAKE, _RECOVERY_SECONDS)
    states = _member_states(namespace)
    if not has_resumed or states.keys() != {pod.name for pod in members}:
        before = ", ".join(pod.name for pod in members)
        raise HackError(f"the interrupted swap did not end with the pods {before}, but with {states}")
