"""A scripted engine that discards each request unread, and sends a prepared answer in one write.

`python burst_engine.py PORT`

The header `X-Request-Id`, which the gateway passes on, chooses the answer: `events-N-SIZE` is a stream of N
events with SIZE characters each, `numbers-N` is a whole answer with N numbers, and any other is a short one.
"""

import asyncio
import functools
import sys

import httptools
import uvloop

_EVENT = b'data: {"model":"m","choices":[{"index":0,"delta":{"content":"%b"},"finish_reason":%b}]}\n\n'
_USAGE = b'"usage":{"prompt_tokens":1,"completion_tokens":1}'


@functools.lru_cache(maxsize=16)
def _response(request_id):
    content_type = b"application/json"
    match request_id.split(b"-"):
        case [b"events", count, size]:
            content_type = b"text/event-stream"
            body = _EVENT % (b"x" * int(size), b"null") * int(count) + _EVENT % (b"", b'"stop"')
        case [b"numbers", count]:
            body = b'{"model":"m","data":[%b1],%b}' % (b"0.12345678," * int(count), _USAGE)
        case _:
            body = b"{%b}" % _USAGE
    head = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ncontent-length: %d\r\n\r\n" % (content_type, len(body))
    return head + body


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport = transport
        self.parser = httptools.HttpRequestParser(self)
        self.request_id = b""

    def data_received(self, data):
        self.parser.feed_data(data)

    def on_header(self, name, value):
        if name.lower() == b"x-request-id":
            self.request_id = value

    def on_message_complete(self):
        self.transport.write(_response(self.request_id))


async def serve(port):
    server = await asyncio.get_running_loop().create_server(Connection, "127.0.0.1", int(port))
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
