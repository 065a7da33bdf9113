import pytest

from roundhouse.gateway.errors import join_names, parse_engine_error, quote_client_text


@pytest.mark.parametrize(
    ("body", "code", "param"),
    [
        (
            b'{"error":{"message":"no","type":"BadRequestError","param":"n","code":400}}',
            "BadRequestError",
            "n",
        ),
        (b'{"error":{"message":"no","type":"invalid_request_error","code":"too_long"}}', "too_long", None),
        (b'{"object":"error","message":"no"}', "engine_error", None),
        (b'{"error":"no","error_type":"validation"}', "validation", None),
        (b'{"detail":"no"}', "engine_error", None),
        (b'{"code":424,"error":"no"}', "engine_error", None),
        (b'data: {"error":"no"}\n\n', "engine_error", None),
        (b'{"type":"error","error":{"type":"api_error","message":"no"}}', "api_error", None),
        (b"no\n", "engine_error", None),
    ],
)
def test_every_shape_of_engine_error_is_read(body, code, param):
    error = parse_engine_error(400, body)
    assert (error.status, error.message, error.code, error.param) == (400, "no", code, param)


@pytest.mark.parametrize("status", [302, 401, 407])
def test_what_concerns_the_gateways_own_request_is_a_502(status):
    error = parse_engine_error(status, b"")
    assert error.status == 502
    assert str(status) in error.message


def test_messages_are_bounded():
    assert len(parse_engine_error(500, b"a" * 100_000).message) == 4000
    assert quote_client_text("\n" + "a" * 1000) == "'\\n" + "a" * 199 + "'..."
    assert join_names(f"{number:02}" for number in range(60)).endswith("49 and 10 more")


def test_fastapis_validation_errors_name_their_fields_and_leave_out_the_input():
    body = b"""{"detail": [
        {"loc": ["body", "messages", 0], "msg": "Field required", "input": "a long prompt"},
        {"loc": ["body"], "msg": "Not a dictionary"}, 7]}"""
    assert parse_engine_error(422, body).message == "messages.0: Field required; body: Not a dictionary"


@pytest.mark.parametrize("body", [b'{"error": "\xff"}', b"[" * 100_000, b"[]", b'{"error": 1e999}'], ids=len)
def test_a_body_that_is_no_json_object_is_quoted_as_text(body):
    assert parse_engine_error(500, body).message == body.decode(errors="replace")[:4000]
