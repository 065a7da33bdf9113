"""Decides which holders may be preempted and from when, chooses the victims, and preempts them.

A holder is a replica that has been granted devices, and a victim is a holder that must give them up. A member
is an endpoint in the pool. A held request is one that waits in a gateway's queue.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import inf

from roundhouse.scheduler.eviction_policies import POLICIES
from roundhouse.scheduler.inputs import Member
from roundhouse.scheduler.snapshot import HolderId, PoolSnapshot
from roundhouse.scheduler.state import Holder, Preemption, devices_by_node, round_timestamp
from roundhouse.scheduler.text import format_devices

SERVING_GRACE_SECONDS = 30
"""How long a ready holder is kept for held requests that have not reached it yet."""


@dataclass(frozen=True, eq=False)
class Candidate:
    """A holder that could become a victim."""

    holder_id: HolderId
    member: Member
    devices: Counter[str]
    """How many devices preempting the holder would free, by node."""
    rank: int
    """The lowest rank is preempted first."""
    is_extra: bool
    """Whether the holder is a replica beyond the member's first, whose loss leaves the member serving."""
    is_ready: bool
    preemptible_at: float
    """The time from which a queued member may preempt the holder. `-inf` means at any time."""


@dataclass(frozen=True)
class _Shortfall:
    """Devices that victims must free, on one node or under the pool's capacity."""

    devices: float
    freed_by: Callable[[Candidate], int]
    """Returns how many of the missing devices preempting a candidate would free."""

    def left_after(self, victims: Iterable[Candidate]) -> float:
        """Return how many devices are still missing once `victims` are preempted. 0 or less means none."""
        return self.devices - sum(map(self.freed_by, victims))


def rank_candidates(snapshot: PoolSnapshot) -> list[Candidate]:
    """Return every holder that is not pinned, in the order in which they are preempted.

    Extra replicas come first, then the lowest priority, then whatever the pool's eviction policy says.
    """
    policy = POLICIES[snapshot.rules.eviction]
    extras = {holder_id for ids in snapshot.holders_by_member().values() for holder_id in ids[1:]}

    def order(holder_id: HolderId) -> tuple[bool, int, float, str, int]:
        """Put extra replicas first, then lower priorities, and then follow the pool's eviction policy."""
        member = snapshot.members[snapshot.holders[holder_id].member]
        policy_key = policy.sort_key(member, snapshot.cursor)
        return holder_id not in extras, member.priority, policy_key, member.name, -holder_id

    candidates = []
    for rank, holder_id in enumerate(sorted(snapshot.holders, key=order)):
        holder = snapshot.holders[holder_id]
        member = snapshot.members[holder.member]
        if member.pinned:
            continue
        ready_since = snapshot.ready_since(holder)
        is_extra = holder_id in extras
        candidates.append(
            Candidate(
                holder_id=holder_id,
                member=member,
                devices=devices_by_node(holder.seats),
                rank=rank,
                is_extra=is_extra,
                is_ready=ready_since is not None,
                preemptible_at=-inf if is_extra else _preemptible_at(snapshot, holder, ready_since),
            )
        )
    return candidates


def _preemptible_at(snapshot: PoolSnapshot, holder: Holder, ready_since: float | None) -> float:
    """Return the time from which a member's first replica may be preempted. `-inf` means at any time.

    `ready_since` is None while the replica is not ready. Such a replica is protected only while requests need
    it, and at most until its wake timeout. A ready replica is protected for the pool's `minResidency`, and
    for a short grace period if requests are still held for it.
    """
    member = snapshot.members[holder.member]
    load_deadline = inf if holder.loading_since is None else holder.loading_since + member.wake_timeout
    if ready_since is None:
        is_needed = member.has_held_requests or member.in_flight
        return load_deadline if is_needed else -inf

    first_ready = ready_since if holder.ready_at is None else holder.ready_at
    residency_end = first_ready + snapshot.rules.min_residency
    if not member.has_held_requests:
        return residency_end
    return max(residency_end, min(ready_since, load_deadline) + SERVING_GRACE_SECONDS)


def select_victims(
    candidates: Sequence[Candidate], short_by_node: dict[str, int], short_in_total: float
) -> list[Candidate] | None:
    """Return the fewest candidates that free the missing devices, sorted by rank, or None if none suffice.

    `short_by_node` is how many devices are missing on each node, and `short_in_total` how many are missing
    under the pool's capacity. Extra replicas are taken first, and do not count toward "fewest".
    """
    shortfalls = [_shortfall_on(node, devices) for node, devices in short_by_node.items() if devices > 0]
    if short_in_total > 0:
        shortfalls.append(_Shortfall(short_in_total, lambda candidate: candidate.devices.total()))

    victims: list[Candidate] = []
    for shortfall in shortfalls:
        useful = [each for each in candidates if shortfall.freed_by(each) and each not in victims]
        victims += [each for each in useful if each.is_extra]
        first_replicas = [each for each in useful if not each.is_extra]
        more = _smallest_cover(first_replicas, shortfall.freed_by, shortfall.left_after(victims))
        if more is None:
            return None
        victims += more

    # Spare each victim that turns out not to be needed, beginning with the highest rank.
    for victim in sorted(victims, key=lambda each: -each.rank):
        others = [other for other in victims if other is not victim]
        if all(shortfall.left_after(others) <= 0 for shortfall in shortfalls):
            victims = others
    return sorted(victims, key=lambda each: each.rank)


def _shortfall_on(node: str, devices: int) -> _Shortfall:
    """Return a shortfall of `devices` on one node, which only a candidate's devices on that node reduce."""
    return _Shortfall(devices, lambda candidate: candidate.devices.get(node, 0))


def _smallest_cover(
    ranked: Sequence[Candidate], freed_by: Callable[[Candidate], int], devices: float
) -> list[Candidate] | None:
    """Return a smallest set of candidates that frees `devices`, or None if all of them free too few.

    `freed_by` gives the devices that one candidate frees. Among sets of the same size, the set whose last
    candidate comes earliest in `ranked` wins.
    """
    if devices <= 0:
        return []
    sizes = sorted(map(freed_by, ranked), reverse=True)
    if sum(sizes) < devices:
        return None
    needed = next(count for count in range(1, len(sizes) + 1) if sum(sizes[:count]) >= devices)
    for end in range(needed, len(ranked) + 1):
        largest = sorted(ranked[:end], key=freed_by, reverse=True)[:needed]
        if sum(map(freed_by, largest)) >= devices:
            return largest
    return None


def preempt(snapshot: PoolSnapshot, victims: Iterable[Candidate], preemptor: str | None, cause: str) -> None:
    """Take the victims' devices back, and record one preemption for each member that loses a replica.

    `preemptor` is the member that gets the devices, or None if the pool or a node has shrunk. `cause` is the
    end of the recorded message, such as "for llama@default". A member that loses all its replicas goes to the
    back of the queue, however old its requests are.
    """
    chosen_by_member: dict[str, list[HolderId]] = {}
    for victim in victims:
        chosen_by_member.setdefault(victim.member.name, []).append(victim.holder_id)
    holders_by_member = snapshot.holders_by_member()

    for member, chosen in chosen_by_member.items():
        # Replicas whose start is less advanced go too, since Kubernetes would stop those replicas first.
        stages = {each: snapshot.stage(snapshot.holders[each]) for each in holders_by_member[member]}
        highest_chosen = max(stages[each] for each in chosen)
        removed = [each for each, stage in stages.items() if each in chosen or stage < highest_chosen]
        devices = 0
        for holder_id in removed:
            devices += snapshot.remove_holder(holder_id).devices

        outcome = "was evicted" if len(removed) == len(stages) else "was scaled down"
        message = f"{member} {outcome} and gives up {format_devices(devices)} {cause}"
        snapshot.record_preemption(Preemption(member, preemptor, message))
        snapshot.return_to_queue(member, round_timestamp(snapshot.now))
