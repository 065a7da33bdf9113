"""Generates Kubernetes objects in which any field may be missing, null, or of another type."""

import copy

from hypothesis import strategies as st

from roundhouse.api import names

_TIME = "2026-01-31T11:00:00Z"
_TERMINATION = {"exitCode": 1, "reason": "Error", "message": "", "startedAt": _TIME, "finishedAt": _TIME}
_CONTAINER = {
    "name": "engine",
    "ports": [{"name": "engine", "containerPort": 8000}],
    "resources": {"limits": {"memory": "1Gi"}},
}
_CONTAINER_STATUS = {
    "name": "engine",
    "containerID": "containerd://1",
    "image": "engine",
    "restartCount": 1,
    "state": {"waiting": {"reason": "Waiting", "message": ""}, "terminated": _TERMINATION},
    "lastState": {"terminated": {"exitCode": 1}},
}
# It has the fields of a pod, a Deployment and an Event at once.
_WELL_FORMED = {
    "kind": "Pod",
    "reason": "Failed",
    "message": "",
    "lastTimestamp": _TIME,
    "metadata": {
        "name": "odd",
        "namespace": "team",
        "uid": "1",
        "resourceVersion": "20",
        "generation": 1,
        "creationTimestamp": _TIME,
        "deletionTimestamp": None,
        "labels": {names.ENDPOINT_LABEL: "model", names.GROUP_LABEL: "1", names.ENGINE_STATE_LABEL: "awake"},
        "annotations": {names.SHARE_ANNOTATION: "1", names.DEVICE_IDS_ANNOTATION: "GPU-1"},
        "ownerReferences": [{"uid": "2"}],
    },
    "spec": {
        "nodeName": "node",
        "replicas": 1,
        "template": {"metadata": {"labels": {names.REVISION_LABEL: "1"}}},
        "containers": [_CONTAINER],
        "initContainers": [{"name": "fetch"}],
        "volumes": [{"hostPath": {"path": "/models"}}],
    },
    "status": {
        "phase": "Running",
        "podIP": "10.0.0.1",
        "startTime": _TIME,
        "observedGeneration": 1,
        "updatedReplicas": 1,
        "conditions": [{"type": "Ready", "status": "True", "lastTransitionTime": _TIME}],
        "containerStatuses": [_CONTAINER_STATUS],
        "initContainerStatuses": [{"name": "fetch"}],
    },
}
_MISSING = object()
_ODD_TEXTS = ["", "x", "-1", "²", "9" * 5000, "2026-01-31T11:00:00", "0000-01-01T00:00:00Z"]
_EXTREME_TIMES = ["0001-01-01T00:00:00+23:00", "9999-12-31T23:59:59-23:00"]
_ODD_VALUES = [_MISSING, None, True, -1, 1.5, [], [None], ["x"], {}, {"x": []}, *_ODD_TEXTS, *_EXTREME_TIMES]


def _paths(value, prefix=()):
    """Yield the path of every field and list entry, children before their parent."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from _paths(value[key], (*prefix, key))
            yield (*prefix, key)


_PATHS = list(_paths(_WELL_FORMED))


def _with_replacements(replacements):
    item = copy.deepcopy(_WELL_FORMED)
    for path in filter(replacements.__contains__, _PATHS):
        parent = item
        for key in path[:-1]:
            parent = parent[key]
        if replacements[path] is _MISSING:
            del parent[path[-1]]
        else:
            parent[path[-1]] = copy.deepcopy(replacements[path])
    return item


odd_objects = st.dictionaries(
    st.sampled_from(_PATHS), st.sampled_from(_ODD_VALUES), min_size=8, max_size=20
).map(_with_replacements)
