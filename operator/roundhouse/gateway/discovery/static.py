"""Models and keys from a file, for running without Kubernetes."""

import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import date, datetime
from typing import Annotated, Any, Self

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints, ValidationError, model_validator
from pydantic.alias_generators import to_camel
from yarl import URL

from roundhouse.api import base
from roundhouse.api.documents import describe, display_name, read_documents
from roundhouse.api.errors import InputError
from roundhouse.api.keys import (
    ALL,
    EVERYTHING,
    LIMIT_FIELDS,
    RATE_FIELDS,
    ApiKey,
    InvalidKeyError,
    limited,
    make_key,
    scope_of,
)
from roundhouse.api.limits import Limits
from roundhouse.api.routing import Link, Routing, fallback_cycle
from roundhouse.engines.registry import ENGINES
from roundhouse.gateway.auth.keys import keyring
from roundhouse.gateway.discovery.source import StaticDirectory
from roundhouse.gateway.discovery.table import Backend, Model, Table, senseless_limits

KEY_VARIABLE = "ROUNDHOUSE_API_KEY"


def _served_name(name: str) -> str:
    if "@" in name or any(character.isspace() for character in name):
        raise ValueError("must have no @ and no spaces")
    return name


def _known_engine(name: str) -> str:
    if name not in ENGINES:
        raise ValueError(f"must be one of {', '.join(sorted(ENGINES))}")
    return name


def _base_url(text: str) -> str:
    problem = "must be a URL such as http://127.0.0.1:9001, without a user, query or fragment"
    try:
        url = URL(text.strip())
    except ValueError:
        raise ValueError(problem) from None
    extras = url.user or url.password or url.query_string or url.fragment
    if url.scheme not in ("http", "https") or not url.host or " " in url.host or extras:
        raise ValueError(problem)
    # People paste the base URL that they give to OpenAI's clients.
    return str(url.origin()) + url.raw_path.rstrip("/").removesuffix("/v1")


_Name = Annotated[str, StringConstraints(min_length=1, max_length=253), AfterValidator(_served_name)]


class _Limits(Limits):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="after")
    def _make_sense(self) -> Self:
        if names := senseless_limits(self):
            raise ValueError(f"{to_camel(names[0])} is out of range")
        return self


class _Route(base.Model):
    name: _Name
    namespace: base.Label = "default"
    engine: Annotated[str, AfterValidator(_known_engine)]
    aliases: list[_Name] = Field(default_factory=list)
    served_model: base.Text | None = None
    backends: Annotated[list[Annotated[str, AfterValidator(_base_url)]], Field(min_length=1)]
    limits: _Limits | None = None
    routing: Routing = Routing()

    @property
    def link(self) -> Link:
        return Link(self.name, self.aliases, self.routing.fallback)

    def model(self, created: int) -> Model:
        served_model, limits = self.served_model or self.name, self.limits or Limits()
        most = self.routing.max_concurrency or 0
        backends = tuple(
            Backend(url, url, self.engine, served_model, limits=limits, max_concurrency=most)
            for url in dict.fromkeys(self.backends)
        )
        model = Model(self.name, self.namespace, self.engine, "Ready", tuple(self.aliases), backends, created)
        return replace(model, weight=self.routing.weight, fallback=self.routing.fallback, queues=bool(most))


class _Key(base.Model):
    name: base.Text
    key: str | None = None
    sha256: str | None = None
    # Unlike a cluster, a file has no tenants to keep apart.
    namespaces: list[str] = Field(default=[ALL])
    models: list[str] = Field(default=[ALL])
    admin: bool = False
    requests_per_minute: int | None = None
    tokens_per_minute: int | None = None
    user_header: str | None = None
    user_requests_per_minute: int | None = None
    user_tokens_per_minute: int | None = None
    expires: str | datetime | date | None = None

    @model_validator(mode="before")
    @classmethod
    def _blank_is_not_all(cls, data: Any) -> Any:
        # Commenting out a list's last entry must not leave a key that reaches everything.
        for field in ("namespaces", "models"):
            if isinstance(data, dict) and field in data and data[field] is None:
                raise ValueError(f"`{field}` is empty; leave it out for all")
        return data

    @model_validator(mode="after")
    def _usable(self) -> Self:
        self.api_key()
        return self

    def api_key(self) -> ApiKey:
        scope = scope_of(self.namespaces, self.models)
        key = make_key(self.name, key=self.key, sha256=self.sha256, scope=scope, admin=self.admin)
        return limited(key, {name: str(value) for name, value in self.dump().items() if name in LIMIT_FIELDS})


class _File(base.Model):
    routes: Annotated[list[_Route], Field(min_length=1)]
    keys: list[_Key] = Field(default_factory=list)

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        seen = set()
        for index, route in enumerate(self.routes):
            if (route.name, route.namespace) in seen:
                raise ValueError(f"routes[{index}].name: {route.name} appears twice; merge their backends")
            seen.add((route.name, route.namespace))
        return self

    @model_validator(mode="after")
    def _fallbacks_lead_somewhere(self) -> Self:
        for index, route in enumerate(self.routes):
            if name := route.routing.fallback:
                links = [each.link for each in self.routes if each.namespace == route.namespace]
                if not any(name in (link.name, *link.aliases) for link in links):
                    raise ValueError(f"routes[{index}].routing.fallback: {route.namespace} has no {name}")
                if cycle := fallback_cycle(route.link, links, route.namespace):
                    raise ValueError(f"routes[{index}].{cycle}")
        return self

    @model_validator(mode="after")
    def _limited_keys_have_their_own_names(self) -> Self:
        names = [key.name for key in self.keys]
        for index, key in enumerate(self.keys):
            if names.count(key.name) > 1 and key.dump().keys() & set(RATE_FIELDS):
                raise ValueError(f"keys[{index}].name: {key.name} appears twice, and limits go by name")
        return self


def load_routes(path: str, environment_key: str | None) -> StaticDirectory:
    documents = read_documents(path)
    if len(documents) != 1:
        raise InputError(f"{display_name(path)}: expected one YAML document, with a list `routes`")
    try:
        file = _File.model_validate(documents[0])
    except ValidationError as error:
        raise InputError(f"{display_name(path)}: {describe(error)}") from None
    now = int(time.time())
    return StaticDirectory(
        Table(route.model(now) for route in file.routes), keyring(_keys(file, environment_key))
    )


def _keys(file: _File, environment_key: str | None) -> Iterator[ApiKey]:
    yield from (entry.api_key() for entry in file.keys)
    if environment_key:
        try:
            yield make_key(KEY_VARIABLE, key=environment_key, sha256=None, scope=EVERYTHING, admin=True)
        except InvalidKeyError:
            raise InputError(f"{KEY_VARIABLE} must be one line of printable ASCII") from None
