"""Builds a revision from a file as the operator would, without a cluster, for `render` and `explain`."""

import sys

from roundhouse.api.config import ClusterConfig
from roundhouse.api.manifests import Manifest
from roundhouse.settings.environment import resolve
from roundhouse.workloads.pool_membership import as_member
from roundhouse.workloads.revisions import Revision, build_revision


def revision_from_manifest(manifest: Manifest, config: ClusterConfig) -> Revision:
    """Build the endpoint's revision, with the ConfigMaps and the pool that are in the same file."""
    endpoint = manifest.endpoint
    if pool := endpoint.spec.pool:
        if pool.name in manifest.pools:
            endpoint = as_member(endpoint, manifest.pools[pool.name], config)
        else:
            note = f"the pool {pool.name} is not in the file, so its accelerator and selector are left out"
            print(f"note: {manifest.place}: {note}", file=sys.stderr)
    return build_revision(endpoint, resolve(endpoint.spec, manifest.config_maps), config)
