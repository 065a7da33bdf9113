"""Builds a JSON list of any length without holding up other requests."""

import asyncio
from collections.abc import Callable, Sequence
from typing import TypeVar

import msgspec

ITEMS_PER_TURN = 100

_Item = TypeVar("_Item")


async def encode_list(items: Sequence[_Item], make_entry: Callable[[_Item], object]) -> msgspec.Raw:
    """Return the JSON list of the items' entries, leaving out those that are None.

    The event loop gets a turn after every `ITEMS_PER_TURN` items.
    """
    slices = []
    for start in range(0, len(items), ITEMS_PER_TURN):
        if start:
            await asyncio.sleep(0)
        entries = map(make_entry, items[start : start + ITEMS_PER_TURN])
        if kept := [entry for entry in entries if entry is not None]:
            slices.append(msgspec.json.encode(kept)[1:-1])
    return msgspec.Raw(b"[%b]" % b",".join(slices))
