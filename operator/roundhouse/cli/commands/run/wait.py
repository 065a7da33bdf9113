"""Creates an endpoint with the user's own permissions, and follows its conditions until it serves."""

import asyncio
import time
from dataclasses import dataclass
from typing import Literal

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import Object
from roundhouse.api.pods import condition
from roundhouse.cli.client.kube import list_nodes, logged_in, namespace_of
from roundhouse.cli.commands.load.wait import POLL_SECONDS
from roundhouse.cli.commands.run.spec import Wish, check_reusable, draft
from roundhouse.cli.output import duration
from roundhouse.cli.terminal import say, say_step
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import ENDPOINT

_UNSEEN = "waiting for the operator"
_OPERATOR_SECONDS = 20  # a standby takes the Lease in 15


@dataclass(frozen=True)
class Standing:
    outcome: Literal["starting", "ready", "asleep", "failed"]
    words: str


def standing_of(endpoint: Object) -> Standing:
    status = endpoint.get("status", {})
    if status.get("observedGeneration") != endpoint["metadata"]["generation"]:
        return Standing("starting", _UNSEEN)
    ready, phase = condition(endpoint, "Ready"), status.get("phase")
    words = ": ".join(filter(None, (ready.get("reason"), ready.get("message"))))
    if ready.get("status") == "True":
        return Standing("asleep" if phase == "Sleeping" else "ready", words)
    # A rollback will not mend itself either, whatever the revision before it is doing.
    is_over = phase in ("Failed", "Stopped") or ready.get("reason") == "RolledBack"
    return Standing("failed" if is_over else "starting", words)


async def start(wish: Wish, namespace: str | None, context: str | None, patience: float) -> str:
    """Gives the endpoint's full name, once it serves or can be woken."""
    async with logged_in(context) as client:
        namespace = namespace or namespace_of(context)
        if existing := await client.find(ENDPOINT.path(namespace, wish.name)):
            check_reusable(existing, wish)
            say(f"Using {wish.name}@{namespace}, which exists")
        else:
            await _create(client, wish, namespace)
        await _follow(client, wish.name, namespace, patience)
    return f"{wish.name}@{namespace}"


async def _create(client: Client, wish: Wish, namespace: str) -> None:
    if_refused = InputError("you may not list nodes: give --accelerator, such as nvidia or cpu")
    document = draft(wish, namespace, await list_nodes(client, if_refused) if wish.needs_nodes else [])
    try:
        await client.call("POST", ENDPOINT.path(namespace), document)
    except ApiError as error:
        if error.status == 404 and namespace in str(error).split('"')[1:2]:
            raise InputError(f"there is no namespace {namespace}") from None
        if error.status == 404:
            raise RoundhouseError(
                "the cluster has no InferenceEndpoints: install Roundhouse's chart"
            ) from None
        raise (InputError(str(error)) if error.status == 422 else error) from None
    spec = document["spec"]
    place = f"the pool {spec['pool']['name']}" if "pool" in spec else spec["accelerator"]["type"]
    say(f"Created {wish.name}@{namespace}: {spec['engine']} on {place}")
    say(f"It stays until `kubectl -n {namespace} delete ie {wish.name}`")


async def _follow(client: Client, name: str, namespace: str, patience: float) -> None:
    started, shown, full = time.monotonic(), _UNSEEN, f"{name}@{namespace}"
    while True:
        standing = await _look(client, name, namespace)
        words, seconds = standing.words, time.monotonic() - started
        if standing.outcome == "failed":
            raise RoundhouseError(
                f"{full} does not serve: {words}\n"
                f"`kubectl -n {namespace} edit ie {name}` changes it; `roundhouse logs {full}` shows its log"
            )
        if standing.outcome != "starting":
            say(
                f"{full} is ready after {seconds:.1f} s"
                if standing.outcome == "ready"
                else f"{full}: {words}"
            )
            return
        if words == _UNSEEN and seconds > _OPERATOR_SECONDS:
            words += f"; check that it runs, and that it watches {namespace}"
        if seconds >= patience:
            raise RoundhouseError(f"{full} is not ready after {duration(seconds)}, and keeps trying: {words}")
        if words != shown:
            shown = words
            say_step(seconds, words)
        await asyncio.sleep(POLL_SECONDS)


async def _look(client: Client, name: str, namespace: str) -> Standing:
    try:
        endpoint = await client.find(ENDPOINT.path(namespace, name))
    except ApiError as error:
        if 400 <= error.status < 500 and error.status != 429:
            raise
        return Standing("starting", str(error))
    if endpoint is None:
        raise RoundhouseError(f"{name}@{namespace} was deleted")
    return standing_of(endpoint)
