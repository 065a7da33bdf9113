"""The pod's volumes for models, and the cache that outlives it."""

import posixpath
from dataclasses import dataclass, field, replace

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Cache, Endpoint
from roundhouse.api.names import Object, child_name
from roundhouse.settings.weights import CACHE_PATH, FETCHED_PATH, Weights

CACHE_VOLUME = "cache"


@dataclass(frozen=True)
class Volume:
    name: str
    path: str
    source: Object
    read_only: bool = False

    def declaration(self) -> Object:
        return {"name": self.name} | self.source

    def mount(self) -> Object:
        return {"name": self.name, "mountPath": self.path} | ({"readOnly": True} if self.read_only else {})


@dataclass(frozen=True)
class Storage:
    volumes: list[Volume]
    cache: Cache = field(default_factory=Cache)
    claims: list[Object] = field(default_factory=list)
    """Claims for the endpoint to own."""


def storage_of(endpoint: Endpoint, weights: Weights, config: ClusterConfig) -> Storage:
    volumes = [Volume(posixpath.basename(at), at, source, True) for at, source in weights.mounts.items()]
    if weights.downloads:
        volumes.append(Volume("fetched", FETCHED_PATH, {"emptyDir": {}}))
    if not weights.needs_cache:
        return Storage(volumes)

    cache = config.cache.default if endpoint.spec.cache is None else endpoint.spec.cache
    claims = []
    source: Object = {"emptyDir": {}}
    if cache.size is not None:
        claims = [_claim(cache_claim_name(endpoint.metadata.name), cache)]
        source = {"persistentVolumeClaim": {"claimName": claims[0]["metadata"]["name"]}}
    elif cache.claim_name:
        source = {"persistentVolumeClaim": {"claimName": cache.claim_name}}
    elif cache.node:
        path = posixpath.join(config.cache.node_path, endpoint.metadata.namespace)
        source = {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}
    kept = Volume(CACHE_VOLUME, CACHE_PATH, source)
    return Storage([*(_sharing(volume, kept) for volume in volumes), kept], cache, claims)


def _sharing(volume: Volume, cache: Volume) -> Volume:
    """A pod that declares one claim twice never starts on some volume drivers."""
    claims = [each.source.get("persistentVolumeClaim", {}).get("claimName") for each in (volume, cache)]
    return (
        replace(volume, name=cache.name, source=cache.source)
        if claims[0] and claims[0] == claims[1]
        else volume
    )


def cache_claim_name(endpoint: str) -> str:
    return child_name(endpoint, "cache")


def claim_names(pod: Object) -> set[str]:
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return {claim.get("claimName", "") for claim in claims if isinstance(claim, dict)}


def _claim(name: str, cache: Cache) -> Object:
    spec = {
        "accessModes": [cache.access_mode or "ReadWriteOnce"],
        "resources": {"requests": {"storage": str(cache.size)}},
    } | ({"storageClassName": cache.storage_class_name} if cache.storage_class_name else {})
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
