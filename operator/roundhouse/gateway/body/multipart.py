"""Find `model` in a multipart form and replace it, leaving every other byte as the client sent it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from roundhouse.gateway.body.json_body import LONGEST_MODEL_VALUE, MAX_FIELDS, Pieces, bad_body

MAX_HEADER_BYTES = 128 * 1024
_DISPOSITION = re.compile(r"^content-disposition:(.*(?:\n[ \t].*)*)", re.IGNORECASE | re.MULTILINE)
_PARAMETER = re.compile(r';\s*+([^\s=;]++)\s*+=\s*+(?:"((?:[^"\\]|\\.)*+)"|([^\s;]*+))')
_BOUNDARY = re.compile(r"[-\w'()+,./:=? ]{1,200}", re.ASCII)


@dataclass(frozen=True, slots=True)
class FormBody:
    data: bytes
    boundary: str
    model: str | None
    # Where the value of `model` stands; None if the part is absent.
    span: tuple[int, int] | None
    # Where the first part's headers begin.
    first_part: int

    @property
    def content_type(self) -> str:
        is_token = re.fullmatch(r"[-\w.]+", self.boundary)
        return "multipart/form-data; boundary=" + (self.boundary if is_token else f'"{self.boundary}"')

    def with_model(self, name: str) -> Pieces:
        view = memoryview(self.data)
        if self.span:
            start, end = self.span
            return [view[:start], name.encode(), view[end:]]
        part = f'Content-Disposition: form-data; name="model"\r\n\r\n{name}\r\n--{self.boundary}\r\n'
        return [view[: self.first_part], part.encode(), view[self.first_part :]]


def parse_form(data: bytes, content_type: str) -> FormBody:
    boundary = _boundary(content_type)
    parts = list(_parts(data, boundary.encode()))
    if not parts:
        raise bad_body("The form has no parts.")
    model, span, room = None, None, MAX_HEADER_BYTES
    for start, end in parts:
        headers_end = data.find(b"\r\n\r\n", start, min(end, start + room))
        if headers_end < 0:
            raise bad_body(
                f"A part's headers do not end, or all parts' together pass {MAX_HEADER_BYTES} bytes."
            )
        room -= headers_end - start
        name = _part_name(data[start:headers_end])
        if name.lower() != "model":
            continue
        # An engine must not be able to read another name than the one that the key was checked against.
        if span or name != "model":
            raise bad_body("The form may give `model` only once, in lower case.", param="model")
        span = (headers_end + 4, end)
        if end - span[0] <= LONGEST_MODEL_VALUE:
            model = data[span[0] : end].decode(errors="replace").strip()
    return FormBody(data, boundary, model, span, parts[0][0])


def _boundary(content_type: str) -> str:
    media_type = content_type.partition(";")[0].strip().lower()
    boundary = dict(_parameters(content_type)).get("boundary", "")
    if media_type != "multipart/form-data" or not _BOUNDARY.fullmatch(boundary):
        raise bad_body("The body must be multipart/form-data, with its boundary in Content-Type.")
    return boundary


def _parts(data: bytes, boundary: bytes) -> Iterator[tuple[int, int]]:
    """Where each part's headers begin and its content ends."""
    delimiter = b"--" + re.escape(boundary) + rb"(?:(--)|[ \t]*\r\n)"
    later = re.compile(rb"\r\n" + delimiter)
    match = re.match(delimiter, data) or later.search(data)
    for _ in range(MAX_FIELDS + 1):
        if match and match[1]:
            return
        following = later.search(data, match.end()) if match else None
        if not (match and following):
            raise bad_body("The form lacks its closing boundary, or its lines do not end in CRLF.")
        yield match.end(), following.start()
        match = following
    raise bad_body(f"The form has more than {MAX_FIELDS} parts.")


def _part_name(headers: bytes) -> str:
    parameters = _parameters("".join(_DISPOSITION.findall(headers.decode("latin-1"))))
    # Parsers disagree on a repeated name, and on the encoded form name*=.
    match [(key, value) for key, value in parameters if key.partition("*")[0] == "name"]:
        case [("name", name)]:
            return name
    raise bad_body('Each part of the form must have one name="..." in its Content-Disposition.')


def _parameters(header: str) -> list[tuple[str, str]]:
    """The `email` package would take quadratic time on some headers, and fail on others."""
    return [
        (key.lower(), re.sub(r"\\(.)", r"\1", quoted) or bare)
        for key, quoted, bare in _PARAMETER.findall(header)
    ]
