"""The placeholder's program as a real process, with a scripted nvidia-smi and the operator's real client."""

import asyncio
import hashlib
import signal
import socket
import subprocess
import sys
from contextlib import aclosing

import httpx
import pytest

from roundhouse.api import placeholder as protocol
from roundhouse.api.objects import Pod
from roundhouse.api.quantities import MIB
from roundhouse.controller.placeholders.client import PlaceholderClient
from roundhouse.controller.placeholders.interface import DeviceError
from roundhouse.controller.placeholders.readings import Reading, parse_report

PROGRAM = [sys.executable, "-m", "roundhouse.placeholder"]
UUID = "GPU-5b2f6c1e-7d0a-4c3b-9e55-0a1b2c3d4e5f"


def pod(name="held", uid="uid"):
    return Pod.parse({"metadata": {"name": name, "uid": uid}, "status": {"podIP": "127.0.0.1"}})


@pytest.fixture
def script_smi(tmp_path):
    """Give a function that makes nvidia-smi run a line of shell, if it is called with the right flags."""
    flags = "--query-gpu=uuid,memory.used,memory.free,mig.mode.current --format=csv,noheader,nounits"

    def script(line):
        (tmp_path / "nvidia-smi").write_text(f'#!/bin/sh\n[ "$*" = "{flags}" ] || exit 2\n{line}\n')
        (tmp_path / "nvidia-smi").chmod(0o755)

    return script


@pytest.fixture
def variables(tmp_path, request):
    of_pod = {protocol.POD_UID_VARIABLE: "uid", protocol.POD_IP_VARIABLE: "127.0.0.1"}
    return {"PATH": str(tmp_path)} | of_pod | getattr(request, "param", {})


@pytest.fixture
async def client():
    async def read_token():
        return "shared"

    async with aclosing(PlaceholderClient(read_token)) as opened:
        yield opened


@pytest.fixture
async def process(client, variables, monkeypatch):
    """Give a running placeholder, on a port of its own that `client` then uses."""
    token_hash = hashlib.sha256((await client.token_for("held")).encode()).hexdigest()
    env = variables | {protocol.TOKEN_HASH_VARIABLE: token_hash}
    started = await asyncio.create_subprocess_exec(*PROGRAM, "hold", "0", env=env, stdout=subprocess.PIPE)
    try:
        monkeypatch.setattr(protocol, "PORT", int((await started.stdout.readline()).split()[-1]))
        yield started
    finally:
        if started.returncode is None:
            started.kill()
        await started.communicate()


async def test_each_reading_is_of_the_device_as_it_is_then(process, client, script_smi):
    script_smi(f"echo '{UUID}, 1, 81088, Disabled'")
    assert await client.read(pod()) == Reading(UUID, 81089 * MIB, 81088 * MIB)
    script_smi(f"echo '{UUID}, 70000, 11089, Disabled'")
    readings = await asyncio.gather(*(client.read(pod()) for _ in range(5)))
    assert set(readings) == {Reading(UUID, 81089 * MIB, 11089 * MIB)}


async def test_it_outlives_a_broken_tool_and_broken_clients(process, client, script_smi):
    script_smi("echo 'Failed to initialize NVML: Unknown Error' >&2; exit 255")
    with pytest.raises(DeviceError, match=r"sees no device \(Failed to initialize NVML"):
        await client.read(pod())
    for _ in range(100):  # more than it serves at once
        with socket.create_connection(("127.0.0.1", protocol.PORT)) as connection:
            connection.sendall(b"\xff not HTTP\r\n\r\n")
    script_smi(f"echo '{UUID}, [N/A], [N/A], [N/A]'")
    assert await client.read(pod()) == Reading(UUID, None, None)


async def test_a_report_from_another_pod_at_the_same_address_is_refused(process, client, script_smi):
    script_smi(f"echo '{UUID}, 1, 2, [N/A]'")
    with pytest.raises(DeviceError, match="another pod has its address"):
        await client.read(pod(uid="earlier"))


async def test_told_to_stop_it_stays_until_its_own_token_releases_it(process, client, script_smi):
    script_smi(f"echo '{UUID}, 1, 2, [N/A]'")
    await client.read(pod())
    process.send_signal(signal.SIGTERM)
    assert b"told to stop" in await process.stdout.readline()

    assert not await client.release(pod(name="another"))
    async with httpx.AsyncClient(trust_env=False, verify=False) as http:
        url = f"http://127.0.0.1:{protocol.PORT}{protocol.RELEASE_PATH}"
        for headers in ({}, {"Authorization": "Bearer shared"}, {"Authorization": b"Bearer \xe9"}):
            assert (await http.post(url, headers=headers)).status_code == 401
    assert (await client.read(pod())).uuid == UUID

    assert await client.release(pod())
    assert await process.wait() == 0
    assert not await client.release(pod())


async def test_one_that_has_never_reported_stops_at_once(process):
    process.send_signal(signal.SIGTERM)
    assert await process.wait() == 0


@pytest.mark.parametrize("variables", [{protocol.RECORDED_DEVICE_VARIABLE: UUID}], indirect=True)
async def test_after_a_restart_it_stays_without_having_reported(process):
    process.send_signal(signal.SIGTERM)
    assert b"told to stop" in await process.stdout.readline()


async def test_released_first_it_exits_once_it_is_told_to_stop(process, client, script_smi):
    script_smi(f"echo '{UUID}, 1, 2, [N/A]'")
    assert await client.release(pod())
    assert (await client.read(pod())).uuid == UUID
    process.send_signal(signal.SIGTERM)
    assert await process.wait() == 0


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (None, r"sees no device \(the container has no nvidia-smi\)"),
        ("echo 'No devices were found'; exit 6", r"sees no device \(No devices were found\)"),
        (f"for n in 0 1 2 3 4 5 6 7; do echo {UUID}$n, 1, 2, Disabled; done", "sees 8 devices"),
        ("printf '\\377%.0s' " + "x " * 5000, "sees no device"),
    ],
    ids=["no tool", "no device", "all devices", "noise"],
)
def test_a_check_writes_what_it_saw_within_the_size_of_a_termination_message(
    line, problem, script_smi, variables, tmp_path
):
    if line:
        script_smi(line)
    subprocess.run([*PROGRAM, "check", tmp_path / "message"], env=variables, check=True)
    message = (tmp_path / "message").read_bytes()
    assert len(message) <= 4096
    with pytest.raises(DeviceError, match=problem):
        parse_report(message, "uid")


def test_it_imports_no_library():
    listing = "import sys, roundhouse.placeholder; print(*sys.modules)"
    before = subprocess.check_output([sys.executable, "-c", "import sys; print(*sys.modules)"], text=True)
    modules = set(subprocess.check_output([sys.executable, "-c", listing], text=True).split())
    packages = {name.partition(".")[0] for name in modules - set(before.split())}
    assert packages - sys.stdlib_module_names == {"roundhouse"}
