"""How a pod stops: it waits until no gateway needs it, gets SIGTERM, and is killed if it lingers."""

from roundhouse.api.demand import DRAINED_PATH, OPERATIONS_PORT, OPERATIONS_SERVICE
from roundhouse.api.endpoint import Spec
from roundhouse.api.names import ENGINE_CONTAINER, Object
from roundhouse.engines.scripts import load_script
from roundhouse.settings.values import Settings
from roundhouse.workloads.launch.grace_period import GRACE_PERIOD_FIELD, drain_timeout_seconds

POD_UID_ENV: Object = {
    "name": "ROUNDHOUSE_POD_UID",
    "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.uid"}},
}
"""The variable from which drain.sh learns which pod to ask the gateways about."""

_HOOK_REPLACED = (
    "podTemplate: the engine's preStop is not Roundhouse's, so a stopping pod may cut its requests"
)


def load_hook_script(package: str | None, name: str) -> str:
    """Return a script without comments, blank lines and indentation, since its text is in every pod."""
    lines = (line.strip() for line in load_script(package, name).splitlines())
    return "\n".join(line for line in lines if line and not line.startswith("#"))


DRAIN_SCRIPT = load_hook_script(__package__, "drain.sh")
KILL_SCRIPT = load_hook_script(__package__, "kill.sh")
_PRESTOP_SCRIPT = load_hook_script(__package__, "prestop.sh").replace(". ./kill.sh", KILL_SCRIPT)


def prestop_hook(system_namespace: str, *, engine_port: int, drain_seconds: int, is_patient: bool) -> Object:
    """Return the preStop handler of a pod that serves requests.

    The hook waits up to `drain_seconds` until no gateway needs the pod, and then has the engine killed if it
    lingers. With `is_patient`, the engine is not killed while it has connections. That suits an engine that
    finishes its requests after SIGTERM, including those that bypassed the gateway.
    """
    service = f"{OPERATIONS_SERVICE}.{system_namespace}.svc"
    arguments = [service, str(OPERATIONS_PORT), DRAINED_PATH, str(engine_port), str(drain_seconds)]
    if is_patient:
        arguments.append("patient")
    # The words need no escaping: the kubelet expands no `$` in a hook.
    return {"exec": {"command": ["/bin/sh", "-c", _PRESTOP_SCRIPT, DRAIN_SCRIPT, *arguments]}}


def hook_warnings(generated: Object, merged: Object) -> list[str]:
    """Return a warning if the user's `podTemplate` replaced the engine's preStop hook, and otherwise [].

    `generated` and `merged` are the pod template before and after the user's was merged over it.
    """
    return [_HOOK_REPLACED] if _engine_hook(merged) != _engine_hook(generated) else []


def drop_unwanted_grace_period(generated: Object, merged: Object, spec: Spec, settings: Settings) -> Object:
    """Return the merged pod template, without the default grace period if the user replaced the preStop hook.

    `generated` and `merged` are the template before and after the user's `podTemplate` was merged over it.
    The user's hook does not kill the engine, so the long default period would hold devices for nothing. A
    period that the user chose is kept.
    """
    user_chose_period = (
        drain_timeout_seconds(spec) is not None
        or settings.stop_seconds is not None
        or GRACE_PERIOD_FIELD in spec.pod_template.spec
    )
    if user_chose_period or _engine_hook(merged) == _engine_hook(generated):
        return merged
    return merged | {
        "spec": {key: value for key, value in merged["spec"].items() if key != GRACE_PERIOD_FIELD}
    }


def _engine_hook(template: Object) -> Object | None:
    """Return the preStop handler of the engine's container in a pod template."""
    (engine,) = (each for each in template["spec"]["containers"] if each["name"] == ENGINE_CONTAINER)
    handler: Object | None = engine.get("lifecycle", {}).get("preStop")
    return handler
