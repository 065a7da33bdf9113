"""What becomes of a server's volumes: the model's source, the cache, or a mount in `podTemplate`."""

import posixpath
import re
from dataclasses import dataclass, field

from roundhouse.api.names import Object
from roundhouse.api.redaction import is_secret_name, redact
from roundhouse.importers.data import at
from roundhouse.importers.expansion import known, unknowns
from roundhouse.importers.workload import MODEL_VARIABLES, Mount, Workload, quotable

_CACHE_VARIABLES = ("HUGGINGFACE_HUB_CACHE", "HF_HUB_CACHE", "HF_HOME", "TRANSFORMERS_CACHE")
_OFFLINE_VARIABLES = ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE")
_USUAL_CACHES = ("/data", "/root/.cache/huggingface/hub", "/tmp")  # the last is that of Google's image
_PROVIDED = ("/dev/shm", "/tmp")
_SAGEMAKER_FOLDER = "/opt/ml/model"
_HOST_ACCESS = "the chart's hostAccess must allow it"


@dataclass
class Storage:
    model: str | None = None
    cache: Object | None = None
    volumes: list[Object] = field(default_factory=list)
    mounts: list[Object] = field(default_factory=list)
    model_is_in_image: bool = False


def storage_of(workload: Workload) -> Storage:
    """Takes the variables that it replaces out of the workload."""
    storage = Storage()
    folders = [workload.text(name) for name in _CACHE_VARIABLES if workload.text(name)]
    for name in _CACHE_VARIABLES:
        if workload.variables.pop(name, None):
            workload.note(f"{name} is left out: cache says where downloads stay")
    if not workload.text(workload.model_variable() or "").startswith(("/", ".")):
        for name in _OFFLINE_VARIABLES:
            if workload.variables.pop(name, None):
                workload.warn(
                    f"{name} is left out, as the model must be downloaded once more; where no hub is in "
                    "reach, set model to the folder on your volume, as pvc://CLAIM/PATH"
                )
    of_cache = next(filter(None, (_holding(path, workload) for path in (*folders, *_USUAL_CACHES))), None)
    needed = [
        _holding(path, workload)
        for name in workload.variables.keys() - set(MODEL_VARIABLES)
        for path in re.findall(r"(?:^|[=,])(/[^,=@]*)", workload.text(name))[:64]
    ]
    path = workload.text(workload.model_variable() or "").strip()
    of_model = None
    if path.startswith(("/", "./", "../")):
        of_model = _holding(known(path, "the model"), workload)
        if of_model not in needed or of_model is None:
            _model(posixpath.normpath(path), of_model, workload, storage)
        if storage.model:
            for name in MODEL_VARIABLES:
                workload.variables.pop(name, None)
        else:
            needed.append(of_model)

    for mount in workload.mounts:
        if mount in needed:
            _carry(mount, workload, storage, is_needed=True)
        elif mount is of_cache and mount is not of_model:
            storage.cache = _cache(mount, workload)
        elif mount is not of_model and mount.path not in _PROVIDED and "emptyDir" not in mount.volume:
            _carry(mount, workload, storage, is_needed=False)
    return storage


def _holding(path: str, workload: Workload) -> Mount | None:
    folder = f"{posixpath.normpath(path)}/"
    above = [mount for mount in workload.mounts if folder.startswith(f"{mount.path}/")]
    return max(above, key=lambda mount: len(mount.path), default=None)


def _model(path: str, mount: Mount | None, workload: Workload, storage: Storage) -> None:
    if mount is None:
        if workload.model_data and f"{path}/".startswith(f"{_SAGEMAKER_FOLDER}/"):
            is_whole = path == _SAGEMAKER_FOLDER and redact(workload.model_data) == workload.model_data
            storage.model = workload.model_data if is_whole else None
        if not storage.model:
            storage.model_is_in_image = True
            workload.warn(
                f"the model is the folder {quotable(path)}, on no volume that the file names; unless it is "
                "in the endpoint's image, set model to pvc://CLAIM/PATH or s3://BUCKET/PATH"
            )
        return
    inside = posixpath.normpath(posixpath.join(mount.sub_path, posixpath.relpath(path, mount.path)))
    if claim := at(mount.volume, "persistentVolumeClaim.claimName", str):
        storage.model = f"pvc://{claim}/{'' if inside == '.' else inside}"
    elif folder := at(mount.volume, "hostPath.path", str):
        storage.model = f"host://{posixpath.normpath(posixpath.join(folder, inside))}"
        workload.warn(
            f"the model is read from the node's folder {quotable(folder)}: {_HOST_ACCESS}, and "
            "nodeSelector should pick a node that has it. Or copy it to a claim, and use pvc://CLAIM/PATH"
        )
    elif not set(unknowns(mount.origin)) <= {"PWD", "HOME"}:
        known(mount.origin, "the model's volume")


def _cache(mount: Mount, workload: Workload) -> Object | None:
    if mount.claim is not None:
        modes = at(mount.claim, "accessModes", list)
        cache = {
            "size": mount.claim and at(mount.claim, "resources.requests", dict).get("storage"),
            "storageClassName": at(mount.claim, "storageClassName", str),
            "accessMode": "ReadWriteMany" if "ReadWriteMany" in modes else None,
        }
        workload.note("cache makes one new claim for all replicas, on one node unless it is ReadWriteMany")
        return {key: value for key, value in cache.items() if value}
    if claim := at(mount.volume, "persistentVolumeClaim.claimName", str):
        workload.note(
            f"the claim {quotable(claim)} is the cache. Its layout differs from TGI's, so the model is "
            "downloaded once more; a ReadWriteOnce claim serves the old and the new pod only on one node"
        )
        return {"claimName": claim}
    if "hostPath" in mount.volume and workload.labels:
        workload.warn(f"the cache stays on each node, in Roundhouse's own folder there: {_HOST_ACCESS}")
        return {"node": True}
    if "emptyDir" not in mount.volume:
        workload.note(
            f"the cache {quotable(mount.origin)} is not carried over, so each new pod downloads the model; "
            "to keep it, set cache to {size: 100Gi}, {claimName: CLAIM} or {node: true}"
        )
    return None


def _carry(mount: Mount, workload: Workload, storage: Storage, is_needed: bool) -> None:
    is_portable = bool(mount.volume) and not {"emptyDir", "ephemeral"} & mount.volume.keys()
    is_on_host = "hostPath" in mount.volume
    if not is_portable or _holds_secret(mount.volume) or (is_on_host and not is_needed):
        text = f"the volume {quotable(mount.origin)} at {quotable(mount.path)} is not carried over"
        if is_needed:
            workload.warn(
                f"{text}, and a setting names a path in it; copy its files to a claim, then set model to "
                "pvc://CLAIM/PATH, or mount the claim there in podTemplate"
            )
        else:
            workload.note(f"{text}; podTemplate can mount what you still need")
        return
    same = [each["name"] for each in storage.volumes if mount.volume.items() <= each.items()]
    name = same[0] if same else f"imported-{len(storage.volumes) + 1}"
    storage.volumes += [] if same else [{"name": name} | mount.volume]
    storage.mounts.append(
        {"name": name, "mountPath": known(mount.path, "a volume's path")}
        | ({"subPath": mount.sub_path} if mount.sub_path else {})
        | ({"readOnly": True} if is_on_host or is_needed else {})
    )
    if is_on_host:
        workload.warn(f"podTemplate mounts the node's folder {quotable(mount.origin)}: {_HOST_ACCESS}")


def _holds_secret(volume: Object) -> bool:
    options = at(volume, "csi.volumeAttributes", dict) | at(volume, "flexVolume.options", dict)
    return any(is_secret_name(name) or redact(str(value)) != str(value) for name, value in options.items())
