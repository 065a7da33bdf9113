"""The flags of `roundhouse logs`."""

from typing import Annotated

import typer

from roundhouse.api.errors import InputError
from roundhouse.api.names import FullName
from roundhouse.cli.client.target import check_namespace, qualify_model_name
from roundhouse.cli.options import Context, Namespace


def logs(
    name: Annotated[str, typer.Argument(metavar="NAME", help="An endpoint, or NAME@NAMESPACE.")],
    follow: Annotated[
        bool, typer.Option("--follow", "-f", help="Keep printing, across restarts and new pods.")
    ] = False,
    tail: Annotated[int | None, typer.Option(metavar="N", min=0, help="Only the last lines.")] = None,
    workers: Annotated[bool, typer.Option("--workers", help="Every worker's log.")] = False,
    pod: Annotated[str | None, typer.Option("--pod", metavar="POD", help="This pod of the endpoint.")] = None,
    container: Annotated[
        str | None, typer.Option("--container", "-c", metavar="NAME", help="Such as engine or fetch.")
    ] = None,
    previous: Annotated[
        bool | None,
        typer.Option("--previous/--current", "-p", help="The run before the last restart, or the newest."),
    ] = None,
    namespace: Namespace = None,
    context: Context = None,
) -> None:
    """Print the log that says most about an endpoint. That is its download's, last crash's or engine's."""
    import asyncio

    from roundhouse.cli.commands.logs.selection import LogFlags
    from roundhouse.cli.commands.logs.stream import show_logs

    endpoint = FullName.parse(qualify_model_name(name, namespace, context_namespace=None))
    check_namespace("the namespace", endpoint.namespace)
    if workers and pod:
        raise InputError("give --workers or --pod, not both")
    if follow and previous:
        raise InputError("the previous run has ended: give --follow or --previous, not both")
    flags = LogFlags(workers=workers, pod=pod, container=container, previous=previous)
    asyncio.run(show_logs(endpoint, flags, context=context, tail=tail, follow=follow))
