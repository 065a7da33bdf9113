"""What to try about the largest part of a request's time, in the endpoint's own fields."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.errors import SpecError
from roundhouse.api.names import API_VERSION, ENDPOINT_KIND, Object
from roundhouse.cli.commands.doctor.breakdown import Breakdown, Part, Trace, break_down
from roundhouse.cli.commands.doctor.findings import Finding, State
from roundhouse.workloads.revisions import build_revision


@dataclass(frozen=True)
class Setup:
    engine: str
    on_cpu: bool = False
    spec: Object = field(default_factory=dict)
    """Empty without a cluster."""
    is_forwarded: bool = False

    def value(self, path: str) -> Any:
        found: Any = self.spec
        for name in path.split("."):
            found = (found or {}).get(name)
        return found

    def shown(self, path: str) -> str:
        return path if self.value(path) is None else f"{path} (now {self.value(path)})"

    def becomes(self, option: str, value: object) -> str:
        """What the engine's module makes of an option, so that none is advised that it lacks."""
        spec = {"engine": self.engine, "model": "org/repo", "options": {option: value}}
        spec["accelerator"] = {"type": "nvidia", "count": 2}
        document = {"apiVersion": API_VERSION, "kind": ENDPOINT_KIND, "metadata": {"name": "a"}, "spec": spec}
        try:
            report = build_revision(Endpoint.model_validate(document), [], ClusterConfig()).settings
        except (ValidationError, SpecError):
            return ""
        own = (each for each in report if each.name == f"options.{option}" and each.outcome == "translated")
        return next((each.result for each in own), "")


def judge_request(trace: Trace, setup: Setup, hardware: Sequence[Finding]) -> Finding:
    parts = break_down(trace)
    figures = ", ".join(_figure(part, seconds, trace) for part, seconds in parts.seconds.items())
    largest, advice = parts.largest, list(_advice(parts, setup))
    is_slowed = largest in (Part.PREFILL, Part.DECODE) and any(each.data.get("slows") for each in hardware)
    verdict = "prefill or the engine's queue" if largest is Part.PREFILL and parts.is_blurred else largest
    if is_slowed:
        verdict = f"{largest}, which the hardware slows"
        advice.insert(0, "first see to the hardware's findings")
    message = f"most of {trace.total:.2f} s went to {verdict}: {'; '.join([figures, *parts.notes])}"
    data = {
        "cause": "hardware" if is_slowed else largest,
        "seconds": {part: round(seconds, 4) for part, seconds in parts.seconds.items()},
        "promptTokens": trace.prompt_tokens,
        "completionTokens": trace.completion_tokens,
    }
    is_odd = is_slowed or largest in (Part.QUEUEING, Part.NETWORK)
    return Finding("request", State.WARNING if is_odd else State.OK, message, advice, data)


def _figure(part: Part, seconds: float, trace: Trace) -> str:
    # The first token is prefill's.
    tokens = {Part.PREFILL: trace.prompt_tokens, Part.DECODE: (trace.completion_tokens or 1) - 1}.get(part)
    return f"{part} {seconds:.2f} s" + (f" ({tokens / seconds:.1f} tokens/s)" if tokens and seconds else "")


def _advice(parts: Breakdown, setup: Setup) -> Iterator[str]:
    match parts.largest:
        case Part.NETWORK if setup.is_forwarded:
            yield "give --url: this went through the API server, which your clients do not"
        case Part.NETWORK:
            yield "run clients nearer to the gateway, and keep their connections open"
        case Part.WAKING:
            yield from _for_waking(setup)
        case Part.QUEUEING:
            yield from _for_queueing(setup, in_gateway=parts.in_gateway * 2 > parts.seconds[Part.QUEUEING])
        case Part.PREFILL:
            if parts.is_blurred:
                yield from _for_queueing(setup, in_gateway=False)
            yield from _for_prefill(setup)
            yield from _for_computing(setup)
        case Part.DECODE:
            yield from _for_decode(setup)
            yield from _for_computing(setup)


def _for_waking(setup: Setup) -> Iterator[str]:
    if setup.value("scaling.idleTimeout") or not setup.spec:
        yield f"raise or remove {setup.shown('scaling.idleTimeout')}, so that it sleeps less"
    if setup.value("pool.name") and not setup.value("pool.pinned"):
        yield f"raise {setup.shown('pool.priority')} or set pool.pinned, if the pool allows it"
    is_local = str(setup.value("model")).startswith(("pvc://", "host://", "file://", "oci://"))
    if not (setup.value("cache") or is_local):
        yield "set cache, unless the chart has a default one, so that a wake downloads nothing"
    yield "`roundhouse load` wakes it ahead of use; run doctor again to see it awake"


def _for_queueing(setup: Setup, *, in_gateway: bool) -> Iterator[str]:
    if in_gateway:
        yield f"raise {setup.shown('routing.maxConcurrency')}, if the engine can take more at once"
    elif setup.becomes("maxBatchSize", 2):
        yield f"raise {setup.shown('options.maxBatchSize')}, so that more requests run together"
    if not setup.value("accelerator.devices"):
        yield f"raise {setup.shown('replicas')} or {setup.shown('scaling.maxReplicas')}"
    if not setup.value("routing.fallback") and in_gateway:
        yield "name a model in routing.fallback to take the overflow"


def _for_prefill(setup: Setup) -> Iterator[str]:
    if setup.value("options.prefixCaching") is False:
        yield "remove options.prefixCaching: false, so that a repeated start of a prompt is read once"
    if setup.becomes("maxBatchTokens", 512):
        yield f"raise {setup.shown('options.maxBatchTokens')}, if prompts are longer than that"


def _for_decode(setup: Setup) -> Iterator[str]:
    if setup.value("options.cudaGraphs") is False and not setup.on_cpu:
        yield "remove options.cudaGraphs: false"
    if (setup.value("options.pipelineParallel") or 1) > 1 or setup.value("workers"):
        yield "fit it on fewer pods or stages (workers, options.pipelineParallel): each token visits all"
    if not setup.value("options.speculativeTokens") and setup.becomes("speculativeTokens", 2):
        yield "set options.speculativeTokens, if answers repeat parts of their prompts"


def _for_computing(setup: Setup) -> Iterator[str]:
    if setup.on_cpu:
        if setup.value("resources.limits.cpu"):
            yield f"raise {setup.shown('resources.limits.cpu')}"
        yield "set accelerator.type: it runs on the CPU"
    else:
        if setup.value("options.gpuLayers") is not None:
            yield f"remove {setup.shown('options.gpuLayers')}, if that leaves layers on the CPU"
        # Engines that are not given the number only spread whole layers, which is no faster.
        if "2" in setup.becomes("tensorParallel", 2):
            yield f"raise {setup.shown('accelerator.count')}, to split each layer over more devices"
    yield "name smaller or quantized weights in model"
