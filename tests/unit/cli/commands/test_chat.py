"""The timed stream, and what `chat` and `bench` make of it."""

import io
import json
import random
import unicodedata
from datetime import UTC, datetime
from html.parser import HTMLParser

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.cli.client.streaming import Timed, timed_chat
from roundhouse.cli.commands.bench.measure import Measured
from roundhouse.cli.commands.bench.page import page_of, ticks_to
from roundhouse.cli.commands.bench.results import figures_of, percentiles
from roundhouse.cli.commands.bench.run import report_of
from roundhouse.cli.commands.bench.server import Server
from roundhouse.cli.commands.bench.text import rows_of
from roundhouse.cli.commands.bench.workload import Workload
from roundhouse.cli.commands.chat.session import question_in
from roundhouse.cli.terminal import inert, write
from tests.support.engines.scripted_engine import DONE, token

USAGE = b'data: {"choices": [], "usage": {"prompt_tokens": 7, "completion_tokens": 5}}\n\n'
WORKLOAD = Workload(runs=2, concurrency=1, prompt_words=5, max_tokens=8)


async def answered(*chunks, status=200, kind="text/event-stream", **listeners):
    async def body():
        for chunk in chunks:
            if isinstance(chunk, Exception):
                raise chunk
            yield chunk

    response = httpx.Response(status, headers={"Content-Type": kind}, content=body())
    async with httpx.AsyncClient(
        base_url="http://x", transport=httpx.MockTransport(lambda _: response)
    ) as http:
        return await timed_chat(http, {}, **listeners)


def timed(tokens=5, gaps=(0.25,) * 4, cached=None, **headers):
    return Timed(1.0, list(gaps), 2.0, tokens and 10, tokens, "", httpx.Headers(headers), "length", cached)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
@pytest.mark.parametrize("size", [1, 7, 10_000])
async def test_a_stream_reads_the_same_however_it_is_cut_up(newline, size):
    thought = b'data:{"choices": [{"delta": {"reasoning_content": "hm"}}]}\n\n'
    raw = 'data: {"choices": [{"delta": {"content": "é\u2028b"}}]}\n\n'.encode()
    whole = b": held\n\n" + token("") + thought + token("a") + raw + token("", "stop") + USAGE + DONE
    whole, seen, thoughts = whole.replace(b"\n", newline), [], []
    pieces = [whole[at : at + size] for at in range(0, len(whole), size)]
    answer = await answered(*pieces, on_text=seen.append, on_reasoning=thoughts.append)
    assert (seen, thoughts, answer.text) == (["a", "é\u2028b"], ["hm"], "aé\u2028b")
    assert (answer.prompt_tokens, answer.completion_tokens, len(answer.gaps)) == (7, 5, 2)


async def test_counts_are_never_guessed():
    answer = await answered(token("a"), token("b", "stop"))
    assert (answer.completion_tokens, answer.tokens_per_second) == (None, None)
    assert timed().tokens_per_second == 4


@pytest.mark.parametrize(
    ("chunks", "options", "words"),
    [
        ([token("a")], {}, "cut off"),
        ([token("a"), httpx.ReadError("reset")], {}, "cut off: reset"),
        ([token("a"), b'data: {"error": {"message": "it died"}}\n\n', DONE], {}, "it died"),
        ([b'error: {"message": "too long"}\n\n', DONE], {}, "too long"),
        ([b'data: {"choices": 3}\n\n'], {}, "not a chat's"),
        ([b"<html>"], {"kind": "text/html"}, "not a stream of chat events: 200 <html>"),
        ([b'{"object": "error", "message": "no"}'], {"status": 401}, "ROUNDHOUSE_API_KEY: no"),
    ],
)
async def test_a_failed_answer_is_an_error(chunks, options, words):
    with pytest.raises(RoundhouseError, match=words):
        await answered(*chunks, **options)


@given(st.text(st.characters(max_codepoint=0xFF)))
def test_no_control_character_reaches_the_terminal(text):
    assert {each for each in inert(text) if unicodedata.category(each) == "Cc"} <= {"\n", "\t"}


def test_text_stays_text():
    text = "[red]a\tb\n👩\u200d🔬 می\u200cشود\xa0"
    assert inert(text) == text
    stream = io.TextIOWrapper(io.BytesIO(), encoding="ascii")
    write("é\ud800a", stream)
    assert stream.buffer.getvalue() == b"??a"


@pytest.mark.parametrize(
    ("words", "piped", "question"),
    [
        (["sum", "up"], b"\xef\xbb\xbf  a\r\nb\r\n", "sum up\n\n  a\nb"),
        (["-"], b"a", "a"),
        (["a"], b"", "a"),
        ([], b" \n", ""),
    ],
)
def test_the_question_is_the_arguments_and_then_the_pipe(monkeypatch, words, piped, question):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(piped)))
    assert question_in(words) == question


@given(st.lists(st.floats(1e-6, 1e4), min_size=1, max_size=20))
def test_percentiles_and_axes_span_their_values(values):
    marks, ticks = percentiles(values), ticks_to(max(values))
    assert (len(marks), marks[0], marks[100]) == (101, min(values), max(values))
    assert marks == pytest.approx(sorted(marks))
    assert 2 <= len(ticks) <= 7
    assert ticks[-1] >= max(values) * 0.999


def test_figures_and_their_row():
    answers = [timed(), timed(tokens=9, gaps=[0.125] * 8)]
    figures = figures_of(Measured("m", 3.0, 4.0, answers, [RoundhouseError("bad key s3cret")] * 2), "s3cret")
    assert figures["errors"] == [{"message": "bad key (hidden)", "count": 2}]
    assert figures["notes"] == []
    row = ["m", "2/4", "1000 / 1000 / 1000", "125 / 250 / 250", "6.00", "3.50", "10 / 7", "3.00"]
    assert rows_of({"models": [figures]})[1] == row


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        (timed(tokens=None), "did not report token counts"),
        (timed(tokens=50), "several tokens an event"),
        (timed(gaps=[0.0] * 4), "in bursts"),
        (timed(cached=9), "90% of the prompts' tokens came from a cache"),
        (timed(**{"X-Roundhouse-Endpoint": "spare@lab"}), "answered by spare@lab"),
    ],
)
def test_figures_that_mislead_get_a_note(answer, words):
    (note,) = figures_of(Measured("m@lab", 1.0, 2.0, [answer]), None)["notes"]
    assert words in note


def test_prompts_share_no_beginning():
    source = random.Random(1)
    assert len({WORKLOAD.body("m", source)["messages"][0]["content"][:8] for _ in range(200)}) == 200


@pytest.mark.parametrize(
    ("given_url", "address"),
    [
        ("http://a:1", "http://a:1/v1"),
        ("http://a/models/m/v1/", "http://a/models/m/v1"),
        ("https://a/v1beta/openai/", "https://a/v1beta/openai"),
    ],
)
def test_base_urls(given_url, address):
    assert Server.of(given_url, "http://from-the-environment", None, None, None).address == address


@pytest.mark.parametrize("address", ["", "a:1", "https://user:pa55word@a", "https://a?key=pa55word"])
def test_a_bad_base_url_is_refused_without_being_quoted(address):
    with pytest.raises(InputError, match="--base-url") as refusal:
        Server.of(address, None, None, None, None)
    assert "pa55word" not in str(refusal.value)


def test_the_page_is_whole_and_keeps_names_as_text():
    markup = '"><script src=//x></script>'
    measured = [Measured(markup, 1.0, 2.0, [timed()]), Measured("b", None, errors=[RoundhouseError(markup)])]
    report = report_of(Server.of("http://a", None, None, None, None), WORKLOAD, measured, datetime.now(UTC))
    json.dumps(report, allow_nan=False)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(page_of(report, measured))
    assert not {"script", "link", "src", "href"} & set(tags)
    assert (tags.count("figure"), tags.count("rect")) == (4, 2)
    assert markup in texts
