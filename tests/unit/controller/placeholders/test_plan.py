"""The decisions about placeholders that the in-memory cluster does not readily reach."""

import random
from dataclasses import replace

from roundhouse.api.config import ClusterConfig
from roundhouse.api.names import API_VERSION, DEVICE_IDS_ANNOTATION, DEVICE_MEMORY_ANNOTATION, POOL_KIND
from roundhouse.api.objects import Pod
from roundhouse.api.pool import Pool
from roundhouse.api.quantities import GIB, MIB
from roundhouse.api.timestamps import format_timestamp
from roundhouse.controller.placeholders import checks
from roundhouse.controller.placeholders.observed import ObservedNode, Placeholder, PoolPods
from roundhouse.controller.placeholders.plan import plan_nodes
from roundhouse.controller.placeholders.readings import Reading
from roundhouse.scheduler.inputs import Node, NodeCheck, SlotState
from roundhouse.workloads.placeholders.pods import PoolPodInputs, placeholder_pod
from roundhouse.workloads.pod.accelerators import hardware_named

NOW = 1_800_000_000
POOL = Pool.model_validate(
    {
        "apiVersion": API_VERSION,
        "kind": POOL_KIND,
        "metadata": {"name": "lab", "uid": "pool"},
        "spec": {"accelerator": {"type": "nvidia"}, "namespaces": ["*"], "sharing": {}},
    }
)
INPUTS = PoolPodInputs(POOL, hardware_named("nvidia", ClusterConfig()), ClusterConfig(), "home")


def placeholder(slot, uuid=None, *, name=None, memory=80 * GIB, phase="Running", is_stopping=False, **fields):
    name = name or f"slot-{slot}"
    raw = placeholder_pod(INPUTS, name, "a", slot, (), "token") | {"status": {"phase": phase, "podIP": "::1"}}
    raw["metadata"] |= {"uid": name, "creationTimestamp": format_timestamp(NOW)}
    if uuid:
        raw["metadata"]["annotations"] |= {DEVICE_IDS_ANNOTATION: uuid, DEVICE_MEMORY_ANNOTATION: str(memory)}
    if is_stopping:
        raw["metadata"]["deletionTimestamp"] = format_timestamp(NOW)
    return Placeholder(Pod.parse(raw), **fields)


def passed_node(*placeholders, devices=4, is_open=True, **fields):
    raw = {"metadata": {"name": "a", "uid": "first"}}
    observed = ObservedNode(Node("a", devices, is_open=is_open), raw, placeholders, **fields)
    check = NodeCheck(80 * GIB, fingerprint=checks.fingerprint(INPUTS, observed))
    return replace(observed, node=replace(observed.node, check=check))


def plan_for(observed, *slots, inputs=INPUTS):
    return plan_nodes(inputs, [observed], {("a", slot) for slot in slots}, {"a"}, NOW)


def slots_to_create(plan):
    return [slot for _, slot in plan.placeholders_to_create]


def test_a_steady_pool_needs_no_change_and_no_timer():
    plan = plan_for(passed_node(placeholder(0, "GPU-0", is_in_use=True)), 0)
    assert not any(vars(plan).values())


def test_a_device_that_is_left_for_another_is_kept_until_the_other_is_held():
    left = placeholder(0, "GPU-faulty")
    plan = plan_for(passed_node(left), 1)
    assert (slots_to_create(plan), plan.to_remove) == ([1], [])
    assert plan_for(passed_node(left, placeholder(1)), 1).to_remove == []
    assert plan_for(passed_node(left, placeholder(1, "GPU-1")), 1).to_remove == [left]


def test_on_a_full_node_the_unneeded_placeholder_makes_room_first():
    left = placeholder(0, "GPU-0")
    plan = plan_for(passed_node(left, devices=1), 1)
    assert (slots_to_create(plan), plan.to_remove) == ([], [left])


def test_a_closed_node_keeps_its_placeholders_and_gets_no_more():
    plan = plan_for(passed_node(placeholder(0, "GPU-0"), is_open=False), 0, 1)
    assert (slots_to_create(plan), plan.to_remove) == ([], [])


def test_of_two_placeholders_for_one_slot_the_one_with_a_device_stays():
    surplus = placeholder(0, name="a-twin")
    assert plan_for(passed_node(surplus, placeholder(0, "GPU-0")), 0).to_remove == [surplus]


def test_an_evicted_placeholder_is_lost_until_its_members_have_exited_and_is_then_replaced():
    evicted = placeholder(0, "GPU-0", phase="Failed", is_in_use=True)
    assert [slot.state for slot in passed_node(evicted).slots] == [SlotState.LOST]
    assert slots_to_create(plan_for(passed_node(evicted), 0)) == []

    vacated = replace(evicted, is_in_use=False)
    plan = plan_for(passed_node(vacated), 0)
    assert (passed_node(vacated).slots, slots_to_create(plan), plan.to_remove) == ((), [0], [vacated])


def test_placeholders_of_an_earlier_accelerator_type_are_stopped():
    used, unused = placeholder(0, "GPU-0", is_in_use=True), placeholder(1, "GPU-1")
    inputs = replace(INPUTS, hardware=replace(INPUTS.hardware, resource="example.com/gpu"))
    plan = plan_for(passed_node(used, unused), 0, 1, inputs=inputs)
    assert (plan.to_stop, plan.to_remove) == ([used], [unused])


def test_a_mig_device_is_never_offered():
    observed = passed_node(placeholder(0, reading=Reading("GPU-0", None, None, is_partitioned=True)))
    assert plan_for(observed, 0).to_record == []
    assert "MIG" in checks.next_check(INPUTS, observed, NOW).placeholder_problem


def test_a_node_that_is_replaced_under_its_name_is_checked_again():
    observed = passed_node()
    replaced = replace(observed, raw={"metadata": {"name": "a", "uid": "second"}})
    assert [checks.is_due(INPUTS, each, NOW) for each in (observed, replaced)] == [False, True]


def test_rounding_does_not_make_a_nodes_devices_smaller():
    observed = passed_node(placeholder(0, "GPU-0", memory=80 * GIB - MIB))
    assert checks.next_check(INPUTS, observed, NOW) == observed.node.check


def test_only_a_pod_on_its_node_that_has_not_ended_uses_a_placeholder():
    def is_in_use(node, phase):
        metadata = {"annotations": {DEVICE_IDS_ANNOTATION: "GPU-9,GPU-0"}}
        member = {"metadata": metadata, "spec": {"nodeName": node}, "status": {"phase": phase}}
        return PoolPods.parse([placeholder(0, "GPU-0").pod.raw], [member], {}).placeholders[0].is_in_use

    assert [is_in_use("a", "Pending"), is_in_use("a", "Failed"), is_in_use("b", "Running")] == [
        True,
        False,
        False,
    ]


def test_a_pool_does_not_adopt_the_placeholders_of_an_earlier_pool_of_its_name():
    found = PoolPods.parse([placeholder(0, "GPU-0").pod.raw], [], {})
    recreated = POOL.model_copy(update={"metadata": POOL.metadata.model_copy(update={"uid": "recreated"})})
    assert [len(found.on_node(pool, Node("a", 1), {}, None).slots) for pool in (POOL, recreated)] == [1, 0]


def test_no_plan_takes_a_device_from_a_member_offers_one_twice_or_asks_for_too_many():
    rng = random.Random(13)
    uuids = [f"GPU-{number}" for number in range(4)]
    for _ in range(300):
        bound = set(rng.sample(uuids, rng.randrange(3)))
        placeholders = []
        for index, recorded in enumerate(rng.sample([*uuids, None, None, None], rng.randrange(6))):
            state = {"phase": rng.choice(["Running"] * 3 + ["Failed"]), "is_stopping": rng.random() < 0.2}
            reading = None if recorded else Reading(rng.choice(uuids), GIB, GIB)
            fields = state | {"is_in_use": recorded in bound, "reading": reading}
            placeholders.append(placeholder(rng.randrange(4), recorded, name=str(index), **fields))
        observed = passed_node(*placeholders, bound_uuids=bound)
        plan = plan_for(observed, *rng.sample(range(4), rng.randrange(5)))

        assert not any(each.is_in_use for each in plan.to_remove)
        newly_offered = [each.reading.uuid for each in plan.to_record]
        offered = newly_offered + [each.uuid for each in observed.ready]
        assert len(set(offered)) == len(offered)
        assert bound.isdisjoint(newly_offered)
        assert len(plan.placeholders_to_create) <= max(observed.unclaimed_devices, 0)
