"""An endpoint from a file, made into a revision as the operator would."""

import sys

from roundhouse.api.config import ClusterConfig
from roundhouse.api.manifests import Manifest
from roundhouse.settings.environment import resolve
from roundhouse.workloads.pool_membership import as_member
from roundhouse.workloads.revisions import Revision, build_revision


def revision_of(manifest: Manifest, config: ClusterConfig) -> Revision:
    endpoint = manifest.endpoint
    if joined := endpoint.spec.pool:
        if joined.name in manifest.pools:
            endpoint = as_member(endpoint, manifest.pools[joined.name], config)
        else:
            note = f"the pool {joined.name} is not in the file, so its accelerator and selector are left out"
            print(f"note: {manifest.place}: {note}", file=sys.stderr)
    return build_revision(endpoint, resolve(endpoint.spec, manifest.config_maps), config)
