"""A fake API server for doctor, with scripted device tools and DCGM metrics, which need real GPUs."""

import asyncio
import json
from contextlib import asynccontextmanager

from aiohttp import web

from roundhouse.api.crd import definitions
from roundhouse.api.names import API_VERSION
from tests.support.engines.scripted_engine import listener, url_of


class DoctorCluster:
    def __init__(self):
        self.objects = {"customresourcedefinitions": definitions()}
        self.forbidden = set()
        self.methods = set()
        self.outputs = {}
        """The output of exec, by a word in the command. `env` really runs; other commands are missing."""
        self.proxied = {}
        """The text that the pod proxy returns, by POD:PORT."""
        self.ports = {}
        """For each port of a pod, the local port that a port-forward reaches."""

    @asynccontextmanager
    async def serving(self, kubeconfig):
        runner = web.ServerRunner(web.Server(self._handle), shutdown_timeout=0.01)
        await runner.setup()
        bound = listener()
        await web.SockSite(runner, bound).start()
        config = {
            "current-context": "test",
            "contexts": [
                {"name": "test", "context": {"cluster": "test", "user": "test", "namespace": "lab"}}
            ],
            "clusters": [{"name": "test", "cluster": {"server": url_of(bound)}}],
            "users": [{"name": "test", "user": {"token": "test"}}],
        }
        kubeconfig.write_text(json.dumps(config))
        try:
            yield self
        finally:
            await runner.cleanup()

    async def _handle(self, request):
        self.methods.add(request.method)
        if request.path == "/version":
            return web.json_response({"gitVersion": "v1.34.0"})
        if request.path == f"/apis/{API_VERSION}":
            plurals = [each["spec"]["names"]["plural"] for each in definitions()]
            return web.json_response({"resources": [{"name": name} for name in plurals]})
        parts = request.path.split("/")[3 if request.path.startswith("/api/") else 4 :]
        namespace = None
        if parts[0] == "namespaces" and len(parts) > 2:
            _, namespace, *parts = parts
        plural, name, action, *_ = [*parts, None, None]
        if (f"{plural}/{action}" if action else plural) in self.forbidden:
            return web.json_response({"message": "forbidden"}, status=403)
        if action == "proxy":
            return web.Response(text=self.proxied[name])
        if action:
            socket = web.WebSocketResponse(protocols=["v4.channel.k8s.io"])
            await socket.prepare(request)
            await (self._execute if action == "exec" else self._forward)(request.query, socket)
            await socket.close()
            return socket
        items = [
            item
            for item in self.objects.get(plural, ())
            if _matches_request(item, namespace, name, request.query)
        ]
        if name:
            return web.json_response(items[0] if items else {}, status=200 if items else 404)
        start = int(request.query.get("continue", 0))
        end = start + 1 if "limit" in request.query else len(items)
        more = {"continue": str(end)} if end < len(items) else {}
        return web.json_response({"metadata": more, "items": items[start:end]})

    async def _execute(self, query, socket):
        """Play the kubelet's side of an exec: send standard output, standard error and the status."""
        command = query.getall("command")
        code = 0
        errors = b""
        output = next(
            (text.encode() for word, text in self.outputs.items() if word in " ".join(command)), None
        )
        if command[0] == "env":
            pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
            process = await asyncio.create_subprocess_exec(*command, **pipes)
            output, errors = await process.communicate()
            code = process.returncode
        status = {"status": "Failure" if code else "Success"}
        status["details"] = {"causes": [{"reason": "ExitCode", "message": str(code)}]}
        if output is None:
            status = {"status": "Failure", "message": "executable file not found in $PATH"}
        for channel, data in enumerate((output or b"", errors, json.dumps(status).encode()), 1):
            await socket.send_bytes(bytes([channel]) + data)

    async def _forward(self, query, socket):
        reader, writer = await asyncio.open_connection("127.0.0.1", self.ports[int(query["ports"])])

        async def copy_to_client():
            await socket.send_bytes(b"\0\0\0")
            while data := await reader.read(65536):
                await socket.send_bytes(b"\0" + data)

        copying = asyncio.create_task(copy_to_client())
        async for message in socket:
            writer.write(message.data[1:])
        copying.cancel()
        writer.close()


def _matches_request(item, namespace, name, query):
    metadata = item["metadata"]
    labels = metadata.get("labels", {})
    terms = [term.partition("=") for term in query.get("labelSelector", "").split(",") if term]
    return (
        namespace in (None, metadata.get("namespace"))
        and name in (None, metadata["name"])
        and all(labels.get(key) == value if value else key in labels for key, _, value in terms)
    )
