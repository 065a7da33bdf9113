"""TGI's requests as completions, and streamed completions as TGI's answers."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.api.keys import EVERYTHING, scope_of
from roundhouse.api.limits import LIMITS_ANNOTATION, Limits
from roundhouse.engines.registry import ENGINES
from roundhouse.gateway.auth.keys import Caller
from roundhouse.gateway.balancing.capabilities import traits_of
from roundhouse.gateway.body.json_body import parse_body
from roundhouse.gateway.discovery.parse import model_of
from roundhouse.gateway.discovery.table import Backend, Model, Table
from roundhouse.gateway.errors import GatewayError
from roundhouse.gateway.protocols.tgi.parameters import Parameters, addressed
from roundhouse.gateway.protocols.tgi.requests import SEEDS, Wanted, as_completion, with_adapter_id
from roundhouse.gateway.protocols.tgi.responses import Generation
from roundhouse.gateway.routes import TGI_ROUTES, parse_path
from tests.support.gateway.objects import endpoint, pod

DONE = b"data: [DONE]\n\n"
MODEL = Model("chat", "team", "vllm", "Ready", adapters=("org/tuned",))
TRANSLATED = [str(name) for name, engine in ENGINES.items() if not engine.traits.speaks_tgi]
SAMPLES = {
    "best_of": 2,
    "decoder_input_details": True,
    "frequency_penalty": 0.5,
    "grammar": {"type": "regex", "value": "a+"},
    "repetition_penalty": 1.2,
    "top_k": 7,
    "top_n_tokens": 3,
    "top_p": 0.5,
    "truncate": 9,
    "typical_p": 0.5,
    "watermark": True,
}
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-3, 3) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["type", "value"]), inner),
    max_leaves=4,
)


def translate(parameters, engine="vllm", path="/generate", inputs="Hi", selectors=None, **limits):
    body = parse_body(json.dumps({"inputs": inputs, "parameters": parameters}).encode())
    backend = Backend("a", "http://a", engine, "served", selectors or {}, Limits(**limits))
    model, completions = addressed(MODEL, body.data), traits_of(engine).completions
    pieces, wanted = as_completion(TGI_ROUTES[path], body, model, backend, completions, spare_seed=77)
    return json.loads(b"".join(pieces)), wanted


def refusal(parameters, **options):
    with pytest.raises(GatewayError) as raised:
        translate(parameters, **options)
    assert (raised.value.status, raised.value.code) == (422, "validation")
    return raised.value.message


@pytest.mark.parametrize(
    ("parameters", "temperature", "seed"),
    [
        (None, 0, None),
        ({"temperature": 1, "seed": 5, "do_sample": False}, 0, None),
        ({"do_sample": True}, 1, 77),
        ({"temperature": 0.5, "do_sample": False, "seed": 0}, 0.5, 0),
        ({"top_k": 3, "seed": 2**64 - 1}, 1, 2**64 - 1),
        ({"top_p": 0.5}, 1, 77),
    ],
)
def test_greedy_unless_asked(parameters, temperature, seed):
    sent, wanted = translate(parameters)
    assert (sent["temperature"], wanted.seed) == (temperature, seed)
    assert sent.get("seed") == (None if seed is None else seed % SEEDS)


@pytest.mark.parametrize("engine", TRANSLATED)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_parameter_reaches_the_engine_or_is_refused_by_name(engine, name):
    plain = {"do_sample": True, "details": True}
    try:
        sent, _ = translate(plain | {name: SAMPLES[name]}, engine)
    except GatewayError:
        assert f"`{name}`" in refusal(plain | {name: SAMPLES[name]}, engine=engine)
    else:
        assert sent != translate(plain, engine)[0]


@pytest.mark.parametrize("engine", TRANSLATED)
def test_values_that_ask_for_nothing_suit_every_engine(engine):
    idle = {"best_of": 1, "repetition_penalty": 1.0, "frequency_penalty": 0, "top_n_tokens": 0, "stop": []}
    nulls = dict.fromkeys(Parameters.__struct_fields__)
    assert translate(nulls | idle | {"watermark": False, "unknown": 1}, engine) == translate({}, engine)


@pytest.mark.parametrize(
    ("name", "value", "options"),
    [
        ("temperature", 0, {}),
        ("top_p", 1.0, {}),
        ("top_k", "3", {}),
        ("max_new_tokens", 0, {}),
        ("max_new_tokens", 100, {"max_total_tokens": 100}),
        ("seed", 2**64, {}),
        ("stop", "x", {}),
        ("stop", list("abcde"), {}),
        ("stop", ["a"], {"max_stop_sequences": 0}),
        ("stop", ["a" * 5000], {}),
        ("top_n_tokens", 2, {"max_top_n_tokens": 1}),
        ("truncate", 11, {"max_input_tokens": 10}),
        ("best_of", 2, {}),
        ("decoder_input_details", True, {"path": "/generate_stream"}),
        ("grammar", {"type": "json", "value": {}}, {"disable_grammar_support": True}),
        ("grammar", {"type": "json", "value": '{}, "model": "other"'}, {}),
        ("adapter_id", "absent", {}),
    ],
)
def test_what_tgi_refuses(name, value, options):
    assert f"`{name}`" in refusal({name: value}, **options)


@pytest.mark.parametrize("inputs", ["", None, ["a"]])
def test_inputs_must_be_text(inputs):
    assert "`inputs`" in refusal({}, inputs=inputs)


@given(st.dictionaries(st.sampled_from(Parameters.__struct_fields__), JSON, max_size=3), st.text(min_size=1))
def test_any_request_is_translated_or_refused(parameters, inputs):
    try:
        sent, _ = translate(parameters, inputs=inputs)
    except GatewayError as error:
        outcome = error.status
    else:
        outcome = (sent["prompt"], sent["model"])
    assert outcome in (422, (inputs, "served"))


@pytest.mark.parametrize(
    ("engine", "asked", "total", "sent"),
    [
        ("vllm", None, 4096, 4096),
        ("vllm", 9999, 4096, 4096),
        ("vllm", None, None, 1024),
        ("lmi", None, 512, 256),
    ],
)
def test_the_length_is_always_stated(engine, asked, total, sent):
    assert translate({"max_new_tokens": asked}, engine, max_total_tokens=total)[0]["max_tokens"] == sent


@pytest.mark.parametrize(
    "grammar",
    [
        {"type": "json", "value": {"type": "object"}},
        {"type": "json_object", "value": '{"type": "object"}'},
        {"type": "json_schema", "value": {"name": "n", "schema": {"type": "object"}}},
    ],
)
def test_a_schema_in_each_of_its_forms(grammar):
    assert translate({"grammar": grammar})[0]["structured_outputs"] == {"json": {"type": "object"}}
    assert translate({"grammar": grammar}, "llamacpp")[0]["json_schema"] == {"type": "object"}


def test_adapter_id_selects_an_adapter():
    selectors = {"org/tuned": {"lora": b"[1]"}, "": {"lora": b"[0]"}}
    assert translate({"adapter_id": "org/tuned"}, selectors=selectors)[0]["lora"] == [1]
    assert translate({}, selectors=selectors)[0]["lora"] == [0]
    passed = with_adapter_id(parse_body(b'{"parameters": {"seed": 1}}'), MODEL.through("org/tuned"))
    assert json.loads(b"".join(passed)) == {"parameters": {"seed": 1, "adapter_id": "org/tuned"}}


def event(**fields):
    return b"data: " + json.dumps(fields).encode() + b"\n\n"


def vllm_stream(groups, reason):
    """Like vLLM, it may put several tokens in one event."""
    count, events = 0, b""
    for place, texts in enumerate(groups):
        ids = list(range(count + 1, count + 1 + len(texts)))
        count += len(texts)
        choice = {
            "text": "".join(texts),
            "token_ids": ids,
            "logprobs": {
                "tokens": [text or "<eos>" for text in texts],
                "token_logprobs": [-1.0] * len(texts),
            },
            "finish_reason": reason if place == len(groups) - 1 else None,
        }
        events += event(choices=[choice], usage={"prompt_tokens": 4, "completion_tokens": count})
    return events + DONE


def through(data, size=10_000, **wanted):
    generation = Generation(
        Wanted(max_tokens=99, details=True, **wanted), traits_of("vllm"), json_lines=False
    )
    sent = b""
    for start in range(0, len(data), size):
        sent += generation.feed(data[start : start + size])
    sent += generation.finish(cut=False)
    return generation, [json.loads(line[5:]) for line in sent.split(b"\n\n") if line]


TEXT = st.text('abé"\n', min_size=1, max_size=3)
GROUPS = st.lists(st.lists(TEXT, min_size=1, max_size=3), min_size=1, max_size=5)


@given(GROUPS, st.lists(TEXT, max_size=3), st.integers(1, 400))
def test_streamed_or_whole_the_text_ends_with_the_first_stop(groups, stops, size):
    text = "".join(map("".join, groups))
    ends = [end for end in range(len(text) + 1) if text[:end].endswith(tuple(stops))]
    expected, reason = (text[: ends[0]], "stop_sequence") if ends else (text, "length")
    data = vllm_stream(groups, "length")

    whole = json.loads(through(data, size, stops=tuple(stops))[0].whole()[0])
    *before, last = events = through(data, size, stops=tuple(stops), stream=True)[1]
    tokens = [each["token"] for each in events]
    assert (
        whole["generated_text"]
        == last["generated_text"]
        == "".join(each["text"] for each in tokens)
        == expected
    )
    assert whole["details"]["tokens"] == tokens
    assert (
        [each["id"] for each in tokens] == [each["index"] for each in events] == [*range(1, len(events) + 1)]
    )
    assert last["details"] == {
        "finish_reason": reason,
        "generated_tokens": len(tokens),
        "seed": None,
        "input_length": 4,
    }
    assert not any(each["generated_text"] or each["details"] for each in before)


@given(GROUPS, st.data())
def test_a_stream_cut_anywhere_ends_in_an_error(groups, data):
    stream = vllm_stream(groups, "length")
    cut = stream[: data.draw(st.integers(0, len(stream) - len("]\n\n")))]
    *tokens, last = through(cut, stream=True)[1]
    assert last["error_type"] == "incomplete_generation_stream"
    assert not any(each["generated_text"] for each in tokens)
    assert through(cut)[0].failure.code == "incomplete_generation"


@pytest.mark.parametrize(
    "data",
    [
        vllm_stream([["a", ""]], "stop"),
        event(choices=[{"text": "a"}]) + event(choices=[{"text": "", "finish_reason": "stop"}]) + DONE,
    ],
    ids=["with its token", "without"],
)
def test_the_end_of_sequence_is_a_special_token(data):
    first, last = through(data, 7, stream=True, prefix="Q: ")[1]
    assert (first["token"]["special"], last["token"]["special"]) == (False, True)
    assert (last["generated_text"], last["details"]["finish_reason"]) == ("Q: a", "eos_token")


def test_best_of_picks_the_likeliest():
    choices = [
        {
            "index": index,
            "text": text,
            "finish_reason": "length",
            "logprobs": {"tokens": [text], "token_logprobs": [score]},
        }
        for index, (text, score) in enumerate([("worse", -3), ("better", -1)])
    ]
    answer = json.loads(through(event(choices=choices) + DONE, best_of=2, seed=1)[0].whole()[0])
    assert answer["generated_text"] == "better"
    assert [each["generated_text"] for each in answer["details"]["best_of_sequences"]] == ["worse"]


@pytest.mark.parametrize(
    ("method", "path", "route", "base"),
    [
        ("POST", "/", "/", None),
        ("POST", "/generate", "/generate", None),
        ("POST", "/models/chat", "/", "chat"),
        ("GET", "/models/chat/", "/health", "chat"),
        ("GET", "/models/chat/ping", "/health", "chat"),
        ("POST", "/models/generate", "/", "generate"),
        ("POST", "/models/org/repo/generate_stream", "/generate_stream", "org/repo"),
    ],
)
def test_paths(method, path, route, base):
    target = parse_path(path, method)
    assert (target.route, target.base) == (TGI_ROUTES[route], base)


def test_the_host_names_the_model():
    table = Table(Model(*names, "vllm", "Ready") for names in (("tgi", "a"), ("tgi", "b"), ("solo", "a")))
    anyone, only_b = Caller((EVERYTHING,)), Caller((scope_of(["b"], ["*"]),))
    for caller, host, meant in (
        (anyone, "TGI.b.svc.cluster.local:80", "tgi@b"),
        (anyone, "solo.example.com", "solo@a"),
        (only_b, "tgi.a", "tgi@b"),
        (only_b, "tgi:80", "tgi@b"),
    ):
        assert caller.resolve(caller.name_in_host(host, table), table).full_name == meant
    for caller, host in ((anyone, "tgi"), (only_b, "solo.a"), (anyone, "[::1]:80"), (anyone, "")):
        with pytest.raises(GatewayError, match="Host header"):
            caller.name_in_host(host, table)


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        ('{"maxConcurrentRequests": 2, "later": 1}', Limits(max_concurrent_requests=2)),
        ('{"maxConcurrentRequests": -1, "maxStopSequences": 0}', Limits(max_stop_sequences=0)),
        *((text, Limits()) for text in ("", "[]", "{", '{"maxBestOf": "2"}', "[" * 1000)),
    ],
    ids=range(7),
)
def test_a_pods_limits(annotation, expected):
    annotated = pod()
    annotated["metadata"]["annotations"][LIMITS_ANNOTATION] = annotation
    assert model_of(endpoint(), [annotated]).backends[0].limits.dump() == expected.dump()


def test_adapters_come_from_the_spec_and_the_status():
    both = endpoint(adapters=[{"name": "a"}])
    both["status"]["adapters"] = ["a", "org/b", "c@other"]
    assert model_of(both, []).adapters == ("a", "org/b")
