"""A Job that fills a pool member's cache, so that no device is held for a download."""

from collections.abc import Collection

from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import FETCH_CONTAINER, FETCH_ROLE, REVISION_LABEL, ROLE_LABEL, Object
from roundhouse.workloads.children import child_metadata
from roundhouse.workloads.pod.storage import CACHE_VOLUME
from roundhouse.workloads.revisions import Revision
from roundhouse.workloads.scheduling_gate import affinity_for_nodes

_MAX_NODES = 50  # each node adds terms to the Job's affinity
# The Job asks for little, since a node that is full of other models has no room for the engine's requests.
_REQUESTS = {"cpu": "10m", "memory": "128Mi"}


def can_prefetch(revision: Revision) -> bool:
    """Return whether the revision's pods download something into a cache that outlives the pod."""
    spec = revision.pod["spec"]
    downloads = any(each["name"] == FETCH_CONTAINER for each in spec.get("initContainers", ()))
    return downloads and any(
        each["name"] == CACHE_VOLUME and "emptyDir" not in each for each in spec["volumes"]
    )


def prefetch_job(endpoint: Endpoint, revision: Revision, nodes: Collection[str]) -> Object:
    """Return a Job that downloads the model into the cache, by running only the pod's init containers.

    If `nodes` is not empty, the Job runs on one of those nodes, because a new volume is tied to the node that
    first uses the volume.
    """
    template = revision.pod
    init_containers = [_with_small_requests(each) for each in template["spec"]["initContainers"]]
    (fetch,) = (each for each in init_containers if each["name"] == FETCH_CONTAINER)
    # A pod needs an ordinary container. This one takes the fetch's image and restrictions, and exits at once.
    done = {key: value for key, value in fetch.items() if key not in ("env", "envFrom", "volumeMounts")}
    done |= {"name": "done", "command": ["true"], "args": []}

    spec = {key: value for key, value in template["spec"].items() if key != "resourceClaims"}
    spec |= {
        "initContainers": init_containers,
        "containers": [done],
        "restartPolicy": "OnFailure",
        "terminationGracePeriodSeconds": 5,
    }
    if nodes:
        spec["affinity"] = affinity_for_nodes(spec, sorted(nodes)[:_MAX_NODES])
    metadata = template["metadata"] | {"labels": template["metadata"]["labels"] | {ROLE_LABEL: FETCH_ROLE}}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": child_metadata(endpoint, {REVISION_LABEL: revision.id}, suffix=f"fetch-{revision.id}"),
        # The Job never gives up: the kubelet's back-off paces the attempts, and the status shows failures.
        "spec": {"backoffLimit": 2**31 - 1, "template": {"metadata": metadata, "spec": spec}},
    }


def _with_small_requests(container: Object) -> Object:
    """Return the container with tiny requests, and without limits on devices such as `nvidia.com/gpu`."""
    limits = container.get("resources", {}).get("limits", {})
    without_devices = {name: amount for name, amount in limits.items() if "/" not in name}
    return container | {"resources": {"requests": _REQUESTS, "limits": without_devices}}
