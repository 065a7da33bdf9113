"""Forwards most of a stream's data to the client without parsing it.

Most reads from an engine's socket are exactly one HTTP chunk of whole events, with nothing that the gateway
needs to know. Such a read goes to the client as it came, framing included, and skips both the HTTP parser and
the `EventStream`.
"""

import asyncio
from collections.abc import Callable

from roundhouse.gateway.protocols.dialects import Dialect
from roundhouse.gateway.protocols.usage import COUNT_HINTS, TokenMeter
from roundhouse.gateway.protocols.usage_option import FINISH_REASON_HINT

# With more than this in the client's write buffer, reads take the slow path, which applies backpressure.
_MAX_UNSENT_BYTES = 16 * 1024
# For each length of a read, the size lines that the read may start with if it is exactly one HTTP chunk.
# A chunk is its size in hex, CRLF, the data and CRLF. The two CRLFs are the 4 bytes. Engines write the
# size in lower case, and the guard's HAProxy in upper case.
_SIZE_LINES_BY_LENGTH = {
    size + len(f"{size:x}") + 4: (f"{size:x}\r\n", f"{size:X}\r\n") for size in range(1, 4096)
}


def make_fast_path(client: asyncio.Transport, dialect: Dialect, meter: TokenMeter) -> Callable[[bytes], bool]:
    """Return a function that copies data from an engine's socket straight to the client, where it can.

    The function leaves data alone that may hold the stream's end, an error, token counts or a finish reason.
    `dialect` says how the client's API marks the first two. `meter` counts the events that are copied.
    """
    end, failure, usage, timings, finished = (
        hint.decode() for hint in (*dialect.hints, *COUNT_HINTS, FINISH_REASON_HINT)
    )
    # These are looked up once, because `forward` runs for every token.
    write = client.write
    is_closing = client.is_closing
    unsent_bytes = client.get_write_buffer_size
    add_to_sample = meter.chunk_sample().append
    size_lines_for = _SIZE_LINES_BY_LENGTH.get

    def forward(data: bytes) -> bool:
        """Write `data` to the client if it is one HTTP chunk of ordinary events and the client keeps up.

        Returns False if nothing was written, and the caller must then parse the data.
        """
        text = data.decode("latin-1")  # `in` is several times slower on bytes.
        if (
            text.endswith("\n\n\r\n")
            # For an unknown length the default is (), with which no text starts.
            and text.startswith(size_lines_for(len(text), ()))
            and not (end in text or failure in text or usage in text or timings in text or finished in text)
            and not (is_closing() or unsent_bytes() > _MAX_UNSENT_BYTES)
        ):
            meter.events += text.count("\ndata:")  # The size line ends in a line break too.
            add_to_sample(data)
            write(data)  # This comes last, because whatever follows a system call runs with cold caches.
            return True
        return False

    return forward
