import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundhouse.gateway.body.json_body import MAX_FIELDS
from roundhouse.gateway.body.multipart import parse_form
from roundhouse.gateway.errors import GatewayError
from tests.support.engines.scripted_engine import form_fields

TYPE = "multipart/form-data; boundary=b"
FRAGMENTS = [b"\r\n", b"\n", b"--", b"\r\n--bx", b"\xff", b'Content-Disposition: form-data; name="model"']
FILES = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map(b"".join)


def form(*parts, boundary=b"b"):
    pieces = (
        b"--%b\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (boundary, *part) for part in parts
    )
    return b"".join(pieces) + b"--%b--\r\n" % boundary


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(FILES, max_size=3), st.integers(0, 3))
def test_only_the_model_changes_wherever_it_stands(files, position):
    def with_model(name):
        others = [(b'name="file"; filename="a; name=model"', content) for content in files]
        return form(*others[:position], (b'name="model"', name), *others[position:])

    body = parse_form(with_model("é".encode()), TYPE)
    assert body.model == "é"
    assert b"".join(body.with_model("new")) == with_model(b"new")


@pytest.mark.parametrize(
    "name", [b"name=model", b'NAME="model"', b'\r\n name = "mod\\el"', b'filename="x"; name="model"']
)
def test_each_spelling_of_the_part_is_found(name):
    assert parse_form(form((name, b"a")), TYPE).model == "a"


def test_a_missing_model_is_added_after_any_preamble():
    data = b"Preamble\r\n" + form((b'name="file"', b"\x00"), boundary=b"a=b (c)") + b"Epilogue"
    body = parse_form(data, 'Multipart/Form-Data; charset=utf-8; boundary="a=b (c)"')
    assert body.model is None
    assert form_fields(body.content_type, b"".join(body.with_model("new"))) == {
        "model": b"new",
        "file": b"\x00",
    }


@pytest.mark.parametrize(
    ("data", "content_type", "cause"),
    [
        (b"{}", "application/json", "must be multipart"),
        (b"", "multipart/form-data", "must be multipart"),
        (b"", "multipart/form-data; boundary=\udcff", "must be multipart"),
        (b"", TYPE, "closing boundary"),
        (form(), TYPE, "no parts"),
        (form((b"name=model", b"a"))[:-4], TYPE, "closing boundary"),
        (form((b"name=model", b"a")).replace(b"\r", b""), TYPE, "CRLF"),
        (form((b"name=model", b"a"), (b"name=model", b"b")), TYPE, "only once"),
        (form((b"name=Model", b"a")), TYPE, "lower case"),
        (form(*[(b"name=" + b"a" * 50_000, b"a")] * 3), TYPE, "together pass"),
        (form((b"name*=utf-8''model", b"a")), TYPE, "one name"),
        (form((b"name=a; name=model", b"a")), TYPE, "one name"),
        (form((b"", b"a")), TYPE, "one name"),
        (form(*[(b"name=a", b"a")] * (MAX_FIELDS + 1)), TYPE, "more than"),
    ],
    ids=lambda value: ascii(value[:30]),
)
def test_a_bad_form_is_refused_with_the_cause(data, content_type, cause):
    with pytest.raises(GatewayError, match=cause) as refusal:
        parse_form(data, content_type)
    assert refusal.value.status == 400


@pytest.mark.parametrize("name", [b"name=\xff", b'name="', b'name=""', b'name=a; filename="\\"; name=model"'])
def test_an_odd_part_is_not_the_model(name):
    assert parse_form(form((name, b"a"), (b"name=model", b"b")), TYPE).model == "b"
