"""`roundhouse logs`."""

from typing import Annotated

import typer

from roundhouse.api.errors import InputError
from roundhouse.cli.client.target import Namespace, check_namespace, full_name
from roundhouse.cli.options import Context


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

    from roundhouse.cli.commands.logs.select import Wanted
    from roundhouse.cli.commands.logs.stream import show_logs

    name, _, namespace = full_name(name, namespace, None).partition("@")
    check_namespace("the namespace", namespace)
    if workers and pod:
        raise InputError("give --workers or --pod, not both")
    if follow and previous:
        raise InputError("the previous run has ended: give --follow or --previous, not both")
    wanted = Wanted(workers, pod, container, previous)
    asyncio.run(show_logs(name, namespace, context, wanted, tail, follow))
