"""What doctor says of a pool, and of a member's evictions."""

from roundhouse.api.names import FullName
from roundhouse.api.objects import KubeEvent
from roundhouse.api.quantities import GIB
from roundhouse.api.timestamps import format_timestamp
from roundhouse.cli.commands.doctor.judge.pools import judge_evictions, judge_pool

NOW = 1_800_000_000


def pool(degraded="False", reason="Healthy", **status):
    condition = {"type": "Degraded", "status": degraded, "reason": reason, "message": "why"}
    return {"metadata": {"name": "lab"}, "status": {"conditions": [condition]} | status}


def judged(*reasons_and_ages, **spec):
    events = [
        KubeEvent(reason, f"{age} s ago", format_timestamp(NOW - age), 1) for reason, age in reasons_and_ages
    ]
    return judge_evictions(FullName("chat", "team"), spec, events, NOW)


def test_a_healthy_pool_says_how_full_it_is():
    assert judge_pool(pool(capacity=2, used=1)).message == "lab: 1 of 2 devices in use"
    devices = [{"memory": 80 * GIB, "used": 30 * GIB}, {"memory": 80 * GIB}]
    finding = judge_pool(pool(capacity=2, used=2, devices=devices, standby=[{}], waiters=[{}, {}]))
    assert (finding.state, finding.message) == (
        "ok",
        "lab: 2 of 2 devices in use, 30Gi of their 160Gi given out, 1 member on standby, 2 members waiting",
    )


def test_a_pool_that_thrashes_or_has_no_status_is_a_warning():
    thrashing, unseen = judge_pool(pool("True", "Thrashing")), judge_pool({"metadata": {"name": "lab"}})
    assert (thrashing.state, thrashing.message) == ("warning", "lab: Thrashing: why")
    assert (unseen.state, "no status" in unseen.message) == ("warning", True)


def test_evictions_of_the_last_hour_are_counted_and_frequent_ones_are_a_warning():
    (none,) = judged(("Evicted", 4000), ("Serving", 5))
    assert (none.state, none.message) == ("ok", "chat@team was not evicted in the last hour")
    (few,) = judged(("Evicted", 10), ("Evicted", 20))
    assert (few.state, few.message) == (
        "ok",
        "chat@team was evicted 2 times in the last hour; last: 10 s ago",
    )

    often = [("Evicted", age) for age in (10, 20, 30)]
    (whole,), (shared,) = judged(*often), judged(*often, accelerator={"memory": "4Gi"})
    assert (whole.state, whole.data) == ("warning", {"evictions": 3})
    assert "accelerator.memory" in whole.advice[0]
    assert shared.advice == whole.advice[1:]


def test_each_kind_of_lost_pod_is_a_warning():
    _, *losses = judged(("PlaceholderLost", 5), ("StandbyFailed", 9))
    assert [(each.state, each.message) for each in losses] == [
        ("warning", "chat@team lost its pod to a failed standby 1 time in the last hour; last: 9 s ago"),
        ("warning", "chat@team lost its device's placeholder 1 time in the last hour; last: 5 s ago"),
    ]
