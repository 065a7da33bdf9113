"""`roundhouse ps`."""

import json
import sys
from typing import Annotated

import typer

from roundhouse.cli.client.target import GatewayNamespace, Namespace, Target, Url
from roundhouse.cli.options import Context, Format, Output


def ps(
    namespace: Namespace = None,
    all_namespaces: Annotated[bool, typer.Option("--all-namespaces", "-A", help="As in kubectl.")] = False,
    output: Output = Format.TEXT,
    context: Context = None,
    gateway_namespace: GatewayNamespace = None,
    url: Url = None,
) -> None:
    """Show what is loaded where, its requests and its idle time."""
    import asyncio

    asyncio.run(_ps(Target.of(url, context, gateway_namespace, namespace), all_namespaces, output))


async def _ps(target: Target, all_namespaces: bool, output: Format) -> None:
    from roundhouse.cli.client.gateway import connected
    from roundhouse.cli.client.models import ROUTE, Listing, parsed, table_of

    async with connected(target) as gateway:
        answer = await gateway.call("GET", ROUTE)
    listing = parsed(Listing, answer)
    namespace = None if all_namespaces else target.namespace or gateway.namespace
    models = [model for model in listing.data if namespace in (None, model.namespace)]
    if not listing.complete:
        print("warning: not every gateway replica was heard, so counts may be too low", file=sys.stderr)
    if output is Format.JSON:
        entries = [entry for entry in answer["data"] if namespace in (None, entry["namespace"])]
        print(json.dumps(entries, indent=2))
    elif models:
        print(table_of(models, with_namespace=namespace is None))
    elif listing.data:
        print(f"No models in {namespace}; -A shows those in other namespaces.", file=sys.stderr)
    else:
        print("No models.", file=sys.stderr)
