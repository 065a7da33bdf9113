"""Works out from the flags which server to measure: a gateway, or any OpenAI-compatible address."""

from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import urlsplit

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import KEY_VARIABLE, Target, parse_base_url, qualify_model_name


@dataclass(frozen=True)
class BenchServer:
    """The server to measure: a Roundhouse gateway, or the OpenAI-compatible server of --base-url."""

    target: Target
    is_gateway: bool = True
    api_prefix: str = "/v1"
    """The part of the path between the target's URL and OpenAI's routes, such as /chat/completions."""

    @classmethod
    def from_base_url(cls, base_url: str) -> Self:
        """Return the server at --base-url.

        As in OpenAI's clients, routes such as /chat/completions are appended to the URL. A URL without a path
        gets /v1 first.
        """
        try:
            url = parse_base_url(base_url)
        except InputError:
            raise InputError(
                "--base-url takes an address such as https://models.example.com/v1, without a user or query; "
                f"a key goes in {KEY_VARIABLE}"
            ) from None
        path = urlsplit(base_url.strip()).path.rstrip("/")
        api_prefix = "/v1" if not path or path.endswith("/v1") else ""
        return cls(replace(Target.from_flags(), url=url), is_gateway=False, api_prefix=api_prefix)

    @property
    def address(self) -> str | None:
        """The base URL to show in the report. None if the gateway is reached through a port-forward."""
        return self.target.url and self.target.url + self.api_prefix

    def request_name(self, model: str, context_namespace: str | None) -> str:
        """Check a --model, and return the name to put in requests.

        For a gateway, a bare name gets the namespace of -n, or else `context_namespace`, if either is set.
        Any other server gets the name as it is.
        """
        if self.is_gateway:
            return qualify_model_name(model, self.target.namespace, context_namespace)
        if not model.strip() or not model.isprintable():
            raise InputError(f"--model: {model!r} is not a model's name")
        return model
