"""Advises which of an endpoint's fields to change, to shorten the longest stage of a request."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.errors import SpecError
from roundhouse.api.names import API_VERSION, ENDPOINT_KIND, Object
from roundhouse.cli.commands.doctor.judge.breakdown import Breakdown, Stage
from roundhouse.cli.commands.doctor.judge.load import Load
from roundhouse.engines.registry import ENGINES
from roundhouse.workloads.revisions import build_revision


@dataclass(frozen=True)
class EndpointSetup:
    """What is known about how the endpoint runs and how it was reached."""

    engine: str
    on_cpu: bool = False
    spec: Object = field(default_factory=dict)
    """Empty if the endpoint could not be read from the cluster."""
    is_port_forwarded: bool = False
    is_on_standby: bool = False
    """Whether the endpoint was on standby before the request."""

    def value(self, path: str) -> Any:
        """Return the spec's value at a dotted path, or None if it is not set."""
        value: Any = self.spec
        for name in path.split("."):
            value = (value or {}).get(name)
        return value

    def mention(self, path: str) -> str:
        """Name a field in a piece of advice, with its current value if it is set."""
        return path if self.value(path) is None else f"{path} (now {self.value(path)})"

    def translate_option(self, option: str, value: object) -> str:
        """Return the flag or variable that the engine would get for `options.<option>: <value>`.

        Returns "" if the engine does not support the option. The answer comes from building a made-up
        endpoint that has this engine and only this option.
        """
        spec = {
            "engine": self.engine,
            "model": "org/repo",
            "options": {option: value},
            "accelerator": {"type": "nvidia", "count": 2},
        }
        document = {"apiVersion": API_VERSION, "kind": ENDPOINT_KIND, "metadata": {"name": "a"}, "spec": spec}
        try:
            settings = build_revision(Endpoint.model_validate(document), [], ClusterConfig()).settings
        except (ValidationError, SpecError):
            return ""
        for setting in settings:
            if setting.name == f"options.{option}" and setting.outcome == "translated":
                return setting.result
        return ""


def advise(breakdown: Breakdown, setup: EndpointSetup, load: Load) -> Iterator[str]:
    """Yield things to try to shorten the request's longest stage.

    An option is advised only if the endpoint's engine supports it.
    """
    if load.requests and breakdown.longest_stage in (Stage.PREFILL, Stage.DECODE):
        yield "run doctor again when the model is idle: other requests slow both prefill and decode"
    match breakdown.longest_stage:
        case Stage.NETWORK if setup.is_port_forwarded:
            yield "give --url: this went through the API server, which your clients do not"
        case Stage.NETWORK:
            yield "run clients nearer to the gateway, and keep their connections open"
        case Stage.WAKING:
            yield from _waking_advice(setup)
        case Stage.QUEUEING:
            mostly_in_gateway = breakdown.gateway_queue_seconds * 2 > breakdown.seconds[Stage.QUEUEING]
            yield from _queueing_advice(setup, in_gateway=mostly_in_gateway)
            if load.by_key:
                yield f"give the key {next(iter(load.by_key))} a rate limit, or an endpoint of its own"
        case Stage.PREFILL:
            yield from _prefill_advice(setup)
            yield from _compute_advice(setup)
        case Stage.DECODE:
            yield from _decode_advice(setup)
            yield from _compute_advice(setup)


def _waking_advice(setup: EndpointSetup) -> Iterator[str]:
    """Yield ways to make the endpoint sleep less often, or wake sooner."""
    if setup.value("scaling.idleTimeout") or not setup.spec:
        yield f"raise or remove {setup.mention('scaling.idleTimeout')}, so that it sleeps less"
    if setup.value("pool.name") and not setup.value("pool.pinned"):
        yield f"raise {setup.mention('pool.priority')} or set pool.pinned, if the pool allows it"
    if not setup.is_on_standby:
        yield from _cold_start_advice(setup)
    yield "`roundhouse load` wakes it ahead of use; run doctor again to see it awake"


def _cold_start_advice(setup: EndpointSetup) -> Iterator[str]:
    """Yield ways to spare the endpoint a cold start, or to shorten it."""
    can_standby = any(engine.standby for name, engine in ENGINES.items() if name == setup.engine)
    if setup.value("pool.standby") is False:
        yield "remove pool.standby: false, so that it keeps its process when it is evicted"
    elif setup.value("pool.name") and can_standby:
        yield "with the pool's sharing.standbyMemory, it keeps its process when it is evicted"
    needs_no_download = str(setup.value("model")).startswith(("pvc://", "host://", "file://", "oci://"))
    if not (setup.value("cache") or needs_no_download):
        yield "set cache, unless the chart has a default one, so that a wake downloads nothing"


def _queueing_advice(setup: EndpointSetup, *, in_gateway: bool) -> Iterator[str]:
    """Yield advice for a wait in the gateway's queue, or else for a wait in the engine's queue."""
    if in_gateway:
        yield f"raise {setup.mention('routing.maxConcurrency')}, if the engine can take more at once"
    elif setup.translate_option("maxBatchSize", 2):
        yield f"raise {setup.mention('options.maxBatchSize')}, so that more requests run together"
    if not setup.value("accelerator.devices"):
        yield f"raise {setup.mention('replicas')} or {setup.mention('scaling.maxReplicas')}"
    if not setup.value("routing.fallback") and in_gateway:
        yield "name a model in routing.fallback to take the overflow"


def _prefill_advice(setup: EndpointSetup) -> Iterator[str]:
    """Yield changes to the engine's options that shorten prefill, which is the reading of the prompt."""
    if setup.value("options.prefixCaching") is False:
        yield "remove options.prefixCaching: false, so that a repeated start of a prompt is read once"
    if setup.translate_option("maxBatchTokens", 512):
        yield f"raise {setup.mention('options.maxBatchTokens')}, if prompts are longer than that"


def _decode_advice(setup: EndpointSetup) -> Iterator[str]:
    """Yield changes to the spec that speed up decode, which is the writing of the reply's tokens."""
    if setup.value("options.cudaGraphs") is False and not setup.on_cpu:
        yield "remove options.cudaGraphs: false"
    if (setup.value("options.pipelineParallel") or 1) > 1 or setup.value("workers"):
        yield "fit it on fewer pods or stages (workers, options.pipelineParallel): each token visits all"
    if not setup.value("options.speculativeTokens") and setup.translate_option("speculativeTokens", 2):
        yield "set options.speculativeTokens, if answers repeat parts of their prompts"


def _compute_advice(setup: EndpointSetup) -> Iterator[str]:
    """Yield the advice that helps both prefill and decode: faster hardware, or smaller weights."""
    if setup.on_cpu:
        if setup.value("resources.limits.cpu"):
            yield f"raise {setup.mention('resources.limits.cpu')}"
        yield "set accelerator.type: it runs on the CPU"
    else:
        if setup.value("options.gpuLayers") is not None:
            yield f"remove {setup.mention('options.gpuLayers')}, if that leaves layers on the CPU"
        # To learn whether the engine can split a layer, translate `tensorParallel: 2` and look for the 2 in
        # the flag. An engine whose flag lacks it only spreads whole layers over devices, which is no faster.
        if not setup.value("accelerator.memory") and "2" in setup.translate_option("tensorParallel", 2):
            yield f"raise {setup.mention('accelerator.count')}, to split each layer over more devices"
    yield "name smaller or quantized weights in model"
