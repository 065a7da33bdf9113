"""The program of placeholder pods (`hold PORT`) and of check pods (`check FILE`).

A placeholder runs for each shared device and must stay small. So this module uses only the standard library,
and is not a command of `roundhouse`.
"""

import hashlib
import hmac
import json
import os
import shutil
import signal
import socket
import socketserver
import subprocess
import sys
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from typing import Any

from roundhouse.api import placeholder as protocol

_GKE_TOOLS_FOLDER = "/usr/local/nvidia/bin"
_MAX_OUTPUT_LENGTH = (
    640  # a report must fit in a termination message of 4 KiB, even if JSON escapes all of it
)
_MAX_CONNECTIONS = 64
_CLIENT_TIMEOUT_SECONDS = 2
_EXIT_CODE_NOT_RUN = 127


def make_report() -> bytes:
    """Run nvidia-smi, and return its exit code and output as JSON, with this pod's UID."""
    exit_code, output = _run_smi()
    pod_uid = os.environ[protocol.POD_UID_VARIABLE]
    report = {"podUid": pod_uid, "exitCode": exit_code, "output": output[:_MAX_OUTPUT_LENGTH]}
    return json.dumps(report).encode()


def _run_smi() -> tuple[int, str]:
    """Return nvidia-smi's exit code and output, or a failing code and the reason why it did not run."""
    program = shutil.which("nvidia-smi") or shutil.which("nvidia-smi", path=_GKE_TOOLS_FOLDER)
    if program is None:
        return _EXIT_CODE_NOT_RUN, "the container has no nvidia-smi"
    command = [program, f"--query-gpu={','.join(protocol.SMI_FIELDS)}", "--format=csv,noheader,nounits"]
    try:
        result = subprocess.run(
            command,
            capture_output=True,
            encoding="ascii",
            errors="replace",
            timeout=protocol.SMI_TIMEOUT_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return _EXIT_CODE_NOT_RUN, f"nvidia-smi did not finish in {protocol.SMI_TIMEOUT_SECONDS} s"
    except OSError as error:
        return _EXIT_CODE_NOT_RUN, f"nvidia-smi cannot run: {error.strerror}"
    return result.returncode, result.stdout + (result.stderr if result.returncode else "")


class _Server(socketserver.ThreadingTCPServer):
    """Serves reports and the release. Any pod may reach it, so it bounds the memory that clients take."""

    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, host: str, port: int) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.is_released = threading.Event()
        self._free_connections = threading.Semaphore(_MAX_CONNECTIONS)
        self._report_lock = threading.Lock()
        self._report = b""
        self._report_started_at = 0.0

    @property
    def has_reported(self) -> bool:
        return bool(self._report)

    def fresh_report(self) -> bytes:
        """Return a report that was begun after this call. Callers that wait together share one report."""
        asked_at = time.monotonic()
        with self._report_lock:
            if self._report_started_at <= asked_at:
                self._report_started_at = time.monotonic()
                self._report = make_report()
            return self._report

    def process_request(self, request: Any, client_address: Any) -> None:
        """Start a thread for the connection, once fewer than `_MAX_CONNECTIONS` are open."""
        self._free_connections.acquire()
        super().process_request(request, client_address)

    def shutdown_request(self, request: Any) -> None:
        super().shutdown_request(request)
        self._free_connections.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Ignore a connection that broke, so that clients cannot fill the log."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    timeout = _CLIENT_TIMEOUT_SECONDS
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        """Respond with a report."""
        if self.path == protocol.REPORT_PATH:
            self._respond(HTTPStatus.OK, self.server.fresh_report())
        else:
            self._respond(HTTPStatus.NOT_FOUND)

    def do_POST(self) -> None:
        """Release the placeholder, if the request has its token."""
        token = self.headers.get("Authorization", "").removeprefix("Bearer ")
        token_hash = hashlib.sha256(token.encode()).hexdigest()
        if self.path != protocol.RELEASE_PATH:
            self._respond(HTTPStatus.NOT_FOUND)
        elif hmac.compare_digest(token_hash, os.environ[protocol.TOKEN_HASH_VARIABLE]):
            self._respond(HTTPStatus.OK)
            self.server.is_released.set()
        else:
            self._respond(HTTPStatus.UNAUTHORIZED)

    def log_message(self, *_: Any) -> None:
        """Log no requests, so that clients cannot fill the log."""

    def _respond(self, status: HTTPStatus, body: bytes = b"") -> None:
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def hold(port: int) -> None:
    """Serve reports until the pod has both received SIGTERM and been released, in either order.

    While this process runs, no other pod gets its device. The operator sends the release request once the
    members on the device have exited. A shorter grace period could not replace that request, because the
    kubelet ignores a new grace period once a stop has begun.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    server = _Server(os.environ[protocol.POD_IP_VARIABLE], port)
    threading.Thread(target=server.serve_forever, args=(None,), daemon=True).start()
    print(f"listening on port {server.server_address[1]}", flush=True)
    signal.sigwait({signal.SIGTERM})
    if not server.has_reported and not os.environ.get(protocol.RECORDED_DEVICE_VARIABLE):
        return  # the operator has never learned of the device, so no member is on it
    print("told to stop; holding the device until the operator says that its members have exited", flush=True)
    server.is_released.wait()


def check(path: str) -> None:
    """Write one report to the file that becomes the container's termination message."""
    with open(path, "wb") as file:  # noqa: PTH123
        file.write(make_report())


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["hold", port]:
            hold(int(port))
        case ["check", path]:
            check(path)
        case _:
            sys.exit("usage: python3 -m roundhouse.placeholder hold PORT | check FILE")
