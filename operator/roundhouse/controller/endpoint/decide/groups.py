"""Starts, restarts and rolls each head with its workers as one. Pure.

A group starts with its workers, and gets a head when all are ready. When it is lost, outdated or unwanted,
its head drains and goes first, and only then are the workers replaced. Its state is in the labels of its
head's Deployment, and so changes in the same write as the replicas.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from roundhouse.api import names
from roundhouse.api.config import ClusterConfig
from roundhouse.api.names import Object
from roundhouse.api.pods import (
    group_of,
    has_ended,
    is_live,
    is_ready,
    is_stopping,
    label_of,
    number_in,
    restarts,
    revision_of,
    role_of,
)
from roundhouse.controller.endpoint.decide.observed import Observed, is_observed
from roundhouse.diagnosis.problems import last_crash
from roundhouse.workloads.children import Size
from roundhouse.workloads.multinode.objects import (
    Group,
    group_policy,
    head_deployment,
    head_name,
    worker_sets,
    workers_service,
)
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import is_gated

_STARTING, _SERVING = "starting", "serving"


@dataclass(frozen=True)
class Steps:
    apply: list[Object] = field(default_factory=list)
    delete: list[Object] = field(default_factory=list)
    cut_short: list[Object] = field(default_factory=list)
    """Heads that can finish no request, and would wait for them all the same."""
    losses: list[str] = field(default_factory=list)


def group_steps(
    seen: Observed, revision: Revision, stored: Mapping[str, Revision], size: Size, config: ClusterConfig
) -> Steps:
    endpoint, steps = seen.endpoint, Steps([workers_service(seen.endpoint)])
    started = {number: _as_started(seen, number, stored) for number in range(size.replicas)}
    intact = {number: group and _intact(seen, group) for number, group in started.items()}
    rolling = _to_roll(intact, revision, size.has_gate)
    for number in range(size.replicas or 1):
        group = intact.get(number)
        if group is None and (lost := started.get(number)):
            steps.losses.append(f"group {number} is replaced, as {_loss(seen, lost)}")
            steps.cut_short.extend(() if _can_finish(seen, lost) else filter(is_live, _heads(seen, number)))
        if group is None or number in rolling:
            fresh = Group(number, revision, size.has_gate, _turn(seen, number))
            group = _restarted(seen, fresh, is_wanted=number < size.replicas)
        steps.apply.append(group_policy(endpoint, group, config))
        if group.members or not _heads(seen, number):
            steps.apply.extend(worker_sets(endpoint, group, number < size.replicas, size.labels))
            steps.delete.extend(_outdated_workers(seen, group))
        # The first speaks for the endpoint, also while it has yet to roll.
        whole = size.labels | {names.GROUPS_LABEL: str(size.replicas), names.REVISION_LABEL: revision.id}
        steps.apply.append(head_deployment(endpoint, group, {} if number else whole))
    return steps


def still_needed(seen: Observed) -> list[Object]:
    """A group that is going keeps its workers while its head drains, and their guard while they last."""
    with_head = {label_of(pod, names.GROUP_LABEL) for pod in seen.pods if not has_ended(pod)} - {""}
    with_pods = with_head | {label_of(pod, names.GROUP_LABEL) for pod in seen.workers}
    service = names.workers_service(seen.endpoint.metadata.name)
    return [
        *(each for each in seen.of_kind("StatefulSet") if label_of(each, names.GROUP_LABEL) in with_head),
        *(each for each in seen.of_kind("NetworkPolicy") if label_of(each, names.GROUP_LABEL) in with_pods),
        *(each for each in seen.of_kind("Service") if with_pods and each["metadata"]["name"] == service),
    ]


def _as_started(seen: Observed, number: int, stored: Mapping[str, Revision]) -> Group | None:
    """None while it has no head."""
    head = _deployment(seen, number)
    members = label_of(head, names.MEMBERS_LABEL) if head else ""
    revision = stored.get(revision_of(head["spec"]["template"])) if head else None
    if not (head and members and revision and revision.workers):
        return None
    return Group(number, revision, is_gated(head["spec"]["template"]), _turn(seen, number), members)


def _intact(seen: Observed, group: Group) -> Group | None:
    """None if it has lost somebody.

    Until it serves, a container that restarts is left to the kubelet, whose back-off and record of the
    crash would be lost with the pod.
    """
    workers, heads = _workers(seen, group), list(filter(is_live, _heads(seen, group.number)))
    serving = _roll_call(_SERVING, [*heads, *workers]) if heads and all(map(is_ready, workers)) else None
    if group.members != _roll_call(_STARTING, workers):
        return group if group.members == serving else None
    if len(heads) < len(_heads(seen, group.number)):  # its head is being replaced
        return None
    return replace(group, members=serving) if serving and all(map(is_ready, heads)) else group


def _to_roll(intact: Mapping[int, Group | None], revision: Revision, has_gate: bool) -> list[int]:
    """Of the outdated groups, those that do not serve anyway, or the first once all serve."""
    idle = {number for number, group in intact.items() if not (group and group.members.startswith(_SERVING))}
    outdated = [
        number
        for number, group in intact.items()
        if group and (group.revision.id, group.has_gate) != (revision.id, has_gate)
    ]
    return [number for number in outdated if number in idle] if idle else outdated[:1]


def _can_finish(seen: Observed, group: Group) -> bool:
    """A worker that is told to stop stays until its head lets go."""
    there = [
        pod
        for pod in seen.workers
        if _is_of(group, pod) and not has_ended(pod) and (is_ready(pod) or is_stopping(pod))
    ]
    return len(there) >= group.worker_pods


def _loss(seen: Observed, group: Group) -> str:
    for pod in (*(pod for pod in seen.workers if _is_of(group, pod)), *_heads(seen, group.number)):
        name = f"{role_of(pod)} {pod['metadata']['name']}"
        if is_stopping(pod):
            return f"its {name} was told to stop"
        if crash := last_crash(pod):
            return f"its {name} {crash}"
        if role_of(pod) == names.WORKER_ROLE and not is_ready(pod):
            return f"its {name} is not ready"
    return "one of its pods has gone"


def _restarted(seen: Observed, group: Group, is_wanted: bool) -> Group:
    head = _deployment(seen, group.number)
    if head and (label_of(head, names.MEMBERS_LABEL) or head["spec"]["replicas"]):
        return replace(group, turn=group.turn + 1)
    workers = _workers(seen, group)
    is_complete = len(workers) == group.worker_pods
    if is_wanted and is_complete and all(map(is_ready, workers)) and not _heads(seen, group.number):
        return replace(group, members=_roll_call(_STARTING, workers))
    return group


def _outdated_workers(seen: Observed, group: Group) -> list[Object]:
    """Only once their StatefulSet would make them anew from the right template."""
    current = {
        label_of(each, names.WORKER_SET_LABEL)
        for each in seen.of_kind("StatefulSet")
        if (group_of(each), label_of(each, names.STAMP_LABEL)) == (group.number, group.stamp)
        and is_observed(each)
    }
    return [
        pod
        for pod in seen.workers
        if is_live(pod)
        and group_of(pod) == group.number
        and label_of(pod, names.WORKER_SET_LABEL) in current
        and label_of(pod, names.STAMP_LABEL) != group.stamp
    ]


def _roll_call(stage: str, pods: list[Object]) -> str:
    calls = sorted((pod["metadata"]["uid"], restarts(pod) if stage == _SERVING else 0) for pod in pods)
    return f"{stage}-{names.digest(repr(calls))}"


def _deployment(seen: Observed, number: int) -> Object | None:
    name = head_name(seen.endpoint.metadata.name, number)
    return next((each for each in seen.of_kind("Deployment") if each["metadata"]["name"] == name), None)


def _turn(seen: Observed, number: int) -> int:
    head = _deployment(seen, number)
    return number_in(head, names.TURN_LABEL) if head else 0


def _heads(seen: Observed, number: int) -> list[Object]:
    return [pod for pod in seen.pods if group_of(pod) == number and not has_ended(pod)]


def _workers(seen: Observed, group: Group) -> list[Object]:
    return [pod for pod in seen.workers if is_live(pod) and _is_of(group, pod)]


def _is_of(group: Group, worker: Object) -> bool:
    return (group_of(worker), label_of(worker, names.STAMP_LABEL)) == (group.number, group.stamp)
