"""`make demo`: applies an example, and streams a completion from it through the gateway."""

import os
import shlex
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import openai
import yaml

from hack import cluster, pretend_devices
from hack.clients import get, kubectl
from hack.install import ADMIN_SECRET, ENGINES, admin_key
from hack.paths import BIN, EXAMPLES, KUBECONFIG
from hack.process import HackError, say, step, wait_until
from hack.settings import NAMESPACE
from roundhouse.api.status import Reason

DEVICE = "nvidia.com/gpu"
QUESTION = "What is the capital of France?"


@dataclass(frozen=True)
class Endpoint:
    """What the demo needs to know about an InferenceEndpoint in an example."""

    name: str
    namespace: str
    engine: str
    has_workers: bool = False

    @property
    def image(self) -> str:
        """The name of the development image that runs this endpoint."""
        return "llamacpp-rpc" if self.engine == "llamacpp" and self.has_workers else self.engine

    @property
    def model(self) -> str:
        """The model name that selects this endpoint in a request."""
        return f"{self.name}@{self.namespace}"


@dataclass(frozen=True)
class Example:
    path: Path
    endpoints: tuple[Endpoint, ...]
    has_pool: bool
    has_sharing: bool

    @property
    def engines(self) -> list[str]:
        """The names of the development images that the example needs."""
        return sorted({endpoint.image for endpoint in self.endpoints})


def read_example(name: str, folder: Path = EXAMPLES) -> Example:
    """Read the example `name`. Raises HackError if it is missing or the development cluster cannot run it."""
    known = {path.stem: path for path in sorted(folder.glob("*.yaml"))}
    if not (path := known.get(name.removesuffix(".yaml"))):
        raise HackError(f"no example {name!r} in {folder}: there are {', '.join(known) or 'none'}")
    documents = list(filter(None, yaml.safe_load_all(path.read_bytes())))
    endpoints = tuple(
        Endpoint(
            name=document["metadata"]["name"],
            namespace=document["metadata"].get("namespace", "default"),
            engine=document["spec"].get("engine", "vllm"),
            has_workers=bool(document["spec"].get("workers")),
        )
        for document in documents
        if document.get("kind") == "InferenceEndpoint"
    )
    if not endpoints:
        raise HackError(f"{path} holds no InferenceEndpoint")
    pools = [document["spec"] for document in documents if document.get("kind") == "AcceleratorPool"]
    example = Example(path, endpoints, bool(pools), any("sharing" in pool for pool in pools))
    if missing := [engine for engine in example.engines if engine not in ENGINES]:
        raise HackError(f"{path} needs {', '.join(missing)}, which the development cluster has no image of")
    return example


def serve(example: Example) -> None:
    """Apply an example, and wait until all of its endpoints are Ready."""
    manifest = example.path.read_text()
    if example.has_sharing:
        pretend_devices.install()
        say(f"==> Using the accelerator type {pretend_devices.PROFILE} for nvidia. The models run on the CPU")
        manifest = manifest.replace("type: nvidia", f"type: {pretend_devices.PROFILE}")
        # After an earlier run every member has a pod, and there would be no cold start to show.
        kubectl("delete", "--filename", example.path, "--ignore-not-found", "--cascade=foreground")
    elif example.has_pool:
        say(f"==> Advertising one {DEVICE} on the node. There is none: the models run on the CPU")
        cluster.advertise(DEVICE, 1)
    with step(f"Applying {os.path.relpath(example.path)}"):
        kubectl("apply", "--filename=-", stdin=manifest)
    for endpoint in example.endpoints:
        with step(f"Waiting for {endpoint.name} to be Ready"):
            _wait_until_ready(endpoint)


@dataclass(frozen=True)
class Progress:
    ready: bool
    failed: bool
    text: str


def progress_of(resource: Mapping[str, Any]) -> Progress:
    """Summarize an endpoint's Ready condition, ignoring a condition that describes an older spec."""
    status = resource.get("status", {})
    for condition in status.get("conditions", []):
        current = condition.get("observedGeneration") == resource["metadata"]["generation"]
        if condition["type"] == "Ready" and current:
            text = ": ".join(filter(None, (condition["reason"], condition.get("message"))))
            return Progress(condition["status"] == "True", status.get("phase") == "Failed", text)
    return Progress(ready=False, failed=False, text="Waiting for the operator")


def _wait_until_ready(endpoint: Endpoint) -> None:
    """Wait until an endpoint is Ready, printing each change of its progress. Raises HackError on failure."""
    shown = ""

    def ready() -> bool:
        nonlocal shown
        progress = progress_of(get(f"inferenceendpoint/{endpoint.name}", f"--namespace={endpoint.namespace}"))
        if progress.failed:
            raise HackError(f"{endpoint.name} failed. {progress.text}")
        if progress.text != shown:
            shown = progress.text
            say(f"    {shown}")
        return progress.ready

    try:
        wait_until(ready, endpoint.name, 600, interval=1)
    except HackError as failure:
        raise HackError(f"{failure}\n{cluster.describe_pods(endpoint.namespace)}") from None


def show_swap(example: Example) -> None:
    """Send a request to each pool member in turn, and print the evictions that follow.

    The members share one device, so at least one member has to preempt another.
    """
    earlier = _evictions()
    for endpoint in example.endpoints:
        started = time.monotonic()
        ask(endpoint)
        say(f"\n    answered in {time.monotonic() - started:.1f} s")
        say(f"\n$ kubectl get acceleratorpools\n{kubectl('get', 'acceleratorpools')}")
    wait_until(lambda: _evictions().keys() - earlier.keys(), "the Event of an eviction", 30)
    say("==> The Events say who made room, and for whom")
    for uid, line in _evictions().items():
        if uid not in earlier:
            say(f"    {line}")


def show_standby(example: Example) -> None:
    """Start one member cold and wake the other from standby, and print how long each first token took.

    The two members do not fit on their device together, so one of them has not started yet.
    """
    seconds = {}
    for phase, wake in (("Sleeping", "Cold start"), ("Standby", "Wake from standby")):
        endpoint = _wait_for_member_in(phase, example)
        say(f"\n==> {endpoint.name} is in the phase {phase}")
        seconds[wake] = ask(endpoint)
    _wait_for_member_in("Standby", example)
    listing = kubectl("get", "inferenceendpoints,pods", f"--namespace={example.endpoints[0].namespace}")
    say(f"\n$ kubectl get inferenceendpoints,pods\n{listing}")
    say("==> From the request to its first token")
    for wake, duration in seconds.items():
        say(f"    {wake:<18}{duration:6.2f} s")


def _wait_for_member_in(phase: str, example: Example) -> Endpoint:
    """Wait until one of the example's endpoints is in `phase` and another is Ready, and return the first."""
    by_phase: dict[str, Endpoint] = {}

    def has_settled() -> bool:
        by_phase.clear()
        for endpoint in example.endpoints:
            resource = get(f"inferenceendpoint/{endpoint.name}", f"--namespace={endpoint.namespace}")
            by_phase[resource["status"]["phase"]] = endpoint
        return {phase, "Ready"} <= by_phase.keys()

    wait_until(has_settled, f"a member in the phase {phase}", 300)
    return by_phase[phase]


def show_layers(endpoint: Endpoint) -> None:
    """Print which device holds how many of the model's layers, according to the endpoint's status."""

    def layers() -> list[Any]:
        resource = get(f"inferenceendpoint/{endpoint.name}", f"--namespace={endpoint.namespace}")
        return list(resource["status"].get("layers", []))

    wait_until(layers, "the status to say where the layers are", 30)
    say(f"\n==> The status of {endpoint.name} says where its layers are")
    for group in layers():
        for each in group["devices"]:
            say(f"    {each['pod']}, {each['device']}: {each['layers']} layers, {each['mebibytes']} MiB")
        say(f"    {group['head']}, its CPU: {group['onCpu']} layers, {group['cpuMebibytes']} MiB")


def _evictions() -> dict[str, str]:
    """Return a line of text for each eviction Event of an endpoint, by the Event's UID, oldest first."""
    events = get("events", "--all-namespaces", f"--field-selector=reason={Reason.EVICTED}")["items"]
    return {
        event["metadata"]["uid"]: f"{event['involvedObject']['name']}: {event['reason']}: {event['message']}"
        for event in sorted(events, key=lambda event: event["metadata"]["creationTimestamp"])
        if event["involvedObject"]["kind"] == "InferenceEndpoint"
    }


def ask(endpoint: Endpoint) -> float:
    """Send QUESTION to an endpoint through the gateway, and print the completion as it streams.

    Returns the seconds until the first token.
    """
    base_url, without_proxy = f"{cluster.GATEWAY_URL}/v1", openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=base_url, api_key=admin_key(), http_client=without_proxy) as client:
        say(f"==> Asking {endpoint.name} through the gateway: {QUESTION}\n")
        completions = client.chat.completions  # The client imports this lazily, which should not be timed.
        started, first_token_seconds = time.monotonic(), 0.0
        try:
            stream = completions.create(
                model=endpoint.model,
                messages=[{"role": "user", "content": QUESTION}],
                temperature=0,
                max_tokens=64,
                stream=True,
            )
            for chunk in stream:
                for choice in chunk.choices:
                    if choice.delta.content:
                        first_token_seconds = first_token_seconds or time.monotonic() - started
                        print(choice.delta.content, end="", flush=True)
        except openai.OpenAIError as error:
            raise HackError(f"the gateway did not give an answer: {error}") from None
    print(flush=True)
    return first_token_seconds


def next_steps(endpoint: Endpoint | None) -> str:
    """Return the closing message, with commands to try on `endpoint` or on a cluster without endpoints."""
    lines = [
        f"export KUBECONFIG={shlex.quote(str(KUBECONFIG))} PATH={shlex.quote(str(BIN))}:$PATH",
        f"KEY=$(kubectl -n {NAMESPACE} get secret {ADMIN_SECRET} -o jsonpath='{{.data.key}}' | base64 -d)",
    ]
    if endpoint:
        body = f'{{"model": "{endpoint.name}", "messages": [{{"role": "user", "content": "Hello"}}]}}'
        lines += [
            f"kubectl -n {endpoint.namespace} get inferenceendpoints",
            f".venv/bin/roundhouse ps -n {endpoint.namespace}",
            f'curl {cluster.GATEWAY_URL}/v1/chat/completions -H "Authorization: Bearer $KEY" \\',
            f"  -H 'Content-Type: application/json' -d '{body}'",
        ]
    else:
        lines += [
            f"kubectl apply -f {shlex.quote(os.path.relpath(EXAMPLES / 'demo.yaml'))}",
            f'curl {cluster.GATEWAY_URL}/v1/models -H "Authorization: Bearer $KEY"',
        ]
    commands = "\n".join(f"  {line}" for line in lines)
    return (
        f"\nThe cluster is up, with the gateway at {cluster.GATEWAY_URL}. To go on:\n\n{commands}\n\n"
        "`make up` installs your changes, and `make down` stops the cluster."
    )
