"""The flags of `roundhouse ps`."""

from typing import Annotated

import typer

from roundhouse.cli.client.target import Target
from roundhouse.cli.options import Context, Format, GatewayNamespace, Namespace, Output, Url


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

    from roundhouse.cli.commands.ps.run import print_models

    target = Target.from_flags(
        url=url, context=context, gateway_namespace=gateway_namespace, namespace=namespace
    )
    asyncio.run(print_models(target, output, all_namespaces=all_namespaces))
