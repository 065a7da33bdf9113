"""A scripted chat engine that costs almost nothing, so that the benchmarks measure what is in front of it.

`python load_engine.py PORT SECONDS_BETWEEN_TOKENS [held]`

It answers in vLLM's shapes with `max_tokens` times WORD, and counts four characters as a prompt token.
When `held`, streams stop after their first token until `GET /release`.
"""

import asyncio
import re
import sys

import msgspec
import uvloop

WORD = " token"
_LENGTH = re.compile(rb"\r\ncontent-length: *(\d+)", re.IGNORECASE)
_WHOLE = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
_STREAM = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream; charset=utf-8\r\ntransfer-encoding: chunked\r\n\r\n"
)
_NOT_FOUND = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"


def _response_body(kind, model, choices, **rest):
    head = {"id": "chatcmpl-5f1c0e7a9b3d4c26a8e47d10b2f693ce", "object": kind, "created": 1767225600}
    return msgspec.json.encode({**head, "model": model, "choices": choices, **rest})


def _choice(finish_reason=None, **content):
    return [{"index": 0, **content, "logprobs": None, "finish_reason": finish_reason, "token_ids": None}]


def _event(data):
    return b"%x\r\ndata: %b\n\n\r\n" % (len(data) + 8, data)


class Connection(asyncio.Protocol):
    def __init__(self, interval, held):
        self.interval = interval
        self.held = held
        self.received = bytearray()
        self.loop = asyncio.get_running_loop()

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.received += data
        head = self.received.find(b"\r\n\r\n")
        start = self.received.find(b" ") + 1
        if head < 0:
            return
        length = _LENGTH.search(self.received, 0, head)
        end = head + 4 + (int(length[1]) if length else 0)
        if len(self.received) >= end:
            path = self.received[start : self.received.find(b" ", start)]
            body = self.received[head + 4 : end]
            del self.received[:end]
            self.route(path, body)

    def route(self, path, body):
        if path == b"/v1/chat/completions":
            self.chat(msgspec.json.decode(body))
            return
        if path == b"/v1/chat/completions/render":
            self.render(msgspec.json.decode(body))
            return
        if path == b"/release":
            for number, stream in enumerate(self.held):
                self.loop.call_later(self.interval * number / len(self.held), stream.tick)
            self.held.clear()
        self.transport.write(_WHOLE % (2, b"{}") if path in (b"/health", b"/release") else _NOT_FOUND)

    def render(self, request):
        """Send a chat's token ids, which vllm-router's default policy asks for before it routes."""
        text = "".join(message["content"] for message in request["messages"]).encode()
        tokens = memoryview(text[: len(text) // 4 * 4]).cast("H")[::2].tolist()
        body = msgspec.json.encode({"token_ids": tokens})
        self.transport.write(_WHOLE % (len(body), body))

    def chat(self, request):
        model, tokens = request["model"], request["max_tokens"]
        prompt = sum(len(message["content"]) for message in request["messages"]) // 4
        usage = {"prompt_tokens": prompt, "total_tokens": prompt + tokens, "completion_tokens": tokens}
        if not request.get("stream"):
            choice = _choice("length", message={"role": "assistant", "content": WORD * tokens})
            body = _response_body("chat.completion", model, choice, usage=usage)
            self.transport.write(_WHOLE % (len(body), body))
            return

        def chunk(choices, **rest):
            return _event(_response_body("chat.completion.chunk", model, choices, **rest))

        self.left = tokens
        self.token = chunk(_choice(delta={"content": WORD}))
        self.ending = [chunk(_choice("length", delta={"content": WORD}))]
        if (request.get("stream_options") or {}).get("include_usage"):
            self.ending.append(chunk([], usage=usage))
        self.ending += [_event(b"[DONE]"), b"0\r\n\r\n"]
        self.transport.write(_STREAM)
        self.transport.write(chunk(_choice(delta={"role": "assistant", "content": ""})))
        if self.held is not None and tokens > 1:
            self.left -= 1
            self.transport.write(self.token)
            self.held.append(self)
        else:
            self.tick()

    def tick(self):
        """Send the next token and schedule the one after it, or end the stream."""
        if self.transport.is_closing():
            return
        self.left -= 1
        if self.left:
            self.transport.write(self.token)
            self.loop.call_later(self.interval, self.tick)
        else:
            for part in self.ending:
                self.transport.write(part)


async def serve(port, interval, mode=""):
    held = [] if mode == "held" else None
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(float(interval), held), "127.0.0.1", int(port), backlog=4096
    )
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
