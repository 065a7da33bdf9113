"""The soak's clients, which run in a pod. They print a line of JSON for each request, and stop on SIGTERM.

`python -m benchmarks.soak.clients NAMESPACE SCRIPTED_PER_SECOND GATEWAY_ADDRESS...`, with API_KEY set.

They call the gateways' pods and not the Service, and open a connection for each request. So the record of a
request says which process had it. No request is ever sent twice.
"""

import asyncio
import itertools
import os
import random
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress

import aiohttp
import msgspec
import uvloop

from benchmarks.soak.answers import Question, find_problem
from benchmarks.soak.records import MEMBERS, REAL, SCRIPTED, Request

_TIMEOUT = aiohttp.ClientTimeout(total=120)
_WORDS = ("tell", "a", "long", "story", "about", "the", "old", "railway")
# Long streams take about 4 s. With this many of them, each gateway and replica has some when it is hit.
_LONG_STREAMS_PER_SECOND = 5
_LONG_TOKENS = 40
_REAL_PAUSE_SECONDS = 1.5
_MEMBER_PAUSE_SECONDS = 2


class Gateways:
    """Spreads connections as a load balancer does. A gateway that refuses one gets none until it is ready."""

    def __init__(self, http: aiohttp.ClientSession, addresses: Sequence[str]) -> None:
        self._http = http
        self._addresses = addresses
        self._readiness_checks: dict[str, asyncio.Task[None]] = {}

    def ready(self) -> list[str]:
        """Return the addresses of the gateways that take connections, in random order."""
        addresses = [address for address in self._addresses if address not in self._readiness_checks]
        return random.sample(addresses, len(addresses))

    def take_out(self, address: str) -> None:
        if address not in self._readiness_checks:
            self._readiness_checks[address] = asyncio.create_task(self._put_back_when_ready(address))

    async def _put_back_when_ready(self, address: str) -> None:
        while True:
            await asyncio.sleep(0.2)
            with suppress(aiohttp.ClientError, TimeoutError):
                async with self._http.get(f"http://{address}:9090/readyz") as response:
                    if response.ok:
                        del self._readiness_checks[address]
                        return


class Clients:
    def __init__(self, http: aiohttp.ClientSession, gateways: Gateways, namespace: str) -> None:
        self.sent_count = 0
        self.is_stopping = False
        self._http = http
        self._gateways = gateways
        self._namespace = namespace

    def stop(self) -> None:
        """Send no more requests. Those under way finish."""
        self.is_stopping = True

    async def ask_scripted(self, per_second: float) -> None:
        """Send requests at a fixed rate, so that a stalled process gets as many as a healthy one."""
        due = time.monotonic()
        async with asyncio.TaskGroup() as requests:
            while not self.is_stopping:
                is_long = random.random() < _LONG_STREAMS_PER_SECOND / per_second
                tokens = _LONG_TOKENS if is_long else random.randint(1, 16)
                requests.create_task(self._ask(SCRIPTED, tokens, is_long or random.random() < 0.5))
                due += 1 / per_second
                await asyncio.sleep(due - time.monotonic())

    async def ask_in_turn(self, endpoints: Sequence[str], pause_seconds: float) -> None:
        """Send one request at a time, to each of the endpoints in turn."""
        for endpoint in itertools.cycle(endpoints):
            await self._ask(endpoint, random.randint(2, 12), random.random() < 0.7)
            await asyncio.sleep(pause_seconds)
            if self.is_stopping:
                return

    async def _ask(self, endpoint: str, tokens: int, is_stream: bool) -> None:
        self.sent_count += 1
        request_id = f"{self._namespace}-{self.sent_count}"
        # The id makes each scripted answer unlike any other, so that crossed answers are noticed.
        words = [request_id, *random.choices(_WORDS, k=random.randrange(16))]
        question = Question(
            model=f"{endpoint}@{self._namespace}",
            prompt=" ".join(words),
            tokens=tokens,
            is_stream=is_stream,
            asks_for_usage=random.random() < 0.5,
            is_echoed=endpoint == SCRIPTED,
        )
        gateway, sent_at, problem = await self._send(request_id, question)
        request = Request(
            id=request_id,
            endpoint=endpoint,
            gateway=gateway,
            sent_at=sent_at,
            ended_at=time.time(),
            problem=problem,
        )
        print(msgspec.json.encode(request).decode(), flush=True)

    async def _send(self, request_id: str, question: Question) -> tuple[str, float, str | None]:
        """Send the question, and return the gateway that took it, when it was sent, and any problem."""
        headers = {"Authorization": f"Bearer {os.environ['API_KEY']}", "X-Request-Id": request_id}
        for address in self._gateways.ready():
            url, sent_at = f"http://{address}:8080/v1/chat/completions", time.time()
            try:
                async with self._http.post(url, json=question.body(), headers=headers) as response:
                    return address, sent_at, find_problem(question, response.status, await response.read())
            except aiohttp.ClientConnectorError:
                self._gateways.take_out(address)
            except (aiohttp.ClientError, TimeoutError) as error:
                return address, sent_at, repr(error)
        return "", time.time(), "no gateway accepted a connection"


async def main(namespace: str, scripted_per_second: str, *addresses: str) -> None:
    """Send requests until SIGTERM. The last line of the output is the number of requests that were sent."""
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    async with aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT) as http:
        clients = Clients(http, Gateways(http, addresses), namespace)
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, clients.stop)
        await asyncio.gather(
            clients.ask_scripted(float(scripted_per_second)),
            clients.ask_in_turn([REAL], _REAL_PAUSE_SECONDS),
            clients.ask_in_turn(MEMBERS, _MEMBER_PAUSE_SECONDS),
        )
    print(clients.sent_count, flush=True)


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
