"""What is measured: a gateway, or any OpenAI address."""

from dataclasses import dataclass, replace
from typing import Self
from urllib.parse import urlsplit

from roundhouse.api.errors import InputError
from roundhouse.cli.client.gateway import Gateway
from roundhouse.cli.client.target import KEY_VARIABLE, Target, base_url, full_name


@dataclass(frozen=True)
class Server:
    target: Target
    is_gateway: bool = True
    root: str = "/v1"
    """What comes between the target's URL and OpenAI's routes."""

    @classmethod
    def of(
        cls,
        address: str | None,
        url: str | None,
        context: str | None,
        gateway_namespace: str | None,
        namespace: str | None,
    ) -> Self:
        if address is None:
            return cls(Target.of(url, context, gateway_namespace, namespace))
        if context or namespace:
            raise InputError("--base-url needs no cluster: leave out --context and -n")
        try:
            base = base_url(address)
        except InputError:
            raise InputError(
                "--base-url takes an address such as https://models.example.com/v1, without a user or query; "
                f"a key goes in {KEY_VARIABLE}"
            ) from None
        # As OpenAI's clients take it, but a bare host means its /v1.
        path = urlsplit(address.strip()).path.rstrip("/")
        root = "/v1" if not path or path.endswith("/v1") else ""
        return cls(replace(Target.of(None, None, None, None), url=base), False, root)

    @property
    def address(self) -> str | None:
        """None for a port-forward."""
        return self.target.url and self.target.url + self.root

    def name_of(self, model: str, usual_namespace: str | None) -> str:
        if self.is_gateway:
            return full_name(model, self.target.namespace, usual_namespace)
        if not model.strip() or not model.isprintable():
            raise InputError(f"--model: {model!r} is not a model's name")
        return model

    async def only_model(self, connection: Gateway) -> str:
        listed = (await connection.call("GET", f"{self.root}/models")).get("data")
        entries = listed if isinstance(listed, list) else []
        names = [str(each["id"]) for each in entries if isinstance(each, dict) and "id" in each]
        if len(names) != 1:
            raise InputError(f"give --model; the server lists {', '.join(names[:20]) or 'none'}")
        return names[0]
