"""Measures what a proxy adds to the time to first token, compared with calling the engine directly."""

import statistics
from functools import partial

from benchmarks import http_client, servers
from benchmarks.completions import scripted_requests
from benchmarks.harness import Report, Sample, interleaved
from benchmarks.servers import PEERS, Contenders, Server

_DIRECT = "direct"


async def run(count: int, rounds: int, contenders: Contenders) -> Report:
    """Report the median and the 99th percentile of the latency that each proxy adds."""
    # The wait for the second token lets every process fall idle between requests.
    async with (
        servers.start_many(partial(servers.scripted_engine, 0.001), 2) as engines,
        servers.start_proxies(engines, contenders.proxies(PEERS)) as proxies,
    ):
        targets = {_DIRECT: engines[0], **proxies}
        for target in targets.values():
            await _trial(target, count // 10 + 2, [])
        p99s: dict[str, list[float]] = {name: [] for name in targets}
        trials = {name: partial(_trial, target, count, p99s[name]) for name, target in targets.items()}
        medians = {sample.name: sample.values for sample in await interleaved(trials, rounds, "ms")}
    report: Report = []
    for percentile, values in (("p50", medians), ("p99", p99s)):
        report.append(Sample(f"{_DIRECT}, {percentile}", values[_DIRECT], "ms"))
        for name in proxies:
            added = [through - direct for through, direct in zip(values[name], values[_DIRECT], strict=True)]
            report.append(Sample(f"added by {name}, {percentile}", added, "ms"))
    return report


async def _trial(target: Server, count: int, p99s: list[float]) -> float:
    """Send `count` requests one after another, and return the median time to first token in ms.

    The 99th percentile is appended to `p99s`.
    """
    milliseconds = []
    async with http_client.connect(target.port) as connection:
        for scripted in scripted_requests(count, 1000, 2, stream=True):
            response = await connection.send(scripted.request)
            scripted.check(response.data)
            milliseconds.append(1000 * response.first_token_seconds)
    p99s.append(statistics.quantiles(milliseconds, n=100, method="inclusive")[98])
    return statistics.median(milliseconds)
