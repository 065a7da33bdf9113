import json
from dataclasses import replace

import pytest

from benchmarks.soak.answers import Question, find_problem
from tests.support.engines.scripted_engine import DONE, token

STREAM = Question(model="m", prompt="one two", tokens=3, is_stream=True, is_echoed=True)
WHOLE = replace(STREAM, is_stream=False)
START, END = token(" one two"), token(" one", "length")
ERROR = b'data: {"error": {"code": "stream_broken"}}\n\n'


def message(text):
    return json.dumps({"choices": [{"message": {"content": text}, "finish_reason": "length"}]}).encode()


def test_whole_answers_have_no_problem():
    assert find_problem(STREAM, 200, b": held\n\n" + START + END + DONE) is None
    assert find_problem(WHOLE, 200, message(" one two one")) is None
    assert find_problem(replace(WHOLE, is_echoed=False), 200, message("Paris")) is None


@pytest.mark.parametrize(
    ("question", "status", "body", "problem"),
    [
        (STREAM, 503, b"no replica", "status 503: b'no replica'"),
        (STREAM, 200, START + ERROR, "stream_broken"),
        (STREAM, 200, START + ERROR + END + DONE, "malformed"),
        (STREAM, 200, START + DONE, "finish reasons"),
        (STREAM, 200, END + DONE, "text is wrong"),
        (STREAM, 200, START + START + END + DONE, "text is wrong"),
        (WHOLE, 200, message(" one two one")[:-1], "malformed"),
        (WHOLE, 200, message(" six two six"), "text is wrong"),
        (replace(WHOLE, is_echoed=False), 200, message(""), "text is wrong"),
    ],
)
def test_other_answers_have_a_problem(question, status, body, problem):
    assert problem in find_problem(question, status, body)
