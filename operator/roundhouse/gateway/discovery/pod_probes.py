"""Which starting pods the gateway may probe itself, to learn sooner than the kubelet that they answer."""

from roundhouse.api.names import ENGINE_CONTAINER, Object


def engine_of(pod: Object) -> Object:
    return next((each for each in pod["spec"]["containers"] if each["name"] == ENGINE_CONTAINER), {})


def port_named(container: Object, name: str) -> int | None:
    ports = container.get("ports") or ()
    return next((port["containerPort"] for port in ports if port.get("name") == name), None)


def probe_of(pod: Object) -> tuple[int, str] | None:
    """The port and path of one plain GET, if the pod's readiness rests on nothing else."""
    spec, engine = pod["spec"], engine_of(pod)
    get = engine.get("readinessProbe", {}).get("httpGet")
    sidecars = [each for each in spec.get("initContainers") or () if each.get("restartPolicy") == "Always"]
    if not get or len(spec["containers"]) > 1 or sidecars or spec.get("readinessGates"):
        return None
    if engine.get("startupProbe", {"httpGet": get}).get("httpGet") != get:
        return None
    if "postStart" in engine.get("lifecycle", {}):
        return None
    # On the node's network, another pod may be what answers at that port.
    if spec.get("hostNetwork") or get.get("host") or get.get("httpHeaders") or get.get("scheme") == "HTTPS":
        return None
    port = get["port"] if isinstance(get["port"], int) else port_named(engine, get["port"])
    return (port, "/" + get.get("path", "").removeprefix("/")) if port else None


def run_of(pod: Object) -> int | None:
    """Tells one run of the engine from the next. None between two."""
    statuses = pod.get("status", {}).get("containerStatuses") or ()
    status: Object = next((each for each in statuses if each["name"] == ENGINE_CONTAINER), {})
    state = status.get("state", {})
    if "terminated" in state or ("waiting" in state and status.get("lastState")):
        return None
    return int(status.get("restartCount", 0))
