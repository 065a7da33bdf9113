"""Keys as Secrets in the gateway's namespace, made and read with the user's own permissions."""

import base64
import re
import secrets
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from datetime import datetime, timedelta

from roundhouse.api.base import DNS_NAME, did_you_mean
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.keys import ALL, InvalidKeyError, Rates, digest_of, key_from_secret, moment_of
from roundhouse.api.names import API_KEY_LABEL, Object
from roundhouse.cli.client import discovery
from roundhouse.cli.client import kube as cluster
from roundhouse.cli.client.target import check_namespace
from roundhouse.cli.output import table
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import SECRET

_UNITS = {"d": "days", "h": "hours", "m": "minutes", "s": "seconds"}
_LONGEST_NAME = 253


def reach(
    namespaces: Sequence[str], everywhere: bool, models: Sequence[str], usual: str
) -> dict[str, str | None]:
    """`usual` is the context's namespace, which is not assumed beside models that name their own."""
    if namespaces and everywhere:
        raise InputError("give --namespace or --all-namespaces, not both")
    models = [each.strip() for given in models for each in given.split(",")]
    namespaces = [each.strip() for given in namespaces for each in given.split(",")]
    if not namespaces and not everywhere and not (models and all("@" in each for each in models)):
        namespaces = [usual]
    for model in models:
        if namespaces and ALL not in namespaces and model.partition("@")[2] not in ("", *namespaces):
            raise InputError(f"--model: {model} is not in {', '.join(namespaces)}; add its namespace with -n")
    return {
        "namespaces": ALL if everywhere else ",".join(namespaces) if namespaces else None,
        "models": ",".join(models) if models else None,
    }


def expiry(text: str, now: datetime) -> str:
    try:
        span = re.fullmatch(r"([0-9]{1,5})([dhms])", text.strip().lower())
        moment = now + timedelta(**{_UNITS[span[2]]: int(span[1])}) if span else moment_of(text)
    except InvalidKeyError:
        raise InputError(
            f"--expires: {text!r} is neither a date such as 2030-01-31 nor such as 90d"
        ) from None
    if moment <= now:
        raise InputError(f"--expires: {text!r} has passed")
    return f"{moment:%Y-%m-%dT%H:%M:%SZ}"


def new_key(name: str, fields: Mapping[str, object]) -> tuple[str, Object]:
    """The key and its Secret, which the gateway's own reader has accepted."""
    if len(name) > _LONGEST_NAME or not re.fullmatch(DNS_NAME, name):
        raise InputError(f"{name!r} cannot name a Secret: use lower-case letters, digits, - and .")
    key = f"rh-{secrets.token_urlsafe(32)}"
    given = {field: str(value) for field, value in fields.items() if value is not None}
    data = {
        field: base64.b64encode(text.encode(errors="replace")).decode()
        for field, text in (given | {"sha256": digest_of(key)}).items()
    }
    try:
        key_from_secret(name, data)
    except InvalidKeyError as error:
        raise InputError(str(error)) from None
    return key, {"metadata": {"name": name, "labels": {API_KEY_LABEL: "true"}}, "data": data}


def entry_of(secret: Object, now: datetime) -> Object:
    name = secret["metadata"]["name"]
    try:
        key = key_from_secret(name, secret.get("data") or {})
    except InvalidKeyError as error:
        return {"name": name, "problem": str(error)}
    rates, user_rates = key.rates or Rates(0, 0), key.user_rates or Rates(0, 0)
    return {
        "name": name,
        "namespaces": sorted(key.scope.namespaces),
        "models": sorted(key.scope.models),
        "admin": key.admin,
        "requestsPerMinute": rates.requests or None,
        "tokensPerMinute": rates.tokens or None,
        "userHeader": key.user_header or None,
        "userRequestsPerMinute": user_rates.requests or None,
        "userTokensPerMinute": user_rates.tokens or None,
        "expires": key.expires and f"{key.expires:%Y-%m-%dT%H:%M:%SZ}",
        "problem": "it has expired" if key.expires and key.expires <= now else None,
    }


def table_of(entries: Sequence[Object]) -> str:
    def rate(entry: Object, whole: str, each: str) -> str:
        parts = (entry.get(whole), entry.get(each) and f"{entry[each]} a user")
        return ", ".join(map(str, filter(None, parts)))

    rows = [
        (
            entry["name"],
            ",".join(entry.get("namespaces", ())),
            ",".join(entry.get("models", ())),
            "yes" if entry.get("admin") else "",
            rate(entry, "requestsPerMinute", "userRequestsPerMinute"),
            rate(entry, "tokensPerMinute", "userTokensPerMinute"),
            entry.get("expires"),
            entry["problem"],
        )
        for entry in entries
    ]
    head = ("NAME", "NAMESPACES", "MODELS", "ADMIN", "REQUESTS/MIN", "TOKENS/MIN", "EXPIRES", "PROBLEM")
    return table([head, *([cell or "-" for cell in row] for row in rows)])


async def store(secret: Object, context: str | None, namespace: str | None) -> None:
    async with _at_home(context, namespace, "create") as (client, home):
        try:
            await client.call("POST", SECRET.path(home), secret)
        except ApiError as error:
            if error.status == 409:
                name = secret["metadata"]["name"]
                raise InputError(f"{home} has a Secret {name} already: choose another name") from None
            raise


async def stored(context: str | None, namespace: str | None) -> list[Object]:
    async with _at_home(context, namespace, "list") as (client, home):
        return await _listed(client, home)


async def delete(name: str, context: str | None, namespace: str | None) -> None:
    """By way of the list, so that no Secret but a key can go."""
    async with _at_home(context, namespace, "list and delete") as (client, home):
        uids = {each["metadata"]["name"]: each["metadata"]["uid"] for each in await _listed(client, home)}
        if name not in uids:
            raise InputError(f"there is no key {name!r} in {home}{did_you_mean(name, list(uids))}")
        await client.call("DELETE", SECRET.path(home, name), {"preconditions": {"uid": uids[name]}})


async def _listed(client: Client, home: str) -> list[Object]:
    answer = await client.call("GET", SECRET.path(home), query={"labelSelector": f"{API_KEY_LABEL}=true"})
    return list(answer["items"] or ())


@asynccontextmanager
async def _at_home(
    context: str | None, namespace: str | None, verbs: str
) -> AsyncIterator[tuple[Client, str]]:
    check_namespace("--gateway-namespace", namespace)
    async with cluster.logged_in(context) as client:
        home = namespace or await discovery.gateway_home(client)
        try:
            yield client, home
        except ApiError as error:
            if error.status == 403:
                raise RoundhouseError(f"this needs the right to {verbs} Secrets in {home}: {error}") from None
            raise
