"""Turns the logs and metrics of a run into records. Logs are in the format in which the node stores them."""

import re
from datetime import datetime
from urllib.parse import urlsplit

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.soak.records import Generation, LoggedRequest, Request, Tokens

_LLAMACPP_TIMING = re.compile(r"(prompt)? eval time = +[\d.]+ ms / +(\d+) tokens")


def output_lines(log: str) -> list[str]:
    """Return what a container wrote to its standard output. The node adds a time, a stream and a tag."""
    entries = (line.split(" ", 3) for line in log.split("\n"))
    return [entry[3] for entry in entries if len(entry) == 4 and entry[1] == "stdout"]


def client_requests(log: str) -> tuple[list[Request], int | None]:
    """Return the requests that have ended, and the number that were sent if the clients have finished."""
    entries = [msgspec.json.decode(line, type=Request | int) for line in output_lines(log)]
    counts = (entry for entry in entries if isinstance(entry, int))
    return [entry for entry in entries if isinstance(entry, Request)], next(counts, None)


def access_log(log: str, gateway_container: str, namespace: str) -> list[LoggedRequest]:
    """Return the lines of the requests for a namespace's endpoints, but for one that a kill has cut short."""
    requests = []
    for text in output_lines(log):
        if f'"requestId":"{namespace}-' not in text or not text.endswith("}"):
            continue
        line = msgspec.json.decode(text)
        arrived_at = datetime.fromisoformat(line["time"]).timestamp() - line["seconds"]
        first_byte_seconds = line["firstByteSeconds"]
        request = LoggedRequest(
            id=line["requestId"],
            endpoint=(line["model"] or "").partition("@")[0],
            gateway_container=gateway_container,
            engine=urlsplit(line["replica"] or "").hostname or "",
            arrived_at=arrived_at,
            begun_at=None if first_byte_seconds is None else arrived_at + first_byte_seconds,
            tokens=Tokens(line["promptTokens"], line["completionTokens"]),
            is_estimate=line["estimated"],
        )
        requests.append(request)
    return requests


def scripted_generations(log: str, endpoint: str) -> list[Generation]:
    entries = map(msgspec.json.decode, output_lines(log))
    return [msgspec.convert(entry | {"endpoint": endpoint}, Generation) for entry in entries]


def llamacpp_generations(log: str, endpoint: str) -> list[Generation]:
    """Return the answers for which llama.cpp has logged its timings: the prompt's, and then the rest's."""
    generations, prompt_tokens = [], 0
    for is_prompt, count in _LLAMACPP_TIMING.findall(log):
        if is_prompt:
            prompt_tokens = int(count)
        else:
            generations.append(Generation(endpoint=endpoint, tokens=Tokens(prompt_tokens, int(count))))
    return generations


def token_metrics(metrics: str, namespace: str) -> Tokens:
    """Return the sum of a gateway's `tokens_total` for a namespace's endpoints."""
    totals = {"prompt": 0, "completion": 0}
    for family in text_string_to_metric_families(metrics):
        for name, labels, value, *_ in family.samples:
            if name == "roundhouse_gateway_tokens_total" and labels["model"].endswith(f"@{namespace}"):
                totals[labels["kind"]] += int(value)
    return Tokens(**totals)
