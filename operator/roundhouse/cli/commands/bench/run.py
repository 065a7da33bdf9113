"""Measures each model in turn, and writes the report."""

import asyncio
import json
import os
from datetime import UTC, datetime
from pathlib import Path

import typer

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.cli.client.gateway import GatewayClient, connect_to_gateway
from roundhouse.cli.commands.bench.measure import measure
from roundhouse.cli.commands.bench.page import render_page
from roundhouse.cli.commands.bench.report import Measurement, build_report
from roundhouse.cli.commands.bench.server import BenchServer
from roundhouse.cli.commands.bench.text import notes_and_errors, table_rows
from roundhouse.cli.commands.bench.workload import Workload
from roundhouse.cli.formatting import format_table
from roundhouse.cli.options import Format
from roundhouse.cli.terminal import print_status


def run_benchmark(
    server: BenchServer, models: list[str], workload: Workload, *, output: Format, html: Path | None
) -> None:
    """Measure the models, print the report, and also write it to the file `html` if that is given.

    If requests failed, exit with code 2 if all errors were the user's input, and otherwise with code 1.
    """
    # Bad input is refused before the long wait, not after it.
    for model in models:
        server.request_name(model, context_namespace=None)
    if html and not _is_writable(html):
        raise InputError(f"--html: cannot write {html}")

    started = datetime.now(UTC)
    measurements = asyncio.run(_measure_models(server, models, workload))
    report = build_report(server, workload, measurements, started)
    text = json.dumps(report, indent=2) if output is Format.JSON else format_table(table_rows(report))
    print(text, flush=True)
    for line in notes_and_errors(report):
        print_status(line)
    if html:
        try:
            html.write_text(render_page(report, measurements), encoding="utf-8", errors="replace")
        except OSError as error:
            raise RoundhouseError(f"--html: cannot write {html}: {error.strerror}") from None
    if errors := [error for measurement in measurements for error in measurement.errors]:
        raise typer.Exit(2 if all(isinstance(error, InputError) for error in errors) else 1)


def _is_writable(file: Path) -> bool:
    return file.parent.is_dir() and os.access(file if file.exists() else file.parent, os.W_OK)


async def _measure_models(server: BenchServer, models: list[str], workload: Workload) -> list[Measurement]:
    """Measure the models one after another, since they may share a device.

    If `models` is empty, the server's only model is measured.
    """
    measurements = []
    async with connect_to_gateway(server.target) as client:
        names = [server.request_name(model, client.context_namespace) for model in models]
        for name in names or [await _only_model(client, server.api_prefix)]:
            print_status(f"{name}: a warm-up, then {workload.runs} requests, {workload.concurrency} at once")
            measurements.append(
                await measure(client, f"{server.api_prefix}/chat/completions", name, workload)
            )
    return measurements


async def _only_model(client: GatewayClient, api_prefix: str) -> str:
    """Return the name of the server's only model. Raises if the server lists none or several."""
    body = await client.call("GET", f"{api_prefix}/models")
    entries = body["data"] if isinstance(body.get("data"), list) else []
    names = [str(entry["id"]) for entry in entries if isinstance(entry, dict) and "id" in entry]
    if len(names) != 1:
        raise InputError(f"give --model; the server lists {', '.join(names[:20]) or 'none'}")
    return names[0]
