"""Reads and replaces `model` in a multipart form, leaving every other byte as the client sent it.

Splicing needs the byte offsets of a part, which the multipart libraries do not give.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from roundhouse.gateway.body.json_body import MAX_FIELDS, MAX_MODEL_NAME_BYTES, Pieces, invalid_body

MAX_HEADER_BYTES = 128 * 1024
"""The limit on the headers of all parts together."""

_END_OF_HEADERS = b"\r\n\r\n"
_DISPOSITION = re.compile(r"^content-disposition:(.*(?:\n[ \t].*)*)", re.IGNORECASE | re.MULTILINE)
# Matches `; key="quoted"` or `; key=bare`.
_PARAMETER = re.compile(r';\s*+([^\s=;]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^\s;]*+))')
_BOUNDARY = re.compile(r"[-\w'()+,./:=? ]{1,200}", re.ASCII)


@dataclass(frozen=True, slots=True)
class FormBody:
    """A multipart/form-data body in which the part `model` has been located."""

    data: bytes
    boundary: str
    model: str | None
    # The start and end offsets of the value of `model`, or None if the part is absent.
    model_span: tuple[int, int] | None
    # The offset of the first part's headers.
    first_part_start: int

    @property
    def content_type(self) -> str:
        """The Content-Type header to send to the engine, with the parsed boundary as its only parameter."""
        needs_quotes = not re.fullmatch(r"[-\w.]+", self.boundary)
        return "multipart/form-data; boundary=" + (f'"{self.boundary}"' if needs_quotes else self.boundary)

    def with_model(self, name: str) -> Pieces:
        """Return the body with `model` set to `name`. If that part is absent, it is added at the front."""
        view = memoryview(self.data)
        if self.model_span:
            start, end = self.model_span
            return [view[:start], name.encode(), view[end:]]
        part = f'Content-Disposition: form-data; name="model"\r\n\r\n{name}\r\n--{self.boundary}\r\n'
        return [view[: self.first_part_start], part.encode(), view[self.first_part_start :]]


def parse_form(data: bytes, content_type: str) -> FormBody:
    """Check a multipart form's structure, and read its `model`. Raise a 400 if the form is invalid."""
    boundary = _boundary(content_type)
    parts = list(_part_spans(data, boundary.encode()))
    if not parts:
        raise invalid_body("The form has no parts.")
    model = None
    model_span = None
    header_bytes_left = MAX_HEADER_BYTES
    for start, end in parts:
        headers_end = data.find(_END_OF_HEADERS, start, min(end, start + header_bytes_left))
        if headers_end < 0:
            raise invalid_body(
                f"A part's headers do not end, or all parts' together pass {MAX_HEADER_BYTES} bytes."
            )
        header_bytes_left -= headers_end - start
        name = _part_name(data[start:headers_end])
        if name.lower() != "model":
            continue
        # An engine must not be able to read a different model name from the name that the API key was
        # checked against.
        if model_span or name != "model":
            raise invalid_body("The form may give `model` only once, in lower case.", param="model")
        value_start = headers_end + len(_END_OF_HEADERS)
        model_span = (value_start, end)
        if end - value_start <= MAX_MODEL_NAME_BYTES:
            model = data[value_start:end].decode(errors="replace").strip()
    return FormBody(data, boundary, model, model_span, first_part_start=parts[0][0])


def _boundary(content_type: str) -> str:
    """Return the boundary in a Content-Type header. Raise a 400 unless it is valid multipart/form-data."""
    media_type = content_type.partition(";")[0].strip().lower()
    boundary = dict(_header_parameters(content_type)).get("boundary", "")
    if media_type != "multipart/form-data" or not _BOUNDARY.fullmatch(boundary):
        raise invalid_body("The body must be multipart/form-data, with its boundary in Content-Type.")
    return boundary


def _part_spans(data: bytes, boundary: bytes) -> Iterator[tuple[int, int]]:
    """Yield each part's start and end offsets, headers included. Raise a 400 if the form is malformed."""
    # The group matches only in the closing delimiter.
    delimiter = b"--" + re.escape(boundary) + rb"(?:(--)|[ \t]*\r\n)"
    delimiter_after_line = re.compile(rb"\r\n" + delimiter)
    current = re.match(delimiter, data) or delimiter_after_line.search(data)
    for _ in range(MAX_FIELDS + 1):
        if current and current[1]:
            return
        following = delimiter_after_line.search(data, current.end()) if current else None
        if not (current and following):
            raise invalid_body("The form lacks its closing boundary, or its lines do not end in CRLF.")
        yield current.end(), following.start()
        current = following
    raise invalid_body(f"The form has more than {MAX_FIELDS} parts.")


def _part_name(headers: bytes) -> str:
    """Return the name in a part's Content-Disposition. Raise a 400 unless there is exactly one plain name."""
    parameters = _header_parameters("".join(_DISPOSITION.findall(headers.decode("latin-1"))))
    # Parsers disagree on a repeated name, and on the encoded form name*=.
    match [(key, value) for key, value in parameters if key.partition("*")[0] == "name"]:
        case [("name", name)]:
            return name
    raise invalid_body('Each part of the form must have one name="..." in its Content-Disposition.')


def _header_parameters(header: str) -> list[tuple[str, str]]:
    """Return a header's `; key=value` parameters, with the keys in lower case and the values unquoted.

    The `email` package would take quadratic time on some headers, and fail on others.
    """
    return [
        (key.lower(), re.sub(r"\\(.)", r"\1", quoted) or bare)
        for key, quoted, bare in _PARAMETER.findall(header)
    ]
