"""The ConfigMap from which an endpoint's guards read the hashes of their tokens."""

from roundhouse.api.endpoint import Endpoint
from roundhouse.api.guard import TokenHashes
from roundhouse.api.names import Object
from roundhouse.workloads.children import child_metadata
from roundhouse.workloads.guard.sidecar import HASHES_FILE, HASHES_SUFFIX


def hashes_config_map(endpoint: Endpoint, hashes: TokenHashes) -> Object:
    """Return the ConfigMap that lists each token's purpose and hash on one line.

    It belongs to no revision, so that a new secret restarts no model.
    """
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": child_metadata(endpoint, suffix=HASHES_SUFFIX),
        "data": {HASHES_FILE: "".join(f"{purpose} {token_hash}\n" for purpose, token_hash in hashes)},
    }
