"""The Events that a change of status calls for. Pure."""

from datetime import datetime

from roundhouse.api.names import Object, child_name
from roundhouse.api.redaction import shortened
from roundhouse.api.status import Reason

_QUIET_AT_FIRST = (Reason.VALID, Reason.HEALTHY, Reason.SETTLED, Reason.STOPPED)
_MOST_WARNINGS = 20


def events_of(endpoint: Object, status: Object, warnings: list[str], now: datetime) -> list[Object]:
    """`endpoint` still has its earlier status. `warnings` are those of the current revision."""
    events = condition_events(endpoint, status, now)
    if status.get("currentRevision") != endpoint.get("status", {}).get("currentRevision"):
        events += [
            event_about(endpoint, "Warning", Reason.SETTING_IGNORED, warning, now)
            for warning in warnings[:_MOST_WARNINGS]
        ]
    return events


def restart_events(endpoint: Object, losses: list[str], now: datetime) -> list[Object]:
    return [event_about(endpoint, "Warning", Reason.GROUP_RESTARTED, loss, now) for loss in losses]


def condition_events(item: Object, status: Object, now: datetime) -> list[Object]:
    """One for each new reason. `item` is an endpoint or a pool, with its earlier status."""
    earlier = {each["type"]: each["reason"] for each in item.get("status", {}).get("conditions", ())}
    trouble = {
        each["reason"]
        for each in status["conditions"]
        if (each["type"], each["status"]) == ("Degraded", "True")
    } | {Reason.ROLLED_BACK}
    changed = {
        each["reason"]: each.get("message", "")
        for each in status["conditions"]
        if each["reason"] != earlier.get(each["type"]) and (earlier or each["reason"] not in _QUIET_AT_FIRST)
    }
    return [
        event_about(item, "Warning" if reason in trouble else "Normal", reason, message, now)
        for reason, message in changed.items()
    ]


def event_about(item: Object, kind: str, reason: str, message: str, now: datetime) -> Object:
    metadata = item["metadata"]
    time = f"{now:%Y-%m-%dT%H:%M:%SZ}"
    namespace = metadata.get("namespace", "default")  # where Kubernetes keeps a cluster-scoped object's
    return {
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"generateName": f"{child_name(metadata['name'])}-", "namespace": namespace},
        "involvedObject": {key: item[key] for key in ("apiVersion", "kind")}
        | {key: metadata[key] for key in ("name", "namespace", "uid") if key in metadata},
        "type": kind,
        "reason": str(reason),
        "message": shortened(message, 1000),
        "source": {"component": "roundhouse"},
        "firstTimestamp": time,
        "lastTimestamp": time,
        "count": 1,
    }
