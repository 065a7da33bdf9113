"""Guarantees, limits and `yieldAfterIdle`, with whole devices and with shares."""

from dataclasses import replace

import pytest

from roundhouse.api.pool import PoolSpec
from roundhouse.api.quantities import GIB
from roundhouse.scheduler.inputs import NodeCheck, Quota, Rules, Sharing
from tests.support.scheduler.inputs import NOW, Lab, gated, holder, member, running, waiter
from tests.support.scheduler.sharing import DEVICE, SharedLab, asleep, awake, checked, in_state, requested


def quotas(**by_namespace):
    return Rules(quotas=by_namespace)


def test_the_rules_follow_the_spec():
    spec = {
        "accelerator": {"type": "nvidia"},
        "namespaces": ["*"],
        "sharing": {"standbyMemory": "2Gi"},
        "yieldAfterIdle": "5m",
        "quotas": [{"namespace": "red", "guaranteed": 0.5}],
    }
    assert Rules.from_spec(PoolSpec.model_validate(spec)) == Rules(
        sharing=Sharing(None, 2 * GIB), yield_after_idle=300, quotas={"red": Quota(0.5, None)}
    )


def test_an_unused_guarantee_is_borrowed_and_given_back_whatever_the_priorities():
    lab = Lab(quotas(red=Quota(1)), a=1)
    lab.decide(waiter("x@blue", priority=5))
    assert lab.nodes_by_holder == {"x@blue": ["a"]}
    earlier = waiter("earlier@blue", since=NOW - 9, priority=9)
    (preemption,) = lab.decide(holder("x@blue", priority=5), earlier, waiter("y@red")).preemptions
    assert (preemption.victim, preemption.preemptor) == ("x@blue", "y@red")


def test_a_guarantee_waits_for_min_residency_and_leaves_pinned_members():
    rules = quotas(red=Quota(1))
    assert Lab(rules, a=1).decide(holder("x@blue", ready_since=NOW), waiter("y@red")).recheck_at == NOW + 30
    assert Lab(rules, a=1).victims(holder("x@blue", pinned=True), waiter("y@red")) == []


def test_a_guarantee_is_taken_from_a_borrower_and_not_from_the_own_namespace():
    members = holder("own@red", last_used=1), holder("x@blue", last_used=9), waiter("y@red")
    assert Lab(quotas(red=Quota(2)), a=2).victims(*members) == ["x@blue"]
    assert Lab(quotas(red=Quota(1)), a=2).victims(*members) == ["own@red"]


def test_only_what_exceeds_a_guarantee_can_be_taken():
    lab, kept = Lab(quotas(red=Quota(1)), a=2), holder("kept@red", last_used=9)
    assert lab.victims(kept, holder("extra@red", last_used=1), waiter("x@blue", priority=9)) == ["extra@red"]
    decision = lab.decide(kept, holder("x@blue", priority=9), waiter("y@blue", priority=5))
    assert decision.preemptions == ()
    assert "guarantees hold devices (kept@red)" in decision.wait_reasons["y@blue"].message


def test_a_fraction_is_guaranteed_against_a_member_that_borrows_the_rest_of_the_device():
    lab = SharedLab(rules=quotas(red=Quota(0.5), blue=Quota(0.5)), a=1)
    assert lab.victims(awake("x@blue", priority=5), requested(asleep("y@red", 12))) == ["x@blue"]


def test_guaranteed_shares_that_are_scattered_make_way_for_a_guaranteed_device():
    lab = SharedLab(None, quotas(red=Quota(1), blue=Quota(1)), a=2)
    x, y = awake("x@blue", 12, last_used=1), awake("y@blue", 12, "a1", last_used=2)
    assert lab.victims(x, y, requested(asleep("large@red"))) == ["x@blue"]
    assert lab.victims(requested(asleep("x@blue", 12)), y, requested(asleep("large@red"))) == []
    assert lab.devices_by_holder == {"y@blue": ["a1"], "large@red": ["a0"], "x@blue": ["a1"]}


@pytest.mark.parametrize("blue", [Quota(), Quota(2)], ids=["borrowed", "guaranteed"])
def test_a_guarantee_evicts_only_on_devices_where_the_share_stays_within_it(blue):
    lab = SharedLab(None, quotas(red=Quota(0.25), blue=blue))
    lab.nodes = [checked("a", 1), checked("b", 1, check=NodeCheck(2 * DEVICE))]
    on_small = awake("small@blue", 24, priority=5, last_used=1)
    on_large = awake("large@blue", 48, "b0", priority=5, last_used=2)
    assert lab.victims(on_small, on_large, requested(asleep("x@red", 12))) == ["large@blue"]


def test_a_member_with_a_guarantee_takes_a_free_small_device_rather_than_evict():
    lab = SharedLab(None, quotas(red=Quota(0.25)))
    lab.nodes = [checked("a", 1), checked("b", 1, check=NodeCheck(2 * DEVICE))]
    assert lab.victims(awake("large@blue", 48, "b0"), requested(asleep("x@red", 12))) == []
    assert lab.devices_by_holder["x@red"] == ["a0"]


def test_at_its_limit_a_namespace_swaps_its_own_members_and_waits_for_the_drain():
    lab, old = Lab(quotas(red=Quota(limit=1)), a=3), holder("old@red", last_used=9)
    others = holder("x@blue", last_used=1), waiter("new@red", pods=(gated("p"),))
    assert lab.victims(old, *others) == ["old@red"]
    assert lab.decision.releases == ()
    assert lab.decision.wait_reasons["new@red"].message.startswith("waiting for old@red")
    assert lab.decide(*others).releases


def test_shares_add_up_to_a_limit_exactly_and_standby_is_not_charged():
    rules, members = (
        quotas(red=Quota(limit=0.5)),
        (awake("x@red", 4, last_used=1), awake("y@red", 4, last_used=2)),
    )
    assert SharedLab(rules=rules, a=1).victims(*members, requested(asleep("z@red", 4))) == []
    lab, new = SharedLab(rules=rules, a=1), requested(asleep("z@red", 5))
    assert (lab.victims(*members, new), lab.decision.releases) == (["x@red"], ())
    assert lab.decide(in_state(members[0], "suspended"), members[1], new).releases


@pytest.mark.parametrize("check", [None, NodeCheck(problem="no")], ids=["checked again", "failed"])
def test_a_share_counts_against_the_limit_on_a_node_that_has_lost_its_check(check):
    lab, old = SharedLab(rules=quotas(red=Quota(limit=0.5)), a=1, b=1), awake("x@red", 12)
    lab.decide(old)
    lab.nodes[0] = replace(lab.nodes[0], check=check)
    assert lab.victims(old, requested(asleep("y@red", 12))) == ["x@red"]
    assert lab.decision.releases == ()


def test_extra_replicas_stop_at_the_limit():
    lab = Lab(quotas(red=Quota(limit=2.5)), a=4)
    lab.decide(member("x@red", wanted=4))
    assert lab.nodes_by_holder == {"x@red": ["a", "a"]}


def test_a_waiter_at_the_limit_is_not_overtaken_within_its_namespace():
    lab, young = Lab(quotas(red=Quota(limit=2)), a=2, b=2), holder("young@red", ready_since=NOW)
    lab.decide(young, waiter("large@red", 2, since=NOW - 9), waiter("small@red"), waiter("x@blue"))
    assert list(lab.nodes_by_holder) == ["young@red", "x@blue"]


def test_a_member_above_the_limit_never_fits():
    lab = SharedLab(rules=quotas(red=Quota(limit=0.25)), a=1)
    reason = lab.decide(requested(asleep("x@red", 12))).wait_reasons["x@red"]
    assert reason.never_fits
    assert reason.message == (
        "it needs 12Gi of device memory, and the pool's quotas limit its namespace to 0.25 devices,"
        " while that share is 0.5 devices; lower accelerator.memory, or raise the limit"
    )
    assert Lab(quotas(red=Quota(limit=0)), a=1).decide(waiter("x@red")).wait_reasons["x@red"].never_fits


def test_a_member_behind_pinned_members_at_the_limit_says_so():
    lab = Lab(quotas(red=Quota(limit=1)), a=1, b=1)
    decision = lab.decide(holder("kept@red", pinned=True), waiter("x@red", nodes="b"))
    assert decision.wait_reasons["x@red"].message == (
        "waiting for 1 device: pinned members hold devices (kept@red); the limit of its namespace is 1 device"
    )


def test_lowering_a_limit_evicts_in_that_namespace_alone():
    lab = Lab(a=4)
    scaled = member("x@red", wanted=2, last_used=9, pods=(running("p"), running("q")))
    members = scaled, holder("y@red", last_used=5), holder("z@blue", last_used=1)
    lab.decide(*members)
    lab.rules = quotas(red=Quota(limit=1))
    assert lab.victims(*members) == ["x@red", "y@red"]
    assert lab.decision.preemptions[1].message.endswith("because the limit of its namespace is 1 device")
    assert lab.nodes_by_holder == {"x@red": ["a"], "z@blue": ["a"]}


@pytest.mark.parametrize(
    ("priority", "rules"), [(5, Rules()), (0, quotas(red=Quota(1)))], ids=["priority", "guarantee"]
)
def test_an_idle_member_yields_after_its_time(priority, rules):
    lab = Lab(replace(rules, yield_after_idle=300), a=1)
    idle, new = holder("idle@red", priority=priority, last_used=NOW - 200), waiter("new@blue")
    assert lab.victims(idle, new) == []
    assert "until they have been idle for 5m" in lab.decision.wait_reasons["new@blue"].message
    assert lab.decision.recheck_at == NOW + 100
    assert lab.victims(replace(idle, in_flight=1), new, now=NOW + 100) == []
    assert lab.victims(replace(idle, pinned=True), new, now=NOW + 100) == []
    assert lab.victims(idle, new, now=NOW + 100) == ["idle@red"]


def test_a_member_that_has_just_started_is_not_idle():
    lab = Lab(Rules(min_residency=0, yield_after_idle=300), a=1)
    assert lab.victims(holder("young", priority=5, ready_since=NOW - 10), waiter("new")) == []


def test_a_member_of_the_same_priority_goes_before_one_that_yields():
    members = holder("idle", priority=5, last_used=1), holder("equal", last_used=NOW), waiter("new")
    assert Lab(Rules(yield_after_idle=300), a=2).victims(*members) == ["equal"]
