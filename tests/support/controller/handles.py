"""An endpoint and a pool as a test sees them: through the API, as a user with kubectl would."""

from roundhouse.api.names import (
    ENDPOINT_LABEL,
    ENGINE_STATE_LABEL,
    GROUPS_LABEL,
    HEAD_ROLE,
    ROLE_LABEL,
    WORKER_ROLE,
    child_name,
    label_value,
)
from tests.support.kube.kubelet import restarts_of
from tests.support.kube.pods import container, is_live, label_of, name_of, uid_of

SERVING = ("Ready", "Serving", {"Ready", "Available"})
ASLEEP = ("Sleeping", "Sleeping", {"Ready", "Available"})
ON_STANDBY = ("Standby", "Standby", {"Ready", "Available"})
NEVER_STARTED = ("Sleeping", "NeverStarted", {"Ready", "Available"})


class Handle:
    """Each property reads the present state. Each method that changes something lets one second pass."""

    def __init__(self, cluster, created):
        self.name = name_of(created)
        self.uid = uid_of(created)
        self._cluster = cluster
        self._server = cluster.server
        self._created = created

    @property
    def manifest(self):
        return self._server.latest(self._created)

    @property
    def status(self):
        return self.manifest.get("status", {})

    @property
    def status_history(self):
        """Return every status that the object has had, oldest first."""
        versions = (change.after for change in self._server.history if change.after)
        return [each["status"] for each in versions if uid_of(each) == self.uid and "status" in each]

    @property
    def events(self):
        """Return the type and reason of each Event so far."""
        return [(event["type"], event["reason"]) for event in self._events()]

    def event_messages(self, reason):
        return [event["message"] for event in self._events() if event["reason"] == reason]

    def condition(self, kind):
        return next(each for each in self.status["conditions"] if each["type"] == kind)

    def edit(self, **changes):
        """Replace these top-level fields of the spec. None removes a field."""
        spec = {
            field: value for field, value in (self.manifest["spec"] | changes).items() if value is not None
        }
        self._server.replace(self.manifest | {"spec": spec})
        self._cluster.wait()

    def delete(self):
        self._server.delete(self._created)
        self._cluster.wait()

    def _events(self):
        return [event for event in self._server.list("Event") if event["involvedObject"]["uid"] == self.uid]


class PoolHandle(Handle):
    @property
    def holders(self):
        """Return the endpoint's name for each replica that holds devices, sorted."""
        return sorted(self._names_in("holders"))

    @property
    def waiters(self):
        """Return the names of the endpoints in the queue, in its order."""
        return self._names_in("waiters")

    @property
    def on_standby(self):
        """Return the names of the endpoints that have a pod on standby, sorted."""
        return sorted(self._names_in("standby"))

    def _names_in(self, field):
        return [entry["endpoint"].partition("@")[0] for entry in self.status.get(field, ())]


class EndpointHandle(Handle):
    @property
    def namespace(self):
        return self._created["metadata"]["namespace"]

    def summary(self):
        """Return the phase, the reason of Ready, and the true conditions but Configured and Guarded."""
        true = {each["type"] for each in self.status["conditions"] if each["status"] == "True"}
        return self.status["phase"], self.condition("Ready")["reason"], true - {"Configured", "Guarded"}

    def children(self, kind):
        return self._server.list(kind, self.namespace, f"{ENDPOINT_LABEL}={label_value(self.name)}")

    @property
    def deployment(self):
        return self._server.find("Deployment", child_name(self.name), self.namespace)

    @property
    def replicas(self):
        """Return the number of replicas that the operator has asked Kubernetes for."""
        if self.deployment is None:
            return 0
        return int(label_of(self.deployment, GROUPS_LABEL) or self.deployment["spec"]["replicas"])

    @property
    def pods(self):
        return self.children("Pod")

    @property
    def heads(self):
        return [pod for pod in self.pods if label_of(pod, ROLE_LABEL) == HEAD_ROLE]

    @property
    def workers(self):
        return sorted((pod for pod in self.pods if label_of(pod, ROLE_LABEL) == WORKER_ROLE), key=name_of)

    @property
    def pod_uids(self):
        return set(map(uid_of, self.pods))

    @property
    def engine_states(self):
        """Return the engine state of each live head."""
        return [label_of(pod, ENGINE_STATE_LABEL) for pod in self.heads if is_live(pod)]

    @property
    def created_pods(self):
        """Return every pod that was ever made for the endpoint, as it was when it was created."""
        created = (each.after for each in self._server.history if each.kind == "Pod" and not each.before)
        return [pod for pod in created if label_of(pod, ENDPOINT_LABEL) == label_value(self.name)]

    @property
    def pending_pod(self):
        """Return the oldest pod that neither the scheduler nor a kubelet has reported on."""
        pending = [pod for pod in self.pods if is_live(pod) and "status" not in pod]
        assert pending, f"{self.name} has no pending pod"
        return pending[0]

    def script_pods(self, is_scripted=True):
        """Choose whether pods wait for `start_pod` and `report`, or become ready by themselves."""
        scripted = self._cluster.kubelet.scripted_endpoints
        (scripted.add if is_scripted else scripted.discard)(self.name)

    def start_pod(self, status, log=None):
        """Give the pending pod its first status, and return the pod."""
        pod = self.pending_pod
        if log is not None:
            self._server.logs[name_of(pod)] = log
        return self.report(pod, status)

    def report(self, pod, status):
        """Replace the pod's status, as its kubelet would, and return the pod."""
        pod = self._cluster.kubelet.report(pod, status)
        self._cluster.wait()
        return pod

    def crash(self, pod, exit_code=9):
        ended = {"terminated": {"exitCode": exit_code, "message": "boom"}}
        self.report(pod, container(state=ended, restartCount=restarts_of(pod) + 1))

    def demand(self, **usage):
        """Have the gateway report these fields of `EndpointDemand`. With none, it reports no demand."""
        self._cluster.gateway.report(f"{self.name}@{self.namespace}", **usage)
        self._cluster.wait()

    def request(self, seconds=0.1, gateway=None):
        """Send a request that takes `seconds` at an engine, and return it. No time passes.

        The gateway reports the request's demand by itself, so do not mix this with `demand`.
        """
        return (gateway or self._cluster.gateway).send(f"{self.name}@{self.namespace}", seconds)
