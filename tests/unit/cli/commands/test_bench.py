"""What `roundhouse bench` sends, and how it reports the results."""

import json
import random
from datetime import UTC, datetime
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.cli.client.completion import TimedCompletion
from roundhouse.cli.commands.bench.page import axis_ticks, render_page
from roundhouse.cli.commands.bench.report import Measurement, build_report, percentiles, summarize_model
from roundhouse.cli.commands.bench.server import BenchServer
from roundhouse.cli.commands.bench.text import table_rows
from roundhouse.cli.commands.bench.workload import Workload
from tests.support.cli import run_in_process

WORKLOAD = Workload(runs=2, concurrency=1, prompt_words=5, max_tokens=8)


def completion_with(tokens=5, gaps=(0.25,) * 4, cached=None, served_by=None):
    return TimedCompletion(
        first_token=1.0,
        gaps=list(gaps),
        total=2.0,
        prompt_tokens=tokens and 10,
        completion_tokens=tokens,
        text="",
        finish_reason="length",
        cached_tokens=cached,
        served_by=served_by,
    )


def test_the_rate_leaves_out_the_first_token():
    assert completion_with().tokens_per_second == 4


@given(st.lists(st.floats(1e-6, 1e4), min_size=1, max_size=20))
def test_percentiles_and_axes_span_their_values(values):
    by_rank, ticks = percentiles(values), axis_ticks(max(values))
    assert (len(by_rank), by_rank[0], by_rank[100]) == (101, min(values), max(values))
    assert by_rank == pytest.approx(sorted(by_rank))
    assert 2 <= len(ticks) <= 7
    assert ticks[-1] >= max(values) * 0.999


def test_figures_and_their_row():
    completions = [completion_with(), completion_with(tokens=9, gaps=[0.125] * 8)]
    figures = summarize_model(
        Measurement("m", 3.0, 4.0, completions, [RoundhouseError("bad key s3cret")] * 2), "s3cret"
    )
    assert figures["errors"] == [{"message": "bad key (hidden)", "count": 2}]
    assert figures["notes"] == []
    row = ["m", "2/4", "1000 / 1000 / 1000", "125 / 250 / 250", "6.00", "3.50", "10 / 7", "3.00"]
    assert table_rows({"models": [figures]})[1] == row


@pytest.mark.parametrize(
    ("completion", "words"),
    [
        (completion_with(tokens=None), "did not report token counts"),
        (completion_with(tokens=50), "several tokens an event"),
        (completion_with(gaps=[0.0] * 4), "in bursts"),
        (completion_with(cached=9), "90% of the prompts' tokens came from a cache"),
        (completion_with(served_by="spare@lab"), "answered by spare@lab"),
    ],
)
def test_figures_that_mislead_get_a_note(completion, words):
    (note,) = summarize_model(Measurement("m@lab", 1.0, 2.0, [completion]), None)["notes"]
    assert words in note


def test_prompts_share_no_beginning():
    source = random.Random(1)
    assert len({WORKLOAD.request_body("m", source)["messages"][0]["content"][:8] for _ in range(200)}) == 200


@pytest.mark.parametrize(
    ("given_url", "address"),
    [
        ("http://a:1", "http://a:1/v1"),
        ("http://a/models/m/v1/", "http://a/models/m/v1"),
        ("https://a/v1beta/openai/", "https://a/v1beta/openai"),
    ],
)
def test_base_urls(given_url, address):
    assert BenchServer.from_base_url(given_url).address == address


@pytest.mark.parametrize("address", ["", "a:1", "https://user:pa55word@a", "https://a?key=pa55word"])
def test_a_bad_base_url_is_refused_without_being_quoted(address):
    with pytest.raises(InputError, match="--base-url") as refusal:
        BenchServer.from_base_url(address)
    assert "pa55word" not in str(refusal.value)


def test_the_page_is_whole_and_keeps_names_as_text():
    markup = '"><script src=//x></script>'
    measurements = [
        Measurement(markup, 1.0, 2.0, [completion_with()]),
        Measurement("b", None, errors=[RoundhouseError(markup)]),
    ]
    report = build_report(BenchServer.from_base_url("http://a"), WORKLOAD, measurements, datetime.now(UTC))
    json.dumps(report, allow_nan=False)
    tags, texts, parser = [], [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.extend([tag, *dict(attributes)])
    parser.handle_data = texts.append
    parser.feed(render_page(report, measurements))
    assert not {"script", "link", "src", "href"} & set(tags)
    assert (tags.count("figure"), tags.count("rect")) == (4, 2)
    assert markup in texts


def test_a_base_url_overrules_the_gateway_in_the_environment(monkeypatch):
    servers = []
    monkeypatch.setattr(
        "roundhouse.cli.commands.bench.run.run_benchmark", lambda server, *_, **__: servers.append(server)
    )
    monkeypatch.setenv("ROUNDHOUSE_URL", "http://from-the-environment")
    assert run_in_process("bench", "--base-url", "http://a:1").returncode == 0
    assert [server.address for server in servers] == ["http://a:1/v1"]
