"""Finds a ready gateway pod, and the admin key, with the user's own permissions."""

import base64
from contextlib import suppress

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import (
    ADMIN_KEY_SECRET,
    HTTP_PORT_NAME,
    SYSTEM_NAMESPACE,
    Object,
    component_selector,
)
from roundhouse.api.pods import is_ready
from roundhouse.cli.client.target import KEY_VARIABLE, is_sendable
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import POD, SECRET

OR_USE_URL = f"or give the gateway's --url, with a key in {KEY_VARIABLE}"
_SELECTOR = component_selector("gateway")


async def gateway_pod(client: Client, namespace: str | None) -> Object:
    return choose_pod(await _search(client, namespace), namespace)


async def gateway_home(client: Client) -> str:
    return _home_of(await _search(client, None), None)


async def _search(client: Client, namespace: str | None) -> list[Object]:
    pods: list[Object] = []
    if not namespace:
        with suppress(_ForbiddenError):
            pods = await _pods(client, SYSTEM_NAMESPACE)
    return pods or await _pods(client, namespace)


def _home_of(pods: list[Object], namespace: str | None) -> str:
    homes: list[str] = sorted({pod["metadata"]["namespace"] for pod in pods})
    if not homes:
        where = f"the namespace {namespace}" if namespace else "this cluster"
        raise RoundhouseError(
            f"there is no gateway pod in {where}: install Roundhouse's chart, or choose another --context"
        )
    if len(homes) > 1:  # anyone may give a pod these labels, so none is picked by chance
        raise InputError(f"there are gateways in {', '.join(homes)}: choose one with --gateway-namespace")
    return homes[0]


def choose_pod(pods: list[Object], namespace: str | None) -> Object:
    home = _home_of(pods, namespace)
    if not (pod := next(filter(is_ready, pods), None)):
        raise RoundhouseError(
            f"no gateway pod is ready; `kubectl -n {home} describe pods -l {_SELECTOR}` says why"
        )
    return pod


def public_port(pod: Object) -> int:
    for container in pod["spec"]["containers"]:
        for port in container.get("ports", ()):
            if container["name"] == "gateway" and port.get("name") == HTTP_PORT_NAME:
                return int(port["containerPort"])
    raise RoundhouseError(f"the pod {pod['metadata']['name']} has a gateway's labels, but not its port")


async def admin_key(client: Client, pod: Object) -> str | None:
    """From the pod's own namespace, so that a key is never sent to a pod in another."""
    if any("--no-auth" in container.get("args", ()) for container in pod["spec"]["containers"]):
        return None
    namespace = pod["metadata"]["namespace"]
    what = f"the Secret {ADMIN_KEY_SECRET} in {namespace}"
    try:
        secret = await client.find(SECRET.path(namespace, ADMIN_KEY_SECRET))
    except ApiError as error:
        if error.status == 403:
            message = f"you may not read {what}: ask for `get` on it, or put a key in {KEY_VARIABLE}"
            raise RoundhouseError(message) from None
        raise
    if secret is None:
        raise RoundhouseError(
            f"{what} does not exist: the operator makes it when it starts; or put a key in {KEY_VARIABLE}"
        )
    key = base64.b64decode(secret.get("data", {}).get("key", "")).decode("utf-8-sig", "replace").strip()
    if not key or not is_sendable(key):
        raise RoundhouseError(f"{what} has no usable `key`: put an admin key in {KEY_VARIABLE}")
    return key


class _ForbiddenError(RoundhouseError):
    pass


async def _pods(client: Client, namespace: str | None) -> list[Object]:
    try:
        listed = await client.call("GET", POD.path(namespace), query={"labelSelector": _SELECTOR})
    except ApiError as error:
        if error.status == 401:
            raise RoundhouseError(
                "the cluster does not accept the kubeconfig's login: log in again"
            ) from None
        if error.status != 403:
            raise
        raise _ForbiddenError(
            f"you may not list pods in {namespace}: ask for `list` on them, {OR_USE_URL}"
            if namespace
            else f"found no gateway in {SYSTEM_NAMESPACE}, and you may not list pods everywhere to look for "
            f"it: give --gateway-namespace, {OR_USE_URL}"
        ) from None
    return list(listed["items"] or ())
