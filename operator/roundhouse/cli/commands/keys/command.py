"""`roundhouse keys`."""

import json
import sys
from typing import Annotated

import typer

from roundhouse.cli.client.target import GatewayNamespace
from roundhouse.cli.options import Context, Format, Output

app = typer.Typer(no_args_is_help=True, help="Make, list and revoke the gateway's API keys.")

_Name = Annotated[str, typer.Argument(metavar="NAME", help="The key's name, as logs and metrics show it.")]


def _rate(words: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar="N", min=1, help=words)
    return option


@app.command()
def create(
    name: _Name,
    namespace: Annotated[
        list[str] | None,
        typer.Option("--namespace", "-n", metavar="NS", help="Where it reaches; the context's. Repeatable."),
    ] = None,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="It reaches all.")] = False,
    model: Annotated[
        list[str] | None, typer.Option(metavar="NAME[@NS]", help="Only these endpoints. Repeatable.")
    ] = None,
    admin: Annotated[bool, typer.Option("--admin", help="It may load and unload them.")] = False,
    requests_per_minute: Annotated[int | None, _rate("For the whole key.")] = None,
    tokens_per_minute: Annotated[int | None, _rate("Of prompts and completions together.")] = None,
    user_header: Annotated[
        str | None, typer.Option(metavar="HEADER", help="The header in which a front end names its user.")
    ] = None,
    user_requests_per_minute: Annotated[int | None, _rate("For each of those users.")] = None,
    user_tokens_per_minute: Annotated[int | None, _rate("For each of those users.")] = None,
    expires: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A date or time, or a duration such as 90d or 12h.")
    ] = None,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
) -> None:
    """Make a key and print it, once. Only its hash is stored."""
    import asyncio
    from datetime import UTC, datetime

    from roundhouse.cli.client.kube import namespace_of
    from roundhouse.cli.commands.keys import secrets as key_secrets

    fields = key_secrets.reach(namespace or [], all_namespaces, model or [], namespace_of(context)) | {
        "admin": "true" if admin else None,
        "requestsPerMinute": requests_per_minute,
        "tokensPerMinute": tokens_per_minute,
        "userHeader": user_header,
        "userRequestsPerMinute": user_requests_per_minute,
        "userTokensPerMinute": user_tokens_per_minute,
        "expires": None if expires is None else key_secrets.expiry(expires, datetime.now(UTC)),
    }
    key, secret = key_secrets.new_key(name, fields)
    asyncio.run(key_secrets.store(secret, context, gateway_namespace))
    print(key)
    where = "all namespaces" if all_namespaces else fields["namespaces"]
    reach = " in ".join(map(str, filter(None, (fields["models"] or "every model", where))))
    print(f"The key {name} reaches {reach}. It cannot be shown again.", file=sys.stderr)


@app.command("list")
def list_keys(
    output: Output = Format.TEXT, context: Context = None, gateway_namespace: GatewayNamespace = None
) -> None:
    """Show each key's reach and limits, and why one does not work."""
    import asyncio
    from datetime import UTC, datetime

    from roundhouse.cli.commands.keys import secrets as key_secrets

    secrets = asyncio.run(key_secrets.stored(context, gateway_namespace))
    entries = [key_secrets.entry_of(secret, datetime.now(UTC)) for secret in secrets]
    print(json.dumps(entries, indent=2) if output is Format.JSON else key_secrets.table_of(entries))


@app.command()
def revoke(name: _Name, context: Context = None, gateway_namespace: GatewayNamespace = None) -> None:
    """Delete a key. Its running requests finish."""
    import asyncio

    from roundhouse.api.names import ADMIN_KEY_SECRET
    from roundhouse.cli.commands.keys import secrets as key_secrets

    asyncio.run(key_secrets.delete(name, context, gateway_namespace))
    again = "; the operator makes a new one when it next starts" if name == ADMIN_KEY_SECRET else ""
    print(f"The key {name} is revoked{again}.")
