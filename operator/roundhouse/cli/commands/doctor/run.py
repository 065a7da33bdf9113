"""One run of doctor: which checks, in which order, with a cluster or only a gateway."""

import re
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from urllib.parse import quote

from roundhouse.api.base import DNS_LABEL
from roundhouse.api.config import ClusterConfig
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import SYSTEM_NAMESPACE, Object
from roundhouse.cli.client import discovery
from roundhouse.cli.client import kube as cluster
from roundhouse.cli.client.gateway import Gateway, connected
from roundhouse.cli.client.models import ROUTE, Listing, ModelState, Resolved, parsed
from roundhouse.cli.client.target import Target, check_namespace, full_name
from roundhouse.cli.commands.doctor import endpoints
from roundhouse.cli.commands.doctor.advice import Setup
from roundhouse.cli.commands.doctor.cluster_checks import ClusterChecks, chart_values, is_about_rights
from roundhouse.cli.commands.doctor.findings import State, broken, counted, ok, unknown, warning
from roundhouse.cli.commands.doctor.reader import Reader
from roundhouse.cli.commands.doctor.sensors import Sensors
from roundhouse.cli.commands.doctor.trace_request import Follower, Question
from roundhouse.kube.kinds import ENDPOINT

Tell = Callable[..., None]
"""Takes findings, as soon as they are made."""


@dataclass(frozen=True)
class _Cluster:
    reader: Reader
    home: str
    config: ClusterConfig


@dataclass(frozen=True)
class _Reached:
    gateway: Gateway
    models: list[ModelState]


async def visit(target: Target, name: str | None, question: Question | None, tell: Tell) -> None:
    async with AsyncExitStack() as stack:
        usual = None if target.url else cluster.namespace_of(target.context)
        asked = full_name(name, target.namespace, usual) if name else None
        namespace = (asked or "").partition("@")[2] or target.namespace
        check_namespace("NAME@NAMESPACE", namespace)
        found = None
        if usual is None:
            tell(unknown("cluster", "the install, devices, NetworkPolicy and hardware need a kubeconfig"))
        elif found := await _enter(stack, target, tell):
            checks = ClusterChecks(found.reader, found.home, found.config, namespace, usual)
            tell(*await checks.run(with_endpoints=not asked))
        else:
            return
        reached = await _reach(stack, target, tell)
        if asked:
            await _look_into(asked, found, reached, question, tell)
        elif reached and not found:
            models = [model for model in reached.models if namespace in (None, model.namespace)]
            where = f"in {namespace}" if namespace else "in this key's reach"
            tell(*endpoints.overview(list(map(endpoints.judge_model, models)), where))


async def _enter(stack: AsyncExitStack, target: Target, tell: Tell) -> _Cluster | None:
    try:
        client = await stack.enter_async_context(cluster.logged_in(target.context))
        version = await client.call("GET", "/version")
    except InputError:
        raise
    except RoundhouseError as error:
        tell(broken("cluster", str(error), "see to the kubeconfig and its login, or give a gateway's --url"))
        return None
    tell(ok("cluster", f"Kubernetes {version.get('gitVersion')} answers"))
    try:
        home = target.gateway_namespace or await discovery.gateway_home(client)
    except InputError:
        raise
    except RoundhouseError:  # the gateways' own check says why
        home = SYSTEM_NAMESPACE
    reader = Reader(client)
    return _Cluster(reader, home, await chart_values(reader, home))


async def _reach(stack: AsyncExitStack, target: Target, tell: Tell) -> _Reached | None:
    try:
        gateway = await stack.enter_async_context(connected(target))
        usable = await gateway.call("GET", "/v1/models")
    except RoundhouseError as error:
        tell((unknown if is_about_rights(error) else broken)("connection", str(error)))
        return None
    try:
        listing = parsed(Listing, await gateway.call("GET", ROUTE))
    except RoundhouseError as error:
        # Open models are listed and served without a key, and their state is not.
        is_open = not target.key and bool(usable.get("data"))
        tell((unknown if is_open else broken)("connection", str(error)))
        return _Reached(gateway, []) if is_open else None
    if listing.complete:
        tell(ok("connection", f"the gateway answers, and lists {counted(len(listing.data), 'endpoint')}"))
    else:
        advice = "see that gateway pods reach each other's operations port"
        tell(warning("connection", "the gateway answers, but did not hear from all its replicas", advice))
    return _Reached(gateway, listing.data)


async def _look_into(
    asked: str, found: _Cluster | None, reached: _Reached | None, question: Question | None, tell: Tell
) -> None:
    name, unlisted = asked, None
    if reached:
        try:  # it may be an alias, or an adapter's name
            entry = await reached.gateway.call("GET", f"/v1/models/{quote(asked, safe='@')}")
            name = parsed(Resolved, entry).endpoint
        except RoundhouseError as error:
            unlisted = error
    model = next((each for each in reached.models if each.full_name == name), None) if reached else None
    endpoint = await _diagnose(name, found, model, unlisted, tell)
    sensors = Sensors(found.reader, endpoint, found.home, found.config) if found and endpoint else None
    if found and not sensors:
        tell(unknown("hardware", "the endpoint could not be read"))

    obstacle = unlisted or _obstacle(endpoint, model)
    if question and reached and not obstacle:
        setup = _setup(endpoint, model, is_forwarded=bool(found))
        tell(*await Follower(reached.gateway, asked, name, sensors).follow(question, setup))
        return
    if sensors:
        tell(*await sensors.hardware())
    if question:
        tell(unknown("request", obstacle or "the gateway was not reached"))


async def _diagnose(
    name: str, found: _Cluster | None, model: ModelState | None, unlisted: Exception | None, tell: Tell
) -> Object | None:
    endpoint, unread = None, None
    bare, _, namespace = name.partition("@")
    try:
        if found and re.fullmatch(rf"{DNS_LABEL}(\.{DNS_LABEL})*", bare):
            endpoint = await found.reader.get(ENDPOINT, namespace, bare)
    except RoundhouseError as error:
        unread = error
    if endpoint:
        tell(endpoints.judge_endpoint(endpoint), *endpoints.judge_settings(endpoint))
    elif model:
        tell(endpoints.judge_model(model))
    elif isinstance(unlisted, InputError):
        raise unlisted
    elif found and not unread:
        raise InputError(f"there is no InferenceEndpoint {bare} in {namespace}")
    else:
        tell(unknown(endpoints.CHECK, unread or f"the gateway did not give the state of {name}"))
    return endpoint


def _obstacle(endpoint: Object | None, model: ModelState | None) -> str | None:
    """Why a request would show nothing, or be held in vain."""
    if model and model.state in ("Stopped", "Failed") and not model.ready_replicas:
        return f"the endpoint is {model.state.lower()}"
    if not endpoint:
        return None
    if (task := endpoint["spec"].get("task", "generate")) != "generate":
        return f"doctor follows a chat, and this endpoint's task is {task}"
    if endpoints.judge_endpoint(endpoint).state is State.BROKEN and not endpoints.can_answer(endpoint):
        return "the endpoint cannot answer"
    return None


def _setup(endpoint: Object | None, model: ModelState | None, *, is_forwarded: bool) -> Setup:
    spec = endpoint["spec"] if endpoint else {}
    accelerator = model.accelerator if model else None
    engine = model.engine if model else spec.get("engine", "")
    return Setup(engine, accelerator == "cpu", spec, is_forwarded)
