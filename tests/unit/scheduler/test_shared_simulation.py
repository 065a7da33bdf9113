"""The promises of shares, standby and quotas hold in random histories, and the checks catch faults."""

from collections import Counter
from dataclasses import replace
from math import inf

import pytest

from roundhouse.scheduler import admission, preemption, quotas
from roundhouse.scheduler.placement import choose
from roundhouse.scheduler.places import Places
from roundhouse.scheduler.reporting import status
from roundhouse.scheduler.sharing import standby, stop_causes
from roundhouse.scheduler.sharing.device_use import DeviceUse
from roundhouse.scheduler.snapshot import PoolSnapshot
from tests.support.scheduler.history import BrokenPromiseError
from tests.support.scheduler.shared_history import KINDS, SharedHistory

_COMMON = ("starts", "suspends", "resumes", "evictions", "restarts", "shared devices", "StandbyEnded")
_RARE = ("StandbyFailed", "PlaceholderLost", "guarantees called on", "yields", "host memory full")


def run(seeds):
    return sum((SharedHistory(seed).run().tally for seed in seeds), Counter())


def test_promises_hold_in_random_histories():
    tally = run(range(12))
    assert min(tally[each] for each in _COMMON) > 5


@pytest.mark.slow
@pytest.mark.parametrize("first", [12, 312])
def test_promises_hold_in_hundreds_more(first):
    tally = run(range(first, first + 300))
    assert min(tally[each] for each in _COMMON) > 300
    assert min(tally[each] for each in _RARE) > 5


def forget_remainders(patch):
    patch.setattr(standby, "_enforce_device_memory", lambda snapshot: None)
    patch.setattr(DeviceUse, "has_memory", lambda self, seat, memory: True)


def forget_what_woken_engines_keep(patch):
    pod_in = PoolSnapshot.pod_in

    def forgetful(self, member, seat):
        pod = pod_in(self, member, seat)
        return replace(pod, keeps_host_memory=False) if pod and pod.keeps_host_memory else pod

    patch.setattr(PoolSnapshot, "pod_in", forgetful)


def take_no_turns(patch):
    patch.setattr(DeviceUse, "busy_with", lambda self, seat: None)


def trust_any_placeholder(patch):
    patch.setattr(Places, "is_ready", lambda self, place: place in self.slots)
    patch.setattr(stop_causes, "_has_its_placeholders", lambda *given: True)


def move_to_any_free_device(patch):
    patch.setattr(choose._Search, "_devices_beyond_capacity", lambda self, room: 0)


def ignore_limits(patch):
    patch.setattr(quotas, "limit", lambda snapshot, namespace: inf)


def give_nothing_back(patch):
    patch.setattr(quotas, "is_within_guarantee", lambda snapshot, member: False)


def protect_no_guarantee(patch):
    patch.setattr(preemption, "guaranteed", lambda snapshot, ranked: set())


def reserve_nothing(patch):
    patch.setattr(admission.Reservations, "reserve", lambda *given: None)


def store_no_slots(patch):
    fields = status._seat_fields
    patch.setattr(status, "_seat_fields", lambda seat: fields(seat) | {"slots": None})


@pytest.mark.parametrize(
    ("fault", "kind", "promise"),
    [
        (forget_remainders, "equals", "overcommit"),
        (forget_what_woken_engines_keep, "equals", "host memory"),
        (take_no_turns, "equals", "one at a time"),
        (trust_any_placeholder, "equals", "placeholder"),
        (move_to_any_free_device, "equals", "needless cold start"),
        (ignore_limits, "equals", "limit"),
        (reserve_nothing, "equals", "starvation"),
        (give_nothing_back, "teams", "guarantee"),
        (protect_no_guarantee, "teams", "guarantee"),
        (store_no_slots, "storm", "restart"),
    ],
)
@pytest.mark.slow
def test_a_faulty_scheduler_is_caught(monkeypatch, fault, kind, promise):
    fault(monkeypatch)
    broken = set()
    for seed in range(KINDS.index(kind), 900, len(KINDS)):
        try:
            SharedHistory(seed).run()
        except BrokenPromiseError as error:
            broken.add(str(error).partition(":")[0])
        if promise in broken:
            break
    assert promise in broken
