from benchmarks.soak import parse
from benchmarks.soak.records import Tokens

# From llama.cpp's build 9222.
TIMINGS = """\
0.23.285.684 I slot print_timing: id  2 | task 1 |
prompt eval time =    2729.91 ms /    36 tokens (   75.83 ms per token,    13.19 tokens per second)
       eval time =    7670.69 ms /     5 tokens ( 1534.14 ms per token,     0.65 tokens per second)
      total time =   10400.60 ms /    41 tokens
"""
ACCESS_LINE = (
    '{"time":"1970-01-01T00:01:40Z","requestId":"soak-1","model":"real@soak","replica":"http://10.0.0.2:8080",'
    '"seconds":3,"firstByteSeconds":1,"promptTokens":36,"completionTokens":5,"estimated":false}'
)


def stored(text, stream="stdout"):
    return "".join(f"1970-01-01T00:01:40Z {stream} F {line}\n" for line in text.splitlines())


def test_llamacpp_counts_are_read_from_its_timings():
    generations = parse.llamacpp_generations(stored(TIMINGS * 2, "stderr"), "real")
    assert [each.tokens for each in generations] == [Tokens(36, 5)] * 2


def test_the_access_log_is_read_without_other_requests_or_a_cut_line():
    log = stored("\n".join([ACCESS_LINE, ACCESS_LINE.replace("soak-1", "other-1"), ACCESS_LINE[:90]]))
    (line,) = parse.access_log(log, "gateway", "soak")
    assert (line.endpoint, line.engine, line.tokens) == ("real", "10.0.0.2", Tokens(36, 5))
    assert (line.arrived_at, line.begun_at) == (97, 98)
