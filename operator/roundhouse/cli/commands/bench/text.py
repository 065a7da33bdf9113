"""A benchmark's figures in words and cells, for the terminal and for the page. Pure."""

from roundhouse.api.names import Object
from roundhouse.cli.commands.bench.results import PERCENTILES

_RANKS = "/".join(f"p{rank}" for rank in PERCENTILES)
_HEADINGS = ["MODEL", "OK", f"FIRST TOKEN ms {_RANKS}", f"BETWEEN ms {_RANKS}", "TOKENS/S EACH"]
_HEADINGS += ["TOKENS/S ALL", "TOKENS IN/OUT", "WARM-UP s"]


def number(value: float | None) -> str:
    """To about three figures."""
    if value is None:
        return "-"
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def rows_of(report: Object) -> list[list[str]]:
    return [_HEADINGS, *map(_row, report["models"])]


def remarks_of(report: Object) -> list[str]:
    remarks = [f"note: {note}" for note in report["notes"]]
    for each in report["models"]:
        remarks += [f"note: {each['model']}: {note}" for note in each["notes"]]
        for error in each["errors"]:
            what = "the warm-up" if each["warmUpSeconds"] is None else f"{error['count']} of {report['runs']}"
            remarks.append(f"error: {each['model']}: {what} failed: {error['message']}")
    return remarks


def _row(model: Object) -> list[str]:
    done, counts = model["succeeded"], (model["promptTokens"], model["completionTokens"])
    return [
        model["model"],
        f"{done}/{done + model['failed']}",
        _milliseconds(model["firstTokenSeconds"]),
        _milliseconds(model["betweenTokensSeconds"]),
        number((model["tokensPerSecond"] or {}).get("p50")),
        number(model["totalTokensPerSecond"]),
        "-" if None in counts else " / ".join(f"{count / done:.0f}" for count in counts),
        number(model["warmUpSeconds"]),
    ]


def _milliseconds(spread: Object | None) -> str:
    return " / ".join(number(spread[f"p{rank}"] * 1000) for rank in PERCENTILES) if spread else "-"
