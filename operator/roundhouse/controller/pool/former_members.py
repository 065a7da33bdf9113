"""Finds the pods that still have a pool's devices although their endpoints are no longer its members."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from roundhouse.api.names import ENDPOINT_LABEL, FullName, Object, label_value
from roundhouse.api.objects import Pod
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.pool.scheduler_input import MemberInput, name_in_seat
from roundhouse.kube.informer import Informer, Key
from roundhouse.scheduler.state import PoolState

STOP_EXPECTED_SECONDS = 10
"""How long Kubernetes gets to begin stopping a former member's pod. A pod that runs on is an outside pod."""


@dataclass
class _SeatedPod:
    pool: str
    member: str
    name_in_seat: str
    left_at: float | None = None
    """When the endpoint was first found not to be a member."""


@dataclass
class DrainingPods:
    """The pods of a pool's former members that are stopping, or are expected to."""

    pods: list[Pod] = field(default_factory=list)
    keys: set[Key] = field(default_factory=set)
    """Their namespaces and names, and those of such pods that only one informer has seen go yet."""
    recheck_at: float | None = None
    """When a pod that has not begun to stop becomes an outside pod."""


class SeatedPods:
    """Remembers which pool gave each pod its devices, for as long as the pod exists.

    `pods` is the informer of endpoints' pods, and `device_pods` has all pods that hold devices. A new
    operator learns the seats from the pools' statuses.
    """

    def __init__(self, pods: Informer, device_pods: Mapping[Key, Object]) -> None:
        self._pods = pods
        self._device_pods = device_pods
        self._seated: dict[Key, _SeatedPod] = {}

    def record(self, pool: str, state: PoolState, members: Collection[str]) -> None:
        """Note the pods that the pool's `state` has in seats, and forget all pods that have gone."""
        seats = [(holder.member, seat) for holder in state.holders for seat in holder.seats]
        seats += [(each.member, each.seat) for each in state.leavers]
        seats += [(each.member, each.seat) for each in state.standby]
        for member, seat in seats:
            if seat.pod is None:
                continue
            key = (FullName.parse(member).namespace, seat.pod.partition("/")[0])
            # Another pool may have adopted the pod of a former member.
            if member in members or key not in self._seated:
                self._seated[key] = _SeatedPod(pool, member, seat.pod)
        for key in list(self._seated):
            if self._pods.get(*key) is None and key not in self._device_pods:
                del self._seated[key]

    def draining(self, pool: str, members: Collection[str], now: float) -> DrainingPods:
        """Return the pool's pods that are on their way out, and whose endpoints are not among `members`."""
        found = DrainingPods()
        for key, seated in self._seated.items():
            if seated.pool != pool or seated.member in members:
                continue
            raw = self._pods.get(*key)
            if raw is None:
                found.keys.add(key)
                continue
            pod = Pod.parse(raw)
            seated.left_at = seated.left_at or now
            deadline = seated.left_at + STOP_EXPECTED_SECONDS
            if name_in_seat(pod) != seated.name_in_seat or (pod.is_live and now >= deadline):
                continue
            found.keys.add(key)
            found.pods.append(pod)
            if pod.is_live:
                found.recheck_at = min(deadline, found.recheck_at or deadline)
        return found


def former_members(pods: Sequence[Pod], members: Sequence[MemberInput]) -> list[MemberInput]:
    """Return an input for each endpoint that is not among `members`, but has some of these pods.

    `pods` are those that the pool must count until they are gone, and may have repeats.
    """
    known = {(member.namespace, label_value(member.name)) for member in members}
    pods_by_endpoint: dict[tuple[str, str], dict[str, Pod]] = {}
    for pod in pods:
        if (key := (pod.namespace, pod.label(ENDPOINT_LABEL))) not in known:
            pods_by_endpoint.setdefault(key, {})[pod.name] = pod
    return [
        MemberInput(namespace, name, None, Demand(), list(own.values()), has_left=True)
        for (namespace, name), own in sorted(pods_by_endpoint.items())
    ]
