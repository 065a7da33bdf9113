"""A stand-in for Ollama's registry: one GGUF file as `team/tiny:v1`, over TLS on the loopback address."""

import hashlib
import json
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from hack.process import run


class Registry(ThreadingHTTPServer):
    def __init__(self, gguf, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.certificate, key = folder / "registry.pem", folder / "registry.key"
        run(
            *("openssl", "req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=registry"),
            *("-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", self.certificate),
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, key)
        self.socket = context.wrap_socket(self.socket, server_side=True)
        self.host = f"127.0.0.1:{self.server_port}"
        self.blobs = {}
        self.manifest = {
            "schemaVersion": 2,
            "config": self._add("application/vnd.docker.container.image.v1+json", b'{"model_format":"gguf"}'),
            "layers": [
                self._add("application/vnd.ollama.image.model", gguf.read_bytes()),
                self._add("application/vnd.ollama.image.params", b'{"num_ctx":128}'),
            ],
        }
        self.pulls = 0
        self.answering = threading.Event()
        self.answering.set()

    def _add(self, media_type, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self.blobs[digest] = content
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.answering.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry = self.server
        if self.path == "/v2/team/tiny/manifests/v1":
            registry.pulls += 1
            registry.answering.wait()
            self._send(json.dumps(registry.manifest).encode())
        elif blob := registry.blobs.get(self.path.rpartition("/")[2]):
            first, _, last = self.headers.get("Range", f"0-{len(blob)}").removeprefix("bytes=").partition("-")
            self._send(blob[int(first) : int(last) + 1])
        else:
            self.send_error(404)

    def do_HEAD(self):
        self.do_GET()

    def _send(self, body):
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("Location", self.path)  # Ollama wants to be told where a blob is
        self.end_headers()
        # Ollama first asks without a range, for that header alone.
        if self.command == "GET" and ("Range" in self.headers or "/manifests/" in self.path):
            self.wfile.write(body)

    def log_message(self, *_):
        pass
