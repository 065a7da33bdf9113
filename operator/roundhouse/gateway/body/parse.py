"""Parses a received body: a small one in the event loop, and a large one in a worker process."""

from dataclasses import replace

import msgspec

from roundhouse.gateway.balancing.affinity import conversation_hash
from roundhouse.gateway.body.json_body import JsonBody, parse_body
from roundhouse.gateway.body.multipart import FormBody, parse_form
from roundhouse.gateway.body.workers import run_in_worker

MAX_INLINE_BYTES = 256 * 1024
"""The most bytes that the event loop parses. The worst body of this size takes a few milliseconds."""


async def parse_large_json(data: bytes) -> JsonBody:
    """Do what `parse_body` does, in a worker process. The result has its conversation's hash."""
    body = await run_in_worker(_parse_json_in_worker, data)
    return msgspec.structs.replace(body, data=body.data or data)


async def parse_large_form(data: bytes, content_type: str) -> FormBody:
    """Do what `parse_form` does, in a worker process."""
    return replace(await run_in_worker(_parse_form_in_worker, data, content_type), data=data)


def _parse_json_in_worker(data: bytes) -> JsonBody:
    """Parse and hash a body. Its bytes are left out of the result, unless parsing has changed them."""
    body = parse_body(data)
    changed_data = b"" if body.data is data else body.data
    return msgspec.structs.replace(body, data=changed_data, conversation=conversation_hash(body))


def _parse_form_in_worker(data: bytes, content_type: str) -> FormBody:
    """Parse a form. Its bytes are left out of the result."""
    return replace(parse_form(data, content_type), data=b"")
