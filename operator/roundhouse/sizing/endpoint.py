"""The InferenceEndpoint that carries out a plan."""

import math
import re
from itertools import groupby
from pathlib import PurePosixPath

from roundhouse.api.names import API_VERSION, ENDPOINT_KIND, Object
from roundhouse.api.sources import Hub, OllamaName, Source, format_source, last_name
from roundhouse.sizing.device_memory import Job, Placement
from roundhouse.sizing.machines import Machine
from roundhouse.sizing.model import GIB
from roundhouse.sizing.search import Question


def endpoint_of(
    question: Question, job: Job, placement: Placement, source: Source, name: str | None
) -> Object:
    layout = placement.layout
    head, *workers = layout.machines
    options = question.options.dump() | {"maxModelLen": job.context}
    if job.weights.is_another_model or job.is_layered:
        options.pop("quantization", None)  # the files say it themselves
    if job.engine == "transformers":  # it has no such limits, and takes memory as requests need it
        options = {key: value for key, value in options.items() if key in ("dtype", "quantization")}
    elif not job.is_layered and len(layout.devices) > 1:
        options["tensorParallel"] = layout.tensor_parallel
        if layout.pipeline_parallel > 1:
            options["pipelineParallel"] = layout.pipeline_parallel
    wanted = {"task": question.model.task, **_pod(head), "options": options}
    spec: Object = {"engine": job.engine, "model": format_source(source)}
    spec |= {key: value for key, value in wanted.items() if value}
    if on_cpu := placement.devices[0] if layout.devices[0].accelerator == "cpu" else placement.left_on_cpu:
        memory = on_cpu.total
        if job.engine == "vllm":  # it would size the cache by the node's memory
            cache = on_cpu.cache // GIB + 1  # above the need, as vLLM keeps a block for itself
            spec["env"] = [{"name": "VLLM_CPU_KVCACHE_SPACE", "value": str(cache)}]
            memory += cache * GIB - on_cpu.cache
        spec["resources"] = {"requests": {"memory": f"{math.ceil(memory / GIB)}Gi"}}
    sets = [(pod, len(list(alike))) for pod, alike in groupby(map(_pod, workers))]
    if sets:
        spec["workers"] = [
            {"name": f"worker{number}", "pods": pods, **pod} for number, (pod, pods) in enumerate(sets, 1)
        ]
    metadata = {"name": name or name_for(source)}
    return {"apiVersion": API_VERSION, "kind": ENDPOINT_KIND, "metadata": metadata, "spec": spec}


def _pod(machine: Machine) -> Object:
    if machine.accelerator == "cpu":
        return {}
    pod: Object = {"accelerator": {"type": machine.accelerator, "count": machine.count}}
    return pod | ({"nodeSelector": machine.selector} if machine.selector else {})


def name_for(source: Source) -> str:
    match source:
        case Hub(repo=name) | OllamaName(name=name):
            text = PurePosixPath(name).name
        case _:
            text = last_name(source)
    text = re.sub(r"(-[0-9]{5}-of-[0-9]{5})?[-.]gguf$", "", text.lower())
    return re.sub(r"[^a-z0-9]+", "-", text)[:48].strip("-") or "model"
