"""What the members' pods really take of a pool's shared devices at this moment, whatever has been granted.

A seat is one pod's devices on one node. A pod counts with its full share unless it is suspended.
"""

from collections import Counter

from roundhouse.api.standby import EngineState
from roundhouse.scheduler.inputs import MemberPod
from roundhouse.scheduler.places import Place, devices_of
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import Holder, Seat

_CHANGING_STATES = (EngineState.SUSPENDING, EngineState.RESUMING)
_STATES_WITH_HOST_MEMORY = (*_CHANGING_STATES, EngineState.SUSPENDED)
# A member's owner chooses its wake timeout, and must not be able to block other teams' members for longer.
_MAX_START_SECONDS = 600


class DeviceUse:
    """The memory that pods take on each device and each node, and the devices that are busy.

    A device is busy while a pod starts, suspends or resumes on it. Engines measure the device's free memory
    during those steps, so only one of them may run on a device at a time.
    """

    def __init__(self, snapshot: PoolSnapshot) -> None:
        self._snapshot = snapshot
        self._memory: Counter[Place] = Counter()
        self._host_memory: Counter[str] = Counter()
        self._busy_with: dict[Place, str] = {}
        self._with_start: set[Place] = set()
        for holder in snapshot.holders.values():
            for seat in holder.seats:
                if pod := snapshot.pod_in(holder.member, seat):
                    self._add(holder.member, pod, seat)
                    if pod.ready_since is None and self._is_starting(holder, pod):
                        self.mark_busy(holder.member, seat)
                        self._with_start.update(devices_of(seat))
        for each in snapshot.ungranted_pods():
            if pod := snapshot.pod_in(each.member, each.seat):
                self._add(each.member, pod, each.seat)

    def _add(self, member: str, pod: MemberPod, seat: Seat) -> None:
        """Count the memory that a member's pod takes. Its devices are busy while it suspends or resumes."""
        self.take_memory(seat, _memory_of(pod, seat))
        if _takes_host_memory(pod):
            self._host_memory[seat.node] += pod.host_memory
        if pod.engine_state in _CHANGING_STATES and not pod.is_terminating:
            self.mark_busy(member, seat)

    def _is_starting(self, holder: Holder, pod: MemberPod) -> bool:
        """Return whether a pod that is not ready is still starting, so that others on its device must wait.

        A start no longer counts once it has failed, or outlasted the wake timeout or `_MAX_START_SECONDS`.
        """
        if pod.is_stuck or not pod.is_awake:
            return False
        if holder.loading_since is None:
            return True
        wake_timeout = self._snapshot.members[holder.member].wake_timeout
        deadline = holder.loading_since + min(wake_timeout, _MAX_START_SECONDS)
        self._snapshot.request_recheck(deadline)
        return self._snapshot.now < deadline

    def busy_with(self, seat: Seat) -> str | None:
        """Return a member that starts, suspends or resumes on one of the seat's devices, or None."""
        return next((self._busy_with[place] for place in devices_of(seat) if place in self._busy_with), None)

    def has_start(self, seat: Seat) -> bool:
        """Return whether a pod is starting cold on one of the seat's devices."""
        return not self._with_start.isdisjoint(devices_of(seat))

    def mark_busy(self, member: str, seat: Seat) -> None:
        """Record that the member starts, suspends or resumes on the seat's devices."""
        self._busy_with |= dict.fromkeys(devices_of(seat), member)

    def has_memory(self, seat: Seat, memory: int) -> bool:
        """Return whether each of the seat's devices has this many more bytes free."""
        sizes = self._snapshot.places.sizes
        return all(self._memory[place] + memory <= sizes.get(place, 0) for place in devices_of(seat))

    def take_memory(self, seat: Seat, memory: int) -> None:
        """Count this many more bytes as taken on each of the seat's devices."""
        for place in devices_of(seat):
            self._memory[place] += memory

    def try_to_take_host_memory(self, pod: MemberPod, node: str) -> bool:
        """Count the host memory that the pod needs to suspend, if the node has it. Returns whether it has."""
        added = 0 if _takes_host_memory(pod) else pod.host_memory
        if pod.host_memory and self._host_memory[node] + added > (self._snapshot.standby_memory or 0):
            return False
        self._host_memory[node] += added
        return True


def memory_to_wake(pod: MemberPod | None, seat: Seat) -> int:
    """Return how many more bytes of each device the seat takes once its pod is awake.

    `pod` is None for an empty seat, which needs its whole memory.
    """
    return seat.memory - (_memory_of(pod, seat) if pod else 0)


def _memory_of(pod: MemberPod, seat: Seat) -> int:
    """Return the bytes that the pod takes on each of its devices now."""
    return min(pod.remainder, seat.memory) if pod.is_suspended else seat.memory


def _takes_host_memory(pod: MemberPod) -> bool:
    """Return whether the pod's `host_memory` is taken now."""
    return pod.keeps_host_memory or pod.engine_state in _STATES_WITH_HOST_MEMORY
