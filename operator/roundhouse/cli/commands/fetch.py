"""`roundhouse fetch`."""

import os
from pathlib import Path
from typing import Annotated

import typer


def fetch(
    source: Annotated[
        str | None, typer.Argument(metavar="[SOURCE]", help="As an endpoint's `model`.", show_default=False)
    ] = None,
    into: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Where the model appears. With --cache it is a link."),
    ] = None,
    want: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="weights, metadata, gguf, files, qpc or engine. By default gguf if the name says so, "
            "else weights.",
        ),
    ] = None,
    cache: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep downloads here, for the next time.")
    ] = None,
) -> None:
    """Download a model. Without SOURCE, what $ROUNDHOUSE_DOWNLOADS lists, as pods do."""
    from roundhouse.api.downloads import REQUEST_VARIABLE
    from roundhouse.fetch.command import fetch_one, fetch_requested
    from roundhouse.fetch.errors import RequestError

    if source is not None and into:
        fetch_one(source, into, want, cache)
    elif source is None and not (into or want) and cache and REQUEST_VARIABLE in os.environ:
        fetch_requested(cache)
    else:
        raise RequestError(f"give SOURCE and --into FOLDER, or else --cache DIR and {REQUEST_VARIABLE}")
