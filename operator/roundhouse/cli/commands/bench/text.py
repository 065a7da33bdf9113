"""Formats a benchmark's report as table cells and notes, for the terminal and for the HTML page."""

from roundhouse.api.names import Object
from roundhouse.cli.commands.bench.report import REPORTED_PERCENTILES

_RANKS = "/".join(f"p{rank}" for rank in REPORTED_PERCENTILES)
_HEADINGS = [
    "MODEL",
    "OK",
    f"FIRST TOKEN ms {_RANKS}",
    f"BETWEEN ms {_RANKS}",
    "TOKENS/S EACH",
    "TOKENS/S ALL",
    "TOKENS IN/OUT",
    "WARM-UP s",
]


def format_number(value: float | None) -> str:
    """Format a number with about three significant digits, or a missing number as a dash."""
    if value is None:
        return "-"
    if value >= 100:
        return f"{value:.0f}"
    return f"{value:.1f}" if value >= 10 else f"{value:.2f}"


def table_rows(report: Object) -> list[list[str]]:
    """Return the headings, and then one row for each model."""
    return [_HEADINGS, *map(_model_row, report["models"])]


def notes_and_errors(report: Object) -> list[str]:
    """Return the lines that follow the table: the report's own notes, then each model's notes and errors."""
    lines = [f"note: {note}" for note in report["notes"]]
    for entry in report["models"]:
        lines += [f"note: {entry['model']}: {note}" for note in entry["notes"]]
        warm_up_failed = entry["warmUpSeconds"] is None
        for error in entry["errors"]:
            requests = "the warm-up" if warm_up_failed else f"{error['count']} of {report['runs']}"
            lines.append(f"error: {entry['model']}: {requests} failed: {error['message']}")
    return lines


def median_rate(entry: Object) -> float | None:
    """Return the tokens a second of the median request in a model's entry, if they are known."""
    distribution = entry["tokensPerSecond"]
    return distribution["p50"] if distribution else None


def _model_row(entry: Object) -> list[str]:
    """Return the cells for a model's entry in the report, in the order of `_HEADINGS`."""
    succeeded = entry["succeeded"]
    token_totals = (entry["promptTokens"], entry["completionTokens"])
    return [
        entry["model"],
        f"{succeeded}/{succeeded + entry['failed']}",
        _percentiles_in_milliseconds(entry["firstTokenSeconds"]),
        _percentiles_in_milliseconds(entry["betweenTokensSeconds"]),
        format_number(median_rate(entry)),
        format_number(entry["totalTokensPerSecond"]),
        "-" if None in token_totals else " / ".join(f"{total / succeeded:.0f}" for total in token_totals),
        format_number(entry["warmUpSeconds"]),
    ]


def _percentiles_in_milliseconds(distribution: Object | None) -> str:
    """Format a report's percentiles, given in seconds, as "p50 / p90 / p99" in ms. None is a dash."""
    if not distribution:
        return "-"
    return " / ".join(format_number(distribution[f"p{rank}"] * 1000) for rank in REPORTED_PERCENTILES)
