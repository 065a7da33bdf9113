"""Renders a benchmark's report as one HTML file, with its plots as inline SVG."""

import math
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from roundhouse.api.names import Object
from roundhouse.cli.commands.bench.report import Measurement, percentiles
from roundhouse.cli.commands.bench.text import format_number, median_rate, notes_and_errors, table_rows


@dataclass(frozen=True)
class Plot:
    """The data of one chart on the page."""

    title: str
    unit: str
    series: dict[int, list[float]]
    """For each model's index in the report: its percentiles in a curve, or its one value in a bar chart."""

    @property
    def ticks(self) -> list[float]:
        """The numbers to mark on the axis of values, from 0 to at least the largest value of any model."""
        return axis_ticks(max(map(max, self.series.values()), default=0))


def axis_ticks(highest: float) -> list[float]:
    """Return about five evenly spaced round numbers, from 0 to at least `highest`."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(factor * power for factor in (1, 2, 5, 10, 20) if factor * power * 5 >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def render_page(report: Object, measurements: list[Measurement]) -> str:
    """Render `page.html`. The curves need `measurements`, as the report keeps only a few percentiles."""
    environment = Environment(
        loader=PackageLoader("roundhouse.cli.commands.bench", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = format_number
    entries = report["models"]
    return environment.get_template("page.html").render(
        report=report,
        rows=table_rows(report),
        notes=notes_and_errors(report),
        curves=[
            _percentile_curves("Time to first token", [each.first_token_times for each in measurements]),
            _percentile_curves("Time between tokens", [each.gaps for each in measurements]),
        ],
        bars=[
            _rate_bars("Tokens a second, the median request", [median_rate(entry) for entry in entries]),
            _rate_bars(
                "Tokens a second, all requests together", [entry["totalTokensPerSecond"] for entry in entries]
            ),
        ],
    )


def _percentile_curves(title: str, seconds_by_model: list[list[float]]) -> Plot:
    """Build a plot with a curve for each model that has times: its percentiles, in milliseconds."""
    series = {
        index: [1000 * value for value in percentiles(seconds)]
        for index, seconds in enumerate(seconds_by_model)
        if seconds
    }
    return Plot(title, "milliseconds", series)


def _rate_bars(title: str, rate_by_model: list[float | None]) -> Plot:
    """Build a bar chart of tokens a second, with a bar for each model whose rate is known."""
    return Plot(title, "tokens a second", {index: [rate] for index, rate in enumerate(rate_by_model) if rate})
