"""Decides which placeholders and check pods to create, record and stop. Nothing here does I/O."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from roundhouse.api.objects import Pod
from roundhouse.controller.placeholders import checks
from roundhouse.controller.placeholders.observed import ObservedNode, Placeholder, PoolPods
from roundhouse.controller.placeholders.problems import why_unusable
from roundhouse.scheduler.inputs import SlotState
from roundhouse.scheduler.nodes import devices_held, usable_nodes
from roundhouse.workloads.placeholders.pods import PoolPodInputs

MAX_CHECKS_AT_ONCE = 8
_POLL_SECONDS = 2


@dataclass
class Plan:
    """The changes to one pool's placeholders and check pods."""

    placeholders_to_create: list[tuple[ObservedNode, int]] = field(default_factory=list)
    """Each as its node and its slot number."""
    checks_to_start: list[tuple[ObservedNode, Placeholder]] = field(default_factory=list)
    """Each as its node and the placeholder whose device the check pod gets."""
    to_read: list[Placeholder] = field(default_factory=list)
    """The placeholders that run, and have not reported their device yet."""
    to_record: list[Placeholder] = field(default_factory=list)
    """The placeholders to annotate with the device that they reported. Members can then use that device."""
    to_stop: list[Placeholder] = field(default_factory=list)
    """The placeholders to delete although members use them. Each runs until its members have exited."""
    to_remove: list[Placeholder] = field(default_factory=list)
    """The placeholders that go at once, because no member uses them."""
    check_pods_to_delete: list[Pod] = field(default_factory=list)
    recheck_at: float | None = None
    """When to plan again if no pod changes."""

    def recheck_by(self, timestamp: float) -> None:
        self.recheck_at = min(timestamp, self.recheck_at or timestamp)


def plan_removal(plan: Plan, placeholders: Iterable[Placeholder], now: float) -> None:
    """Add those of the placeholders that no member uses to the plan's removals. The others go later."""
    for placeholder in placeholders:
        if not placeholder.is_in_use:
            plan.to_remove.append(placeholder)
            plan.recheck_by(now + _POLL_SECONDS)  # in case its release fails


def plan_release(found: PoolPods, now: float) -> Plan:
    """Return the changes that remove all pods of a pool that is gone, or that shares no devices."""
    plan = Plan(check_pods_to_delete=list(found.check_pods))
    plan_removal(plan, found.placeholders, now)
    if found.placeholders:
        plan.recheck_by(now + _POLL_SECONDS)  # a member's exit does not queue a pool that is gone
    return plan


def plan_release_of_lost(found: PoolPods, now: float) -> Plan:
    """Return the changes that let the placeholders go which are already terminating or have ended."""
    plan = Plan()
    plan_removal(plan, (each for each in found.placeholders if each.state is SlotState.LOST), now)
    return plan


def plan_nodes(
    inputs: PoolPodInputs,
    nodes: Sequence[ObservedNode],
    slots: Collection[tuple[str, int]],
    member_nodes: Collection[str],
    now: float,
) -> Plan:
    """Return the changes that hold the wanted `slots` and check the nodes that are due.

    A slot is a node's name and a number. `member_nodes` are the nodes that some member may use.
    """
    plan = Plan()
    to_check = _nodes_to_check(inputs, nodes, member_nodes, now)
    for observed in nodes:
        wanted = _wanted_slots(observed, {number for node, number in slots if node == observed.node.name})
        check_pod = None
        if observed.node.name in to_check:
            wanted.add(_slot_for_check(observed))
            check_pod = checks.current_check_pod(inputs, observed)
            if observed.ready and not observed.check_pods:
                plan.checks_to_start.append((observed, observed.by_slot[_slot_for_check(observed)]))
            plan.recheck_by(now + _POLL_SECONDS)
        plan.check_pods_to_delete += [
            pod for pod in observed.check_pods if pod is not check_pod and not pod.is_terminating
        ]
        _plan_placeholders(plan, inputs, observed, wanted, now)

        check = observed.node.check
        if check and (check.problem or check.placeholder_problem) and checks.retry_time(check) > now:
            plan.recheck_by(checks.retry_time(check))
    return plan


def _nodes_to_check(
    inputs: PoolPodInputs, nodes: Sequence[ObservedNode], member_nodes: Collection[str], now: float
) -> set[str]:
    """Return the names of the few nodes that are being checked, or whose check begins now.

    A check needs a device that is held or free, so it evicts nobody. It leaves a node alone if its taints
    or labels keep out both the profile's pods and all members.
    """
    profile_pod = {"tolerations": inputs.hardware.tolerations, "nodeSelector": inputs.hardware.node_selector}

    def can_be_checked(observed: ObservedNode) -> bool:
        """Return whether the node takes the check's pods, and has a device for them."""
        node = observed.node
        is_allowed = node.name in member_nodes or bool(usable_nodes(profile_pod, [observed.raw], volumes=()))
        has_device = (
            any(each.pod.node_name for each in (*observed.ready, *observed.starting))
            or observed.unclaimed_devices + len(observed.starting) > 0
        )
        return node.is_open and is_allowed and has_device

    def urgency(observed: ObservedNode) -> tuple[bool, bool, float]:
        """Put checks that are under way first, then the nodes that members may use, then the longest due."""
        check = observed.node.check
        is_under_way = bool(observed.check_pods or (observed.by_slot and (check is None or check.problem)))
        return not is_under_way, observed.node.name not in member_nodes, check.checked_at if check else 0

    due = [each for each in nodes if checks.is_due(inputs, each, now) and can_be_checked(each)]
    return {each.node.name for each in sorted(due, key=urgency)[:MAX_CHECKS_AT_ONCE]}


def _slot_for_check(observed: ObservedNode) -> int:
    """Return the slot whose device a check uses: one that has a placeholder, or else the lowest free one."""
    if placeholders := observed.ready or observed.starting:
        return min(placeholder.slot for placeholder in placeholders)
    return min(set(range(len(observed.by_slot) + 1)) - observed.by_slot.keys())


def _wanted_slots(observed: ObservedNode, asked_for: set[int]) -> set[int]:
    """Return the slots in `asked_for` that may have a placeholder, given the result of the node's check."""
    check = observed.node.check
    if check is None or check.problem:
        return set()
    if check.placeholder_problem:
        return asked_for & {placeholder.slot for placeholder in observed.ready}
    return asked_for


def _plan_placeholders(
    plan: Plan, inputs: PoolPodInputs, observed: ObservedNode, wanted: set[int], now: float
) -> None:
    """Plan a ready placeholder for each `wanted` slot of the node, and the removal of the others."""
    by_slot = observed.by_slot
    missing = sorted(wanted - by_slot.keys()) if observed.node.is_open else []
    plan.placeholders_to_create += [
        (observed, slot) for slot in missing[: max(observed.unclaimed_devices, 0)]
    ]

    # An unwanted placeholder is kept until the new ones have their devices. Otherwise the device plugin may
    # give its device to a new placeholder, although the pool is leaving that device because of a fault.
    is_growing = bool(missing) or any(each.slot in wanted for each in observed.starting)
    keeps_spares = is_growing and len(missing) <= observed.unclaimed_devices

    for placeholder in observed.placeholders:
        pod = placeholder.pod
        is_outdated = pod.is_live and not devices_held(pod.raw, inputs.hardware.resource or "")
        is_wanted = placeholder.slot in wanted or (keeps_spares and placeholder.is_ready)
        is_surplus = placeholder.state is SlotState.LOST or by_slot.get(placeholder.slot) is not placeholder
        if is_outdated and placeholder.is_in_use:
            plan.to_stop.append(placeholder)  # the pool's accelerator type has changed
        elif is_outdated or not is_wanted or is_surplus:
            plan_removal(plan, [placeholder], now)
        elif placeholder.is_starting:
            _plan_start(plan, inputs, observed, placeholder, now)


def _plan_start(
    plan: Plan, inputs: PoolPodInputs, observed: ObservedNode, placeholder: Placeholder, now: float
) -> None:
    """Add the next step of a starting placeholder to the plan: to ask for its device, or to record that."""
    plan.recheck_by(now + _POLL_SECONDS)  # for the deadlines of its start
    reading = placeholder.reading
    if reading is None:
        if placeholder.pod.phase == "Running" and placeholder.pod.ip and not placeholder.reading_problem:
            plan.to_read.append(placeholder)
        return
    # Pods that lost this device with an earlier placeholder must be gone before the device is offered again.
    is_vacant = reading.uuid not in observed.bound_uuids
    # With time-slicing, two placeholders may report one device at once. The second fails in the next plan.
    is_first = not any(other.reading and other.reading.uuid == reading.uuid for other in plan.to_record)
    if is_vacant and is_first and not why_unusable(inputs, observed, placeholder, now):
        plan.to_record.append(placeholder)
