"""A plan's report, for a person to read."""

from collections.abc import Iterator
from itertools import groupby

from roundhouse.api.names import Object
from roundhouse.cli.output import printable, table

_PARTS = {"weights": "Weights", "kvCache": "KV cache", "overhead": "Overhead"}


def text_of(report: Object) -> str:
    layout = report["layout"]
    paragraphs = [
        _lines(_model(report)),
        table(list(_memory(report))) if report["weights"] else "",
        table(list(_devices(layout))) if layout else "",
        _lines(_verdict(report)),
        _advice(report),
        _lines(f"note: {note}" for note in report["notes"]),
    ]
    return "\n\n".join(filter(None, paragraphs))


def _lines(lines: Iterator[str]) -> str:
    return "\n".join(map(printable, lines))


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"


def _requests(count: int) -> str:
    return f"{count:,} request{'s' if count != 1 else ''}"


def _model(report: Object) -> Iterator[str]:
    yield f"{report['model']} on {report['engine']}"
    count = report["parameters"]
    counted = count and (
        f"{count / 1e9:.1f} B parameters" if count >= 1e9 else f"{count / 1e6:.0f} M parameters"
    )
    yield ", ".join(filter(None, [report["architecture"], counted, *report["features"]]))


def _memory(report: Object) -> Iterator[list[str]]:
    for key, title in _PARTS.items():
        if not (part := report[key]):
            yield [title, "unknown", "", ""]
            continue
        detail = part.get("type", "")
        if key == "kvCache":
            detail += f", {_requests(report['maxBatchSize'])} of {report['maxModelLen']:,} tokens"
        yield [title, _size(part["bytes"]), "exact" if part["exact"] else "estimate", detail]
    if report["kvCache"]:
        yield ["Total", _size(sum(report[key]["bytes"] for key in _PARTS)), "estimate", ""]


def _devices(layout: Object) -> Iterator[list[str]]:
    yield ["MACHINE", "DEVICES", "LAYERS", "WEIGHTS", "KV CACHE", "OVERHEAD", "FREE"]
    for load, alike in groupby(layout["devices"]):
        free = load["usable"] - sum(load[key] for key in _PARTS)
        sizes = [*(_size(load[key]) for key in _PARTS), f"{'-' if free < 0 else ''}{_size(abs(free))}"]
        yield [load["machine"], str(len(list(alike))), str(load["layers"]), *sizes]
    if load := layout["leftOnCpu"]:
        yield [
            load["machine"],
            "CPU",
            str(load["layers"]),
            _size(load["weights"]),
            _size(load["kvCache"]),
            "",
            "",
        ]


def _verdict(report: Object) -> Iterator[str]:
    if not (layout := report["layout"]):
        if report["fits"] is False:
            yield "It does not fit: the weights alone are larger than the devices."
        return
    if report["fits"]:
        yield f"It fits {layout['text']}."
        yield f"Longest context for {_requests(report['maxBatchSize'])}: {report['longestContext']:,} tokens."
        yield f"Most at once with {report['maxModelLen']:,} tokens each: {_requests(report['mostRequests'])}."
    elif layout["runs"]:
        left = layout["leftOnCpu"]
        yield f"It does not fit {layout['text']}."
        yield (
            f"It runs, more slowly, with {left['layers']} layers in {_size(layout['missingBytes'])} "
            f"of {left['machine']}'s own memory."
        )
    else:
        yield f"It does not fit {layout['text']}: {_size(layout['missingBytes'])} are missing."


def _advice(report: Object) -> str:
    if not (rows := [[f"  {each['text']}", " ".join(each["flags"])] for each in report["advice"]]):
        return (
            "No single change makes it fit; try two together."
            if report["layout"] and not report["fits"]
            else ""
        )
    return f"It would fit with any one of these:\n{table(rows)}"
