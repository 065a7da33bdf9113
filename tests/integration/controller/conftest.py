"""`roundhouse operator` as a real process with the real kopf, against the in-memory API server."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import httpx
import pytest

# Only bounds a failing test.
PATIENCE_SECONDS = 60


class OperatorProcess:
    def __init__(self, process, log_file, ops_port):
        self.process = process
        self._log_file = log_file
        self._ops_port = ops_port

    @property
    def log(self):
        return self._log_file.read_text()

    async def get(self, path):
        """Return the response from the operations port, or None while nothing listens there."""
        async with httpx.AsyncClient(trust_env=False, verify=False, timeout=PATIENCE_SECONDS) as client:
            try:
                return await client.get(f"http://127.0.0.1:{self._ops_port}{path}")
            except httpx.ConnectError:
                return None

    async def until(self, condition):
        """Wait until `condition()` is true, and fail at once if the process exits."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not condition():
                assert self.process.poll() is None, self.log
                await asyncio.sleep(0.01)

    async def until_shown(self, path, text):
        """Wait until the response from the operations port contains `text`."""
        async with asyncio.timeout(PATIENCE_SECONDS):
            while not (response := await self.get(path)) or text not in response.text:
                assert self.process.poll() is None, self.log
                await asyncio.sleep(0.05)

    async def exit_code(self):
        return await asyncio.to_thread(self.process.wait, PATIENCE_SECONDS)


@pytest.fixture
def start_operator(server, tmp_path):
    """Return a function that starts the operator with chart values, after running `preamble` in it."""
    kubeconfig = tmp_path / "kubeconfig"
    server.write_kubeconfig(kubeconfig)
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith(("KUBE", "ROUNDHOUSE", "HTTP_PROXY"))
    }
    environment |= {"KUBECONFIG": str(kubeconfig), "POD_NAME": "operator-0"}

    def start(values=None, preamble="", ops_port=None):
        ops_port = ops_port or _free_port()
        values_file = tmp_path / "values.yaml"
        values_file.write_text(json.dumps(values or {}))
        log_file = tmp_path / "operator.log"
        program = f"{preamble}\nfrom roundhouse.cli.main import main\nmain()"
        flags = ["--values", str(values_file), "--ops-listen", f"127.0.0.1:{ops_port}"]
        with log_file.open("w") as log:
            command = [sys.executable, "-c", program, "operator", *flags]
            process = stack.enter_context(subprocess.Popen(command, env=environment, stdout=log, stderr=log))
        stack.callback(process.kill)
        return OperatorProcess(process, log_file, ops_port)

    with ExitStack() as stack:
        yield start


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]
