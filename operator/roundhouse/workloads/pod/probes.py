"""The engine container's probes."""

from roundhouse.api.names import HTTP_PORT_NAME, Object
from roundhouse.settings.environment import escape

STARTUP_SECONDS = 6 * 3600


def probes(health_path: str, ready_check: list[str] | None) -> Object:
    alive: Object = {"httpGet": {"path": health_path, "port": HTTP_PORT_NAME}}
    ready = {"exec": {"command": [escape(word) for word in ready_check]}} if ready_check else alive
    quick_kill = {"terminationGracePeriodSeconds": 10}  # an engine that failed a probe has nothing to finish
    return {
        "startupProbe": ready | _timing(1, 5, STARTUP_SECONDS) | quick_kill,
        "readinessProbe": ready | _timing(5, 10, 3),
        # Minutes of silence, so that an engine that is only busy lives.
        "livenessProbe": alive | _timing(20, 15, 9) | quick_kill,
    }


def _timing(period: int, timeout: int, failures: int) -> Object:
    return {"periodSeconds": period, "timeoutSeconds": timeout, "failureThreshold": failures}
