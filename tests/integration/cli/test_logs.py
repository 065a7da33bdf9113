"""Logs from a scripted API server, for what a real one cannot give on cue: a stream that breaks."""

from contextlib import asynccontextmanager

import pytest
from aiohttp import web

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import FullName
from roundhouse.cli.commands.logs import stream
from roundhouse.cli.commands.logs.selection import LogFlags
from roundhouse.kube.client import Client
from tests.support.kube.scripted_api_server import ScriptedApiServer

LINES = [f"2026-01-01T00:00:00.00000000{number}Z line {number} é\n".encode() for number in range(3)]
POD = {
    "metadata": {"name": "m-1", "uid": "1"},
    "spec": {"containers": [{"name": "engine"}]},
    "status": {"containerStatuses": [{"name": "engine", "state": {"running": {}}}]},
}


class BreakingLogs(ScriptedApiServer):
    """The first stream breaks within a line. After the second, the endpoint is gone."""

    streams = 0
    forbids = False
    endpoint_status = None

    async def _handle(self, request):
        if request.path.endswith("/pods"):
            return web.json_response({"items": [POD] * (self.streams < 2)})
        if not request.path.endswith("/log"):
            endpoint = {"spec": {}, "status": self.endpoint_status}
            return web.json_response(endpoint, status=200 if self.streams < 2 else 404)
        if self.forbids:
            return web.json_response({"message": 'cannot get resource "pods/log"'}, status=403)
        self.streams += 1
        socket = web.WebSocketResponse(protocols=["binary.k8s.io"])
        await socket.prepare(request)
        whole = b"".join(LINES)
        for byte in whole[:-5] if self.streams == 1 else whole:
            await socket.send_bytes(bytes([byte]))
        if self.streams == 1:
            request.transport.close()
        else:
            await socket.close()
        return socket


@pytest.fixture
async def server(tmp_path, monkeypatch):
    @asynccontextmanager
    async def connect_to_cluster(_):
        client = await Client.connect(str(tmp_path / "config"))
        try:
            yield client
        finally:
            await client.close()

    monkeypatch.setattr(stream, "connect_to_cluster", connect_to_cluster)
    monkeypatch.setattr(stream, "POLL_SECONDS", 0.01)
    async with BreakingLogs().serving(tmp_path / "config") as server:
        yield server


async def show_logs(follow, tail=None):
    await stream.show_logs(FullName("m", "lab"), LogFlags(), context=None, tail=tail, follow=follow)


async def test_following_goes_on_after_a_break_without_losing_or_repeating(server, capsys):
    await show_logs(follow=True)
    assert capsys.readouterr() == (
        "line 0 é\nline 1 é\nline 2 é\n",
        "==> pod m-1, container engine\nm was deleted\n",
    )


async def test_a_log_that_breaks_off_is_an_error(server):
    with pytest.raises(RoundhouseError, match="before the log's end"):
        await show_logs(follow=False)


@pytest.mark.parametrize("follow", [False, True])
async def test_a_missing_permission_is_named(server, follow):
    server.forbids = True
    with pytest.raises(RoundhouseError, match="pods/log"):
        await show_logs(follow=follow)


@pytest.mark.parametrize(("follow", "rest"), [(False, ""), (True, "line 0 é\nline 1 é\nline 2 é\n")])
async def test_after_a_rollback_the_failed_log_comes_first(server, capsys, follow, rest):
    run = {"pod": "m-0", "container": "engine", "exitCode": 2, "log": "loading\nno such flag\nexiting"}
    server.endpoint_status = {"rollback": {"run": run}}
    await show_logs(follow=follow, tail=2)
    out, err = capsys.readouterr()
    assert out == f"no such flag\nexiting\n{rest}"
    assert err.startswith("==> pod m-0, container engine: the saved end of the run that exited with code 2;")
