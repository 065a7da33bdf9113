"""From a TGI server to the objects that replace it."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from roundhouse.api.documents import describe
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.errors import InputError
from roundhouse.api.names import API_VERSION, ENDPOINT_LABEL, ENGINE_CONTAINER, Object
from roundhouse.api.redaction import HIDDEN, redact
from roundhouse.importers.addresses import metadata, names_of, services_of
from roundhouse.importers.devices import accelerator_of
from roundhouse.importers.environment import check_size, env_of, secrets_of
from roundhouse.importers.expansion import Scope, unknowns
from roundhouse.importers.launcher import apply_flags
from roundhouse.importers.volumes import Storage, storage_of
from roundhouse.importers.workload import Note, Workload, quotable

_IN_SPEC = ("nodeSelector", "tolerations")


@dataclass(frozen=True)
class Choices:
    engine: str = "tgi"
    name: str | None = None
    service: bool = False


@dataclass(frozen=True)
class Imported:
    endpoint: Endpoint
    objects: list[Object]
    """The endpoint as it is printed, then any Services."""
    notes: list[Note]


def import_servers(servers: list[Workload], scope: Scope, choices: Choices) -> list[Imported]:
    if choices.name and len(servers) > 1:
        raise InputError(f"holds {len(servers)} TGI servers, and --name can name only one")
    taken: set[str] = set()
    return [_imported(server, scope, choices, taken) for server in servers]


def _imported(workload: Workload, scope: Scope, choices: Choices, taken: set[str]) -> Imported:
    check_size(workload)
    apply_flags(workload, scope)
    check_size(workload)
    if not workload.model_variable() and not workload.env_from:
        causes = "".join(f"; {note.text}" for note in workload.notes if note.is_warning)
        raise InputError(f"its TGI server names no model: add --model-id or MODEL_ID{causes}")
    accelerator = accelerator_of(workload)
    storage = storage_of(workload)
    model = storage.model or workload.text(workload.model_variable() or "")
    names = names_of(workload, model, choices.name, choices.service, taken)
    spec = {
        "engine": choices.engine,
        "model": storage.model,
        "aliases": names.aliases,
        "accelerator": accelerator,
        "env": env_of(workload, f"{names.endpoint}-secrets"),
        "envFrom": workload.env_from,
        "replicas": None if workload.replicas == 1 else workload.replicas,
        "cache": storage.cache,
        "image": _image(workload, storage, choices.engine),
        "resources": _without_empty({**workload.resources}),
        **{field: workload.pod.get(field) for field in _IN_SPEC},
        "podTemplate": _without_empty({"spec": _pod(workload, storage, names.endpoint)}),
    }
    document = {
        "apiVersion": API_VERSION,
        "kind": "InferenceEndpoint",
        "metadata": metadata(names.endpoint, workload),
        "spec": _without_empty(spec),
    }
    try:
        endpoint = Endpoint.model_validate(document)
    except ValidationError as error:
        raise InputError(f"cannot be made an endpoint: {describe(error, Endpoint)}") from None
    objects = [document, *services_of(workload, names)]
    return Imported(endpoint, objects, _without_secrets(workload))


def _image(workload: Workload, storage: Storage, engine: str) -> str | None:
    """Only for a model inside it: the pod starts TGI in a way that old releases lack."""
    image = workload.image
    if engine != "tgi" or not image or unknowns(image):
        return None
    if storage.model_is_in_image and "huggingface" not in image and redact(image) == image:
        return image
    workload.note(f"it runs Roundhouse's TGI image in place of {quotable(image)}; set image to keep yours")
    return None


def _pod(workload: Workload, storage: Storage, name: str) -> Object:
    pod = {field: value for field, value in workload.pod.items() if field not in _IN_SPEC}
    containers = [{"name": ENGINE_CONTAINER, "volumeMounts": storage.mounts}] if storage.mounts else []
    own = _retargeted(pod, workload.labels, name)
    return _without_empty(own | {"containers": containers, "volumes": storage.volumes})


def _retargeted(data: Any, labels: Object, name: str) -> Any:
    """A rule that spread the old pods must spread the new ones, which have other labels."""
    if isinstance(data, list):
        return [_retargeted(each, labels, name) for each in data]
    if not isinstance(data, dict):
        return data
    if _selects(data.get("labelSelector"), labels):
        return data | {"labelSelector": {"matchLabels": {ENDPOINT_LABEL: name}}}
    return {key: _retargeted(value, labels, name) for key, value in data.items()}


def _selects(selector: Any, labels: Object) -> bool:
    match selector:
        case {"matchExpressions": [{"key": str(key), "operator": "In", "values": [value]}]}:
            return bool(labels.get(key) == value)
        case {"matchLabels": dict(wanted)} if wanted:
            return all(labels.get(key) == value for key, value in wanted.items())
    return False


def _without_empty(fields: Object) -> Object:
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _without_secrets(workload: Workload) -> list[Note]:
    notes = list(dict.fromkeys(workload.notes))
    for secret in secrets_of(workload):
        notes = [Note(note.text.replace(secret, HIDDEN), note.is_warning) for note in notes]
    return notes
