"""Runs a command in a container, as `kubectl exec` does, with no input and no terminal."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

import aiohttp
import orjson

from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import POD

_PROTOCOL = "v4.channel.k8s.io"
_OUTPUT, _ERRORS, _STATUS = 1, 2, 3  # a message's first byte
_MOST_BYTES = 1 << 20


@dataclass(frozen=True)
class Ran:
    code: int
    output: str
    errors: str


async def execute(
    client: Client, namespace: str, pod: str, container: str, command: Sequence[str], seconds: float
) -> Ran:
    """A command that cannot be started, or does not end in time, is an ApiError."""
    query = urlencode({"container": container, "stdout": "true", "stderr": "true", "command": command}, True)
    channels = {_OUTPUT: b"", _ERRORS: b"", _STATUS: b""}
    path = f"{POD.path(namespace, pod)}/exec?{query}"
    try:
        async with asyncio.timeout(seconds), await client.websocket(path, {}, _PROTOCOL) as socket:
            async for message in socket:
                if message.type is aiohttp.WSMsgType.BINARY and message.data and message.data[0] in channels:
                    channels[message.data[0]] += message.data[1:]
                    if len(channels[message.data[0]]) > _MOST_BYTES:
                        raise ApiError(0, f"{command[0]} printed more than {_MOST_BYTES >> 20} MiB")
    except TimeoutError:
        raise ApiError(0, f"{command[0]} did not end within {seconds:g} s") from None
    output, errors = (channels[each].decode(errors="replace") for each in (_OUTPUT, _ERRORS))
    return Ran(_exit_code(channels[_STATUS]), output, errors)


def _exit_code(status: bytes) -> int:
    try:
        answer = orjson.loads(status)
    except orjson.JSONDecodeError:
        answer = None
    match answer:
        case {"status": "Success"}:
            return 0
        case {"details": {"causes": [{"reason": "ExitCode", "message": str(code)}, *_]}}:
            return int(code)
        case {"message": str(message)}:
            raise ApiError(0, message)
    raise ApiError(0, "the connection closed before the command ended")
