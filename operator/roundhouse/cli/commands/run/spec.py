"""The endpoint that `roundhouse run` makes for a model, and whether one that exists will do."""

import os.path
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import describe
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.errors import InputError, SpecError
from roundhouse.api.names import API_VERSION, ENDPOINT_KIND, Object
from roundhouse.api.redaction import redact
from roundhouse.api.sources import Hub, OllamaName, Source, format_source, last_name, parse_source
from roundhouse.cli.options import engine_named
from roundhouse.engines.registry import ENGINES
from roundhouse.scheduler.nodes import nodes_of, usable_nodes
from roundhouse.settings.environment import resolve
from roundhouse.sizing.endpoint import name_for
from roundhouse.workloads.pod.accelerators import BUILT_IN
from roundhouse.workloads.revisions import build_revision

# In GiB. Left alone, vLLM on a CPU sizes its cache by the whole node's memory.
_CPU_CACHE = {"name": "VLLM_CPU_KVCACHE_SPACE", "value": "4"}
_WHEN_ABSENT = {"accelerator.count": 1, "accelerator.type": "cpu"}


@dataclass(frozen=True)
class Wish:
    source: Source
    name: str
    fields: dict[str, Any]
    """What flags asked for, by dotted path in the spec."""

    @classmethod
    def of(
        cls,
        model: str,
        name: str | None = None,
        engine: str | None = None,
        accelerator: str | None = None,
        count: int | None = None,
        max_model_len: int | None = None,
        credentials: str | None = None,
        pool: str | None = None,
        idle_timeout: str | None = None,
    ) -> Self:
        source = _source(model)
        engine = engine and engine_named(engine)
        if credentials and redact(credentials) != credentials:
            raise InputError("--credentials takes the name of a Secret, not the token itself")
        if pool and count and not accelerator:
            raise InputError("--count with --pool needs --accelerator too, naming the pool's type")
        fields = {
            "engine": engine,
            "accelerator.type": accelerator and accelerator.lower(),
            "accelerator.count": count,
            "options.maxModelLen": max_model_len,
            "credentials.secretName": credentials,
            "pool.name": pool,
            "scaling.idleTimeout": idle_timeout,
        }
        wish = cls(source, name or name_for(source), {key: value for key, value in fields.items() if value})
        # Before anything connects, so with a stand-in for the type that the nodes will decide.
        stand_in = {"accelerator.type": "nvidia"} if wish.needs_nodes else {}
        _validated(_document(wish, "default", wish.fields | stand_in))
        return wish

    @property
    def engine(self) -> str:
        return str(self.fields.get("engine") or engine_for(self.source))

    @property
    def needs_nodes(self) -> bool:
        return not self.fields.keys() & {"accelerator.type", "pool.name"}


def engine_for(source: Source) -> str:
    match source:
        case OllamaName():
            return "ollama"
        case Hub(repo, _, file, quant):
            is_gguf = bool(quant) or "gguf" in (file or repo).lower()
        case _:
            is_gguf = "gguf" in last_name(source).lower()
    return "llamacpp" if is_gguf else "vllm"


def accelerator_for(engine: str, nodes: list[Object], count: int | None = None) -> str:
    """The built-in profile with the most devices that this engine's pod could be placed on."""
    offered = {}
    for name, hardware in BUILT_IN.items():
        if hardware.resource and any(key == engine and name in each.images for key, each in ENGINES.items()):
            usable = usable_nodes({"tolerations": hardware.tolerations}, nodes, ())
            having = nodes_of({}, hardware.resource, nodes, ())
            sizes = [node.devices for node in having if node.is_open and node.name in usable]
            if any(size >= (count or 1) for size in sizes):
                offered[name] = sum(sizes)
    if count and not offered:
        raise InputError(f"--count: no open node offers {count} for {engine}; name the --accelerator too")
    return max(offered, key=offered.__getitem__, default="cpu")


def draft(wish: Wish, namespace: str, nodes: list[Object]) -> Object:
    fields: dict[str, Any] = {"engine": wish.engine, **wish.fields}
    if wish.needs_nodes:
        fields["accelerator.type"] = accelerator_for(wish.engine, nodes, fields.get("accelerator.count"))
    if (wish.engine, fields.get("accelerator.type")) == ("vllm", "cpu"):
        fields["env"] = [_CPU_CACHE]
    document = _document(wish, namespace, fields)
    endpoint = _validated(document)
    if fields.get("accelerator.type") in BUILT_IN:  # only the operator knows pools and the admin's profiles
        try:
            build_revision(endpoint, resolve(endpoint.spec, {}), ClusterConfig())
        except SpecError as error:
            raise InputError(f"the endpoint would not start: {error}") from None
    return document


def check_reusable(existing: Object, wish: Wish) -> None:
    """Someone may rely on it as it is, so it is never changed."""
    name, namespace, spec = wish.name, existing["metadata"]["namespace"], existing["spec"]
    model = spec.get("model") or existing.get("status", {}).get("model") or ""
    source = None
    with suppress(ValueError):
        source = parse_source(model)
    if source != wish.source:
        raise InputError(
            f"{name}@{namespace} exists and serves {redact(model) or 'another model'}: give another --name, "
            f"or talk to it with `roundhouse chat {name}@{namespace}`"
        )
    for path, wanted in wish.fields.items():
        section, _, key = path.rpartition(".")
        has = (spec.get(section, {}) if section else spec).get(key, _WHEN_ABSENT.get(path))
        if has != wanted:
            raise InputError(
                f"{name}@{namespace} exists with {path} {'unset' if has is None else has}, not {wanted}: "
                f"give another --name, or first run `kubectl -n {namespace} delete ie {name}`"
            )


def _source(model: str) -> Source:
    if "://" not in model and (os.path.isfile(model) or model.startswith(("/", ".", "~"))):  # noqa: PTH113
        raise InputError(
            "MODEL: the cluster cannot read this machine's files; name the place as pvc://claim/path, "
            "host:///path (a node's disk) or file:///path (in the image)"
        )
    try:
        source = parse_source(model)
    except ValueError as error:
        raise InputError(f"MODEL: {error}") from None
    if isinstance(source, Hub) and source.quant and "/" not in source.repo:
        raise InputError(f"MODEL: for a model of Ollama's library, write ollama://{format_source(source)}")
    return source


def _document(wish: Wish, namespace: str, fields: dict[str, Any]) -> Object:
    spec: Object = {"model": format_source(wish.source)}
    for path, value in fields.items():
        section, _, key = path.rpartition(".")
        (spec.setdefault(section, {}) if section else spec)[key] = value
    metadata = {"name": wish.name, "namespace": namespace}
    return {"apiVersion": API_VERSION, "kind": ENDPOINT_KIND, "metadata": metadata, "spec": spec}


def _validated(document: Object) -> Endpoint:
    try:
        return Endpoint.model_validate(document)
    except ValidationError as error:
        raise InputError(f"the endpoint: {describe(error)}") from None
