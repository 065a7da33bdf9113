"""Who is calling, and which models that lets them reach."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime

from roundhouse.api.keys import EVERYTHING, ApiKey, Scope, digest_of
from roundhouse.gateway.discovery.table import Model, Table
from roundhouse.gateway.errors import GatewayError, listed, quoted

log = logging.getLogger(__name__)

Keyring = Mapping[str, ApiKey]

_KEY_REQUIRED = "An API key is required. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
_FULL_NAME = re.compile(r"[a-z0-9][-a-z0-9.]*@[a-z0-9](?:[-a-z0-9]*[a-z0-9])?")


def keyring(keys: Iterable[ApiKey]) -> Keyring:
    """Keys by digest. Of two with one value the first by name counts, so that replicas agree."""
    ring: dict[str, ApiKey] = {}
    for key in sorted(keys, key=lambda key: key.name):
        if (first := ring.setdefault(key.sha256, key)) is not key:
            log.warning("Ignoring the key %s: it has the same value as %s", key.name, first.name)
    return ring


@dataclass(frozen=True, slots=True)
class Caller:
    scopes: tuple[Scope, ...]
    key: ApiKey | None = None
    # Set for a caller who was let in without a valid key, for the open models only.
    refusal: str | None = None

    def may_use(self, model: Model) -> bool:
        return any(scope.allows(model.name, model.namespace) for scope in self.scopes)

    def censored(self, diagnosis: str, table: Table) -> str:
        """A pool's member says for whom it waits, who may be another team's."""

        def shown(name: re.Match[str]) -> str:
            model = table.models.get(name[0])
            return "another model" if model and not self.may_use(model) else name[0]

        return _FULL_NAME.sub(shown, diagnosis)

    def require_key(self) -> None:
        if self.refusal:
            raise _unauthorized(self.refusal)

    def as_admin(self) -> "Caller":
        """Open models are everyone's to use, but not to manage."""
        self.require_key()
        if self.key and not self.key.admin:
            message = f"This route needs an admin key, and the key {self.key.name} is not one."
            raise GatewayError(403, "admin_key_required", message)
        return Caller((self.key.scope,), self.key) if self.key else self

    def resolve(self, name: str, table: Table) -> Model:
        if model := table.find(name, self.scopes):
            return model
        if self.refusal and not any(scope.names(name) for scope in self.scopes):
            raise _unauthorized(self.refusal)
        names = table.names(self.scopes)
        choices = f"Available models: {listed(names)}." if names else "No models are available to you."
        message = f"The model {quoted(name)} does not exist, or you may not use it. {choices}"
        raise GatewayError(404, "model_not_found", message, param="model")

    def name_in_host(self, host: str, table: Table) -> str:
        """The model that a Service's address, NAME or NAME.NAMESPACE and so on, stands for."""
        name, _, rest = host.partition(":")[0].lower().partition(".")
        if table.find(full_name := f"{name}@{rest.partition('.')[0]}", self.scopes):
            return full_name
        try:
            self.resolve(name, table)
        except GatewayError as error:
            message = f"{error.message} The Host header named the model; /models/{{name}} can name another."
            raise GatewayError(error.status, error.code, message, headers=error.headers) from None
        return name


@dataclass(frozen=True, slots=True)
class Policy:
    keys_required: bool = True
    open_models: Scope | None = None
    # Those whose pages may call the gateway.
    origins: frozenset[str] = frozenset()

    def identify(self, headers: Mapping[str, str], keys: Keyring) -> Caller:
        if not self.keys_required:
            return Caller((EVERYTHING,))
        shared = (self.open_models,) if self.open_models else ()
        presented = _presented_keys(headers)
        refusal = "The API key is not valid." if presented else _KEY_REQUIRED
        for value in presented:
            # Looking up a digest leaks nothing about the key through timing.
            if key := keys.get(digest_of(value)):
                if not key.expires or datetime.now(UTC) < key.expires:
                    return Caller((key.scope, *shared), key)
                refusal = f"The API key expired at {key.expires:%Y-%m-%d %H:%M:%S} UTC."
        if not shared:
            raise _unauthorized(refusal)
        # OpenAI's clients insist on some key, so a placeholder counts as none.
        return Caller(shared, refusal=refusal)


def _presented_keys(headers: Mapping[str, str]) -> list[str]:
    scheme, _, token = headers.get("Authorization", "").partition(" ")
    values = (token if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
    return [value.strip() for value in values if value.strip()]


def _unauthorized(message: str) -> GatewayError:
    return GatewayError(401, "invalid_api_key", message, headers={"WWW-Authenticate": "Bearer"})
