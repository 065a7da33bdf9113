"""Whether NetworkPolicy is enforced: which connection would show it, and what its outcome means."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from ipaddress import ip_address, ip_network

from roundhouse.api.names import ENGINE_CONTAINER, GROUP_LABEL, HEAD_ROLE, HTTP_PORT_NAME, WORKER_ROLE, Object
from roundhouse.api.pods import is_ready, label_of, role_of
from roundhouse.cli.commands.doctor.findings import Finding, listed, ok, unknown, warning

CHECK = "network-policy"
CONNECT_SECONDS = 4
_TIMED_OUT = 124
_ENFORCING = (
    "anetd",
    "antrea-agent",
    "azure-npm",
    "calico-node",
    "canal",
    "cilium",
    "kube-network-policies",
    "kube-ovn-cni",
    "kube-router",
    "ovnkube-node",
    "rke2-canal",
    "weave-net",
)
_IGNORING = ("kube-flannel", "kube-flannel-ds")
_EITHER = ("aws-node", "kindnet")
_SWITCH = "use a network plugin that enforces NetworkPolicy, such as Calico or Cilium"
# A mesh's sidecar accepts every connection, so only the engine's own answer counts.
_ASK = (
    'exec <>"/dev/tcp/$0/$1" && echo connected'
    ' && printf "GET %s HTTP/1.0\\r\\nHost: engine\\r\\n\\r\\n" "$2" >&0'
    ' && read -r _ code _ && echo "$code"'
)


@dataclass(frozen=True)
class Trial:
    source: Object
    target: Object

    @property
    def command(self) -> list[str]:
        """Asks for the target's health page, and for nothing else."""
        port, path = _health_of(self.target) or (0, "")
        address = self.target["status"]["podIP"]
        limit = ["env", "LC_ALL=C", "timeout", str(CONNECT_SECONDS)]
        return [*limit, "bash", "-pc", _ASK, address, str(port), path]


def _health_of(pod: Object) -> tuple[int, str] | None:
    engine: Object = next(
        (each for each in pod["spec"]["containers"] if each["name"] == ENGINE_CONTAINER), {}
    )
    ports = {each.get("name"): each["containerPort"] for each in engine.get("ports", ())}
    probe, port = engine.get("livenessProbe", {}).get("httpGet", {}), ports.get(HTTP_PORT_NAME)
    return (port, probe.get("path", "/")) if port and probe.get("port") == HTTP_PORT_NAME else None


def heads_of(pods: Iterable[Object]) -> list[Object]:
    """Those on the pod network: no policy applies to the others, whose address is a node's."""
    heads = (pod for pod in pods if role_of(pod) == HEAD_ROLE and is_ready(pod))
    return [pod for pod in heads if pod["status"].get("podIP") and not pod["spec"].get("hostNetwork")]


def guarding(pod: Object, policies: Iterable[Object]) -> list[Object]:
    return [
        policy
        for policy in policies
        if policy["metadata"]["namespace"] == pod["metadata"]["namespace"]
        and "Ingress" in policy["spec"].get("policyTypes", ["Ingress"])
        and _selects(policy["spec"].get("podSelector", {}), pod["metadata"].get("labels", {}))
    ]


def choose_trial(
    pods: Iterable[Object], policies: Sequence[Object], namespaces: Mapping[str, Mapping[str, str]]
) -> Trial | None:
    """A connection that the policies refuse. No pod of a group is a target. `namespaces` has their labels."""
    heads, chosen = heads_of(pods), None
    for target in heads:
        guards = guarding(target, policies)
        if not guards or label_of(target, GROUP_LABEL) or not _health_of(target):
            continue
        rules = [rule for policy in guards for rule in policy["spec"].get("ingress") or ()]
        for source in heads:
            labels = namespaces.get(source["metadata"]["namespace"])
            if source is target or labels is None or any(_admits(r, source, labels, target) for r in rules):
                continue
            # Between nodes, a broken network would look like a refusal.
            if source["spec"].get("nodeName") == target["spec"].get("nodeName"):
                return Trial(source, target)
            chosen = chosen or Trial(source, target)
    return chosen


def _admits(rule: Object, source: Object, namespace: Mapping[str, str], target: Object) -> bool:
    """On any port, so that a doubt never becomes a verdict."""
    for peer in rule.get("from") or ():
        if "ipBlock" in peer:
            if ip_address(source["status"]["podIP"]) in ip_network(peer["ipBlock"]["cidr"], strict=False):
                return True
            continue
        if "namespaceSelector" in peer:
            is_near = _selects(peer["namespaceSelector"], namespace)
        else:
            is_near = source["metadata"]["namespace"] == target["metadata"]["namespace"]
        if is_near and _selects(peer.get("podSelector", {}), source["metadata"].get("labels", {})):
            return True
    return not rule.get("from")


def _selects(selector: Object, labels: Mapping[str, str]) -> bool:
    def holds(term: Object) -> bool:
        has = labels.get(term["key"]) in term["values"] if term.get("values") else term["key"] in labels
        return has == (term["operator"] in ("In", "Exists"))

    has_labels = selector.get("matchLabels", {}).items() <= labels.items()
    return has_labels and all(map(holds, selector.get("matchExpressions") or ()))


def judge_unguarded(pods: Iterable[Object], policies: Sequence[Object]) -> list[Finding]:
    bare = [_name(pod) for pod in heads_of(pods) if not guarding(pod, policies)]
    message = f"no policy guards {listed(bare)}, so any pod may use them without a key"
    return [warning(CHECK, message, "set the chart's networkPolicy.enabled to true")] if bare else []


def judge_trial(trial: Trial, code: int, output: str, errors: str, pods: Iterable[Object]) -> Finding | None:
    """None if the outcome shows nothing, as where the image has no bash."""
    source, target, said = _name(trial.source), _name(trial.target), output.split()
    if said == ["connected", "200"]:
        message = f"not enforced: {source} reached {target}, which its policy forbids"
        return warning(CHECK, f"{message}; {_exposure(pods)}", _SWITCH)
    if not said and (code == _TIMED_OUT or "Connection refused" in errors):
        return ok(CHECK, f"enforced: {source} could not connect to {target}, which is ready")
    return None


def judge_plugin(daemon_sets: Iterable[Object], untested: str, pods: Iterable[Object]) -> Finding:
    """`untested` is why no connection showed it."""
    names = {each["metadata"]["name"] for each in daemon_sets if each["status"].get("numberReady")}
    if found := sorted(names.intersection(_ENFORCING)):
        return ok(CHECK, f"probably enforced, as {listed(found)} runs; not tested: {untested}")
    if found := sorted(names.intersection(_IGNORING)):
        message = f"probably not enforced, as {listed(found)} ignores it, and {_exposure(pods)}"
        return warning(CHECK, f"{message}; not tested: {untested}", _SWITCH)
    if found := sorted(names.intersection(_EITHER)):
        return unknown(CHECK, f"{untested}; with {listed(found)} it depends on its version and settings")
    return unknown(CHECK, f"{untested}; no DaemonSet has the name of a known network plugin")


def _exposure(pods: Iterable[Object]) -> str:
    workers = " and their workers" if any(role_of(pod) == WORKER_ROLE for pod in pods) else ""
    return f"any pod can use the engines{workers} without a key"


def _name(pod: Object) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"
