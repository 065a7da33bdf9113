"""Measures each model in turn, and writes the report."""

import asyncio
import json
import os
from datetime import UTC, datetime
from pathlib import Path

import typer

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import Object
from roundhouse.cli.client.gateway import connected
from roundhouse.cli.commands.bench.measure import Measured, measure
from roundhouse.cli.commands.bench.page import page_of
from roundhouse.cli.commands.bench.results import figures_of
from roundhouse.cli.commands.bench.server import Server
from roundhouse.cli.commands.bench.text import remarks_of, rows_of
from roundhouse.cli.commands.bench.workload import Workload
from roundhouse.cli.options import Format
from roundhouse.cli.output import table
from roundhouse.cli.terminal import say

_FORWARDED = "the times include a port-forward through the API server; --url measures without it"


def run(server: Server, models: list[str], workload: Workload, output: Format, html: Path | None) -> None:
    for model in models:
        server.name_of(model, None)
    if html and not (html.parent.is_dir() and os.access(html if html.exists() else html.parent, os.W_OK)):
        raise InputError(f"--html: cannot write {html}")  # now, rather than after the wait
    began = datetime.now(UTC)
    measured = asyncio.run(_measure_all(server, models, workload))
    report = report_of(server, workload, measured, began)
    print(json.dumps(report, indent=2) if output is Format.JSON else table(rows_of(report)), flush=True)
    for remark in remarks_of(report):
        say(remark)
    if html:
        try:
            html.write_text(page_of(report, measured), encoding="utf-8", errors="replace")
        except OSError as error:
            raise RoundhouseError(f"--html: cannot write {html}: {error.strerror}") from None
    if errors := [error for each in measured for error in each.errors]:
        raise typer.Exit(2 if all(isinstance(error, InputError) for error in errors) else 1)


def report_of(server: Server, workload: Workload, measured: list[Measured], began: datetime) -> Object:
    return {
        "address": server.address,
        "time": f"{began:%Y-%m-%dT%H:%M:%SZ}",
        "runs": workload.runs,
        "concurrency": workload.concurrency,
        "promptWords": workload.prompt_words,
        "maxTokens": workload.max_tokens,
        "notes": [] if server.address else [_FORWARDED],
        "models": [figures_of(each, server.target.key) for each in measured],
    }


async def _measure_all(server: Server, models: list[str], workload: Workload) -> list[Measured]:
    """Never two at once: they may share a device."""
    measured = []
    async with connected(server.target) as connection:
        names = [server.name_of(model, connection.namespace) for model in models]
        for name in names or [await server.only_model(connection)]:
            say(f"{name}: a warm-up, then {workload.runs} requests, {workload.concurrency} at once")
            measured.append(await measure(connection, f"{server.root}/chat/completions", name, workload))
    return measured
