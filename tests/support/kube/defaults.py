"""A sample of how the API server rewrites what it is given. The operator must not take that for drift."""

import base64

_DEFAULT_SPECS = {
    "Deployment": {"revisionHistoryLimit": 10},
    "Service": {"sessionAffinity": "None", "clusterIP": "192.0.2.10"},
}
_DEFAULT_POD_SPEC = {"dnsPolicy": "ClusterFirst", "schedulerName": "default-scheduler"}
_DEFAULT_CONTAINER = {"terminationMessagePath": "/dev/termination-log"}
_OMITTED_IF_FALSE = {"value", "hostNetwork", "hostIPC", "hostPID", "stdin", "tty", "readOnly"}
_CANONICAL_QUANTITIES = {"0.05": "50m", "0.5": "500m", "1024Mi": "1Gi"}


def with_defaults(item):
    """Return the object as the API server would store it."""
    if "stringData" in item:
        encoded = {key: base64.b64encode(text.encode()).decode() for key, text in item["stringData"].items()}
        rest = {field: value for field, value in item.items() if field != "stringData"}
        return rest | {"data": item.get("data", {}) | encoded}
    if "spec" not in item or item["kind"] not in ("Deployment", "StatefulSet", "Job", "Service"):
        return item
    spec = _DEFAULT_SPECS.get(item["kind"], {}) | item["spec"]
    if "template" in spec:
        pod_spec = _DEFAULT_POD_SPEC | _normalized(spec["template"]["spec"])
        pod_spec["containers"] = [_DEFAULT_CONTAINER | container for container in pod_spec["containers"]]
        spec["template"] = spec["template"] | {"spec": pod_spec}
    return item | {"spec": spec}


def _normalized(value, field=""):
    if isinstance(value, list):
        return [_normalized(entry) for entry in value]
    if not isinstance(value, dict):
        return value
    if field in ("requests", "limits"):
        return {name: _CANONICAL_QUANTITIES.get(amount, amount) for name, amount in value.items()}
    return {
        name: _normalized(inner, name)
        for name, inner in value.items()
        if inner or name not in _OMITTED_IF_FALSE
    }
