"""Reading and timing a streamed chat completion."""

import httpx
import pytest

from roundhouse.api.errors import RoundhouseError
from roundhouse.cli.client.streaming import stream_chat
from tests.support.engines.scripted_engine import DONE, token

USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}\n\n'


async def stream_of(*chunks, status=200, kind="text/event-stream", **callbacks):
    async def body():
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    response = httpx.Response(status, headers={"Content-Type": kind}, content=body())
    async with httpx.AsyncClient(
        base_url="http://x", transport=httpx.MockTransport(lambda _: response)
    ) as http:
        return await stream_chat(http, {}, **callbacks)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_a_stream_reads_the_same_however_it_is_cut_up(newline, size):
    thought = b'data:{"choices": [{"delta": {"reasoning_content": "hm"}}]}\n\n'
    raw = 'data: {"choices": [{"delta": {"content": "é\u2028b"}}]}\n\n'.encode()
    whole = b": held\n\n" + token("") + thought + token("a") + raw + token("", "stop") + USAGE + DONE
    whole = whole.replace(b"\n", newline)
    seen, thoughts = [], []
    pieces = [whole[at : at + size] for at in range(0, len(whole), size)]
    completion = await stream_of(*pieces, on_text=seen.append, on_reasoning=thoughts.append)
    assert (seen, thoughts, completion.text) == (["a", "é\u2028b"], ["hm"], "aé\u2028b")
    assert (completion.prompt_tokens, completion.completion_tokens, len(completion.gaps)) == (7, 5, 2)


async def test_counts_are_never_guessed():
    completion = await stream_of(token("a"), token("b", "stop"))
    assert (completion.completion_tokens, completion.tokens_per_second) == (None, None)


@pytest.mark.parametrize(
    ("chunks", "options", "words"),
    [
        ([token("a")], {}, "cut off"),
        ([token("a"), httpx.ReadError("reset")], {}, "cut off: reset"),
        ([token("a"), b'data: {"error": {"message": "it died"}}\n\n', DONE], {}, "it died"),
        ([b'error: {"message": "too long"}\n\n', DONE], {}, "too long"),
        ([b'data: {"choices": 3}\n\n'], {}, "not a chat's"),
        ([b'data: "\xff"\n\n'], {}, "not a chat's"),
        ([b"data: " + b"[" * 100_000 + b"\n\n"], {}, "not a chat's"),
        ([b'data: {"usage": {"completion_tokens": 1%s}}\n\n' % (b"0" * 400)], {}, "not a chat's"),
        ([b"<html>"], {"kind": "text/html"}, "not a stream of chat events: 200 <html>"),
        ([b'{"object": "error", "message": "no"}'], {"status": 401}, "ROUNDHOUSE_API_KEY: no"),
    ],
)
async def test_a_failed_stream_is_an_error(chunks, options, words):
    with pytest.raises(RoundhouseError, match=words):
        await stream_of(*chunks, **options)
