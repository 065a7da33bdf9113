"""Formats the table of `roundhouse ps`."""

from collections.abc import Sequence

from roundhouse.cli.client.models import ModelState, Wake
from roundhouse.cli.formatting import format_duration, format_table

_HEADINGS = (
    "NAMESPACE",
    "NAME",
    "ENGINE",
    "STATE",
    "READY",
    "ACCELERATOR",
    "POOL",
    "NODES",
    "IN-FLIGHT",
    "WAITING",
    "IDLE",
    "LAST-WAKE",
    "REASON",
)
_REASONS_THAT_REPEAT_THE_STATE = ("Serving", "Standby", "Sleeping", "Stopped")


def format_models(models: Sequence[ModelState], *, with_namespace: bool) -> str:
    """Format a table with one row for each model, sorted by namespace and name."""
    ordered = sorted(models, key=lambda model: (model.namespace, model.name))
    rows = [_HEADINGS, *map(_row, ordered)]
    return format_table(rows if with_namespace else [row[1:] for row in rows])


def _row(model: ModelState) -> Sequence[str]:
    """Return a model's cells in the order of `_HEADINGS`, with a dash for a missing value."""
    cells = (
        model.namespace,
        model.name,
        model.engine,
        model.state,
        f"{model.ready_replicas}/{max(len(model.pods), model.ready_replicas)}",
        model.accelerator,
        model.pool,
        ",".join(model.nodes),
        str(model.in_flight),
        str(model.waiting),
        None if model.idle_seconds is None else format_duration(model.idle_seconds),
        _format_wake(model.last_wake) if model.last_wake else None,
        None if model.reason in _REASONS_THAT_REPEAT_THE_STATE else model.reason,
    )
    return [cell or "-" for cell in cells]


def _format_wake(wake: Wake) -> str:
    """Format a wake's kind and duration, as in "standby 0.4s" or "cold 1m12s"."""
    duration = f"{wake.seconds:.1f}s" if wake.seconds < 10 else format_duration(wake.seconds)
    return f"{wake.kind.lower()} {duration}"
