"""`make soak`: steady load while operators, gateways, engines and the API server are killed."""

import asyncio
import json
import random
import re
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Annotated

import httpx
import typer

from benchmarks import dev_cluster
from benchmarks.harness import Figure, Report
from hack import cluster, install
from hack.clients import apply, get, kubectl
from hack.process import HackError, say, wait_until
from hack.settings import NAMESPACE
from roundhouse.api.names import ENDPOINT_LABEL, Object
from roundhouse.api.objects import KubeObject, Pod, creation_order

_TOKENS = 24
_ENDPOINTS: dict[str, Object] = {
    "pair": {"replicas": 2},
    "single": {},
    "sleeper": {"scaling": {"idleTimeout": "5s"}},
}
# For each client: the endpoint that it calls, and the seconds between its requests.
_CLIENTS = (("pair", 0.5), ("pair", 0.5), ("single", 0.5), ("sleeper", 15))
_SECONDS_BETWEEN_FAULTS = 20
_LEASE_SECONDS = 3
# How far apart the recorded times of a kill and of the request that it broke may be.
_MARGIN_SECONDS = 1
# How long a Service takes to drop a dead pod.
_SERVICE_SECONDS = 10


@dataclass
class _Kill:
    """One killed process. The kill happened between the monotonic times `began` and `ended`."""

    victim: str
    began: float
    ended: float = float("inf")


@dataclass
class _Soak:
    """The record of a run: the kills, the requests by outcome, and the failures that no kill explains."""

    namespace: str
    kills: list[_Kill] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    lost: list[str] = field(default_factory=list)
    watch_expiries: int = 0

    def was_killed(self, victim: str, since: float, until: float) -> bool:
        """Return whether a kill of `victim` overlaps the period from `since` to `until`."""
        return any(
            each.victim == victim and since <= each.ended and each.began <= until for each in self.kills
        )


async def _send_request(soak: _Soak, http: httpx.AsyncClient, name: str) -> None:
    """Stream one completion from the endpoint `name`, and record the outcome in `soak`.

    A failed request counts as lost unless a kill of its engine or of a gateway explains the failure.
    """
    messages = [{"role": "user", "content": f"{random.randrange(1000)}. Tell a long story."}]
    body = {"model": f"{name}@{soak.namespace}", "messages": messages, "stream": True}
    sent, events, has_response = time.monotonic(), [], False
    try:
        options = {"max_tokens": _TOKENS, "ignore_eos": True}
        async with http.stream("POST", "/v1/chat/completions", json=body | options) as response:
            has_response = True
            events = [line async for line in response.aiter_lines() if line and not line.startswith(":")]
        problem = None if events[-1:] == ["data: [DONE]"] else f"{response.status_code} {events[-1:]}"
        # An error event after tokens means that the engine had begun the stream, so the engine is blamed.
        victim = name if len(events) > 1 else ""
    except httpx.TransportError as error:
        problem, victim = repr(error), "" if isinstance(error, httpx.TimeoutException) else "gateway"
    now = time.monotonic()
    if problem is None:
        soak.outcomes["whole"] += 1
    elif soak.was_killed(victim, sent, now + _MARGIN_SECONDS):
        soak.outcomes[f"on a killed {'gateway' if victim == 'gateway' else 'engine'}"] += 1
    elif victim == "gateway" and not has_response and soak.was_killed(victim, sent - _SERVICE_SECONDS, now):
        soak.outcomes["sent by the Service to a dead gateway"] += 1
    else:
        soak.lost.append(f"{name}: {problem}")


async def _client(soak: _Soak, name: str, pause: float, until: float) -> None:
    """Send requests to one endpoint, `pause` seconds apart, until the monotonic time `until`."""
    headers, no_keepalive = {"x-api-key": install.admin_key()}, httpx.Limits(max_keepalive_connections=0)
    async with httpx.AsyncClient(
        base_url=cluster.GATEWAY_URL, headers=headers, timeout=240, limits=no_keepalive, trust_env=False
    ) as http:
        while time.monotonic() < until:
            await _send_request(soak, http, name)
            await asyncio.sleep(pause)


def _ready_pods(namespace: str, selector: str) -> list[Object]:
    """Return the ready pods that match a label selector, oldest first."""
    pods = get("pods", f"--namespace={namespace}", f"--selector={selector}")["items"]
    oldest_first = sorted(map(Pod.parse, pods), key=creation_order)
    return [pod.raw for pod in oldest_first if pod.is_ready]


def _component_pods(component: str) -> list[Object]:
    """Return the ready pods of the operator or of the gateway, oldest first."""
    return _ready_pods(NAMESPACE, f"app.kubernetes.io/component={component}")


def _pid(pod: Object, program: str) -> str:
    """Return the id, in the node's PID namespace, of the pod's process whose command matches `program`."""
    uid = pod["metadata"]["uid"].replace("-", "[-_]")
    script = f'for pid in $(pgrep -f "$0"); do grep -qs "{uid}" /proc/$pid/cgroup && echo $pid; done; true'
    return cluster.run_inside("sh", "-c", script, program).split()[0]


def _kill(soak: _Soak, victim: str) -> None:
    """Kill a process of `victim` with SIGKILL, record the kill, and wait until the API server is up.

    `victim` is "API server", "operator", "gateway" or an endpoint's name. The oldest gateway is never killed,
    so that its memory can be followed through the whole run.
    """
    pods = f"/api/v1/namespaces/{soak.namespace}/pods"
    version = json.loads(kubectl("get", f"--raw={pods}"))["metadata"]["resourceVersion"]
    if victim == "API server":
        time.sleep(_LEASE_SECONDS)  # A lease renewal then writes a newer version.
        pid = cluster.run_inside("pidof", "kube-apiserver").strip()
    elif victim in _ENDPOINTS:
        pid = _pid(random.choice(_ready_pods(soak.namespace, f"{ENDPOINT_LABEL}={victim}")), "llama-server")
    else:
        pid = _pid(_component_pods(victim)[-1 if victim == "operator" else 1], f"roundhouse {victim}")
    soak.kills.append(kill := _Kill(victim, time.monotonic()))
    cluster.run_inside("sh", "-c", f"kill -9 {pid}")
    kill.ended = time.monotonic()
    wait_until(_api_is_up, "the API server", 120)
    if victim == "API server":
        # A restarted API server has no history, so a watch from the earlier version expires.
        watch = f"{pods}?watch=true&timeoutSeconds=1&resourceVersion={version}"
        soak.watch_expiries += '"reason":"Expired"' in kubectl("get", f"--raw={watch}")


def _api_is_up() -> bool:
    with suppress(HackError):
        return bool(kubectl("get", "--raw=/readyz"))
    return False


def _resident_megabytes(component: str) -> float:
    """Return the resident memory of the oldest ready pod of the operator or of the gateway."""
    pid = _pid(_component_pods(component)[0], f"roundhouse {component}")
    status = cluster.run_inside("cat", f"/proc/{pid}/status")
    return int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) * 1024 / 1e6


def _inject_faults(soak: _Soak, began: float, until: float) -> dict[str, float]:
    """Kill one victim after another, and return the gateway's and the operator's MB at the halfway point.

    The operator is killed only in the first half, so that its memory at the end is that of the same process.
    """
    halfway: dict[str, float] = {}
    for victim in cycle(("operator", "pair", "gateway", "API server", "single")):
        time.sleep(_SECONDS_BETWEEN_FAULTS)
        if time.monotonic() > until - _SECONDS_BETWEEN_FAULTS:
            break
        with suppress(IndexError):  # A pod that was killed earlier is not ready again yet.
            if time.monotonic() > (began + until) / 2 and not halfway:
                halfway = {each: _resident_megabytes(each) for each in ("gateway", "operator")}
            if victim != "operator" or time.monotonic() < (began + until) / 2:
                _kill(soak, victim)
                say(f"    {time.monotonic() - began:4.0f} s: killed {victim}; {dict(soak.outcomes)}")
    return halfway


def _have_converged(namespace: str) -> bool:
    """Return whether every endpoint is Ready, and neither Progressing nor Degraded."""
    endpoints = get("inferenceendpoints", f"--namespace={namespace}")["items"]
    wanted = {"Ready": "True", "Progressing": "False", "Degraded": "False"}
    return all(
        KubeObject.parse(each).condition(kind).status == status
        for each in endpoints
        for kind, status in wanted.items()
    )


async def _run(minutes: float) -> Report:
    async with dev_cluster.roundhouse(), dev_cluster.namespace() as namespace:
        cluster.create_models_claim(namespace)
        apply(*(dev_cluster.endpoint(name, namespace, **spec) for name, spec in _ENDPOINTS.items()))
        wait_until(lambda: _have_converged(namespace), "the endpoints", 180)
        soak, began = _Soak(namespace), time.monotonic()
        until = began + minutes * 60
        clients = asyncio.gather(*(_client(soak, name, pause, until) for name, pause in _CLIENTS))
        halfway, _ = await asyncio.gather(asyncio.to_thread(_inject_faults, soak, began, until), clients)
        wait_until(lambda: _have_converged(namespace), "every endpoint to converge", 360)
        if not halfway:
            raise HackError("the run was too short to measure memory halfway")
        settled = time.monotonic() - until
        growth = [
            figure
            for name, before in halfway.items()
            for figure in (
                Figure(f"{name}'s MB halfway", before),
                Figure(
                    f"{name}'s memory at the end / halfway", _resident_megabytes(name) / before, at_most=1.05
                ),
            )
        ]
    say(json.dumps({"kills": Counter(each.victim for each in soak.kills), "lost": soak.lost}, indent=2))
    return [
        *(Figure(f"requests {outcome}", count) for outcome, count in soak.outcomes.items()),
        Figure("requests lost otherwise", len(soak.lost), at_most=0),
        Figure("restarts of the API server that expired watches", soak.watch_expiries, at_least=1),
        Figure("seconds from the end of the load until all had converged", settled),
        *growth,
    ]


def main(minutes: Annotated[float, typer.Option(min=2)] = 10) -> None:
    """It exits 1 if a request is lost that no killed process had, or if memory grows."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then cleans up as Ctrl-C does.
    try:
        report = asyncio.run(_run(minutes))
    except HackError as failure:
        sys.exit(f"error: {failure}")
    print(*report, sep="\n")
    sys.exit(any(isinstance(line, Figure) and line.missed for line in report))


if __name__ == "__main__":
    typer.run(main)
