"""A Job that fills a pool member's cache, so that no device is held for a download."""

from collections.abc import Collection

from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import FETCH_CONTAINER, FETCH_ROLE, REVISION_LABEL, ROLE_LABEL, Object
from roundhouse.workloads.children import child_metadata
from roundhouse.workloads.pod.storage import CACHE_VOLUME
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import narrowed_affinity

_MOST_NODES = 50
# Not the engine's, for which a node full of other models has no room.
_REQUESTS = {"cpu": "10m", "memory": "128Mi"}


def can_prefetch(revision: Revision) -> bool:
    spec = revision.pod["spec"]
    fetches = any(each["name"] == FETCH_CONTAINER for each in spec.get("initContainers", ()))
    return fetches and any(
        each["name"] == CACHE_VOLUME and "emptyDir" not in each for each in spec["volumes"]
    )


def prefetch_job(endpoint: Endpoint, revision: Revision, nodes: Collection[str]) -> Object:
    """The engine's pod up to its engine. It keeps to `nodes`, since a new volume settles where it runs."""
    template = revision.pod
    first = [_small(each) for each in template["spec"]["initContainers"]]
    (fetch,) = (each for each in first if each["name"] == FETCH_CONTAINER)
    done = {key: value for key, value in fetch.items() if key not in ("env", "envFrom", "volumeMounts")}
    spec = {key: value for key, value in template["spec"].items() if key != "resourceClaims"} | {
        "initContainers": first,
        "containers": [done | {"name": "done", "command": ["true"], "args": []}],
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 5,
    }
    if nodes:
        spec["affinity"] = narrowed_affinity(spec, sorted(nodes)[:_MOST_NODES])
    metadata = template["metadata"] | {"labels": template["metadata"]["labels"] | {ROLE_LABEL: FETCH_ROLE}}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": child_metadata(endpoint, {REVISION_LABEL: revision.id}, f"fetch-{revision.id}"),
        # The kubelet's back-off paces the attempts, and the status says why they fail.
        "spec": {"backoffLimit": 2**31 - 1, "template": {"metadata": metadata, "spec": spec}},
    }


def _small(container: Object) -> Object:
    limits = container.get("resources", {}).get("limits", {})
    plain = {name: amount for name, amount in limits.items() if "/" not in name}
    return container | {"resources": {"requests": _REQUESTS, "limits": plain}}
