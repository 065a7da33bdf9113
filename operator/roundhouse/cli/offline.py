"""Builds a revision from a file as the operator would, without a cluster, for `render` and `explain`."""

import sys

from roundhouse.api.config import ClusterConfig
from roundhouse.api.manifests import EndpointManifest
from roundhouse.settings.environment import resolve_variables
from roundhouse.workloads.pool_membership import join_pool
from roundhouse.workloads.revisions import Revision, build_revision


def revision_from_manifest(manifest: EndpointManifest, config: ClusterConfig) -> Revision:
    """Build the revision (the pod template and its inputs) of an endpoint that was read from a file.

    The ConfigMaps and the pool that the endpoint names are taken from the same file.
    """
    endpoint = manifest.endpoint
    if pool := endpoint.spec.pool:
        if pool.name in manifest.pools:
            endpoint = join_pool(endpoint, manifest.pools[pool.name], config)
        else:
            note = f"the pool {pool.name} is not in the file, so its accelerator and selector are left out"
            print(f"note: {manifest.place}: {note}", file=sys.stderr)
    return build_revision(endpoint, resolve_variables(endpoint.spec, manifest.config_maps), config)
