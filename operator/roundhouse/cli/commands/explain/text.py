"""Prints settings reports as tables or as JSON."""

import json
import sys

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from roundhouse.cli.commands.explain.reports import EndpointSettings
from roundhouse.cli.formatting import sanitize_line

_HEADINGS = ("SETTING", "VALUE", "OUTCOME", "RESULT", "NOTE")
_STYLE_BY_OUTCOME = {"invalid": "red", "unsupported": "yellow", "overridden": "dim"}


def print_json(reports: list[EndpointSettings]) -> None:
    """Print one array of all settings. If there are several endpoints, each setting names its endpoint."""
    rows = []
    for report in reports:
        owner = {"endpoint": report.endpoint_name} if len(reports) > 1 else {}
        rows += [setting.model_dump() | owner for setting in report.settings]
    print(json.dumps(rows, indent=2, ensure_ascii=False))


def print_table(report: EndpointSettings) -> None:
    """Print one endpoint's settings. Long cells wrap in a terminal, and stay on one line in a pipe."""
    columns = [
        Column(heading, overflow="fold", no_wrap=heading in ("SETTING", "OUTCOME")) for heading in _HEADINGS
    ]
    table = Table(*columns, title=Text(report.endpoint_name), title_justify="left", box=None, pad_edge=False)
    for setting in report.settings:
        cells = (setting.name, setting.value, setting.outcome, setting.result, setting.note)
        # `Text` keeps rich from reading a user's value as markup.
        texts = [Text(sanitize_line(cell)) for cell in cells]
        table.add_row(*texts, style=_STYLE_BY_OUTCOME.get(setting.outcome))
    Console(width=None if sys.stdout.isatty() else 1000).print(table)
