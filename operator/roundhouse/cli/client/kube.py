"""Reading from the user's cluster, chosen as kubectl would choose it."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import yaml
from kubernetes.aio.config import ConfigException
from kubernetes.aio.config.kube_config import KUBE_CONFIG_DEFAULT_LOCATION, KubeConfigMerger

from roundhouse.api.base import DNS_NAME
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import Object
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import ENDPOINT, NODE


@asynccontextmanager
async def logged_in(context: str | None) -> AsyncIterator[Client]:
    if context and (names := _contexts()[0]) and context not in names:
        raise InputError(f"--context: the kubeconfig has no {context!r}, only {', '.join(names)}")
    client = await Client.connect(context=context)
    try:
        yield client
    finally:
        await client.close()


def namespace_of(context: str | None) -> str:
    contexts, current = _contexts()
    return str(contexts.get(context or current or "", {}).get("namespace") or "default")


async def list_nodes(client: Client, if_refused: RoundhouseError) -> list[Object]:
    try:
        return list((await client.call("GET", NODE.path()))["items"])
    except ApiError as error:
        if error.status == 403:
            raise if_refused from None
        raise


def get_endpoint(name: str, namespace: str | None, context: str | None) -> Object:
    for word in filter(None, (name, namespace)):
        if not re.fullmatch(DNS_NAME, word):
            raise InputError(f"{word!r} is neither a file nor a name that Kubernetes allows")
    return asyncio.run(_get_endpoint(name, namespace, context))


async def _get_endpoint(name: str, namespace: str | None, context: str | None) -> Object:
    async with logged_in(context) as client:
        namespace = namespace or namespace_of(context)
        endpoint = await client.find(ENDPOINT.path(namespace, name))
    if endpoint is None:
        raise InputError(f"there is no file {name}, and no InferenceEndpoint of that name in {namespace}")
    return endpoint


def _contexts() -> tuple[dict[str, Object], str | None]:
    """By name, and the current one's name. There are none inside a pod; `connect` reports a broken file."""
    try:
        merged = KubeConfigMerger(KUBE_CONFIG_DEFAULT_LOCATION).config
        config = merged.value if merged else {}
        contexts = {each["name"]: each["context"] for each in config.get("contexts") or ()}
    except (ConfigException, OSError, TypeError, yaml.YAMLError):
        return {}, None
    return {name: each.value for name, each in contexts.items()}, config.get("current-context")
