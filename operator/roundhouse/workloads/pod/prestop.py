"""How a pod stops: it waits until no gateway needs it, gets SIGTERM, and is killed if it lingers."""

import math
from importlib.resources import files

from roundhouse.api.demand import DRAINED_PATH, OPERATIONS_PORT, OPERATIONS_SERVICE
from roundhouse.api.durations import seconds_of
from roundhouse.api.endpoint import DEFAULT_DRAIN_TIMEOUT, Spec
from roundhouse.api.names import ENGINE_CONTAINER, Object
from roundhouse.api.status import Setting
from roundhouse.settings.values import Settings

EXIT_SECONDS = 10
POD_UID: Object = {
    "name": "ROUNDHOUSE_POD_UID",
    "valueFrom": {"fieldRef": {"apiVersion": "v1", "fieldPath": "metadata.uid"}},
}

_LINES = [line.strip() for line in files(__package__).joinpath("drain.sh").read_text().splitlines()]
WAIT_SCRIPT = "\n".join(line for line in _LINES if line and not line.startswith("#"))
# The end of a hook. It outlives the hook, as the kubelet sends SIGTERM only after that. The mount namespace
# tells this container's processes from a sidecar's and the node's. Never run it outside a container.
KILL_SCRIPT = """{
sleep 1.5
while [ "$6" ] && grep -qsE "$(printf ':%04X [^ ]+ 01 ' "$4")" /proc/net/tcp /proc/net/tcp6; do sleep .2; done
cd /proc && for pid in [0-9]*; do
[ ! "$pid" -ef self ] && [ "$pid/ns/mnt" -ef self/ns/mnt ] && kill -9 "$pid"
done
} >/dev/null 2>&1 &"""
# In sh, so that an image without bash gets the kill. `-p` ignores BASH_ENV, which NVIDIA's images set.
_WAIT_THEN_KILL = f'bash -pc "$0" drain "$@"\nstatus=$?\n{KILL_SCRIPT}\nexit $status'

_GRACE = "terminationGracePeriodSeconds"
_OWN_HOOK = "podTemplate: the engine's preStop is not Roundhouse's, so a stopping pod may cut its requests"


def chosen_seconds(spec: Spec) -> int | None:
    timeout = spec.rollout.drain_timeout
    return None if timeout is None else math.ceil(seconds_of(timeout))


def drain_seconds(spec: Spec, settings: Settings) -> int:
    choices = (chosen_seconds(spec), settings.stop_seconds, int(seconds_of(DEFAULT_DRAIN_TIMEOUT)))
    return next(seconds for seconds in choices if seconds is not None)


def grace_result(seconds: int) -> str:
    return f"{_GRACE}={seconds + EXIT_SECONDS}"


def hook(home: str, port: int, seconds: int, *, is_patient: bool) -> Object:
    """A patient hook spares an engine that has connections: it finishes requests that bypass the gateway."""
    arguments = [f"{OPERATIONS_SERVICE}.{home}.svc", OPERATIONS_PORT, DRAINED_PATH, port, seconds]
    # Not escaped: the kubelet expands no `$` in a hook.
    command = ["/bin/sh", "-c", _WAIT_THEN_KILL, WAIT_SCRIPT, *map(str, arguments)]
    return {"exec": {"command": [*command, "patient"] if is_patient else command}}


def hook_warnings(generated: Object, pod: Object) -> list[str]:
    return [] if _pre_stop(pod) == _pre_stop(generated) else [_OWN_HOOK]


def with_fitting_grace(generated: Object, pod: Object, spec: Spec, settings: Settings) -> Object:
    """Where a user's hook replaced our kill, a long grace period that nobody asked for would hold devices."""
    is_chosen = chosen_seconds(spec) is not None or settings.stop_seconds is not None
    if is_chosen or _GRACE in spec.pod_template.spec or _pre_stop(pod) == _pre_stop(generated):
        return pod
    return pod | {"spec": {key: value for key, value in pod["spec"].items() if key != _GRACE}}


def _pre_stop(pod: Object) -> Object | None:
    (engine,) = (each for each in pod["spec"]["containers"] if each["name"] == ENGINE_CONTAINER)
    handler: Object | None = engine.get("lifecycle", {}).get("preStop")
    return handler


def truthful_report(report: list[Setting], spec: Spec, settings: Settings) -> list[Setting]:
    """TGI's variable sets the grace period only where no field of the endpoint does."""
    if _GRACE in spec.pod_template.spec:
        winner = f"podTemplate's {_GRACE}"
    elif spec.rollout.drain_timeout is not None:
        winner = "rollout.drainTimeout"
    else:
        return report
    claim = grace_result(settings.stop_seconds or 0)

    def corrected(setting: Setting) -> Setting:
        of_engine = setting.result.removesuffix(claim).strip()
        if of_engine:
            return setting.model_copy(update={"result": of_engine, "note": f"for the pod, {winner} wins"})
        return setting.model_copy(update={"outcome": "overridden", "result": "", "note": f"{winner} wins"})

    return [corrected(each) if each.result.endswith(claim) else each for each in report]
