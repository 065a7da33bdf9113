"""The event loop does only a bounded amount of work on a body at a time, whatever the body is."""

import asyncio
import codecs
import gzip
import os
from unittest.mock import Mock

import pytest
from aiohttp import StreamReader
from aiohttp.test_utils import make_mocked_request

from roundhouse.gateway.balancing import affinity
from roundhouse.gateway.body import buffer, parse
from roundhouse.gateway.body.buffer import BodyBudget, Upload
from roundhouse.gateway.body.compression import MAX_SLICE_BYTES
from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.body.multipart import parse_form
from roundhouse.gateway.body.parse import MAX_INLINE_BYTES
from roundhouse.gateway.body.workers import run_in_worker
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.routes import BodyEncoding
from tests.support.gateway.work import counting_turns

ITEMS = MAX_INLINE_BYTES // 2
LARGE_BODIES = {
    "a key of escapes": b'{"model":"a","' + b"\\n" * ITEMS + b'":1}',
    "a content list": b'{"model":"a","messages":[{"content":[{},{},{},{},' + b"[]," * ITEMS + b"1]}]}",
    "token ids": b'{"model":"a","prompt":[' + b"1," * ITEMS + b"1]}",
    "a byte order mark": codecs.BOM_UTF8 + b'{"model":"a","prompt":"' + b"ab" * ITEMS + b'"}',
}


async def read(data, encoding=BodyEncoding.JSON, headers=None):
    content = StreamReader(Mock(), 2**16, loop=asyncio.get_running_loop())
    content.feed_data(data)
    content.feed_eof()
    upload = Upload(BodyBudget(2**26, 2**26))
    await upload.read(make_mocked_request("POST", "/", headers, payload=content), encoding)
    return upload.body


@pytest.mark.parametrize("data", LARGE_BODIES.values(), ids=LARGE_BODIES)
async def test_a_large_body_is_parsed_and_hashed_outside_the_gateways_process(data, monkeypatch):
    expected = parse_body(data)
    expected_hash = affinity.conversation_hash(expected)
    for module, name in [(buffer, "parse_body"), (parse, "parse_body"), (affinity, "_FIRST_ITEMS_DECODER")]:
        monkeypatch.setattr(module, name, None)
    body = await read(data)
    assert (body.data, body.model, body.spans) == (expected.data, "a", expected.spans)
    assert affinity.conversation_hash(body) == expected_hash


async def test_so_is_a_large_form(monkeypatch):
    content_type = "multipart/form-data; boundary=b"
    part = b'--b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'
    data = part % (b"file", b"\r\n--bx" * ITEMS) + part % (b"model", b"a") + b"--b--"
    for module in (buffer, parse):
        monkeypatch.setattr(module, "parse_form", None)
    assert await read(data, BodyEncoding.FORM, {"Content-Type": content_type}) == parse_form(
        data, content_type
    )


async def test_a_small_body_takes_no_turn_of_the_loop():
    with counting_turns() as turns:
        assert (await read(b'{"model":"a"}')).model == "a"
    assert turns.count == 0


async def test_unpacking_yields_after_each_slice():
    data = bytes(10 * MAX_SLICE_BYTES)
    with counting_turns() as turns:
        body = await read(gzip.compress(data), BodyEncoding.OPAQUE, {"Content-Encoding": "gzip"})
    assert body.data == data
    assert turns.count >= 10


async def test_a_worker_that_dies_fails_one_call_and_is_replaced():
    with pytest.raises(GatewayError) as failure:
        await run_in_worker(os._exit, 1)
    assert (failure.value.status, failure.value.code) == (503, "worker_failed")
    assert os.getpid() not in await asyncio.gather(run_in_worker(os.getpid), run_in_worker(os.getpid))
