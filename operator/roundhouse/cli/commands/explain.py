"""`roundhouse explain`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundhouse.api.errors import InputError, SpecError
from roundhouse.cli.options import Context, Format, Output, Values
from roundhouse.cli.output import printable

if TYPE_CHECKING:
    from roundhouse.api.status import Setting

_COLOURS = {"invalid": "red", "unsupported": "yellow", "overridden": "dim"}


def explain(
    target: Annotated[
        str, typer.Argument(metavar="FILE|NAME", help="A file (- is standard input), or an endpoint.")
    ],
    values: Values = None,
    namespace: Annotated[
        str | None, typer.Option("--namespace", "-n", metavar="NS", help="As in kubectl.")
    ] = None,
    context: Context = None,
    output: Output = Format.TEXT,
) -> None:
    """Say what became of each setting. One that stops the endpoint is listed too, and is no error here."""
    is_file = (
        target == "-" or Path(target).exists() or "/" in target or target.endswith((".yaml", ".yml", ".json"))
    )
    reports = (
        _of_file(target, values, namespace or "default")
        if is_file
        else _of_cluster(target, namespace, context)
    )
    if output is Format.JSON:
        rows = [
            setting.model_dump() | ({"endpoint": name} if len(reports) > 1 else {})
            for name, settings in reports
            for setting in settings
        ]
        print(json.dumps(rows, indent=2, ensure_ascii=False))
    else:
        for name, settings in reports:
            _print_table(name, settings)


def _of_file(path: str, values: str | None, namespace: str) -> list[tuple[str, list["Setting"]]]:
    from roundhouse.api.config import ClusterConfig, read_config
    from roundhouse.api.manifests import read_manifests
    from roundhouse.cli.commands.render.offline import revision_of
    from roundhouse.workloads.launch.report import SettingsError

    config = read_config(values) if values else ClusterConfig()
    reports = []
    for manifest in read_manifests(path, namespace):
        endpoint = manifest.endpoint
        try:
            revision = revision_of(manifest, config)
            settings = revision.settings
            for warning in revision.warnings:
                if warning.partition(":")[0] not in {setting.name for setting in settings}:
                    print(f"warning: {manifest.place}: {warning}", file=sys.stderr)
        except SettingsError as error:
            print(f"warning: {manifest.place} would not start: {error}", file=sys.stderr)
            settings = error.report
        except SpecError as error:
            raise InputError(f"{manifest.place}: {error}") from None
        reports.append((endpoint.metadata.name, settings))
    return reports


def _of_cluster(name: str, namespace: str | None, context: str | None) -> list[tuple[str, list["Setting"]]]:
    from roundhouse.api.pods import condition
    from roundhouse.api.status import Setting
    from roundhouse.cli.client.kube import get_endpoint

    endpoint = get_endpoint(name, namespace, context)
    status, configured = endpoint.get("status", {}), condition(endpoint, "Configured")
    if status.get("observedGeneration") != endpoint["metadata"]["generation"]:
        print(f"warning: the operator has not reported on the current spec of {name} yet", file=sys.stderr)
    elif configured.get("status") == "False":
        print(f"warning: {name} is not configured: {configured.get('message')}", file=sys.stderr)
    return [(name, [Setting.model_validate(setting) for setting in status.get("settings", ())])]


def _print_table(title: str, settings: list["Setting"]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    headings = ("SETTING", "VALUE", "OUTCOME", "RESULT", "NOTE")
    columns = [
        Column(heading, overflow="fold", no_wrap=heading in ("SETTING", "OUTCOME")) for heading in headings
    ]
    table = Table(*columns, title=Text(title), title_justify="left", box=None, pad_edge=False)
    for each in settings:
        cells = (each.name, each.value, each.outcome, each.result, each.note)
        # As Text, and printable: users' words are neither markup nor terminal codes.
        table.add_row(*map(Text, map(printable, cells)), style=_COLOURS.get(each.outcome))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
