"""Runs a command in a container, as `kubectl exec` does, with no input and no terminal."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from urllib.parse import urlencode

import aiohttp
import msgspec

from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import POD

_PROTOCOL = "v4.channel.k8s.io"
# The first byte of each message names its channel.
_STDOUT = 1
_STDERR = 2
_STATUS = 3
_MAX_OUTPUT_BYTES = 1 << 20


@dataclass(frozen=True)
class ExecResult:
    """The exit code of a command, and what it printed."""

    exit_code: int
    stdout: str
    stderr: str


async def execute(
    client: Client, namespace: str, pod: str, container: str, command: Sequence[str], seconds: float
) -> ExecResult:
    """Run the command in the container, and return its exit code and output.

    Raises `ApiError` if the command cannot start, runs longer than `seconds`, or prints too much.
    """
    parameters = {"container": container, "stdout": "true", "stderr": "true", "command": command}
    query = urlencode(parameters, doseq=True)
    channels = {_STDOUT: b"", _STDERR: b"", _STATUS: b""}
    path = f"{POD.path(namespace, pod)}/exec?{query}"
    try:
        async with asyncio.timeout(seconds), await client.websocket(path, {}, _PROTOCOL) as socket:
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
                    continue
                channel = message.data[0]
                if channel in channels:
                    channels[channel] += message.data[1:]
                    if len(channels[channel]) > _MAX_OUTPUT_BYTES:
                        raise ApiError(0, f"{command[0]} printed more than {_MAX_OUTPUT_BYTES >> 20} MiB")
    except TimeoutError:
        raise ApiError(0, f"{command[0]} did not end within {seconds:g} s") from None
    stdout = channels[_STDOUT].decode(errors="replace")
    stderr = channels[_STDERR].decode(errors="replace")
    return ExecResult(_exit_code(channels[_STATUS]), stdout, stderr)


def _exit_code(status: bytes) -> int:
    """Return the exit code in the API server's final Status. Raises `ApiError` if there is none."""
    try:
        decoded = msgspec.json.decode(status)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        decoded = None
    match decoded:
        case {"status": "Success"}:
            return 0
        case {"details": {"causes": [{"reason": "ExitCode", "message": str(code)}, *_]}}:
            return int(code)
        case {"message": str(message)}:
            raise ApiError(0, message)
    raise ApiError(0, "the connection closed before the command ended")
