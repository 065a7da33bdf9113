"""An endpoint's diagnosis, from its conditions or from the gateway's account of it."""

from collections.abc import Sequence

from roundhouse.api.names import Object
from roundhouse.api.pods import condition
from roundhouse.cli.client.models import ModelState
from roundhouse.cli.commands.doctor.findings import Finding, State, broken, counted, listed, ok, warning

CHECK = "endpoint"
_WAKE = "set replicas to 1 or more; no request wakes a stopped endpoint"


def name_of(endpoint: Object) -> str:
    return f"{endpoint['metadata']['name']}@{endpoint['metadata']['namespace']}"


def judge_endpoint(endpoint: Object) -> Finding:
    name, status = name_of(endpoint), endpoint.get("status", {})
    ready, degraded = condition(endpoint, "Ready"), condition(endpoint, "Degraded")
    if not ready:
        advice = "see that the operator runs, and that the chart's watchNamespaces has this namespace"
        return broken(CHECK, f"{name} has no status: no operator has seen it", advice)
    if degraded.get("status") == "True" or status.get("phase") == "Failed":
        cause = degraded if degraded.get("status") == "True" else ready
        if ready["status"] == "True":
            return warning(CHECK, f"{name}: {_step(cause)}")
        still = " (which still takes requests)" if can_answer(endpoint) else ""
        return broken(CHECK, f"{name}{still}: {_step(cause)}")
    if status.get("observedGeneration") != endpoint["metadata"].get("generation"):
        return warning(CHECK, f"{name}: the operator has not seen its latest edit; before it, {_step(ready)}")
    if status.get("phase") == "Stopped":
        return Finding(CHECK, State.OK, f"{name} is stopped", [_WAKE])
    return (ok if ready["status"] == "True" else warning)(CHECK, f"{name}: {_step(ready)}")


def can_answer(endpoint: Object) -> bool:
    return condition(endpoint, "Available").get("status") == "True"


def _step(found: Object) -> str:
    return ": ".join(filter(None, (found.get("reason"), found.get("message"))))


def judge_model(model: ModelState) -> Finding:
    """The gateway knows the phase and one reason."""
    if model.state == "Stopped":
        return Finding(CHECK, State.OK, f"{model.full_name} is stopped", [_WAKE])
    judge = broken if model.state == "Failed" or model.reason == "RolledBack" else warning
    is_well = model.state in ("Ready", "Sleeping") and judge is warning
    return (ok if is_well else judge)(CHECK, f"{model.full_name}: {model.step}")


def overview(findings: Sequence[Finding], where: str) -> list[Finding]:
    """Each troubled endpoint, and a count of the rest."""
    troubled = [each for each in findings if each.state is not State.OK]
    well = f"{len(findings) - len(troubled)} of {counted(len(findings), 'endpoint')} {where} without trouble"
    return [*troubled, ok(CHECK, well if findings else f"there is none {where}")]


def judge_settings(endpoint: Object) -> list[Finding]:
    """What runs, but not as its author may think."""
    status, found = endpoint.get("status", {}), []
    if ignored := [each["name"] for each in status.get("settings", ()) if each["outcome"] == "unsupported"]:
        metadata = endpoint["metadata"]
        explain = f"roundhouse explain {metadata['name']} -n {metadata['namespace']}"
        found.append(warning(CHECK, f"the engine does not take {listed(ignored)}", explain))
    for layers in status.get("layers", ()):
        if layers["onCpu"]:
            message = f"{layers['onCpu']} of {layers['total']} layers are on the CPU of {layers['head']}"
            advice = "add pods or devices to workers, lower options.maxModelLen, or name a smaller model"
            found.append(warning(CHECK, message, advice))
    return found
