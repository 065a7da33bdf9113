"""The kubelet's device plugin for the pretend GPUs: `device_plugin.py RESOURCE COUNT MIB`.

It first puts the toolkit and the GPUs' ledgers on the node. The few messages of the kubelet's API
(k8s.io/kubelet/pkg/apis/deviceplugin/v1beta1) are encoded by hand, which saves generated code.
"""

import shutil
import signal
import sys
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from injection import LEDGERS, TOOLKIT, VLLM_PLUGIN_FOLDER, mounts

SOCKETS = Path("/var/lib/kubelet/device-plugins")
OWN_SOCKET = SOCKETS / "pretend-gpus.sock"

_LENGTH_DELIMITED = 2  # Protobuf's wire type of strings and nested messages


def varint(number: int) -> bytes:
    """Encode a number as Protobuf does: seven bits to a byte, with the top bit set if more bytes follow."""
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def field(number: int, value: str | bytes | bool) -> bytes:
    """Encode one field of a Protobuf message. Bytes are a nested message."""
    if isinstance(value, bool):
        return varint(number << 3) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return varint(number << 3 | _LENGTH_DELIMITED) + varint(len(data)) + data


def items(message: bytes) -> Iterator[bytes]:
    """Yield the items of a Protobuf message whose only field is a list of strings or of messages."""
    while message:
        # An item is one byte that names the field, its length as a varint, and its content.
        start = next(index for index in range(1, len(message)) if message[index] < 0x80) + 1
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(message[1:start]))
        yield message[start : start + length]
        message = message[start + length :]


def allocate(request: bytes, _context: grpc.ServicerContext) -> bytes:
    """Answer an AllocateRequest with the variables and mounts for each container's GPUs."""
    response = b""
    for container in items(request):
        uuids = [name.decode() for name in items(container)]
        env = {"NVIDIA_VISIBLE_DEVICES": ",".join(uuids), "PYTHONPATH": VLLM_PLUGIN_FOLDER}
        parts = [field(1, field(1, name) + field(2, value)) for name, value in env.items()]
        for source, destination, is_read_only in mounts(uuids):
            parts.append(field(2, field(1, destination) + field(2, str(source)) + field(3, is_read_only)))
        response += field(1, b"".join(parts))
    return response


def list_and_watch(_request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
    """Report every GPU as healthy, and keep the stream open until the kubelet closes it."""
    closed = threading.Event()
    context.add_callback(closed.set)
    yield b"".join(field(1, field(1, ledger.name) + field(2, "Healthy")) for ledger in LEDGERS.iterdir())
    closed.wait()


def replace_file(source: str, destination: str) -> None:
    """Copy a file without writing into the old one, which a running process may have mapped."""
    Path(shutil.copy(source, f"{destination}.new")).replace(destination)


def prepare_node(count: int, mebibytes: int) -> None:
    """Copy the toolkit to the node, and create each ledger that the node lacks."""
    shutil.copytree("/opt/toolkit", TOOLKIT, copy_function=replace_file, dirs_exist_ok=True)
    LEDGERS.mkdir(exist_ok=True)
    for index in range(count):
        ledger = LEDGERS / f"GPU-{uuid.uuid5(uuid.NAMESPACE_OID, str(index))}"
        if not ledger.exists():
            ledger.write_text(f"{mebibytes}\n")
            ledger.chmod(0o666)


def serve(resource: str) -> None:
    """Register with the kubelet, and serve it until the pod is told to stop."""
    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda _request, _context: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(list_and_watch),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    handler = grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)
    server = grpc.server(ThreadPoolExecutor(4), [handler])
    server.add_insecure_port(f"unix:{OWN_SOCKET}")
    server.start()
    signal.signal(signal.SIGTERM, lambda *_: server.stop(None))
    with grpc.insecure_channel(
        f"unix:{SOCKETS}/kubelet.sock", [("grpc.default_authority", "localhost")]
    ) as kubelet:
        register = kubelet.unary_unary("/v1beta1.Registration/Register")
        register(field(1, "v1beta1") + field(2, OWN_SOCKET.name) + field(3, resource))
    server.wait_for_termination()


if __name__ == "__main__":
    prepare_node(int(sys.argv[2]), int(sys.argv[3]))
    serve(sys.argv[1])
