"""Converts a TGI server into the InferenceEndpoint, and any Services, that replace it."""

from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from roundhouse.api.documents import describe_validation_error
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.errors import InputError
from roundhouse.api.names import API_VERSION, ENDPOINT_LABEL, ENGINE_CONTAINER, Object
from roundhouse.api.redaction import HIDDEN, redact
from roundhouse.importers.addresses import build_services, choose_names, object_metadata
from roundhouse.importers.devices import take_accelerator
from roundhouse.importers.environment import build_env, check_size, secret_values
from roundhouse.importers.expansion import ShellScope, unknown_names
from roundhouse.importers.launcher import apply_flags
from roundhouse.importers.server import Note, Server, for_message
from roundhouse.importers.volumes import Storage, take_storage

# The fields of a PodSpec that an endpoint's spec has too. The others go into `podTemplate`.
_SPEC_LEVEL_FIELDS = ("nodeSelector", "tolerations")


@dataclass(frozen=True)
class ImportOptions:
    """The command's options: --engine, --name and --service."""

    engine: str = "tgi"
    name: str | None = None
    service: bool = False


@dataclass(frozen=True)
class ImportResult:
    """What one server becomes, and what the user should be told about it."""

    endpoint: Endpoint
    objects: list[Object]
    """The endpoint as it is printed, then any Services."""
    notes: list[Note]


def import_servers(servers: list[Server], scope: ShellScope, options: ImportOptions) -> list[ImportResult]:
    """Convert each TGI server into an endpoint with a name of its own. The servers are modified."""
    if options.name and len(servers) > 1:
        raise InputError(f"holds {len(servers)} TGI servers, and --name can name only one")
    taken: set[str] = set()
    return [_import_server(server, scope, options, taken) for server in servers]


def _import_server(
    server: Server, scope: ShellScope, options: ImportOptions, taken: set[str]
) -> ImportResult:
    """Convert one TGI server into an endpoint, any Services, and notes for the user.

    `taken` holds the endpoint names that are in use, and the new endpoint's name is added to it. The order of
    the steps matters: each step removes from `server` the variables and resources that it replaces, and
    whatever is left becomes `env` and `resources`.
    """
    check_size(server)
    apply_flags(server, scope)
    check_size(server)  # again, because the flags have become variables
    if not server.model_variable() and not server.env_from:
        causes = "".join(f"; {note.text}" for note in server.notes if note.is_warning)
        raise InputError(f"its TGI server names no model: add --model-id or MODEL_ID{causes}")
    accelerator = take_accelerator(server)
    storage = take_storage(server)
    model = storage.model or server.variable_text(server.model_variable() or "")
    names = choose_names(server, model, requested=options.name, with_service=options.service, taken=taken)
    spec = {
        "engine": options.engine,
        "model": storage.model,
        "aliases": names.aliases,
        "accelerator": accelerator,
        "env": build_env(server, f"{names.endpoint}-secrets"),
        "envFrom": server.env_from,
        "replicas": None if server.replicas == 1 else server.replicas,
        "cache": storage.cache,
        "image": _image_to_keep(server, storage, options.engine),
        "resources": _without_empty({**server.resources}),
        **{field: server.pod_spec.get(field) for field in _SPEC_LEVEL_FIELDS},
        "podTemplate": _without_empty({"spec": _pod_template_spec(server, storage, names.endpoint)}),
    }
    document = {
        "apiVersion": API_VERSION,
        "kind": "InferenceEndpoint",
        "metadata": object_metadata(names.endpoint, server),
        "spec": _without_empty(spec),
    }
    try:
        endpoint = Endpoint.model_validate(document)
    except ValidationError as error:
        raise InputError(
            f"cannot be made an endpoint: {describe_validation_error(error, Endpoint)}"
        ) from None
    objects = [document, *build_services(server, names)]
    return ImportResult(endpoint, objects, _redacted_notes(server))


def _image_to_keep(server: Server, storage: Storage, engine: str) -> str | None:
    """Return the old image if the model is inside it, and otherwise None, for Roundhouse's own image.

    The old image is not kept in general, because the pod starts TGI in a way that old releases do not
    support.
    """
    image = server.image
    if engine != "tgi" or not image or unknown_names(image):
        return None
    if storage.model_is_in_image and "huggingface" not in image and redact(image) == image:
        return image
    server.note(f"it runs Roundhouse's TGI image in place of {for_message(image)}; set image to keep yours")
    return None


def _pod_template_spec(server: Server, storage: Storage, name: str) -> Object:
    """Return the endpoint's `podTemplate.spec`: the old pod's placement rules, and the volumes to keep."""
    pod = {field: value for field, value in server.pod_spec.items() if field not in _SPEC_LEVEL_FIELDS}
    containers = [{"name": ENGINE_CONTAINER, "volumeMounts": storage.mounts}] if storage.mounts else []
    pod = _retarget_selectors(pod, server.labels, name)
    return _without_empty(pod | {"containers": containers, "volumes": storage.volumes})


def _retarget_selectors(data: Any, labels: Object, name: str) -> Any:
    """Return part of a PodSpec, `data`, with its label selectors pointed at the new pods.

    Each selector that matches the old pods' `labels` is changed to match the pods of the endpoint `name`. An
    affinity or spread rule would otherwise stop working, because the new pods have other labels.
    """
    if isinstance(data, list):
        return [_retarget_selectors(each, labels, name) for each in data]
    if not isinstance(data, dict):
        return data
    if _selects(data.get("labelSelector"), labels):
        return data | {"labelSelector": {"matchLabels": {ENDPOINT_LABEL: name}}}
    return {key: _retarget_selectors(value, labels, name) for key, value in data.items()}


def _selects(selector: Any, labels: Object) -> bool:
    """Return whether a label selector matches `labels`.

    Only `matchLabels`, or a single `In` expression with one value, is understood. Anything else gives False.
    """
    match selector:
        case {"matchExpressions": [{"key": str(key), "operator": "In", "values": [value]}]}:
            return bool(labels.get(key) == value)
        case {"matchLabels": dict(wanted)} if wanted:
            return all(labels.get(key) == value for key, value in wanted.items())
    return False


def _without_empty(fields: Object) -> Object:
    """Return the fields whose value is not None, [] or {}. The values 0, False and "" are kept."""
    return {key: value for key, value in fields.items() if value not in (None, [], {})}


def _redacted_notes(server: Server) -> list[Note]:
    """Return the server's notes without duplicates, and with the values of its secrets hidden."""
    notes = list(dict.fromkeys(server.notes))
    for secret in secret_values(server):
        notes = [Note(note.text.replace(secret, HIDDEN), note.is_warning) for note in notes]
    return notes
