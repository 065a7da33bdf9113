"""Judges a pool by its status, and one of its members by the Events about its evictions."""

from collections.abc import Sequence

from roundhouse.api.names import FullName, Object
from roundhouse.api.objects import KubeEvent, KubeObject
from roundhouse.api.quantities import format_quantity
from roundhouse.api.status import Reason
from roundhouse.api.timestamps import parse_timestamp
from roundhouse.cli.client.endpoint import describe_condition
from roundhouse.cli.commands.doctor.findings import Check, Finding, FindingState, pluralize, warning

_HOUR_SECONDS = 3600  # also how long Kubernetes keeps Events by default
_FREQUENT_EVICTIONS = 3


def judge_pool(raw: Object) -> Finding:
    """Say how full a pool is, or else warn of its trouble, such as thrashing or a node that is left out."""
    pool = KubeObject.parse(raw)
    degraded = pool.condition("Degraded")
    if degraded.is_true:
        advice = f"kubectl describe acceleratorpool {pool.name}"
        return warning(Check.POOL, f"{pool.name}: {describe_condition(degraded)}", advice)
    if not pool.conditions:
        advice = "see that the operator runs, and that the chart's pools.enabled is true"
        return warning(Check.POOL, f"{pool.name} has no status: no operator has seen it", advice)
    return Finding(Check.POOL, FindingState.OK, f"{pool.name}: {_describe_use(raw['status'])}")


def _describe_use(status: Object) -> str:
    """Describe how much of a pool is in use, and how many of its members are on standby or wait."""
    parts = [f"{status.get('used', 0)} of {pluralize(status.get('capacity', 0), 'device')} in use"]
    if devices := status.get("devices"):
        used, memory = (sum(device.get(field, 0) for device in devices) for field in ("used", "memory"))
        parts.append(f"{format_quantity(used)} of their {format_quantity(memory)} given out")
    if standby := status.get("standby"):
        parts.append(f"{pluralize(len(standby), 'member')} on standby")
    if waiters := status.get("waiters"):
        parts.append(f"{pluralize(len(waiters), 'member')} waiting")
    return ", ".join(parts)


def judge_evictions(name: FullName, spec: Object, events: Sequence[KubeEvent], now: float) -> list[Finding]:
    """Report how often a member was evicted in the last hour, and warn of each kind of lost pod.

    `events` are the Events about the member, and `spec` is its spec. Frequent evictions are a warning.
    """
    recent = [each for each in events if each.last_timestamp and _age(each, now) <= _HOUR_SECONDS]
    recent.sort(key=lambda each: (each.last_timestamp, each.resource_version))
    evictions = [each for each in recent if each.reason == Reason.EVICTED]
    message = f"{name} was not evicted in the last hour"
    if evictions:
        message = f"{name} was evicted {_how_often(evictions)}"
    is_frequent = len(evictions) >= _FREQUENT_EVICTIONS
    state = FindingState.WARNING if is_frequent else FindingState.OK
    advice = _eviction_advice(spec) if is_frequent else []
    findings = [Finding(Check.POOL, state, message, advice, {"evictions": len(evictions)})]

    for reason, words in (
        (Reason.STANDBY_FAILED, "lost its pod to a failed standby"),
        (Reason.PLACEHOLDER_LOST, "lost its device's placeholder"),
    ):
        if losses := [each for each in recent if each.reason == reason]:
            findings.append(warning(Check.POOL, f"{name} {words} {_how_often(losses)}"))
    return findings


def _age(event: KubeEvent, now: float) -> float:
    return now - parse_timestamp(event.last_timestamp)


def _how_often(events: Sequence[KubeEvent]) -> str:
    """Count the Events of the last hour, and quote the last, as in "2 times in the last hour; last: ..."."""
    return f"{pluralize(len(events), 'time')} in the last hour; last: {events[-1].message}"


def _eviction_advice(spec: Object) -> list[str]:
    """Return the ways to have a member with this spec evicted less often, or at less cost."""
    advice = []
    if "memory" not in spec.get("accelerator", {}):
        advice.append(
            "give small models accelerator.memory, so that they share a device in a pool with sharing"
        )
    advice.append("with the pool's sharing.standbyMemory, an evicted model returns in seconds")
    advice.append("raise pool.priority or the pool's minResidency, or give the pool more devices")
    return advice
