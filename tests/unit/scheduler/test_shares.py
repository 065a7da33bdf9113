"""Placing shares on devices, and the placeholders that hold the devices."""

from dataclasses import replace

import pytest

from roundhouse.api.quantities import GIB
from roundhouse.scheduler.inputs import (
    MemberPod,
    Node,
    NodeCheck,
    PodRequest,
    Rules,
    Sharing,
    Slot,
    SlotState,
)
from roundhouse.scheduler.reporting.status import read_device_ids, read_node_checks, read_state
from roundhouse.scheduler.state import Release
from tests.support.scheduler.inputs import EVERY_NODE, NOW, Lab, gated, holder, member, waiter
from tests.support.scheduler.sharing import DEVICE, SharedLab, asleep, awake, checked, requested, with_pod


def reason_of(lab, *members):
    return lab.decide(*members).wait_reasons[members[-1].name]


def test_shares_fill_a_device_exactly_before_another_is_held():
    lab = SharedLab(a=2)
    decision = lab.decide(awake("chat", 8), awake("embed", 8), requested(asleep("rerank", 8)))
    assert decision.preemptions == ()
    assert decision.releases == (Release("rerank", "next", "a", (0,), ("a0",), 8 * GIB, DEVICE),)
    assert decision.placeholders == {("a", 0)}
    written = lab.status()
    assert (written["capacity"], written["used"]) == (2, 1)
    assert [each.get("used", 0) for each in written["devices"]] == [DEVICE, 0]
    assert read_state(written) == lab.state
    assert read_device_ids(written) == {("a", 0): "a0", ("a", 1): "a1"}


@pytest.mark.parametrize(("standby", "memory"), [(None, DEVICE), (100, DEVICE * 9 // 10)])
def test_a_whole_device_leaves_room_for_remainders_only_with_standby(standby, memory):
    (release,) = SharedLab(standby, a=1).decide(requested(asleep("large"))).releases
    assert release.share == memory


def test_no_share_is_awake_beside_a_whole_device_member():
    assert SharedLab(a=1).victims(awake("large"), requested(asleep("tiny", 1))) == ["large"]
    assert SharedLab(a=1).victims(awake("x", 1), awake("y", 1), requested(asleep("large"))) == ["x", "y"]


def test_the_fewest_shares_go_and_all_on_one_device():
    small = awake("x", 8, last_used=1), awake("y", 8, last_used=2), awake("z", 8, last_used=3)
    assert SharedLab(a=2).victims(
        *small, awake("big", 20, "a1", last_used=9), requested(asleep("n", 16))
    ) == ["big"]
    assert SharedLab(a=1).victims(*small, requested(asleep("n", 16))) == ["x", "y"]


def test_a_waiter_reserves_its_device_and_leaves_the_others_to_those_behind():
    lab = SharedLab(a=2)
    young = with_pod(awake("young", 8), ready_since=NOW)
    members = young, awake("kept", 12, "a1", pinned=True), requested(asleep("large"), NOW - 9)
    lab.decide(*members, requested(asleep("first", 12), NOW - 1), requested(asleep("second", 12)))
    assert lab.devices_by_holder == {"young": ["a0"], "kept": ["a1"], "first": ["a1"]}
    assert lab.state.waiters[0].reserved == ("a/0",)


def test_a_group_gets_whole_devices_across_nodes():
    requests = (PodRequest("head", 0, EVERY_NODE), *[PodRequest("worker", 2, EVERY_NODE)] * 2)
    pods = [MemberPod(f"w{n}", "worker", 2, is_bound_by_pool=True, group=0) for n in range(2)]
    head = MemberPod("h", "head", 0, is_bound_by_pool=True, group=0)
    group = replace(requested(asleep("group")), pod_requests=requests, pods=(head, *pods))
    releases = SharedLab(a=3, b=2).decide(awake("small", 4, "a1"), group).releases
    assert sorted(each.device_ids for each in releases) == [(), ("a0", "a2"), ("b0", "b1")]


def test_one_pod_starts_on_a_device_at_a_time():
    lab, second = SharedLab(a=1), requested(asleep("second", 4))
    assert [each.member for each in lab.decide(requested(asleep("first", 4)), second).releases] == ["first"]
    loading = with_pod(awake("first", 4), name="next", ready_since=None)
    message = reason_of(lab, loading, second).message
    assert message == "waiting for first to finish starting, suspending or resuming on its device"
    assert lab.decide(with_pod(loading, ready_since=NOW), second).releases


def test_a_start_that_fails_or_never_ends_stops_holding_up_its_neighbours():
    loading, second = (
        with_pod(awake("first", 4, wake_timeout=60), ready_since=None),
        requested(asleep("n", 4)),
    )
    assert SharedLab(a=1).decide(with_pod(loading, is_stuck=True), second).releases
    lab = SharedLab(a=1)
    assert lab.decide(loading, second).recheck_at == NOW + 60
    assert lab.decide(loading, second, now=NOW + 60).releases


def test_a_long_wake_timeout_holds_up_the_neighbours_for_ten_minutes_at_most():
    loading = with_pod(awake("first", 4, wake_timeout=86400), ready_since=None)
    lab, second = SharedLab(a=1), requested(asleep("second", 4))
    assert lab.decide(loading, second).releases == ()
    assert lab.decide(loading, second, now=NOW + 600).releases


def test_a_member_whose_pod_is_never_made_holds_up_nobody():
    podless = replace(requested(asleep("first", 4)), pods=())
    assert SharedLab(a=1).decide(podless, requested(asleep("second", 4))).releases


@pytest.mark.parametrize("slots", [(), (Slot(0, SlotState.STARTING),), (Slot(0, SlotState.LOST, "a0"),)])
def test_a_pod_is_released_only_once_its_placeholder_is_ready(slots):
    lab, new = SharedLab(), requested(asleep("new", 4))
    lab.nodes = [checked("a", 1, slots=slots)]
    assert reason_of(lab, new).message == "waiting for the pool's placeholder pod on a to start"
    assert (lab.decision.releases, lab.decision.placeholders) == ((), {("a", 0)})
    lab.nodes = [checked("a", 1)]
    assert lab.decide(new).releases


@pytest.mark.parametrize(
    "slots", [(), (Slot(0, SlotState.LOST, "a0"),), (Slot(0, SlotState.READY, "other"),)]
)
def test_members_whose_placeholder_is_lost_are_stopped_even_if_it_returns(slots):
    lab, members = SharedLab(a=1), (awake("x", 4), awake("y", 4, pinned=True))
    lab.decide(*members)
    for node in (checked("a", 1, slots=slots), checked("a", 1)):
        lab.nodes = [node]
        lab.decide(*members)
        assert lab.stopped == {"x": "PlaceholderLost", "y": "PlaceholderLost"}
        assert read_state(lab.status()) == lab.state


def test_a_lost_device_is_not_overbooked_under_another_slot_number():
    lab, old = SharedLab(a=2), awake("old", 20)
    lab.decide(old)
    lab.nodes = [checked("a", 2, foreign_devices=1, slots=(Slot(1, SlotState.READY, "a0"),))]
    old = replace(with_pod(old, is_terminating=True), wanted=0)
    assert lab.decide(old, requested(asleep("new", 20))).releases == ()
    assert lab.decide(requested(asleep("new", 20))).releases[0].slots == (1,)


def test_a_share_that_no_device_has_never_fits():
    reason = reason_of(SharedLab(a=1), requested(asleep("huge", 30)))
    assert reason.never_fits
    assert reason.message.startswith(
        "it needs 30Gi of device memory, and the largest device that it can use has 24Gi to share;"
        " lower accelerator.memory"
    )


def test_members_wait_for_a_node_check_unless_device_memory_rules_them_out():
    lab = SharedLab()
    lab.nodes = [Node("a", 1)]
    reason = reason_of(lab, requested(asleep("new", 30)))
    assert (reason.never_fits, lab.degraded()[0]) == (False, "Healthy")
    assert reason.message == "waiting for the pool to check that devices can be shared on a"
    lab.rules = Rules(sharing=Sharing(device_memory=16 * GIB))
    assert reason_of(lab, requested(asleep("new", 30))).never_fits


@pytest.mark.parametrize(
    ("unchecked", "awaits"),
    [(Node("b", 1), True), (Node("b", 1, 1), False), (Node("b", 1, is_open=False), False)],
)
def test_a_member_without_a_request_awaits_only_a_check_that_can_run(unchecked, awaits):
    for others in ([], [checked("a", 1)]):
        lab = SharedLab()
        lab.nodes = [*others, unchecked]
        reason = reason_of(lab, awake("old"), asleep("new", wanted=1))
        assert (reason.awaits_node_check, reason.never_fits) == (awaits, False)


def test_a_node_that_fails_its_check_is_left_out_with_the_fix():
    lab, check = SharedLab(), NodeCheck(problem="set a runtime class", checked_at=1.5, fingerprint="f")
    lab.nodes = [Node("a", 1, check=check)]
    assert reason_of(lab, requested(asleep("new", 4))).never_fits
    assert lab.status()["conditions"][0]["reason"] == "SharingUnsupported"
    assert read_node_checks(lab.status()) == {"a": check}

    lab.nodes.append(checked("b", 1))
    assert lab.decide(requested(asleep("new", 4))).releases[0].node == "b"
    assert lab.status()["conditions"][0]["status"] == "True"
    assert lab.degraded() == ("SharingUnsupported", "devices cannot be shared on a: set a runtime class")


def test_a_node_that_refuses_placeholders_keeps_the_devices_that_are_held():
    lab, check = SharedLab(), NodeCheck(DEVICE, placeholder_problem="the quota is full")
    lab.nodes = [replace(checked("a", 1), devices=2, check=check)]
    assert lab.victims(awake("old"), requested(asleep("new"))) == ["old"]
    assert lab.degraded() == ("SharingUnsupported", "devices cannot be shared on a: the quota is full")


def test_a_device_that_is_fuller_than_the_accounts_is_avoided_and_its_members_stay():
    lab, running, new = SharedLab(a=1), awake("running", 8, pinned=True), requested(asleep("new", 12))
    assert lab.decide(running, new).releases
    lab.nodes = [checked("a", 1, slots=(Slot(0, SlotState.READY, "a0", foreign_memory=18 * GIB),))]
    assert "devices have less free memory than their shares leave (a)" in reason_of(lab, running, new).message
    assert (lab.decision.releases, lab.decision.preemptions) == ((), ())
    assert lab.devices_by_holder == {"running": ["a0"]}
    assert lab.degraded()[0] == "DevicesTaken"
    assert "18Gi of a0 on a" in lab.degraded()[1]


def test_capacity_counts_a_shared_device_once():
    lab = SharedLab(rules=Rules(capacity=1), a=2)
    assert lab.victims(awake("x", 8), requested(asleep("y", 8))) == []
    assert SharedLab(rules=Rules(capacity=1), a=2).victims(awake("x", 8), requested(asleep("y", 20))) == ["x"]


def test_a_full_capacity_is_moved_to_the_only_node_that_a_member_can_use():
    lab, new = SharedLab(rules=Rules(capacity=1), a=1, b=1), requested(asleep("new", 4, nodes="b"))
    assert lab.victims(awake("x", 4), awake("y", 4), new) == ["x", "y"]
    assert (lab.on_standby, lab.decision.placeholders, lab.decision.releases) == ([], {("a", 0)}, ())
    decision = lab.decide(new)
    assert (decision.placeholders, len(decision.releases)) == ({("b", 0)}, 1)


def test_lowering_capacity_empties_whole_devices():
    lab = SharedLab(a=2)
    members = awake("x", 4, last_used=1), awake("y", 4, last_used=9), awake("z", 4, "a1", last_used=5)
    lab.decide(*members)
    lab.rules = replace(lab.rules, capacity=1)
    assert lab.victims(*members) == ["z"]


def test_lowering_device_memory_evicts_until_the_shares_fit():
    lab, members = SharedLab(a=1), (awake("x", 10, last_used=1), awake("y", 10, last_used=2))
    lab.decide(*members)
    lab.rules = Rules(sharing=Sharing(device_memory=16 * GIB))
    (preemption,) = lab.decide(*members).preemptions
    assert preemption.message == (
        "x was evicted and gives up 10Gi of device memory"
        " because its device on a has too little memory for the shares on it"
    )


def test_turning_sharing_on_stops_the_pods_that_request_devices():
    lab = SharedLab()
    lab.nodes = [checked("a", 1, slots=())]
    assert lab.decide(holder("old"), requested(asleep("new", 4))).placeholders == set()
    assert lab.stopped == {"old": "Evicted"}
    assert SharedLab(a=1).decide(waiter("old", pods=(gated("p"),))).releases == ()


def test_turning_sharing_off_holds_a_device_until_its_pods_have_gone():
    lab, old = SharedLab(a=1), awake("old", 4)
    lab.decide(old)
    lab.rules, lab.nodes = Rules(), [Node("a", 1)]
    old, new = replace(old, pod_requests=()), waiter("new", pods=(gated("p"),))
    decision = lab.decide(old, new)
    assert (lab.stopped, decision.placeholders, decision.releases) == ({"old": "Evicted"}, {("a", 0)}, ())
    assert lab.decide(new).placeholders == set()


def test_the_next_pod_leaves_a_faulty_device_which_stays_held_meanwhile():
    lab, faulty = SharedLab(a=2), awake("x", 4, avoided_devices=frozenset({"a0"}))
    lab.decide(faulty)
    assert lab.devices_by_holder == {"x": ["a0"]}
    assert lab.decide(replace(faulty, pods=())).placeholders == {("a", 0), ("a", 1)}
    decision = lab.decide(requested(replace(faulty, pods=())))
    assert (decision.releases[0].device_ids, decision.placeholders) == (("a1",), {("a", 1)})


def test_a_faulty_node_is_left_by_eviction_for_a_request_and_used_as_a_last_resort():
    def next_node(other, **fields):
        lab, avoiding = Lab(a=1, b=1), {"avoided_nodes": frozenset("a")}
        lab.decide(holder("x", **avoiding), other)
        lab.decide(member("x", pods=(gated("p"),), **avoiding, **fields), other)
        return lab.nodes_by_holder["x"]

    assert next_node(member("other", wanted=0)) == ["b"]
    assert next_node(holder("other", node="b"), waiting_since=NOW) == ["b"]
    assert next_node(holder("other", node="b")) == ["a"]
    assert next_node(holder("other", node="b", pinned=True), waiting_since=NOW) == ["a"]
