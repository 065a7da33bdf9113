"""The subcommands of `roundhouse keys`, and their flags."""

import json
import sys
from typing import Annotated

import typer

from roundhouse.cli.options import Context, Format, GatewayNamespace, Output

keys_app = typer.Typer(no_args_is_help=True, help="Make, list and revoke the gateway's API keys.")

_KeyName = Annotated[str, typer.Argument(metavar="NAME", help="The key's name, as logs and metrics show it.")]


def _rate_option(help_text: str) -> typer.models.OptionInfo:
    """Declare a flag for a rate limit, which takes a positive whole number."""
    option: typer.models.OptionInfo = typer.Option(metavar="N", min=1, help=help_text)
    return option


@keys_app.command()
def create(
    name: _KeyName,
    namespace: Annotated[
        list[str] | None,
        typer.Option("--namespace", "-n", metavar="NS", help="Where it reaches; the context's. Repeatable."),
    ] = None,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="It reaches all.")] = False,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[@NS]", help="Only these endpoints or aliases. Repeatable."),
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="It may load and unload them.")] = False,
    requests_per_minute: Annotated[int | None, _rate_option("For the whole key.")] = None,
    tokens_per_minute: Annotated[int | None, _rate_option("Of prompts and completions together.")] = None,
    user_header: Annotated[
        str | None, typer.Option(metavar="HEADER", help="The header in which a front end names its user.")
    ] = None,
    user_requests_per_minute: Annotated[int | None, _rate_option("For each of those users.")] = None,
    user_tokens_per_minute: Annotated[int | None, _rate_option("For each of those users.")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A date or time, or a duration such as 90d or 12h.")
    ] = None,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
) -> None:
    """Make a key and print it, once. Only its hash is stored."""
    import asyncio
    from datetime import UTC, datetime

    from roundhouse.cli.client.kube import context_namespace
    from roundhouse.cli.commands.keys.fields import generate_key, parse_expiry, scope_fields
    from roundhouse.cli.commands.keys.store import KeyStore

    scope = scope_fields(
        namespaces=namespace or [],
        all_namespaces=all_namespaces,
        models=model or [],
        context_namespace=context_namespace(context),
    )
    fields = {
        **scope,
        "admin": "true" if admin else None,
        "requestsPerMinute": requests_per_minute,
        "tokensPerMinute": tokens_per_minute,
        "userHeader": user_header,
        "userRequestsPerMinute": user_requests_per_minute,
        "userTokensPerMinute": user_tokens_per_minute,
        "expires": None if expires is None else parse_expiry(expires, datetime.now(UTC)),
    }
    key, secret = generate_key(name, fields)
    asyncio.run(KeyStore(context, gateway_namespace).create(secret))
    print(key)
    reach = scope["models"] or "every model"
    if all_namespaces:
        reach += " in all namespaces"
    elif scope["namespaces"]:
        reach += f" in {scope['namespaces']}"
    print(f"The key {name} reaches {reach}. It cannot be shown again.", file=sys.stderr)


@keys_app.command("list")
def list_keys(
    output: Output = Format.TEXT, context: Context = None, gateway_namespace: GatewayNamespace = None
) -> None:
    """Show each key's reach and limits, and why one does not work."""
    import asyncio
    from datetime import UTC, datetime

    from roundhouse.cli.commands.keys.listing import describe_key, format_keys
    from roundhouse.cli.commands.keys.store import KeyStore

    secrets = asyncio.run(KeyStore(context, gateway_namespace).secrets())
    entries = [describe_key(secret, datetime.now(UTC)) for secret in secrets]
    print(json.dumps(entries, indent=2) if output is Format.JSON else format_keys(entries))


@keys_app.command()
def revoke(name: _KeyName, context: Context = None, gateway_namespace: GatewayNamespace = None) -> None:
    """Delete a key. Its running requests finish."""
    import asyncio

    from roundhouse.api.names import ADMIN_KEY_SECRET
    from roundhouse.cli.commands.keys.store import KeyStore

    asyncio.run(KeyStore(context, gateway_namespace).delete(name))
    note = "; the operator makes a new one when it next starts" if name == ADMIN_KEY_SECRET else ""
    print(f"The key {name} is revoked{note}.")
