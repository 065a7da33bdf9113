"""Forwards a port on 127.0.0.1 to a pod, as `kubectl port-forward` does."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import aiohttp

from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import POD

_PROTOCOL = "v4.channel.k8s.io"
_DATA_CHANNEL = 0  # a message's first byte names its channel; channel 1 carries errors
_PORT_BYTES = 2  # each channel's first message begins with the port's number
_CHUNK_BYTES = 65536


class PortForward:
    """A port-forward to one port of a pod. Each local connection gets its own WebSocket."""

    def __init__(self, client: Client, namespace: str, pod: str, port: int) -> None:
        self._client = client
        self._path = f"{POD.path(namespace, pod)}/portforward"
        self._query = {"ports": str(port)}
        self._connections: set[asyncio.Task[None]] = set()
        self.failure: ApiError | None = None
        """Why the latest connection broke. The local end of that connection only sees it close."""

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[int]:
        """Forward connections while the context is open. Yields the local port."""
        server = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        try:
            yield server.sockets[0].getsockname()[1]
        finally:
            server.close()
            for connection in self._connections:
                connection.cancel()
            await asyncio.gather(*self._connections, return_exceptions=True)

    def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Forward a new local connection in a task of its own, which `listening` cancels when it ends."""
        connection = asyncio.create_task(self._forward(reader, writer))
        self._connections.add(connection)
        connection.add_done_callback(self._connections.discard)

    async def _forward(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Relay one local connection to the pod and back, until either end closes it."""
        try:
            async with await self._client.websocket(self._path, self._query, _PROTOCOL) as socket:
                self.failure = None
                sending = asyncio.create_task(_send(reader, socket))
                try:
                    await _receive(socket, writer)
                finally:
                    sending.cancel()
        except ApiError as error:
            self.failure = error
        except ConnectionError:
            pass  # the local end has left
        finally:
            writer.close()


async def _send(reader: asyncio.StreamReader, socket: aiohttp.ClientWebSocketResponse) -> None:
    """Copy the local connection's bytes to the pod."""
    with suppress(ConnectionError):
        while data := await reader.read(_CHUNK_BYTES):
            await socket.send_bytes(bytes([_DATA_CHANNEL]) + data)
    await socket.close()  # the protocol cannot close one direction alone


async def _receive(socket: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter) -> None:
    """Copy the pod's bytes to the local connection. Raises `ApiError` for a message on the error channel."""
    opened_channels: set[int] = set()
    async for message in socket:
        if message.type is not aiohttp.WSMsgType.BINARY or not message.data:
            continue
        channel = message.data[0]
        data = message.data[1:]
        if channel not in opened_channels:
            opened_channels.add(channel)
            data = data[_PORT_BYTES:]
        if channel == _DATA_CHANNEL:
            writer.write(data)
            await writer.drain()
        elif data:
            raise ApiError(0, data.decode(errors="replace"))
