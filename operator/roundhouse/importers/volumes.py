"""Decides what each of a server's volumes becomes: the model's source, the cache, a mount, or nothing."""

import posixpath
import re
from dataclasses import dataclass, field

from roundhouse.api.names import Object
from roundhouse.api.redaction import is_secret_name, redact
from roundhouse.importers.data import value_at
from roundhouse.importers.expansion import require_known, unknown_names
from roundhouse.importers.server import MODEL_VARIABLES, Mount, Server, for_message

_CACHE_VARIABLES = ("HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE", "HF_HOME", "TRANSFORMERS_CACHE")
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_USUAL_CACHES = ("/data", "/root/.cache/huggingface/hub", "/tmp")  # Google's image of TGI uses /tmp
# Roundhouse's pods have their own volumes at these paths.
_BUILT_IN_MOUNTS = ("/dev/shm", "/tmp")
_SAGEMAKER_FOLDER = "/opt/ml/model"
_HOST_ACCESS_ADVICE = "the chart's hostAccess must allow it"
_MAX_PATHS_PER_VARIABLE = 64


@dataclass
class Storage:
    """The parts of an endpoint's spec that replace a server's volumes."""

    model: str | None = None
    """The source for `model`, if the model lies on a volume that a source can name."""
    cache: Object | None = None
    volumes: list[Object] = field(default_factory=list)
    mounts: list[Object] = field(default_factory=list)
    """The engine container's `volumeMounts` in `podTemplate`, which refer to `volumes`."""
    model_is_in_image: bool = False
    """Whether the model is a folder on no volume, and so presumably a part of the old image."""


def take_storage(server: Server) -> Storage:
    """Return the model source, cache and volumes that replace the server's mounts.

    The variables that these replace, such as HF_HOME, are removed from `server`.
    """
    storage = Storage()
    cache_mount = _find_cache_mount(server)
    _remove_cache_variables(server)
    needed_mounts = _mounts_named_by_variables(server)

    model_mount = None
    model = server.variable_text(server.model_variable() or "").strip()
    if model.startswith(("/", "./", "../")):
        model_mount = _mount_containing(require_known(model, "the model"), server)
        # If another setting needs the volume at its old path, the model is read from that path too.
        if model_mount not in needed_mounts:
            _set_model_source(posixpath.normpath(model), model_mount, server, storage)
        if storage.model:
            for name in MODEL_VARIABLES:
                server.variables.pop(name, None)
        elif model_mount:
            needed_mounts.append(model_mount)

    other_mounts = [mount for mount in server.mounts if mount is not model_mount or mount in needed_mounts]
    for mount in other_mounts:
        if mount in needed_mounts:
            _keep_or_drop_mount(mount, server, storage, is_needed=True)
        elif mount is cache_mount:
            storage.cache = _cache_spec(mount, server)
        elif mount.path not in _BUILT_IN_MOUNTS and "emptyDir" not in mount.volume:
            _keep_or_drop_mount(mount, server, storage, is_needed=False)
    return storage


def _find_cache_mount(server: Server) -> Mount | None:
    """Return the mount that held TGI's downloads, or None if they were on no mount.

    The paths in variables such as HF_HOME are tried first, and then the usual paths such as /data.
    """
    configured = [server.variable_text(name) for name in _CACHE_VARIABLES if server.variable_text(name)]
    for path in (*configured, *_USUAL_CACHES):
        if mount := _mount_containing(path, server):
            return mount
    return None


def _remove_cache_variables(server: Server) -> None:
    """Remove the variables that locate the old cache, and those that would forbid downloading the model."""
    for name in _CACHE_VARIABLES:
        if server.variables.pop(name, None):
            server.note(f"{name} is left out: cache says where downloads stay")
    # A model in a local folder is not downloaded, so the offline variables can stay.
    if server.variable_text(server.model_variable() or "").startswith(("/", ".")):
        return
    for name in _OFFLINE_VARIABLES:
        if server.variables.pop(name, None):
            server.warn(
                f"{name} is left out, as the model must be downloaded once more; where no hub is in "
                "reach, set model to the folder on your volume, as pvc://CLAIM/PATH"
            )


def _mounts_named_by_variables(server: Server) -> list[Mount]:
    """Return the mounts that contain a path which appears in a variable's value.

    The variables that name the model, such as MODEL_ID, are skipped.
    """
    mounts = []
    for name in server.variables.keys() - set(MODEL_VARIABLES):
        paths = re.findall(r"(?:^|[=,])(/[^,=@]*)", server.variable_text(name))
        mounts += [
            mount for path in paths[:_MAX_PATHS_PER_VARIABLE] if (mount := _mount_containing(path, server))
        ]
    return mounts


def _mount_containing(path: str, server: Server) -> Mount | None:
    """Return the innermost mount that contains the container's `path`, or None."""
    folder = f"{posixpath.normpath(path)}/"
    above = [mount for mount in server.mounts if folder.startswith(f"{mount.path}/")]
    return max(above, key=lambda mount: len(mount.path), default=None)


def _set_model_source(path: str, mount: Mount | None, server: Server, storage: Storage) -> None:
    """Set `storage.model` to an address for the model that the old container read from the folder `path`.

    `mount` is the mount that contains the folder, or None. A claim gives pvc://, a host folder gives host://,
    and SageMaker's model folder gives the S3 address that SageMaker filled it from. In any other case,
    `storage.model` stays None.
    """
    if mount is None:
        if server.model_data and f"{path}/".startswith(f"{_SAGEMAKER_FOLDER}/"):
            is_whole = path == _SAGEMAKER_FOLDER and redact(server.model_data) == server.model_data
            storage.model = server.model_data if is_whole else None
        if not storage.model:
            storage.model_is_in_image = True
            server.warn(
                f"the model is the folder {for_message(path)}, on no volume that the file names; unless "
                "it is in the endpoint's image, set model to pvc://CLAIM/PATH or s3://BUCKET/PATH"
            )
        return
    inside = posixpath.normpath(posixpath.join(mount.sub_path, posixpath.relpath(path, mount.path)))
    if claim := value_at(mount.volume, "persistentVolumeClaim.claimName", str):
        storage.model = f"pvc://{claim}/{'' if inside == '.' else inside}"
    elif folder := value_at(mount.volume, "hostPath.path", str):
        storage.model = f"host://{posixpath.normpath(posixpath.join(folder, inside))}"
        server.warn(
            f"the model is read from the node's folder {for_message(folder)}: {_HOST_ACCESS_ADVICE}, and "
            "nodeSelector should pick a node that has it. Or copy it to a claim, and use pvc://CLAIM/PATH"
        )
    elif not set(unknown_names(mount.origin)) <= {"PWD", "HOME"}:
        # With --set, the volume may turn out to be a host folder. So raise, and name the missing variable.
        require_known(mount.origin, "the model's volume")


def _cache_spec(mount: Mount, server: Server) -> Object | None:
    """Return the endpoint's `cache` for the mount that held TGI's downloads, or None if none fits."""
    if mount.claim is not None:
        modes = value_at(mount.claim, "accessModes", list)
        cache = {
            "size": mount.claim and value_at(mount.claim, "resources.requests", dict).get("storage"),
            "storageClassName": value_at(mount.claim, "storageClassName", str),
            "accessMode": "ReadWriteMany" if "ReadWriteMany" in modes else None,
        }
        server.note("cache makes one new claim for all replicas, on one node unless it is ReadWriteMany")
        return {key: value for key, value in cache.items() if value}
    if claim := value_at(mount.volume, "persistentVolumeClaim.claimName", str):
        server.note(
            f"the claim {for_message(claim)} is the cache. Its layout differs from TGI's, so the model is "
            "downloaded once more; a ReadWriteOnce claim serves the old and the new pod only on one node"
        )
        return {"claimName": claim}
    if "hostPath" in mount.volume and server.labels:  # only a server from Kubernetes has labels
        server.warn(f"the cache stays on each node, in Roundhouse's own folder there: {_HOST_ACCESS_ADVICE}")
        return {"node": True}
    if "emptyDir" not in mount.volume:
        server.note(
            f"the cache {for_message(mount.origin)} is not carried over, so each new pod downloads the "
            "model; to keep it, set cache to {size: 100Gi}, {claimName: CLAIM} or {node: true}"
        )
    return None


def _keep_or_drop_mount(mount: Mount, server: Server, storage: Storage, *, is_needed: bool) -> None:
    """Add a mount and its volume to `storage`, or tell the user that the mount is dropped.

    A mount is dropped if its volume is temporary, has no Kubernetes equivalent, or holds a credential.
    `is_needed` says that a setting names a path in the mount. A host folder is kept only in that case.
    """
    is_portable = bool(mount.volume) and not {"emptyDir", "ephemeral"} & mount.volume.keys()
    is_on_host = "hostPath" in mount.volume
    if not is_portable or _holds_secret(mount.volume) or (is_on_host and not is_needed):
        text = f"the volume {for_message(mount.origin)} at {for_message(mount.path)} is not carried over"
        if is_needed:
            server.warn(
                f"{text}, and a setting names a path in it; copy its files to a claim, then set model to "
                "pvc://CLAIM/PATH, or mount the claim there in podTemplate"
            )
        else:
            server.note(f"{text}; podTemplate can mount what you still need")
        return
    volume_mount: Object = {
        "name": _add_volume(storage, mount.volume),
        "mountPath": require_known(mount.path, "a volume's path"),
    }
    if mount.sub_path:
        volume_mount["subPath"] = mount.sub_path
    if is_on_host or is_needed:
        volume_mount["readOnly"] = True
    storage.mounts.append(volume_mount)
    if is_on_host:
        server.warn(
            f"podTemplate mounts the node's folder {for_message(mount.origin)}: {_HOST_ACCESS_ADVICE}"
        )


def _add_volume(storage: Storage, volume: Object) -> str:
    """Add a volume to `storage` unless it is there already, and return its name."""
    for existing in storage.volumes:
        if volume.items() <= existing.items():
            return str(existing["name"])
    name = f"imported-{len(storage.volumes) + 1}"
    storage.volumes.append({"name": name} | volume)
    return name


def _holds_secret(volume: Object) -> bool:
    """Return whether a volume's driver options seem to hold a credential, which must not be printed."""
    options = value_at(volume, "csi.volumeAttributes", dict) | value_at(volume, "flexVolume.options", dict)
    return any(is_secret_name(name) or redact(str(value)) != str(value) for name, value in options.items())
