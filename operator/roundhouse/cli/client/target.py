"""Which gateway, key and model the user means."""

import os
import re
from dataclasses import dataclass, field
from typing import Annotated, Self
from urllib.parse import urlsplit

import typer

from roundhouse.api.errors import InputError

KEY_VARIABLE = "ROUNDHOUSE_API_KEY"

Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        envvar="ROUNDHOUSE_URL",
        help=f"A gateway's address, used without the kubeconfig. The key comes from {KEY_VARIABLE}.",
    ),
]
GatewayNamespace = Annotated[
    str | None,
    typer.Option(
        metavar="NS",
        envvar="ROUNDHOUSE_GATEWAY_NAMESPACE",
        help="Where Roundhouse is installed. Searched for when absent.",
    ),
]
Namespace = Annotated[str | None, typer.Option("--namespace", "-n", metavar="NS", help="As in kubectl.")]
ModelName = Annotated[str, typer.Argument(metavar="NAME", help="A model, or NAME@NAMESPACE.")]


@dataclass(frozen=True)
class Target:
    url: str | None
    context: str | None
    gateway_namespace: str | None
    namespace: str | None
    key: str | None = field(repr=False)

    @classmethod
    def of(
        cls, url: str | None, context: str | None, gateway_namespace: str | None, namespace: str | None
    ) -> Self:
        if url and context:
            raise InputError("--context and --url (or ROUNDHOUSE_URL) each name a gateway: give only one")
        check_namespace("--gateway-namespace", gateway_namespace)
        check_namespace("--namespace", namespace)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not is_sendable(key):
            raise InputError(f"{KEY_VARIABLE} holds a space or a character that no key has")
        return cls(base_url(url) if url else None, context, gateway_namespace, namespace, key or None)


def is_sendable(key: str) -> bool:
    return bool(re.fullmatch(r"[!-~]*", key))


def base_url(text: str) -> str:
    """Messages leave the text out, as it may hold a password."""
    try:
        url = urlsplit(text.strip())
        is_address = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_address = False
    if not is_address or re.search(r"[^!-~]", text.strip()):
        raise InputError("--url (or ROUNDHOUSE_URL) is not an address such as https://models.example.com")
    if url.username is not None or url.query or url.fragment:
        raise InputError(f"--url (or ROUNDHOUSE_URL) takes no user or query; a key goes in {KEY_VARIABLE}")
    return url._replace(path=url.path.rstrip("/").removesuffix("/v1")).geturl()


def full_name(name: str, asked: str | None, usual: str | None) -> str:
    """`asked` is the namespace of -n, and `usual` the context's. With neither, the gateway looks it up."""
    bare, at, own = name.partition("@")
    if not bare.strip(".") or not name.isprintable() or (at and not own):
        raise InputError(f"{name!r} is neither NAME nor NAME@NAMESPACE")
    if own and asked and own != asked:
        raise InputError(f"{name} is not in the namespace {asked}: leave out -n")
    namespace = own or asked or usual
    return f"{bare}@{namespace}" if namespace else bare


def check_namespace(flag: str, name: str | None) -> None:
    if name and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise InputError(f"{flag}: {name!r} is not a name that Kubernetes allows for a namespace")
