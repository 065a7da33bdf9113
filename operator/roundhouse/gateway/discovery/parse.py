"""Models from InferenceEndpoints and Pods as the API server has them, of whichever release."""

from collections.abc import Iterable, Mapping
from datetime import datetime
from enum import Enum, auto
from types import MappingProxyType

import msgspec
from pydantic import ValidationError

from roundhouse.api import names
from roundhouse.api.durations import is_duration, seconds_of
from roundhouse.api.endpoint import DEFAULT_WAKE_TIMEOUT
from roundhouse.api.limits import LIMITS_ANNOTATION, Limits
from roundhouse.api.names import Object
from roundhouse.api.pods import condition, created, has_ended, is_live, is_ready, is_stopping
from roundhouse.api.status import Reason
from roundhouse.gateway.discovery.pod_probes import engine_of, port_named, probe_of, run_of
from roundhouse.gateway.discovery.table import Backend, Model, Pod, Summary, senseless_limits

# The conditions that can explain a missing replica, most telling first.
_TELLING = (("Available", "False"), ("Degraded", "True"), ("Ready", "False"), ("Progressing", "True"))
# These leave the phase Pending, but no wait ends them.
_BLOCKED = (Reason.CLAIM_UNBOUND, Reason.QUOTA_EXCEEDED)


class Verdict(Enum):
    ANSWERS = auto()  # to the gateway's probe, ahead of the kubelet's
    STARTED = auto()  # it has been ready, so the kubelet alone judges it
    LEAVING = auto()  # its preStop hook is running


def model_of(
    endpoint: Object, pods: Iterable[Object], verdicts: Mapping[str, Verdict] = MappingProxyType({})
) -> Model:
    """`pods` are the heads that carry this endpoint's label, in its namespace. `verdicts` go by UID."""
    metadata, spec, status = endpoint["metadata"], endpoint.get("spec") or {}, endpoint.get("status") or {}
    name, engine = metadata["name"], spec.get("engine", "")
    pods = sorted((pod for pod in pods if not has_ended(pod)), key=created)
    backends, starting, routing = [], [], spec.get("routing") or {}
    most = routing.get("maxConcurrency") or 0
    for pod in filter(is_live, pods):
        verdict = verdicts.get(pod["metadata"]["uid"])
        if verdict is Verdict.LEAVING or not (backend := _backend_of(pod, name, engine, most)):
            continue
        if is_ready(pod) or verdict is Verdict.ANSWERS:
            backends.append(backend)
        elif verdict is None and backend.probe_url and run_of(pod) is not None:
            starting.append(backend)
    adapters = [*(each["name"] for each in spec.get("adapters") or ()), *(status.get("adapters") or ())]
    stopped, failed = spec.get("replicas") == 0, status.get("failedStart")
    timeout = spec.get("scaling", {}).get("wakeTimeout")
    return Model(
        name=name,
        namespace=metadata["namespace"],
        engine=engine,
        state=status.get("phase") or "Pending",
        # An alias or adapter with @ would be a name in someone else's namespace.
        aliases=tuple(alias for alias in spec.get("aliases") or () if "@" not in alias),
        backends=tuple(backends),
        created=int(datetime.fromisoformat(metadata["creationTimestamp"]).timestamp()),
        diagnosis="Stopped: its spec.replicas is 0." if stopped else _diagnosis(endpoint),
        # Not the phase Stopped, which lingers for a moment after a scale-up.
        stuck=stopped or _has_failed(endpoint),
        task=spec.get("task"),
        adapters=tuple(each for each in dict.fromkeys(adapters) if each and "@" not in each),
        wake_seconds=seconds_of(timeout if is_duration(timeout) else DEFAULT_WAKE_TIMEOUT),
        available=not stopped and bool(_holds(endpoint, "Available", "True")),
        stopped=stopped,
        failed_start=f"{failed.get('attempts')} {failed.get('time')}" if failed else "",
        starting=tuple(starting),
        pods=tuple(map(_pod_of, pods)),
        summary=_summary(endpoint, spec, status),
        weight=routing.get("weight"),
        fallback=routing.get("fallback"),
        queues=bool(most),
    )


def _pod_of(pod: Object) -> Pod:
    metadata = pod["metadata"]
    return Pod(
        metadata["uid"], metadata["name"], pod["spec"].get("nodeName"), is_ready(pod), is_stopping(pod)
    )


def _backend_of(
    pod: Object, endpoint_name: str, endpoint_engine: str, max_concurrency: int
) -> Backend | None:
    metadata, address = pod["metadata"], pod.get("status", {}).get("podIP")
    if not (address and (port := port_named(engine_of(pod), names.HTTP_PORT_NAME))):
        return None
    origin, probe = f"http://[{address}]" if ":" in address else f"http://{address}", probe_of(pod)
    return Backend(
        id=metadata["uid"],
        url=f"{origin}:{port}",
        engine=metadata.get("labels", {}).get(names.ENGINE_LABEL) or endpoint_engine,
        served_model=metadata.get("annotations", {}).get(names.SERVED_MODEL_ANNOTATION) or endpoint_name,
        selectors=_selectors(metadata.get("annotations", {}).get(names.ADAPTERS_ANNOTATION, "{}")),
        limits=_limits(metadata.get("annotations", {}).get(LIMITS_ANNOTATION, "{}")),
        probe_url=f"{origin}:{probe[0]}{probe[1]}" if probe else "",
        max_concurrency=max_concurrency,
    )


def _limits(annotation: str) -> Limits:
    """What cannot be read sets no limit."""
    try:
        limits = Limits.model_validate_json(annotation)
    except ValidationError:
        return Limits()
    return limits.model_copy(update=dict.fromkeys(senseless_limits(limits)))


def _selectors(annotation: str) -> dict[str, dict[str, bytes]]:
    """What cannot be read, or would select nothing, counts as an adapter that the pod lacks."""
    try:
        selectors = msgspec.json.decode(annotation, type=dict[str, dict[str, msgspec.Raw]])
    except (msgspec.DecodeError, RecursionError):
        return {}
    return {
        adapter: {name: bytes(value) for name, value in fields.items()}
        for adapter, fields in selectors.items()
        if fields
    }


def _diagnosis(endpoint: Object) -> str:
    status = endpoint.get("status", {})
    if telling := _most_telling(endpoint):
        return ": ".join(filter(None, (telling.get("reason"), telling.get("message"))))
    if status.get("phase") == "Sleeping":
        return "It is asleep."
    return "" if status.get("conditions") else "The operator has not reported on it yet."


def _summary(endpoint: Object, spec: Object, status: Object) -> Summary:
    telling = _most_telling(endpoint) or condition(endpoint, "Ready")
    return Summary(
        model=status.get("model") or spec.get("model"),
        reason=telling.get("reason", ""),
        message=telling.get("message", ""),
        pool=spec.get("pool", {}).get("name"),
        accelerator=status.get("accelerator"),
        degraded=bool(_holds(endpoint, "Degraded", "True")),
    )


def _has_failed(endpoint: Object) -> bool:
    """A status about an earlier spec does not count: the change may be the fix."""
    status = endpoint.get("status", {})
    is_current = status.get("observedGeneration") == endpoint["metadata"].get("generation")
    if not is_current or _holds(endpoint, "Available", "True"):
        return False
    return status.get("phase") == "Failed" or _holds(endpoint, "Degraded", "True").get("reason") in _BLOCKED


def _most_telling(endpoint: Object) -> Object:
    return next(filter(None, (_holds(endpoint, kind, value) for kind, value in _TELLING)), {})


def _holds(endpoint: Object, kind: str, value: str) -> Object:
    found = condition(endpoint, kind)
    return found if found.get("status") == value else {}
