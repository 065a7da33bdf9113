"""A plan as data. `roundhouse plan -o json` prints it, so its names stay."""

from collections.abc import Iterator

from roundhouse.api.names import Object
from roundhouse.engines.llamacpp.rpc import MOST_DEVICES
from roundhouse.sizing.advice import advise, described
from roundhouse.sizing.device_memory import Job, Layout, Load, Placement
from roundhouse.sizing.model import Shape
from roundhouse.sizing.precision import cache_type
from roundhouse.sizing.search import Plan


def report_of(plan: Plan) -> Object:
    question, job, placement = plan.question, plan.job, plan.placement
    model, weights = question.model, plan.weights
    return {
        "architecture": model.architecture,
        "architectureKnown": model.shape is not None,
        "parameters": model.parameters,
        "features": list(_features(plan, model.shape)) if model.shape else [],
        "engine": question.engine,
        "maxModelLen": job and job.context,
        "maxBatchSize": job and job.requests,
        "weights": weights and {"bytes": weights.total, "exact": weights.is_exact, "type": weights.kind},
        "kvCache": job
        and {
            "bytes": _cache(job, placement),
            # Only llama.cpp's own report was compared. vLLM fills what is free, and this is what it needs.
            "exact": job.engine == "llamacpp" and model.is_gguf,
            "type": cache_type(model, question.engine, question.options)[0],
        },
        "overhead": job
        and {
            "bytes": sum(load.overhead for load in placement.devices) if placement else job.overhead(1),
            "exact": False,
        },
        "fits": plan.fits,
        "layout": _layout(job, placement) if job and placement else None,
        "longestContext": plan.longest_context,
        "mostRequests": plan.most_requests,
        "advice": [
            {"kind": each.kind, "text": each.text, "flags": list(each.flags)} for each in advise(plan)
        ],
        "notes": [*model.notes, *_notes(plan)],
    }


def _cache(job: Job, placement: Placement | None) -> int:
    if not placement:
        return sum(map(job.cache, job.shape.layers))
    return sum(load.cache for load in (*placement.devices, placement.left_on_cpu) if load)


def _layout(job: Job, placement: Placement) -> Object:
    layout = placement.layout
    return {
        "text": described(job, layout),
        "tensorParallel": layout.tensor_parallel,
        "pipelineParallel": layout.pipeline_parallel,
        "workers": len(layout.machines) - 1,
        "devices": [_load(load) | {"usable": load.usable} for load in placement.devices],
        "leftOnCpu": placement.left_on_cpu and _load(placement.left_on_cpu),
        "runs": placement.runs,
        "missingBytes": placement.missing,
    }


def _load(load: Load) -> Object:
    sizes = {"weights": load.weights, "kvCache": load.cache, "overhead": load.overhead}
    return {"machine": load.machine, "layers": load.layers, **sizes}


def _features(plan: Plan, shape: Shape) -> Iterator[str]:
    yield f"{len(shape.layers)} layers"
    kv_heads = max(layer.kv_heads for layer in shape.layers)
    if shape.is_latent:
        yield "latent attention"
    elif kv_heads < shape.heads:
        yield f"{kv_heads} KV heads for {shape.heads}"
    if windows := [layer.window for layer in shape.layers if layer.window]:
        yield f"a window of {max(windows):,} in {len(windows)} layers"
    if shape.experts:
        yield f"{shape.experts} experts"
    if plan.weights and plan.weights.output is None and shape.vocabulary:
        yield "tied embeddings"


def _notes(plan: Plan) -> Iterator[str]:
    question, job = plan.question, plan.job
    if not question.model.shape:
        yield (
            f"I do not know the architecture {question.model.architecture}, so I cannot size its KV cache "
            "or say that it fits."
        )
    if plan.weights and plan.weights.is_another_model:
        yield f"The weights are those of a copy in {plan.weights.kind}, which the endpoint must name."
    if not (job and plan.placement):
        return
    if plan.fits and not question.options.max_model_len and job.context < job.shape.longest_context:
        fix = "Keep requests shorter" if job.engine == "transformers" else "Set options.maxModelLen"
        yield f"{fix}: the model's own {job.shape.longest_context:,} tokens do not fit."
    if not plan.fits and not job.is_layered and plan.most_requests:
        yield "The engine would start, and make requests wait while its KV cache is full."
    idle = len(Layout(question.machines).devices) - len(plan.placement.devices)
    if idle and not question.in_cluster:
        is_capped = job.is_layered and len(plan.placement.devices) == MOST_DEVICES
        why = f"takes at most {MOST_DEVICES}" if is_capped else "cannot share this model among them all"
        yield f"{idle} of the devices stay unused: {job.engine} {why}."
    if question.in_cluster:
        yield "What other pods hold now is counted as free."
