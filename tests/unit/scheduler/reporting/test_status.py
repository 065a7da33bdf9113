from dataclasses import replace

import pytest

from roundhouse.api.crd import structural_schema
from roundhouse.api.pool_status import PoolStatus
from roundhouse.scheduler.inputs import Node, Rules
from roundhouse.scheduler.reporting.status import granted_replicas, read_state
from roundhouse.scheduler.state import Backoff, Holder, Leaver, PoolState, Seat, Waiter
from tests.support.scheduler.inputs import NOW, Lab, holder, member, running, waiter


def conditions(written):
    return {each["type"]: (each["status"], each["reason"]) for each in written["conditions"]}


def test_a_status_shows_holders_and_waiters_and_does_not_tick():
    lab = Lab(a=3)
    scaled = member("x@one", wanted=2, pinned=True, pods=(running("p"), running("q")))
    members = scaled, holder("old@one"), waiter("y@one"), waiter("y@two")
    lab.decide(*members)
    written = lab.status()
    shown = [written[key] for key in ("capacity", "used", "holding", "waiting")]
    assert shown == [3, 3, "x x2", "y@one, y@two"]
    assert [each["state"] for each in written["holders"]] == ["Ready", "Ready", "Waiting"]
    assert conditions(written) == {"Ready": ("True", "Serving"), "Degraded": ("False", "Healthy")}
    assert [granted_replicas(written, name) for name in ("x@one", "y@one", "old@one")] == [2, 1, 0]
    lab.decide(*members, now=NOW + 99)
    assert lab.status(written, now=NOW + 99) == written


def test_the_stored_format_stays_readable():
    time = "1970-01-01T00:00:01.500Z"
    seat = {"kind": "head", "devices": 1, "node": "a", "pod": "p"}
    held = {"devices": 1, "state": "Ready", "seats": [seat], "queuedAt": time, "readyAt": time}
    written = {
        "holders": [{"endpoint": "x", "fromALaterRelease": 1} | held],
        "leaving": [{"endpoint": "y"} | seat],
        "waiters": [{"endpoint": "z", "devices": 1, "since": time, "reserved": ["a"]}],
        "backoffs": [{"endpoint": "z", "failures": 2, "nodes": ["b"], "retryAt": time, "evictAt": time}],
        "cursor": "y",
    }
    assert read_state(written) == PoolState(
        (Holder("x", (Seat("head", 1, "a", "p"),), 1.5, None, 1.5),),
        (Leaver("y", Seat("head", 1, "a", "p")),),
        (Waiter("z", 1.5, ("a",)),),
        (Backoff("z", "", 2, ("b",), 1.5, 1.5),),
        "y",
    )


@pytest.mark.parametrize(
    "written",
    [
        {},
        {"holders": 3},
        {"holders": [None]},
        {"waiters": [{"endpoint": "x", "devices": 1, "since": "soon"}]},
    ],
)
def test_an_unreadable_status_is_an_empty_state(written):
    assert (read_state(written), granted_replicas(written, "x")) == (PoolState(), 0)


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ([], "device plugin"),
        ([Node("a", 1, is_open=False)], "cordoned"),
        ([Node("a", 1, 1)], "outside the pool"),
    ],
)
def test_a_pool_without_devices_says_why(nodes, why):
    lab = Lab()
    lab.nodes = nodes
    lab.decide()
    written = lab.status()
    assert conditions(written) == {"Ready": ("False", "NoDevices"), "Degraded": ("True", "NoDevices")}
    assert why in written["conditions"][0]["message"]
    assert (written["capacity"], written["used"]) == (0, 0)
    assert lab.status(problem="no such profile")["conditions"][0]["message"] == "no such profile"


def test_a_queue_longer_than_a_wake_timeout_is_a_slow_cycle_at_once():
    lab = Lab(Rules(min_residency=250), a=1)
    members = [holder("old", ready_since=NOW), waiter("x"), waiter("y"), waiter("z")]
    lab.decide(*members[:-1])
    assert conditions(lab.status())["Degraded"] == ("False", "Healthy")
    lab.decide(*members)
    assert conditions(lab.status())["Degraded"] == ("True", "SlowCycle")
    assert "wakeTimeout of z (10m)" in lab.status()["conditions"][1]["message"]


@pytest.mark.parametrize("pinned", [True, False], ids=["in the queue", "behind a drain"])
def test_a_waiter_that_outwaits_its_timeout_is_a_slow_cycle(pinned):
    lab, members = Lab(a=1), (replace(holder("old"), pinned=pinned), waiter("x"))
    assert lab.decide(*members).recheck_at == NOW + 600
    lab.decide(*members, now=NOW + 600)
    assert conditions(lab.status(now=NOW + 600))["Degraded"] == ("True", "SlowCycle")


def swap_back_and_forth(lab, times):
    """Let x and y displace each other, a minute apart. Returns the time of the last swap."""
    names = ["x", "y"]
    for number in range(times):
        now = NOW + 60 * number
        lab.decide(holder(names[0]), now=now)
        assert lab.victims(holder(names[0]), waiter(names[1], since=now), now=now) == [names[0]]
        names.reverse()
    return now


def test_members_that_keep_displacing_each_other_are_named_until_it_stops():
    calm = Lab(a=1)
    assert calm.degraded(now=swap_back_and_forth(calm, 4))[0] == "Healthy"

    lab = Lab(a=1)
    reason, message = lab.degraded(now=swap_back_and_forth(lab, 5))
    assert reason == "Thrashing"
    assert message.startswith(
        "x, y keep displacing each other, and requests wait for cold starts; add devices"
    )
    assert "set sharing" in message
    assert lab.decide(holder("y"), now=NOW + 300).recheck_at == NOW + 900
    assert lab.degraded(now=NOW + 900)[0] == "Healthy"


def test_a_pool_thrashes_when_its_stored_swaps_are_spread_over_many_members():
    lab = Lab(a=1)
    names = [f"m{number}" for number in range(30)]
    for number in range(3 * len(names)):
        old, new, now = names[number % 30 - 1], names[number % 30], NOW + number
        lab.decide(holder(old), now=now)
        lab.decide(holder(old), waiter(new, since=now), now=now)
    assert len(lab.state.swaps) == 50
    assert lab.degraded(now=now)[0] == "Thrashing"


def test_a_pool_that_cannot_have_sharing_is_not_told_to_set_it():
    lab = Lab(Rules(capacity=1, elastic=True))
    reason, message = lab.degraded(now=swap_back_and_forth(lab, 5))
    assert reason == "Thrashing"
    assert "sharing" not in message


def test_the_status_keeps_only_the_latest_swaps():
    lab = Lab(a=1)
    swaps = lab.status(now=swap_back_and_forth(lab, 60))["swaps"]
    assert len(swaps) == 50
    assert swaps[-1] == {
        "at": "1970-01-01T03:45:40.000Z",
        "endpoint": "x",
        "displaced": ["y"],
        "wake": "Cold",
    }


@pytest.mark.parametrize(
    ("capacity", "reason"), [(None, "DevicesTaken"), (2, "DevicesTaken"), (1, "Healthy")]
)
def test_outside_pods_degrade_a_pool_only_if_it_has_less_than_its_capacity(capacity, reason):
    lab = Lab(Rules(capacity=capacity))
    lab.nodes = [Node("a", 2, foreign_devices=1)]
    lab.decide()
    assert lab.degraded()[0] == reason
    assert ("pods outside the pool hold 1 device on a, which leaves it 1" in lab.degraded()[1]) == (
        reason == "DevicesTaken"
    )


def test_degraded_tells_of_every_problem():
    lab = Lab()
    lab.nodes = [Node("a", 2, foreign_devices=1)]
    reason, message = lab.degraded(now=swap_back_and_forth(lab, 5))
    assert reason == "Thrashing"
    assert ". Also, pods outside the pool hold 1 device" in message


def test_every_field_is_described():
    def undescribed(schema):
        for name, field in schema.get("properties", {}).items():
            yield from () if "description" in field else (name,)
            yield from undescribed(field.get("items", field))

    assert list(undescribed(structural_schema(PoolStatus))) == []
