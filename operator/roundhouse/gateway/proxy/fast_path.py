"""The commonest read of all: one HTTP chunk of whole events, with nothing in it that the gateway must know.

It goes to the client as it came, framing included, and passes neither the parser nor the stream.
"""

import asyncio

from roundhouse.gateway.protocols.dialects import Dialect
from roundhouse.gateway.protocols.usage import COUNT_HINTS, Meter
from roundhouse.gateway.protocols.usage_option import FINISHED
from roundhouse.gateway.proxy.http_client import Sink

_MOST_UNSENT_BYTES = 16 * 1024
# By the length of a whole chunk, how it must begin.
_STARTS = {size + len(f"{size:x}") + 4: f"{size:x}\r\n" for size in range(1, 4096)}


def shortcut(client: asyncio.Transport, dialect: Dialect, meter: Meter) -> Sink:
    """What it returns says whether it has dealt with a read."""
    end, failure, usage, timings, finished = (
        hint.decode() for hint in (*dialect.hints, *COUNT_HINTS, FINISHED)
    )
    write, is_closing, unsent, start_of = (
        client.write,
        client.is_closing,
        client.get_write_buffer_size,
        _STARTS.get,
    )

    def pass_on(data: bytes) -> bool:
        text = data.decode("latin-1")  # `in` is several times slower on bytes
        if (
            text.endswith("\n\n\r\n")
            and text.startswith(start_of(len(text), ()))
            and not (end in text or failure in text or usage in text or timings in text or finished in text)
            and not (is_closing() or unsent() > _MOST_UNSENT_BYTES)
        ):
            write(data)
            meter.events += text.count("data:")
            return True
        return False

    return pass_on
