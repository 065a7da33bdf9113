"""Works out from flags and variables which gateway, key and model the user means."""

import os
import re
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from roundhouse.api.errors import InputError
from roundhouse.api.names import FullName

KEY_VARIABLE = "ROUNDHOUSE_API_KEY"


@dataclass(frozen=True)
class Target:
    """Where a command sends its requests: to `url`, or else to the gateway in the kubeconfig's cluster."""

    url: str | None
    context: str | None
    gateway_namespace: str | None
    namespace: str | None
    """The value of -n, which says where to look for models."""
    key: str | None = field(repr=False)

    @classmethod
    def from_flags(
        cls,
        *,
        url: str | None = None,
        context: str | None = None,
        gateway_namespace: str | None = None,
        namespace: str | None = None,
    ) -> Self:
        """Check the flags, and read the API key from the environment."""
        if url and context:
            raise InputError("--context and --url (or ROUNDHOUSE_URL) each name a gateway: give only one")
        check_namespace("--gateway-namespace", gateway_namespace)
        check_namespace("--namespace", namespace)
        key = os.environ.get(KEY_VARIABLE, "").strip()
        if not is_header_safe(key):
            raise InputError(f"{KEY_VARIABLE} holds a space or a character that no key has")
        return cls(
            url=parse_base_url(url) if url else None,
            context=context,
            gateway_namespace=gateway_namespace,
            namespace=namespace,
            key=key or None,
        )


def is_header_safe(key: str) -> bool:
    """Return whether the key can be sent as a bearer token: it has only visible ASCII characters."""
    return bool(re.fullmatch(r"[!-~]*", key))


def parse_base_url(text: str) -> str:
    """Validate a gateway's URL, and return it without a trailing `/` or `/v1`.

    Errors never quote the URL, because it may hold a password.
    """
    text = text.strip()
    try:
        url = urlsplit(text)
        is_address = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        is_address = False
    if not is_address or re.search(r"[^!-~]", text):
        raise InputError("--url (or ROUNDHOUSE_URL) is not an address such as https://models.example.com")
    if url.username is not None or url.query or url.fragment:
        raise InputError(f"--url (or ROUNDHOUSE_URL) takes no user or query; a key goes in {KEY_VARIABLE}")
    return url._replace(path=url.path.rstrip("/").removesuffix("/v1")).geturl()


def check_model_name(name: str, flag_namespace: str | None) -> None:
    """Refuse a name that is neither NAME nor NAME@NAMESPACE, or that contradicts `flag_namespace` (-n)."""
    parsed = FullName.parse(name)
    has_empty_namespace = "@" in name and not parsed.namespace
    if not parsed.name.strip(".") or not name.isprintable() or has_empty_namespace:
        raise InputError(f"{name!r} is neither NAME nor NAME@NAMESPACE")
    if parsed.namespace and flag_namespace and parsed.namespace != flag_namespace:
        raise InputError(f"{name} is not in the namespace {flag_namespace}: leave out -n")


def qualify_model_name(name: str, flag_namespace: str | None, context_namespace: str | None) -> str:
    """Check a model's name, and return it as NAME@NAMESPACE.

    The namespace comes from the name itself, else from -n (`flag_namespace`), else from the kubeconfig's
    context. If none of them gives a namespace, the bare name is returned, and the gateway looks it up.
    """
    check_model_name(name, flag_namespace)
    parsed = FullName.parse(name)
    return str(FullName(parsed.name, parsed.namespace or flag_namespace or context_namespace or ""))


def check_namespace(flag: str, name: str | None) -> None:
    """Refuse a value of `flag` that cannot be the name of a namespace. An absent value is accepted."""
    if name and not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", name):
        raise InputError(f"{flag}: {name!r} is not a name that Kubernetes allows for a namespace")
