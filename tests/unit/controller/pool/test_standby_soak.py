"""Random requests and faults in a pool with sharing. No request is lost, and no device is overbooked."""

import random

import pytest

from tests.support.controller.shared_pool import finish, member, shared_pool, slow

SHARES = [None, None, "50Gi", "30Gi", "20Gi"]


def kill_operator(cluster, chance, members):
    cluster.operator.kill()
    cluster.start_operator()


def restart_operator(cluster, chance, members):
    cluster.restart_operator()


def delete_placeholder(cluster, chance, members):
    if placeholders := cluster.runtime.placeholders:
        cluster.server.delete(chance.choice(placeholders))


def crash_on_standby(cluster, chance, members):
    if suspended := [each for each in members if each.engine_states == ["suspended"] and len(each.pods) == 1]:
        model = chance.choice(suspended)
        model.crash(model.heads[0])


def break_engine(cluster, chance, members):
    cluster.engines.failing = {(chance.choice(members).name, chance.choice(["/sleep", "/wake_up"]))}


def refuse_writes(cluster, chance, members):
    verb, kind = chance.choice([("patch", "Pod"), ("delete", "Pod"), ("apply", "AcceleratorPool")])
    cluster.server.refuse(verb, kind, 500, times=3)


def edit_member(cluster, chance, members):
    chance.choice(members).edit(options={"maxModelLen": chance.randrange(512, 1024)})


FAULTS = [
    *(kill_operator, restart_operator, delete_placeholder, crash_on_standby),
    *(break_engine, refuse_writes, edit_member),
]


@pytest.mark.parametrize(("seed", "rounds"), [(0, 6), *(slow(seed, 30) for seed in range(1, 9))])
def test_random_requests_and_faults(cluster, seed, rounds):
    chance = random.Random(seed)
    standby_memory = chance.choice(["200Gi", "1Ti"])
    pool = shared_pool(cluster, chance.choice([1, 2]), {"standbyMemory": standby_memory})
    gateways = [cluster.gateway, cluster.add_gateway()]
    members = [member(cluster, f"m{index}", share) for index, share in enumerate(SHARES)]
    cluster.engines.suspend_seconds = cluster.engines.resume_seconds = chance.choice([0.01, 0.5])
    cluster.operator.client.watch_lag_seconds = chance.choice([0.001, 0.1])
    requests = []
    for _ in range(rounds):
        requests.append(chance.choice(members).request(chance.choice([0.01, 1, 3]), chance.choice(gateways)))
        cluster.wait(chance.choice([0.004, 0.03, 0.3, 3]))
        if chance.random() < 0.2:
            chance.choice(FAULTS)(cluster, chance, members)
    finish(cluster, *requests)
    cluster.settle()
    assert {state for each in members for state in each.engine_states} <= {"awake", "suspended"}
    assert (pool.waiters, pool.event_messages("DevicesTaken")) == ([], [])
