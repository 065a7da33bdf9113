"""The report as one HTML file, with its plots as inline SVG."""

import math
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined

from roundhouse.api.names import Object
from roundhouse.cli.commands.bench.measure import Measured
from roundhouse.cli.commands.bench.results import percentiles
from roundhouse.cli.commands.bench.text import number, remarks_of, rows_of


@dataclass(frozen=True)
class Plot:
    title: str
    unit: str
    series: dict[int, list[float]]
    """By the model's place in the report: its percentiles, or the one value of its bar."""

    @property
    def ticks(self) -> list[float]:
        return ticks_to(max(map(max, self.series.values()), default=0))


def ticks_to(highest: float) -> list[float]:
    """Round numbers from 0 to at least `highest`."""
    highest = highest or 1
    power = 10.0 ** math.floor(math.log10(highest / 5))
    step = next(each * power for each in (1, 2, 5, 10, 20) if each * power * 5 >= highest)
    return [step * count for count in range(math.ceil(highest / step) + 1)]


def page_of(report: Object, measured: list[Measured]) -> str:
    first = [[answer.first_token for answer in each.answers] for each in measured]
    between = [[gap for answer in each.answers for gap in answer.gaps] for each in measured]
    each_rate = [(each["tokensPerSecond"] or {}).get("p50") for each in report["models"]]
    all_rate = [each["totalTokensPerSecond"] for each in report["models"]]
    environment = Environment(
        loader=PackageLoader("roundhouse.cli.commands.bench", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment.get_template("page.html").render(
        report=report,
        rows=rows_of(report),
        remarks=remarks_of(report),
        curves=[_curves("Time to first token", first), _curves("Time between tokens", between)],
        bars=[
            _bars("Tokens a second, the median request", each_rate),
            _bars("Tokens a second, all requests together", all_rate),
        ],
    )


def _curves(title: str, samples: list[list[float]]) -> Plot:
    series = {
        place: [1000 * mark for mark in percentiles(each)] for place, each in enumerate(samples) if each
    }
    return Plot(title, "milliseconds", series)


def _bars(title: str, rates: list[float | None]) -> Plot:
    return Plot(title, "tokens a second", {place: [rate] for place, rate in enumerate(rates) if rate})
