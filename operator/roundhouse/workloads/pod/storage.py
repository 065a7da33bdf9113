"""The pod's volumes for models, and the cache that outlives the pod."""

import posixpath
from dataclasses import dataclass, field, replace

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Cache, Endpoint, Spec
from roundhouse.api.names import Object, child_name
from roundhouse.settings.weights import CACHE_PATH, FETCHED_PATH, Weights

CACHE_VOLUME = "cache"


@dataclass(frozen=True)
class Volume:
    """A volume of the pod, together with where the engine's container mounts it."""

    name: str
    path: str
    source: Object
    """The kind of volume and its fields, such as `{"emptyDir": {}}`."""
    read_only: bool = False

    @property
    def claim_name(self) -> str | None:
        """The name of the volume's PersistentVolumeClaim, or None for another kind of volume."""
        name: str | None = self.source.get("persistentVolumeClaim", {}).get("claimName")
        return name

    def declaration(self) -> Object:
        """Return the entry for the pod's `volumes`."""
        return {"name": self.name} | self.source

    def mount(self) -> Object:
        """Return the entry for a container's `volumeMounts`."""
        return {"name": self.name, "mountPath": self.path} | ({"readOnly": True} if self.read_only else {})


@dataclass(frozen=True)
class Storage:
    """The volumes from which a pod loads models."""

    volumes: list[Volume]
    cache: Cache = field(default_factory=Cache)
    claims: list[Object] = field(default_factory=list)
    """The PersistentVolumeClaims that are made for the endpoint."""


def effective_cache(spec: Spec, config: ClusterConfig) -> Cache:
    """Return `spec.cache`, or the chart's default if the spec has none."""
    return config.cache.default if spec.cache is None else spec.cache


def build_storage(endpoint: Endpoint, weights: Weights, config: ClusterConfig) -> Storage:
    """Return the volumes for the mounts and downloads in `weights`, and the cache volume if one is needed."""
    volumes = [
        Volume(posixpath.basename(path), path, source, read_only=True)
        for path, source in weights.mounts.items()
    ]
    if weights.downloads:
        volumes.append(Volume("fetched", FETCHED_PATH, {"emptyDir": {}}))
    if not weights.needs_cache:
        return Storage(volumes)

    cache = effective_cache(endpoint.spec, config)
    claims = []
    source: Object = {"emptyDir": {}}
    if cache.size is not None:
        claims = [_cache_claim(cache_claim_name(endpoint.metadata.name), cache)]
        source = {"persistentVolumeClaim": {"claimName": claims[0]["metadata"]["name"]}}
    elif cache.claim_name:
        source = {"persistentVolumeClaim": {"claimName": cache.claim_name}}
    elif cache.node:
        path = posixpath.join(config.cache.node_path, endpoint.metadata.namespace)
        source = {"hostPath": {"path": path, "type": "DirectoryOrCreate"}}
    cache_volume = Volume(CACHE_VOLUME, CACHE_PATH, source)
    return Storage([*(_share_claim(volume, cache_volume) for volume in volumes), cache_volume], cache, claims)


def _share_claim(volume: Volume, cache: Volume) -> Volume:
    """Return `volume`, changed into a second mount of the `cache` volume if both use the same claim.

    A pod that declares one claim twice never starts on some volume drivers.
    """
    if volume.claim_name and volume.claim_name == cache.claim_name:
        return replace(volume, name=cache.name, source=cache.source)
    return volume


def cache_claim_name(endpoint: str) -> str:
    """Return the name of the PersistentVolumeClaim that `cache.size` makes for the endpoint of this name."""
    return child_name(endpoint, "cache")


def claim_names(pod: Object) -> set[str]:
    """Return the names of the PersistentVolumeClaims that a pod or pod template declares."""
    claims = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return {claim.get("claimName", "") for claim in claims if isinstance(claim, dict)}


def _cache_claim(name: str, cache: Cache) -> Object:
    """Return the PersistentVolumeClaim that `cache.size` asks for."""
    spec: Object = {
        "accessModes": [cache.access_mode or "ReadWriteOnce"],
        "resources": {"requests": {"storage": str(cache.size)}},
    }
    if cache.storage_class_name:
        spec["storageClassName"] = cache.storage_class_name
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}
