"""How the cost of a scheduling decision grows with the size of a pool.

Both pools are built by the scheduler itself from the same mix of members. The devices are full, and
displaced members are on standby where they can be. A tenth of the members get a request at the same moment.
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from benchmarks.harness import Report, interleaved, ratio
from roundhouse.api.quantities import GIB
from roundhouse.api.standby import EngineState
from roundhouse.scheduler.inputs import (
    Member,
    MemberPod,
    Node,
    NodeCheck,
    PodRequest,
    Quota,
    Rules,
    Sharing,
    Slot,
    SlotState,
)
from roundhouse.scheduler.schedule import schedule
from roundhouse.scheduler.state import PoolState, Seat

_SMALL = (20, 8)
_LARGE = (200, 64)
"""Members and devices."""
_TARGET = 15

_DEVICES_PER_NODE = 8
_DEVICE_MEMORY = 80 * GIB
_SHARES = (None, 60 * GIB, 40 * GIB, 40 * GIB, 20 * GIB, None, 60 * GIB, 40 * GIB, 20 * GIB, 8 * GIB)
"""The members' shares, in turn. None is a whole device."""
_NAMESPACES = ("chat", "research", "search", "web")
_REQUESTED_FRACTION = 0.1
_SITUATIONS = 10
"""How many different sets of requests each trial decides on."""
_NOW = 1_800_000_000.0


@dataclass(frozen=True)
class _Scenario:
    """One kind of pool, and the moment at which it decides."""

    name: str
    has_sharing: bool
    has_quotas: bool = False
    must_queue: bool = False
    """Whether every holder is within its `minResidency`, so that the requests queue and nobody is evicted."""


_SCENARIOS = (
    _Scenario("whole devices, swaps", has_sharing=False),
    _Scenario("whole devices, a queue", has_sharing=False, must_queue=True),
    _Scenario("shares and standby, swaps", has_sharing=True),
    _Scenario("shares and standby, a queue", has_sharing=True, must_queue=True),
    _Scenario("shares, standby and quotas, swaps", has_sharing=True, has_quotas=True),
)


@dataclass(frozen=True)
class _Situation:
    """The arguments of one decision."""

    rules: Rules
    nodes: Sequence[Node]
    members: Sequence[Member]
    state: PoolState
    now: float


async def run(rounds: int) -> Report:
    """Measure the CPU time of a decision in the small and in the large pool, for each scenario."""
    report: Report = []
    for scenario in _SCENARIOS:
        trials = {
            f"{scenario.name}, {members} members on {devices} devices": partial(
                _milliseconds_per_decision, _situations(scenario, members, devices)
            )
            for members, devices in (_SMALL, _LARGE)
        }
        small, large = await interleaved(trials, rounds, unit="ms")
        report += [
            small,
            large,
            replace(ratio(large, small, _TARGET), name=f"{scenario.name}, large / small"),
        ]
    return report


async def _milliseconds_per_decision(situations: Sequence[_Situation]) -> float:
    """Decide once in each situation, and return the mean CPU time."""
    started = time.process_time()
    for each in situations:
        schedule(each.rules, each.nodes, each.members, each.state, each.now)
    return (time.process_time() - started) * 1000 / len(situations)


def _situations(scenario: _Scenario, members: int, devices: int) -> list[_Situation]:
    """Return copies of one full pool, in each of which other members without devices have requests."""
    pool = _full_pool(scenario, members, devices)
    now = pool.now + (1 if scenario.must_queue else 10 * pool.rules.min_residency)
    # Every holder became ready at `pool.now`.
    holders = tuple(replace(holder, ready_at=pool.now) for holder in pool.state.holders)
    displaced = [member.name for member in pool.members if not member.wanted]
    situations = []
    for seed in range(_SITUATIONS):
        requested = Random(seed).sample(displaced, round(members * _REQUESTED_FRACTION))
        asking = [_with_request(each, now) if each.name in requested else each for each in pool.members]
        situations.append(replace(pool, members=asking, state=replace(pool.state, holders=holders), now=now))
    return situations


def _full_pool(scenario: _Scenario, member_count: int, devices: int) -> _Situation:
    """Return a pool in which every member has been requested once, a tenth of them at a time."""
    nodes = [_node(scenario, f"gpu-{number}") for number in range(devices // _DEVICES_PER_NODE)]
    quota = Quota(guaranteed=devices / 8, limit=devices / 2)
    rules = Rules(
        sharing=Sharing(standby_memory=500 * GIB) if scenario.has_sharing else None,
        quotas=dict.fromkeys(_NAMESPACES, quota) if scenario.has_quotas else {},
    )
    members = [_member(scenario, number, nodes) for number in range(member_count)]
    names = [member.name for member in members]
    Random(0).shuffle(names)
    state, now = PoolState(), _NOW
    for batch in (names[first::10] for first in range(10)):
        now += 10 * rules.min_residency
        members = [_with_request(each, now) if each.name in batch else each for each in members]
        state = schedule(rules, nodes, members, state, now).state
        members = [_settled(member, state, scenario, now) for member in members]
        state = schedule(rules, nodes, members, state, now).state
    return _Situation(rules, nodes, members, state, now)


def _node(scenario: _Scenario, name: str) -> Node:
    """Return a node, which with sharing has passed its check and has a ready placeholder on each device."""
    if not scenario.has_sharing:
        return Node(name, _DEVICES_PER_NODE)
    slots = tuple(Slot(number, SlotState.READY, f"{name}-{number}") for number in range(_DEVICES_PER_NODE))
    return Node(name, _DEVICES_PER_NODE, check=NodeCheck(_DEVICE_MEMORY), slots=slots)


def _member(scenario: _Scenario, number: int, nodes: Sequence[Node]) -> Member:
    """Return a sleeping member that may use every node."""
    share = _SHARES[number % len(_SHARES)] if scenario.has_sharing else None
    request = PodRequest("model", 1, frozenset(node.name for node in nodes), share)
    name = f"model-{number}@{_NAMESPACES[number % len(_NAMESPACES)]}"
    return Member(name, (request,), wanted=0, may_be_on_standby=scenario.has_sharing)


def _with_request(member: Member, now: float) -> Member:
    return replace(member, wanted=1, waiting_since=now, last_used=now)


def _settled(member: Member, state: PoolState, scenario: _Scenario, now: float) -> Member:
    """Return the member with the pods that it has once the decision in `state` has been carried out."""
    awake = [holder.seats[0] for holder in state.holders if holder.member == member.name]
    on_standby = [each.seat for each in state.standby if each.member == member.name]
    pods = [_pod(seat, EngineState.AWAKE, scenario, now) for seat in awake]
    pods += [_pod(seat, EngineState.SUSPENDED, scenario, now) for seat in on_standby]
    return replace(member, wanted=len(awake), waiting_since=None, pods=tuple(pods))


def _pod(seat: Seat, engine_state: EngineState, scenario: _Scenario, now: float) -> MemberPod:
    """Return a ready pod in this seat. `engine_state` applies only with sharing."""
    pod = MemberPod("pod", seat.kind, seat.devices, seat.node, is_bound=True, ready_since=now)
    if not scenario.has_sharing:
        return pod
    return replace(
        pod,
        is_bound_by_pool=True,
        share=seat.share,
        device_ids=tuple(f"{seat.node}-{slot}" for slot in seat.slots),
        memory=seat.memory,
        engine_state=engine_state,
        remainder=GIB // 2,
        host_memory=16 * GIB,
    )
