from dataclasses import replace
from typing import get_args

import pytest

from roundhouse.api.pool import Eviction
from roundhouse.scheduler.eviction_policies import POLICIES
from roundhouse.scheduler.inputs import ANYWHERE, Member, MemberPod, Node, PodRequest, Rules
from roundhouse.scheduler.state import PodToStop, Preemption, Release
from tests.support.scheduler.inputs import EVERY_NODE, NOW, Lab, gated, holder, member, running, waiter


def stopping(each):
    return replace(each, wanted=0, pods=tuple(replace(pod, is_terminating=True) for pod in each.pods))


def unbound(name, node):
    return MemberPod(name, "head", 1, node)


def test_a_swap_grants_at_once_and_releases_when_the_victim_is_gone():
    lab, old, new = Lab(a=1), holder("old"), waiter("new")
    first = lab.decide(old, new)
    assert first.preemptions == (Preemption("old", "new", "old was evicted and gives up 1 device for new"),)
    assert (lab.nodes_by_holder, first.pods_to_stop) == ({"new": ["a"]}, (PodToStop("old", "old-0"),))

    new = replace(new, pods=(gated("p"),))
    for lagging in (old, stopping(old)):
        decision = lab.decide(lagging, new)
        assert (decision.preemptions, decision.releases) == ((), ())
        assert decision.wait_reasons["new"].message == "waiting for old to finish running requests and stop"
    for _ in range(2):
        decision = lab.decide(new)
        assert (decision.releases, decision.wait_reasons) == ((Release("new", "p", "a"),), {})
    assert lab.decide(replace(new, pods=(unbound("p", "a"),))).releases == ()


def test_free_devices_come_first_and_the_tightest_fit():
    lab = Lab(a=1, b=4, c=2)
    assert lab.victims(holder("old"), waiter("new")) == []
    assert lab.nodes_by_holder["new"] == ["c"]


def test_a_grant_moves_from_a_slow_drain_to_devices_that_come_free():
    lab, slow, new = Lab(a=1, b=1), holder("slow", last_used=1), waiter("new", pods=(gated("p"),))
    assert lab.victims(slow, holder("other", node="b", last_used=2), new) == ["slow"]
    assert lab.decide(stopping(slow), new).releases == (Release("new", "p", "b"),)


def test_every_eviction_that_a_pool_can_name_has_a_policy():
    assert POLICIES.keys() == set(get_args(Eviction))


def test_least_recently_used_counts_a_busy_holder_as_used_now():
    busy = holder("busy", last_used=1, in_flight=1)
    assert Lab(a=3).victims(busy, holder("x", last_used=9), holder("y", last_used=5), waiter("new")) == ["y"]
    assert Lab(a=1).victims(busy, waiter("new")) == ["busy"]


def test_round_robin_goes_through_the_names_whatever_their_use():
    lab, holding, evicted = Lab(Rules("RoundRobin"), a=2), ["m", "n"], []
    for name in "omnom":
        (victim,) = lab.victims(*(holder(each, last_used=-ord(each)) for each in holding), waiter(name))
        holding = [each for each in [*holding, name] if each != victim]
        lab.decide(*map(holder, holding))
        evicted.append(victim)
    assert evicted == list("mnomn")


def test_the_fewest_victims_go_and_all_on_one_node():
    small = [holder(name, last_used=1) for name in "xy"]
    assert Lab(a=4).victims(*small, holder("wide", 2, last_used=9), waiter("new", 2)) == ["wide"]
    others = holder("p", node="b", last_used=0), holder("q", node="b", last_used=9)
    assert Lab(a=2, b=2).victims(*small, *others, waiter("new", 2)) == ["x", "y"]


def test_extra_replicas_go_first_whatever_their_residency():
    lab = Lab(a=3)
    scaled = member("scaled", wanted=2, in_flight=9, pods=(running("s0"), running("s1", ready_since=NOW)))
    decision = lab.decide(scaled, holder("idle"), waiter("new"))
    assert [each.message for each in decision.preemptions] == [
        "scaled was scaled down and gives up 1 device for new"
    ]
    assert decision.pods_to_stop == (PodToStop("scaled", "s1"),)


def test_grants_follow_the_pod_that_kubernetes_kept():
    lab, pods = Lab(a=1, b=1), (running("s0", "a"), running("s1", "b"))
    lab.decide(member("scaled", wanted=2, pods=pods), waiter("new"))
    assert lab.nodes_by_holder == {"scaled": ["a"], "new": ["b"]}
    kept = member("scaled", wanted=2, pods=(replace(pods[0], is_terminating=True), pods[1]))
    assert lab.victims(kept, waiter("new")) == []
    assert lab.nodes_by_holder == {"scaled": ["b"], "new": ["a"]}


def test_without_a_request_nobody_is_displaced_or_queued():
    decision = Lab(a=1).decide(holder("old"), member("trial", priority=9))
    assert (decision.preemptions, decision.state.waiters) == ((), ())
    assert "only for a request" in decision.wait_reasons["trial"].message


def test_residency_is_waited_out_and_nobody_goes_for_a_waiter_who_left():
    lab, old = Lab(a=1), holder("old", ready_since=NOW - 10)
    decision = lab.decide(old, waiter("new"))
    assert decision.wait_reasons["new"].message == "waiting for old to have had its minResidency of 30s"
    assert decision.recheck_at == NOW + 20
    assert lab.victims(old, member("new"), now=NOW + 20) == []
    assert lab.victims(old, waiter("new"), now=NOW + 20) == ["old"]


def test_a_pod_that_flaps_does_not_start_its_residency_again():
    lab = Lab(a=1)
    lab.decide(holder("old", ready_since=NOW))
    assert lab.victims(holder("old", ready_since=NOW + 29), waiter("new"), now=NOW + 30) == ["old"]


def test_held_requests_are_served_first_but_not_waited_on_for_ever():
    lab, old = Lab(Rules(min_residency=0), a=1), holder("old", ready_since=NOW, waiting_since=1)
    assert lab.victims(old, waiter("new"), now=NOW + 29) == []
    assert lab.victims(old, waiter("new"), now=NOW + 30) == ["old"]
    assert [each.since for each in lab.state.waiters] == [NOW + 30]


def test_a_load_is_given_up_only_when_unwanted_or_overdue():
    loading = holder("old", ready_since=None)
    assert Lab(a=1).victims(loading, member("trial")) == []
    assert Lab(a=1).victims(loading, waiter("new")) == ["old"]
    lab, awaited = Lab(a=1), replace(loading, waiting_since=NOW, wake_timeout=100)
    assert lab.decide(awaited, waiter("new")).recheck_at == NOW + 100
    assert lab.victims(awaited, waiter("new"), now=NOW + 100) == ["old"]


def test_the_oldest_waiter_reserves_its_node_and_no_other():
    lab = Lab(a=2, b=1)
    late = waiter("late"), waiter("later", since=NOW + 1), member("trial")
    decision = lab.decide(holder("old", ready_since=NOW), waiter("wide", 2, since=1), *late, now=NOW + 1)
    assert lab.nodes_by_holder == {"old": ["a"], "late": ["b"]}
    assert [(each.member, each.reserved) for each in lab.state.waiters] == [
        ("wide", ("a",)),
        ("later", ("b",)),
    ]
    assert decision.wait_reasons["later"].message == "waiting for late to load and serve its requests"


def test_priority_goes_before_age_and_a_place_outlasts_its_first_request():
    lab, old = Lab(a=1), holder("old", ready_since=NOW)
    lab.decide(old, waiter("x", since=1), waiter("y", since=2))
    lab.decide(old, waiter("x", since=3), waiter("y", since=2), waiter("z", priority=1))
    assert [each.member for each in lab.state.waiters] == ["z", "x", "y"]


@pytest.mark.parametrize(
    ("node", "others", "cause"),
    [
        (Node("a", 2), [holder("old", pinned=True)], "pinned members hold devices (old)"),
        (Node("a", 2), [holder("old", priority=1)], "members of higher priority hold devices (old)"),
        (Node("a", 2, foreign_devices=1), [], "pods outside the pool hold devices (a)"),
    ],
)
def test_a_blocked_waiter_says_why_and_lets_others_pass(node, others, cause):
    lab = Lab()
    lab.nodes = [node]
    wait = lab.decide(*others, waiter("wide", 2, since=1), waiter("small")).wait_reasons["wide"]
    assert (wait.message, wait.never_fits) == (f"waiting for 2 devices: {cause}", False)
    assert "small" in lab.nodes_by_holder


@pytest.mark.parametrize(
    ("rules", "asker", "why"),
    [
        (Rules(), waiter("m", 3), "the largest node that it can use has 2"),
        (Rules(), member("m", 2, nodes="b"), "the largest node that it can use has 1"),
        (Rules(), waiter("m", nodes="c"), "rule out every node"),
        (Rules(capacity=1), waiter("m", 2), "the pool's capacity is 1"),
    ],
)
def test_what_never_fits_is_told_at_once(rules, asker, why):
    decision = Lab(rules, a=2, b=1).decide(holder("old"), asker)
    assert decision.wait_reasons["m"].never_fits
    assert why in decision.wait_reasons["m"].message
    assert decision.preemptions == ()


def test_a_replaced_pod_keeps_its_grant_and_moves_off_a_closed_node():
    lab = Lab(a=1, b=1)
    lab.decide(holder("m"))
    replaced = waiter("m", pods=(running("m-0", is_terminating=True), gated("m-1")))
    assert lab.decide(replaced, waiter("rival", nodes="a")).releases == ()
    assert lab.nodes_by_holder == {"m": ["a"]}
    lab.nodes[0] = Node("a", 1, is_open=False)
    decision = lab.decide(replaced, waiter("rival", nodes="a"))
    assert decision.releases == (Release("m", "m-1", "b"),)
    assert "cordoned or not ready (a)" in decision.wait_reasons["rival"].message


def test_a_pod_that_is_not_bound_backs_off_keeps_its_place_and_tries_another_node():
    lab = Lab(a=1, b=2)
    lab.decide(waiter("m", since=5, pods=(gated("p"),)))
    stuck = waiter("m", since=9, pods=(unbound("p", "a"),))
    assert lab.decide(stuck).recheck_at == NOW + 30
    decision = lab.decide(stuck, now=NOW + 30)
    assert (lab.nodes_by_holder, decision.pods_to_stop, lab.state.waiters[0].since) == (
        {},
        (PodToStop("m", "p"),),
        5,
    )
    assert "not scheduled on a" in decision.wait_reasons["m"].message
    lab.decide(waiter("m"), now=NOW + 35)
    assert lab.nodes_by_holder == {"m": ["b"]}


def test_a_member_that_cannot_be_scheduled_evicts_ever_more_rarely():
    lab, turns = Lab(a=1), []
    for now in range(NOW, NOW + 2 * 3600, 40):
        if lab.victims(holder("old"), waiter("bad"), now=now):
            turns.append(now - NOW)
            for later, pod in ((0, gated("p")), (0, unbound("p", "a")), (30, unbound("p", "a"))):
                lab.decide(waiter("bad", pods=(pod,)), now=now + later)
    assert turns == [0, 360, 1000, 2240, 4680]
    assert lab.victims(holder("old"), waiter("bad", revision="mended"), now=now) == ["old"]


def test_an_operator_that_was_away_does_not_expire_a_pod_it_never_released():
    lab, new = Lab(a=1), waiter("m", pods=(gated("p"),))
    assert lab.decide(new).releases == lab.decide(new, now=NOW + 300).releases == (Release("m", "p", "a"),)


def test_an_elastic_pool_counts_and_waits_long_for_a_node():
    lab = Lab(Rules(capacity=1, elastic=True))
    assert lab.decide(waiter("m", nodes="", pods=(gated("p"),))).releases == (Release("m", "p", ANYWHERE),)
    pending = waiter("m", pods=(unbound("p", ANYWHERE),))
    assert lab.decide(pending).recheck_at == NOW + 1200
    assert lab.victims(member("m", pods=(running("p", "new-node"),)), waiter("next")) == ["m"]


@pytest.mark.parametrize("shrink", [{"rules": Rules(capacity=2)}, {"nodes": [Node("a", 2)]}])
def test_a_smaller_pool_sheds_the_least_used_and_never_the_pinned(shrink):
    lab = Lab(a=3)
    members = holder("pinned", pinned=True), holder("x", last_used=9), holder("y", last_used=5)
    lab.decide(*members)
    vars(lab).update(shrink)
    assert [(each.victim, each.preemptor) for each in lab.decide(*members).preemptions] == [("y", None)]


def test_a_pinned_replica_that_cannot_start_under_a_lowered_cap_gives_way():
    lab = Lab(a=2)
    lab.decide(holder("pinned", 2, pinned=True))
    lab.rules = Rules(capacity=1)
    decision = lab.decide(member("pinned", 2, pinned=True, pods=(gated("p", 2),)), waiter("new"))
    assert (lab.nodes_by_holder, decision.wait_reasons["pinned"].never_fits) == ({"new": ["a"]}, True)


def test_joining_pods_stay_where_they_are_if_the_cap_allows():
    lab = Lab(Rules(capacity=1), a=2)
    decision = lab.decide(holder("x", is_joining=True), holder("y", is_joining=True))
    assert (lab.nodes_by_holder, decision.pods_to_stop) == ({"x": ["a"]}, (PodToStop("y", "y-0"),))


def test_a_member_of_unknown_shape_keeps_what_it_has():
    lab = Lab(a=2)
    lab.decide(holder("m"))
    lab.decide(replace(holder("m"), pod_requests=(), wanted=2))
    assert lab.nodes_by_holder == {"m": ["a"]}


def test_a_replica_of_several_pods_starts_whole_or_not_at_all():
    pod_requests = (
        PodRequest("head", 0, EVERY_NODE),
        PodRequest("wide", 2, EVERY_NODE),
        PodRequest("narrow", 1, EVERY_NODE),
    )
    pods = tuple(MemberPod(request.kind, request.kind, request.devices) for request in pod_requests)
    lab, group = Lab(a=1, b=2), Member("group", pod_requests, 1, NOW, pods=pods)
    decision = lab.decide(holder("old"), group)
    assert ([each.victim for each in decision.preemptions], decision.releases) == (["old"], ())
    assert {each.pod: each.node for each in lab.decide(group).releases} == {
        "head": "",
        "wide": "b",
        "narrow": "a",
    }


@pytest.mark.parametrize(("workers", "fits"), [(60, True), (61, False)])
def test_many_like_pods_need_no_long_search(workers, fits):
    lab = Lab(**{f"n{number}": 3 for number in range(60)})
    pod_requests = (PodRequest("worker", 2, frozenset(node.name for node in lab.nodes)),) * workers
    decision = lab.decide(Member("group", pod_requests, 1, NOW))
    assert bool(lab.nodes_by_holder) == fits
    assert fits or decision.wait_reasons["group"].never_fits
