"""Who keeps a pod on standby, and the steps of a swap."""

from dataclasses import replace

import pytest

from roundhouse.api.quantities import GIB
from roundhouse.scheduler.inputs import Rules, Slot, SlotState
from roundhouse.scheduler.reporting.status import granted_replicas, read_state, standby_pod
from roundhouse.scheduler.state import PoolState, Swap
from tests.support.scheduler.inputs import NOW
from tests.support.scheduler.sharing import (
    SharedLab,
    asleep,
    awake,
    checked,
    in_state,
    requested,
    suspended,
    with_pod,
)


def put_on_standby(lab, *members):
    """Let the pool adopt the suspended members in turn, so that the first has been on standby longest."""
    for count in range(1, len(members) + 1):
        lab.decide(*members[:count], now=NOW - 100 + count)


def test_a_swap_takes_its_steps_in_order_and_changes_the_status_only_at_its_ends():
    lab, old, new = SharedLab(a=1), awake("old", 20), suspended("new", 20)
    lab.decide(old, new)
    new = requested(new)
    assert lab.orders(old, new) == [("old", "DRAIN")]
    (preemption,) = lab.decision.preemptions
    assert preemption.message.endswith("gives up 20Gi of device memory for new; its pod goes on standby")
    assert lab.decision.wait_reasons["new"].message.endswith(
        "old to finish running requests and go on standby"
    )
    decided = lab.status()
    assert (standby_pod(decided, "old"), granted_replicas(decided, "old")) == ("pod", 0)
    assert (standby_pod(decided, "new"), decided["holders"][0]["state"]) == (None, "Resuming")
    assert decided["swaps"][0]["wake"] == "Standby"

    old = replace(old, wanted=0)
    steps = [
        (in_state(old, "draining"), new, [("old", "DRAIN")]),
        (in_state(old, "draining", is_drained=True), new, [("old", "SUSPEND")]),
        (in_state(old, "suspending"), new, [("old", "SUSPEND")]),
        (in_state(old, "suspended"), new, [("new", "RESUME")]),
        (in_state(old, "suspended"), in_state(new, "resuming"), [("new", "RESUME")]),
    ]
    for old, newcomer, orders in steps:
        lab.state = read_state(decided)  # as after a restart
        assert lab.orders(old, newcomer) == orders
        assert (lab.status(), lab.decision.pods_to_stop) == (decided, ())
    assert lab.orders(old, in_state(new, "awake"), now=NOW + 1) == []
    assert (lab.status()["holders"][0]["state"], lab.state.holders[0].ready_at) == ("Ready", NOW + 1)


def test_min_residency_counts_from_the_resume():
    lab, x, y = SharedLab(a=1), awake("x", 20), requested(suspended("y", 20))
    lab.decide(requested(suspended("x", 20)), replace(y, wanted=0))
    assert lab.victims(x, y) == []
    assert lab.decision.recheck_at == NOW + 30
    assert lab.victims(x, y, now=NOW + 30) == ["x"]


def test_a_member_that_has_served_before_it_is_reported_ready_still_goes_on_standby():
    lab, new = SharedLab(a=1), requested(suspended("new", 20))
    loading = with_pod(awake("old", 20), ready_since=None)
    assert lab.victims(requested(loading), new) == []
    served = replace(loading, last_used=NOW + 60)
    assert lab.victims(served, new, now=NOW + 61) == []
    assert lab.decision.recheck_at == NOW + 90
    assert lab.victims(with_pod(served, ready_since=NOW + 62), new, now=NOW + 92) == ["old"]
    assert lab.on_standby == ["old"]


def test_a_cold_start_waits_until_the_victim_is_suspended():
    lab, old, new = SharedLab(a=1), awake("old"), requested(asleep("new", 8))
    lab.decide(old, new)
    assert lab.decide(in_state(old, "suspending"), new).releases == ()
    assert lab.decide(in_state(old, "suspended"), new).releases
    assert lab.state.swaps[0].wake == "Cold"


def test_a_victim_keeps_serving_while_a_neighbours_start_delays_its_suspend():
    lab, old, new = SharedLab(a=1), awake("old", 16), requested(suspended("new", 16))
    loading = with_pod(requested(awake("neighbour", 4)), ready_since=None)
    assert lab.orders(old, loading, new) == []
    assert lab.on_standby == ["old"]
    assert lab.orders(old, with_pod(loading, ready_since=NOW), new) == [("old", "DRAIN")]


def test_no_cold_start_begins_beside_a_victim_that_drains():
    lab, old, new = SharedLab(a=1), awake("old", 12), requested(suspended("new", 14))
    assert lab.orders(old, new) == [("old", "DRAIN")]
    old, small = in_state(old, "draining"), requested(asleep("small", 2))
    assert lab.decide(old, new, small).releases == ()
    assert lab.decide(in_state(old, "suspended"), in_state(new, "awake"), small).releases


def test_two_victims_drain_together_and_suspend_one_after_the_other():
    lab, x, y, new = SharedLab(a=1), awake("x", 10), awake("y", 10), requested(asleep("new", 20))
    assert lab.orders(x, y, new) == [("x", "DRAIN"), ("y", "DRAIN")]
    x, y = (in_state(each, "draining", is_drained=True) for each in (x, y))
    assert lab.orders(x, y, new) == [("x", "SUSPEND")]
    assert lab.orders(in_state(x, "suspended"), y, new) == [("y", "SUSPEND")]


@pytest.mark.parametrize(("state", "action"), [("draining", "CANCEL_DRAIN"), ("suspending", "SUSPEND")])
def test_a_victim_that_gets_its_device_back_finishes_only_a_suspend(state, action):
    lab, old = SharedLab(a=1), awake("old", 20)
    lab.decide(old, requested(asleep("new", 20)))
    assert lab.orders(requested(in_state(old, state))) == [("old", action)]


@pytest.mark.parametrize(("state", "action"), [("draining", "CANCEL_DRAIN"), ("suspended", "RESUME")])
def test_a_member_returns_to_service_only_after_an_older_grant_has_its_room(state, action):
    lab, older = SharedLab(a=1), requested(asleep("older", 14))
    slow, x = in_state(suspended("slow", 12), "draining"), in_state(suspended("x", 8), state)
    lab.decide(slow, x, older)
    assert lab.orders(slow, requested(x), older) == [("slow", "DRAIN")]
    assert list(lab.devices_by_holder) == ["older", "x"]
    lab.decide(in_state(slow, "suspended"), requested(x), older)
    assert [each.member for each in lab.decision.releases] == ["older"]
    started = with_pod(awake("older", 14), name="next")
    assert lab.orders(in_state(slow, "suspended"), requested(x), started) == [("x", action)]


def test_a_member_whose_client_leaves_during_the_resume_goes_back_on_standby():
    lab, member = SharedLab(a=1), suspended("x", 20)
    assert lab.orders(requested(member)) == [("x", "RESUME")]
    assert lab.orders(in_state(member, "resuming")) == [("x", "RESUME")]
    assert lab.orders(in_state(member, "awake")) == [("x", "DRAIN")]
    assert (lab.on_standby, lab.decision.pods_to_stop) == (["x"], ())


@pytest.mark.parametrize(
    ("standby", "victim"),
    [
        (None, awake("old", 20)),
        (100, awake("old", 20, may_be_on_standby=False)),
        (100, awake("old", 20, revision="next")),
        (100, with_pod(awake("old", 20), engine_state=None)),
        (100, with_pod(awake("old", 20), ready_since=None)),
    ],
    ids=["no standbyMemory", "opted out", "old revision", "engine cannot", "still loading"],
)
def test_other_victims_are_scaled_down(standby, victim):
    lab = SharedLab(standby, a=1)
    assert lab.orders(victim, requested(asleep("new", 20))) == []
    assert [(each.member, each.cause) for each in lab.decision.pods_to_stop] == [("old", None)]


def test_only_the_last_replica_goes_on_standby():
    first, second = awake("x"), with_pod(awake("x", on="a1"), name="second")
    scaled = replace(first, wanted=2, pods=first.pods + second.pods)
    lab = SharedLab(a=2)
    lab.decide(scaled, requested(asleep("new")))
    assert (lab.on_standby, [each.pod for each in lab.decision.pods_to_stop]) == ([], ["second"])
    lab = SharedLab(a=2)
    lab.decide(scaled, requested(asleep("new", devices=2)))
    assert (lab.on_standby, [each.pod for each in lab.decision.pods_to_stop]) == (["x"], ["second"])


@pytest.mark.parametrize(
    ("changed", "reason", "why"),
    [
        (with_pod(suspended("x", 8), standby_failure="its engine restarted"), "StandbyFailed", "restarted"),
        (suspended("x", 8, revision="next"), "StandbyEnded", "a new revision"),
        (suspended("x", 8, may_be_on_standby=False), "StandbyEnded", "idleTimeout"),
    ],
)
def test_a_standby_pod_that_cannot_be_resumed_is_deleted_and_never_seated_again(changed, reason, why):
    lab = SharedLab(a=1)
    lab.decide(suspended("x", 8))
    assert lab.orders(requested(changed)) == []
    assert (lab.on_standby, lab.stopped) == ([], {"x": reason})
    assert why in lab.decision.pods_to_stop[0].cause.message
    assert lab.orders(requested(suspended("x", 8))) == []
    assert lab.state.holders[0].seats[0].pod is None


def test_the_replacement_of_a_standby_pod_stays_gated():
    lab, member = SharedLab(a=1), suspended("x", 8)
    lab.decide(member)
    pods = with_pod(member, is_terminating=True).pods + requested(asleep("x", 8)).pods
    decision = lab.decide(replace(member, pods=pods))
    assert (lab.on_standby, decision.releases, decision.pods_to_stop) == ([], (), ())


def test_a_standby_outlasts_an_operator_that_has_not_heard_from_the_member():
    lab = SharedLab(a=1)
    lab.decide(suspended("x", 8))
    lab.decide(replace(suspended("x", 8, may_be_on_standby=False), pod_requests=()))
    assert lab.on_standby == ["x"]


def test_the_longest_on_standby_makes_room_on_a_full_device():
    lab, members = SharedLab(a=1), [suspended(name, 20, remainder=2) for name in "zyx"]
    put_on_standby(lab, *members)
    new = requested(asleep("new", 20))
    assert lab.decide(*members, new).releases == ()
    assert (lab.on_standby, lab.stopped) == (["y", "x"], {"z": "StandbyEnded"})
    assert "no room for the 2Gi that it keeps" in lab.decision.pods_to_stop[0].cause.message
    assert lab.decide(*members[1:], new).releases


def test_the_longest_on_standby_makes_room_in_host_memory_before_the_next_suspends():
    lab, members = SharedLab(10, a=2), [suspended(name, 20, "a1") for name in "zy"]
    put_on_standby(lab, *members)
    old, others = awake("old", 20), (awake("kept", 20, "a1", pinned=True), requested(asleep("new", 20)))
    lab.decide(*members, old, *others)
    assert (lab.on_standby, lab.stopped) == (["y", "old"], {"z": "StandbyEnded"})
    assert "sharing.standbyMemory of 10Gi" in lab.decision.pods_to_stop[0].cause.message
    drained = in_state(old, "draining", is_drained=True)
    assert lab.orders(*members, drained, *others) == []
    assert lab.orders(members[1], drained, *others) == [("old", "SUSPEND")]


def test_nobody_loses_a_pod_for_a_victim_that_could_never_fit():
    lab, small = SharedLab(10, a=1), suspended("small", 20)
    put_on_standby(lab, small)
    lab.decide(small, awake("huge", 20, host=11), requested(asleep("new", 20)))
    assert (lab.on_standby, lab.stopped) == (["small"], {"huge": "StandbyEnded"})


@pytest.mark.parametrize(("keeps", "on_standby"), [(True, []), (False, ["old"])])
def test_a_woken_engine_counts_with_the_host_memory_that_it_keeps(keeps, on_standby):
    lab, woken = (
        SharedLab(10, a=2),
        with_pod(awake("woken", on="a1", host=8, pinned=True), keeps_host_memory=keeps),
    )
    lab.decide(woken, awake("old"), requested(asleep("new")))
    assert lab.on_standby == on_standby
    assert lab.status()["nodes"][0]["standbyMemoryUsed"] == (8 if keeps else 4) * GIB


def test_a_member_resumes_on_its_own_device_rather_than_start_on_a_free_one():
    lab = SharedLab(a=2)
    assert lab.victims(awake("idle", 20), requested(suspended("x", 20))) == ["idle"]
    assert lab.devices_by_holder == {"x": ["a0"]}


def test_a_member_waits_for_its_own_device_rather_than_evict_for_a_cold_start():
    lab, young = SharedLab(a=2), with_pod(awake("young", 20), ready_since=NOW)
    assert lab.victims(young, awake("idle", 20, "a1"), requested(suspended("x", 20))) == []
    assert lab.state.waiters[0].reserved == ("a/0",)


@pytest.mark.parametrize(
    ("neighbour", "moves"),
    [
        (awake("other", 20, in_flight=1), True),
        (awake("other", 20, pinned=True), True),
        (with_pod(awake("other", 20), ready_since=NOW), True),
        (with_pod(awake("other", 20), ready_since=NOW - 25), False),
    ],
    ids=["busy", "pinned", "protected for long", "protected for a moment"],
)
def test_a_member_starts_cold_on_a_free_device_if_its_own_is_contested(neighbour, moves):
    lab = SharedLab(a=2)
    assert lab.victims(neighbour, requested(suspended("x", 20))) == []
    assert lab.devices_by_holder.get("x") == (["a1"] if moves else None)
    assert lab.stopped == ({"x": "StandbyEnded"} if moves else {})


def test_without_a_request_a_member_on_standby_takes_only_its_own_device():
    lab, member = SharedLab(a=2), replace(suspended("x", 20), wanted=1)
    assert lab.orders(awake("other", 20), member) == []
    assert lab.on_standby == ["x"]
    assert lab.orders(member) == [("x", "RESUME")]


def test_a_newcomer_keeps_off_the_room_that_a_member_on_standby_will_want():
    lab = SharedLab(a=2)
    lab.decide(awake("small", 4), suspended("x", 16), requested(asleep("new", 16)))
    assert lab.devices_by_holder["new"] == ["a1"]


def test_a_pool_at_its_capacity_stays_on_its_device_although_the_node_has_more():
    new = requested(asleep("new", 20))
    for old in (awake("old", 20), suspended("old", 20)):
        lab = SharedLab(rules=Rules(capacity=1), a=8)
        lab.decide(old, new)
        assert (lab.devices_by_holder, lab.on_standby) == ({"new": ["a0"]}, ["old"])
        assert lab.decision.placeholders == {("a", 0)}


def test_a_pod_on_two_devices_takes_the_one_that_a_pool_near_its_capacity_holds():
    lab = SharedLab(rules=Rules(capacity=2), a=3)
    lab.decide(awake("old", 4), requested(asleep("wide", devices=2)))
    assert (lab.devices_by_holder, lab.on_standby) == ({"wide": ["a0", "a1"]}, ["old"])


def test_nobody_loses_a_standby_for_a_resume_that_a_full_device_cannot_take():
    lab, members = SharedLab(a=1), (suspended("other", 20), requested(suspended("x", 20)))
    lab.decide(*members)
    lab.nodes = [checked("a", 1, slots=(Slot(0, SlotState.READY, "a0", foreign_memory=12 * GIB),))]
    assert lab.orders(*members) == []
    assert lab.on_standby == ["other", "x"]


def test_a_resume_on_a_node_that_closes_goes_elsewhere():
    lab, member = SharedLab(a=1, b=1), requested(suspended("x", 20))
    lab.decide(member)
    lab.nodes[0] = checked("a", 1, is_open=False)
    assert lab.orders(member) == []
    assert (lab.devices_by_holder, lab.stopped) == ({"x": ["b0"]}, {"x": "StandbyEnded"})


def test_a_pod_on_two_devices_resumes_when_both_are_free():
    lab, wide = SharedLab(a=2), requested(suspended("wide", on="a0 a1"))
    x, y = awake("x", 4), awake("y", 4, "a1")
    assert lab.victims(x, y, wide) == ["x", "y"]
    assert lab.orders(in_state(x, "suspended"), in_state(y, "suspending"), wide) == [("y", "SUSPEND")]
    assert lab.orders(in_state(x, "suspended"), in_state(y, "suspended"), wide) == [("wide", "RESUME")]


@pytest.mark.parametrize(
    ("wake", "count", "reason"),
    [("Standby", 14, "Healthy"), ("Standby", 15, "Thrashing"), ("Cold", 3, "Thrashing")],
)
def test_swaps_from_standby_alarm_later_than_cold_ones(wake, count, reason):
    lab = SharedLab(rules=Rules(min_residency=0), a=1)
    lab.state = PoolState(swaps=(Swap(NOW, "x", ("y",), wake),) * count)
    lab.decide()
    assert lab.degraded()[0] == reason
    assert ("raise sharing.standbyMemory" in lab.degraded()[1]) == (wake == "Cold")
