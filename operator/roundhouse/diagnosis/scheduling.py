"""Why a pod has no node, or cannot be set up on the one that it has."""

import re
from datetime import datetime

from roundhouse.api.names import DEVICE_LABEL_PREFIX, ENGINE_CONTAINER, Object
from roundhouse.api.pods import age, limits
from roundhouse.api.status import Reason
from roundhouse.diagnosis.findings import Finding, quoted
from roundhouse.diagnosis.logs import recognised

_PROVISIONING_SECONDS = 20
_SHARE = (
    "Use a storage class that nodes can share (cache.accessMode: ReadWriteMany) or cache.node. "
    "For one replica, rollout.strategy: Replace is enough"
)
_ELSEWHERE = re.compile("volume node affinity|PersistentVolume's node affinity|ReadWriteOncePod|Multi-Attach")


def scheduling_problem(pod: Object, message: str, now: datetime) -> Finding | None:
    evidence = quoted(re.split(r"\s*(?:no new claims to deallocate|preemption:)", message)[0])
    held = [key for key in pod["metadata"].get("labels", {}) if key.startswith(DEVICE_LABEL_PREFIX)]
    if held and re.search("anti-affinity|free ports", message):
        paths = [each["hostPath"]["path"] for each in pod["spec"]["volumes"] if "hostPath" in each]
        devices = ", ".join(path for path in paths if path.startswith("/dev/"))
        return Finding(
            Reason.DEVICE_IN_USE,
            f"another endpoint holds at least one of {devices} on that node. The pod starts when it lets go; "
            f"kubectl get pods -A -L {','.join(held)} shows which",
        )
    if _ELSEWHERE.search(message):
        return Finding(Reason.VOLUME_IN_USE, f"{evidence}. {_SHARE}")
    if "cannot allocate all claims" in message:
        fix = "The pod starts when devices are free: stop another model, or check the DRA driver"
        return Finding(Reason.INSUFFICIENT_DEVICES, f"{evidence}. {fix}")
    if "unbound immediate" in message and age(pod, now) < _PROVISIONING_SECONDS:
        return None
    if "persistentvolumeclaim" in message.lower():
        fix = "Create the claim, or give it a storage class that exists"
        return Finding(Reason.CLAIM_UNBOUND, f"{evidence}. {fix}")
    for resource, amount in limits(pod, ENGINE_CONTAINER).items():
        if "/" in resource and f"Insufficient {resource}" in message:
            return Finding(
                Reason.INSUFFICIENT_DEVICES,
                f"no node has {amount} free {resource} ({evidence}). The pod starts when one does: stop "
                "another model or lower accelerator.count. If no node offers any, install the device plugin",
            )
    if "Insufficient" in message:
        return Finding(Reason.UNSCHEDULABLE, f"{evidence}. Lower resources.requests, or add a node")
    fields = "accelerator.node" if held else "nodeSelector"
    return Finding(Reason.UNSCHEDULABLE, f"{evidence}. Check {fields} and tolerations")


def setup_problem(pod: Object, event: Object) -> Finding | None:
    """`event` is the newest about a pod that has a node and has not begun."""
    message, node = event.get("message", ""), pod["spec"].get("nodeName", "")
    if event.get("reason") in ("FailedMount", "FailedAttachVolume"):
        if _ELSEWHERE.search(message):
            return Finding(Reason.VOLUME_IN_USE, f"{quoted(message)}. {_SHARE}")
        return Finding(Reason.MOUNT_FAILED, f"on node {node}: {quoted(message)}. Check that it exists there")
    if event.get("reason") == "FailedCreatePodSandBox":
        if known := recognised(message, pod):
            return Finding(known.reason, f"on node {node}: {known.message}")
        return Finding(
            Reason.CONTAINER_CONFIG, f"on node {node}: {quoted(message)}. Check that node's runtime"
        )
    return None
