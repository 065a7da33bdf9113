"""Measures the CPU time per streamed chunk and per request of the gateway, vllm-router and nginx."""

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from benchmarks import http_client, servers
from benchmarks.completions import ScriptedRequest, scripted_requests
from benchmarks.harness import Report, Sample, interleaved, ratio
from benchmarks.servers import PEERS, ROUNDHOUSE, VLLM_ROUTER, Contenders, ProxyFactory, Server

SECONDS_BETWEEN_TOKENS = 0.02
_CONNECTIONS = 16
_UNSTREAMED_TOKENS = 100
_MAX_PROMPT_BYTES = 40_000_000
_ROUND_ROBIN: ProxyFactory = partial(servers.vllm_router, policy="round_robin")


async def chunks(streams: int, tokens: int, rounds: int, contenders: Contenders) -> Report:
    """Compare the proxies' CPU time per chunk, with `streams` open streams of `tokens` chunks each."""
    # vllm-router runs with round robin. A policy does no work per chunk, but the default policy's work per
    # request would be counted in the cost of the chunks.
    peers = {**PEERS, VLLM_ROUTER: _ROUND_ROBIN}
    async with (
        servers.start_many(partial(servers.scripted_engine, SECONDS_BETWEEN_TOKENS), 2) as engines,
        servers.start_proxies(engines, contenders.proxies(peers)) as proxies,
    ):
        for proxy in proxies.values():
            await chunk_trial(proxy, streams, 5, [])
        reads: dict[str, list[float]] = {name: [] for name in proxies}
        trials = {
            name: partial(chunk_trial, each, streams, tokens, reads[name]) for name, each in proxies.items()
        }
        samples = await interleaved(trials, rounds, "µs")
    # Far fewer reads than chunks mean that the machine was too busy: the proxy then forwarded chunks in
    # batches, which is cheaper.
    batching = [Sample(f"{name}, client's reads", values, "a chunk") for name, values in reads.items()]
    return [*_compare_with_peers(dict(zip(proxies, samples, strict=True)), at_most=0.9), *batching]


async def chunk_trial(proxy: Server, streams: int, tokens: int, reads: list[float]) -> float:
    """Run concurrent streams through a proxy, and return its CPU time per chunk in microseconds.

    The number of socket reads that the client needed per chunk is appended to `reads`.
    """
    exchanges: list[tuple[ScriptedRequest, http_client.RawResponse]] = []

    async def client(number: int, scripted: ScriptedRequest) -> None:
        await asyncio.sleep(number * 0.001)  # Staggered, so that the streams' chunks do not coincide.
        exchanges.append((scripted, await http_client.send_once(proxy.port, scripted.request)))

    to_send = scripted_requests(streams, 1000, tokens, stream=True)
    before = proxy.cpu_seconds()
    await http_client.run_concurrently(client(*each) for each in enumerate(to_send))
    spent = proxy.cpu_seconds() - before
    for scripted, response in exchanges:
        scripted.check(response.data)
    reads.append(sum(response.reads for _, response in exchanges) / (streams * tokens))
    return 1e6 * spent / (streams * tokens)


async def requests(kilobytes: Sequence[int], count: int, rounds: int, contenders: Contenders) -> Report:
    """Compare the proxies' CPU time per unstreamed request, for each prompt size in `kilobytes`."""
    # Round robin is the harder comparison, because vllm-router then reads no prompt.
    peers = {**PEERS, VLLM_ROUTER: _ROUND_ROBIN, f"{VLLM_ROUTER} (cache-aware)": servers.vllm_router}
    report: Report = []
    async with (
        servers.start_many(servers.scripted_engine, 2) as engines,
        servers.start_proxies(engines, contenders.proxies(peers)) as proxies,
    ):
        for size in (1000 * each for each in kilobytes):
            per_trial = max(1, min(count, _MAX_PROMPT_BYTES // size))
            for proxy in proxies.values():
                await request_trial(proxy, size, per_trial // 10 + 1)
            trials = {
                f"{name}, {size // 1000} KB": partial(request_trial, proxy, size, per_trial)
                for name, proxy in proxies.items()
            }
            samples = await interleaved(trials, rounds, "µs")
            report += _compare_with_peers(dict(zip(proxies, samples, strict=True)), at_most=2.0)
    return report


async def request_trial(proxy: Server, size: int, count: int) -> float:
    """Send `count` prompts of `size` bytes, and return the proxy's CPU time per request in microseconds."""
    waiting = scripted_requests(count, size, _UNSTREAMED_TOKENS, stream=False)

    async def client() -> None:
        async with http_client.connect(proxy.port) as connection:
            while waiting:
                scripted = waiting.pop()
                scripted.check((await connection.send(scripted.request)).data)

    before = proxy.cpu_seconds()
    await http_client.run_concurrently(client() for _ in range(_CONNECTIONS))
    return 1e6 * (proxy.cpu_seconds() - before) / count


def _compare_with_peers(samples: Mapping[str, Sample], at_most: float) -> Report:
    """Return the samples and the gateway's ratio to each peer. `at_most` applies to vllm-router only."""
    peers = {name: sample for name, sample in samples.items() if name != ROUNDHOUSE}
    ratios = [
        ratio(samples[ROUNDHOUSE], peer, at_most if name == VLLM_ROUTER else None)
        for name, peer in peers.items()
    ]
    return [*samples.values(), *ratios]
