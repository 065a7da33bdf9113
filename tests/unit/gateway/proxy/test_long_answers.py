"""A burst of events or a large answer is rewritten without holding up the event loop."""

import json
from collections import deque
from unittest.mock import AsyncMock, Mock

import pytest

from roundhouse.engines.traits import CHAT
from roundhouse.gateway.protocols.normalize import NormalizedStream, Normalizer
from roundhouse.gateway.protocols.stop_sequences import StopTrimmer
from roundhouse.gateway.proxy.bursts import feed_stream
from roundhouse.gateway.proxy.relay import SLICE_BYTES, PassThroughRelay
from roundhouse.gateway.proxy.upstream import UpstreamResponse
from roundhouse.gateway.routes import ROUTES
from tests.support.engines.scripted_engine import DONE, token
from tests.support.gateway.work import counting_turns


class Arrived:
    """A connection whose reads have all arrived."""

    def __init__(self, *reads):
        self.reads = deque(reads)

    @property
    def is_fully_read(self):
        return not self.reads

    async def pipe_body(self, sink):
        while self.reads and sink(self.reads.popleft()):
            pass


async def test_a_burst_is_spread_over_turns_and_keeps_its_order():
    events = [token(str(number)) for number in range(2000)]
    connection = Arrived(events[1000], b"".join(events[1001:]), DONE)
    stream = NormalizedStream(ROUTES[CHAT], Normalizer(None, {}, False, False), json_lines=False)
    sent_by_turn = {}

    def sink(chunk):
        sent_by_turn[turns.count] = sent_by_turn.get(turns.count, b"") + stream.feed(chunk)
        return True

    with counting_turns() as turns:
        await feed_stream(UpstreamResponse(connection, b"".join(events[:1000])), stream, sink)
    assert b"".join(sent_by_turn.values()) == b"".join(events) + DONE
    assert max(sent.count(b"data:") for sent in sent_by_turn.values()) < 50


@pytest.mark.parametrize(("stops", "size"), [((), 3_000_000), ((".",), 20_000)])
async def test_a_large_answer_is_rewritten_outside_the_gateways_process(stops, size, monkeypatch):
    monkeypatch.setattr("roundhouse.gateway.protocols.normalize._replace_model", None)
    answer = {"model": "x", "choices": [{"text": "a" * size + ".b", "finish_reason": "eos"}]}
    connection = Mock(status=200, headers={}, is_fully_read=True, read=AsyncMock(return_value=b""))
    sent = []

    async def start_response(response):
        response.write, response.write_eof = AsyncMock(side_effect=sent.append), AsyncMock()

    context = Mock(event_stream=None, dialect=ROUTES[CHAT].dialect, start_response=start_response)
    context.whole_response = lambda status, headers, body: sent.append(body)
    normalizer = Normalizer("new", {"eos": "stop"}, False, False, StopTrimmer(stops) if stops else None)
    response = UpstreamResponse(connection, json.dumps(answer).encode())
    await PassThroughRelay(ROUTES[CHAT], normalizer).run(context, response)
    choice = {"text": "a" * size + ("" if stops else ".b"), "finish_reason": "stop"}
    assert json.loads(b"".join(sent)) == {"model": "new", "choices": [choice]}
    assert max(map(len, sent)) <= SLICE_BYTES
    assert [call.args[0] for call in context.meter.read_body.call_args_list] == sent
