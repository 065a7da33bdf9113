"""Finds a ready gateway pod, and the admin key, with the user's own permissions."""

import base64
from contextlib import suppress

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import ADMIN_KEY_SECRET, HTTP_PORT_NAME, SYSTEM_NAMESPACE, component_selector
from roundhouse.api.objects import Pod
from roundhouse.cli.client.errors import ForbiddenError
from roundhouse.cli.client.target import KEY_VARIABLE, is_header_safe
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import POD, SECRET

OR_USE_URL = f"or give the gateway's --url, with a key in {KEY_VARIABLE}"
_GATEWAY_SELECTOR = component_selector("gateway")


async def find_gateway_pod(client: Client, namespace: str | None) -> Pod:
    """Return a ready gateway pod in `namespace`. If `namespace` is None, search the cluster."""
    pods = await _search_gateway_pods(client, namespace)
    found_in = _only_namespace(pods, searched_namespace=namespace)
    for pod in pods:
        if pod.is_ready:
            return pod
    raise RoundhouseError(
        f"no gateway pod is ready; `kubectl -n {found_in} describe pods -l {_GATEWAY_SELECTOR}` says why"
    )


async def find_gateway_namespace(client: Client) -> str:
    """Return the namespace in which Roundhouse is installed, whether or not a gateway pod is ready."""
    return _only_namespace(await _search_gateway_pods(client, None), searched_namespace=None)


def public_port(pod: Pod) -> int:
    """Return the port on which a gateway pod serves clients."""
    for container in pod.spec["containers"]:
        for port in container.get("ports", ()):
            if container["name"] == "gateway" and port.get("name") == HTTP_PORT_NAME:
                return int(port["containerPort"])
    raise RoundhouseError(f"the pod {pod.name} has a gateway's labels, but not its port")


async def read_admin_key(client: Client, pod: Pod) -> str | None:
    """Return the admin key for a gateway pod, or None if that gateway needs no keys.

    The Secret is read from the pod's own namespace, so that a key is never sent to a pod in another.
    """
    if any("--no-auth" in container.get("args", ()) for container in pod.spec["containers"]):
        return None
    subject = f"the Secret {ADMIN_KEY_SECRET} in {pod.namespace}"
    try:
        secret = await client.find(SECRET.path(pod.namespace, ADMIN_KEY_SECRET))
    except ApiError as error:
        if error.status == 403:
            message = f"you may not read {subject}: ask for `get` on it, or put a key in {KEY_VARIABLE}"
            raise ForbiddenError(message) from None
        raise
    if secret is None:
        raise RoundhouseError(
            f"{subject} does not exist: the operator makes it when it starts; or put a key in {KEY_VARIABLE}"
        )
    key = base64.b64decode(secret.get("data", {}).get("key", "")).decode("utf-8-sig", "replace").strip()
    if not key or not is_header_safe(key):
        raise RoundhouseError(f"{subject} has no usable `key`: put an admin key in {KEY_VARIABLE}")
    return key


async def _search_gateway_pods(client: Client, namespace: str | None) -> list[Pod]:
    """List the gateway pods in `namespace`.

    If `namespace` is None, try Roundhouse's default namespace first, and then the whole cluster.
    """
    if not namespace:
        with suppress(ForbiddenError):
            if pods := await _list_gateway_pods(client, SYSTEM_NAMESPACE):
                return pods
    return await _list_gateway_pods(client, namespace)


async def _list_gateway_pods(client: Client, namespace: str | None) -> list[Pod]:
    """List the gateway pods in this namespace, or in all namespaces if it is None."""
    try:
        body = await client.call("GET", POD.path(namespace), query={"labelSelector": _GATEWAY_SELECTOR})
    except ApiError as error:
        if error.status == 401:
            message = "the cluster does not accept the kubeconfig's login: log in again"
            raise RoundhouseError(message) from None
        if error.status != 403:
            raise
        if namespace:
            message = f"you may not list pods in {namespace}: ask for `list` on them"
        else:
            message = (
                f"found no gateway in {SYSTEM_NAMESPACE}, and you may not list pods everywhere to look for "
                "it: give --gateway-namespace"
            )
        raise ForbiddenError(f"{message}, {OR_USE_URL}") from None
    return [Pod.parse(item) for item in body["items"] or ()]


def _only_namespace(pods: list[Pod], *, searched_namespace: str | None) -> str:
    """Return the namespace of the gateway pods. Raises if there are no pods, or several namespaces.

    `searched_namespace` is only for the error message. It is None if the whole cluster was searched.
    """
    namespaces = sorted({pod.namespace for pod in pods})
    if not namespaces:
        where = f"the namespace {searched_namespace}" if searched_namespace else "this cluster"
        raise RoundhouseError(
            f"there is no gateway pod in {where}: install Roundhouse's chart, or choose another --context"
        )
    if len(namespaces) > 1:  # anyone can give a pod the gateway's labels, so the user has to choose
        raise InputError(
            f"there are gateways in {', '.join(namespaces)}: choose one with --gateway-namespace"
        )
    return namespaces[0]
