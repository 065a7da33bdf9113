"""Remembers what the gateway knows about a pod's readiness beyond the pod's status."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from roundhouse.api.objects import Pod
from roundhouse.gateway.discovery.parse import ReadinessOverride
from roundhouse.gateway.discovery.pod_probes import running_engine_restarts

_LIFETIME_SECONDS = {
    # The kubelet never reports that a starting pod has failed its probe, so only time can end this override.
    ReadinessOverride.PROBE_PASSED: 30,
    # A preStop hook that is still waiting asks again, which renews this override.
    ReadinessOverride.DRAINING: 30,
}


@dataclass(frozen=True, slots=True)
class _Lifetime:
    """An override ends when the engine restarts, or when `timer` fires."""

    running_engine_restarts: int | None
    timer: asyncio.TimerHandle | None


class ReadinessOverrides:
    """Holds at most one override for each pod. An override lasts for one run of the engine at most."""

    def __init__(self, on_expiry: Callable[[str], None]) -> None:
        """Start with no overrides. `on_expiry` is called with a pod's UID when its override expires."""
        self.by_uid: dict[str, ReadinessOverride] = {}
        self._lifetimes: dict[str, _Lifetime] = {}
        self._on_expiry = on_expiry

    def set(self, pod: Pod, override: ReadinessOverride) -> None:
        """Replace the pod's override, and start a timer if the new override expires."""
        self.remove(pod.uid)
        timer = None
        if seconds := _LIFETIME_SECONDS.get(override):
            timer = asyncio.get_running_loop().call_later(seconds, self._expire, pod.uid)
        self.by_uid[pod.uid] = override
        self._lifetimes[pod.uid] = _Lifetime(running_engine_restarts(pod), timer)

    def observe(self, pod: Pod) -> None:
        """Update a pod's override after its status has changed.

        A restart of the engine ends the override. Once the pod is ready, only the readiness that the kubelet
        reports counts, unless the pod is draining (about to stop).
        """
        lifetime = self._lifetimes.get(pod.uid)
        if lifetime and lifetime.running_engine_restarts != running_engine_restarts(pod):
            self.remove(pod.uid)
        if pod.is_ready and self.by_uid.get(pod.uid) is not ReadinessOverride.DRAINING:
            self.set(pod, ReadinessOverride.KUBELET_DECIDES)

    def remove(self, uid: str) -> None:
        """Drop the override of the pod with this UID, if there is one, and cancel its timer."""
        self.by_uid.pop(uid, None)
        lifetime = self._lifetimes.pop(uid, None)
        if lifetime and lifetime.timer:
            lifetime.timer.cancel()

    def _expire(self, uid: str) -> None:
        """Drop the override of a pod whose timer has fired, and call `on_expiry`."""
        self.remove(uid)
        self._on_expiry(uid)
