"""Measures the gateway's CPU time with its own HTTP client for engines, and with aiohttp's client."""

from functools import partial

from benchmarks import cpu_cost, servers
from benchmarks.harness import Report, Sample, interleaved, ratio
from benchmarks.servers import ProxyFactory

OWN_CLIENT, AIOHTTP = "own client", "aiohttp's client"
GATEWAYS: dict[str, ProxyFactory] = {
    OWN_CLIENT: servers.gateway,
    AIOHTTP: partial(servers.gateway, module="benchmarks.aiohttp_gateway"),
}
_PROMPT_BYTES = 1000
# A client of our own is worth its upkeep only while it saves at least a tenth of the CPU time.
_CLEARLY_FASTER = 0.9


async def run(streams: int, tokens: int, count: int, rounds: int) -> Report:
    """Compare the two gateways' CPU time per streamed chunk, and per unstreamed request of 1 KB."""
    # The engines pause only between the tokens of a stream, so they serve both kinds of trial.
    async with (
        servers.start_many(partial(servers.scripted_engine, cpu_cost.SECONDS_BETWEEN_TOKENS), 2) as engines,
        servers.start_proxies(engines, GATEWAYS) as gateways,
    ):
        reads: dict[str, list[float]] = {name: [] for name in gateways}
        chunk_trials, request_trials = {}, {}
        for name, gateway in gateways.items():
            await cpu_cost.chunk_trial(gateway, streams, 5, [])
            await cpu_cost.request_trial(gateway, _PROMPT_BYTES, count // 10 + 1)
            chunk_trials[f"{name}, chunk"] = partial(
                cpu_cost.chunk_trial, gateway, streams, tokens, reads[name]
            )
            request_trials[f"{name}, 1 KB"] = partial(cpu_cost.request_trial, gateway, _PROMPT_BYTES, count)
        chunks = await interleaved(chunk_trials, rounds, "µs")
        requests = await interleaved(request_trials, rounds, "µs")
    # Far fewer reads than chunks mean that the machine was too busy, and chunks were forwarded in batches.
    batching = [Sample(f"{name}, reads of its streams", values, "a chunk") for name, values in reads.items()]
    return [
        *chunks,
        ratio(chunks[0], chunks[1], at_most=_CLEARLY_FASTER),
        *batching,
        *requests,
        ratio(requests[0], requests[1], at_most=_CLEARLY_FASTER),
    ]
