"""What would fit instead. Each piece of advice is a plan that was worked out and fits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from roundhouse.sizing.device_memory import Job, Layout, place
from roundhouse.sizing.layouts import WITH_WORKERS
from roundhouse.sizing.machines import MAX_MACHINES, Machine
from roundhouse.sizing.model import GIB
from roundhouse.sizing.precision import USUAL_GGUF_TYPES
from roundhouse.sizing.search import Plan, Question, plan

_FULL_MACHINE = 8
_USUAL_SIZES = (24, 48, 80)
_LIGHTER = {"transformers": ("bnb-8bit", "bnb-4bit")}


@dataclass(frozen=True)
class Advice:
    kind: str
    text: str
    flags: tuple[str, ...]
    """In place of the same flags of this plan."""


def advise(made: Plan) -> list[Advice]:
    if not made.job or made.fits:
        return []
    if not made.placement:
        fixed = _with(made.question, max_model_len=made.job.context)
        cards = (Machine("", "nvidia", 1, size * GIB) for size in _USUAL_SIZES)
        found = (next(_hardware(fixed, made.job, [card], start=1), None) for card in cards)
        return [each for each in found if each]
    question, used = made.question, made.placement.layout.machines
    machines = list(used if question.in_cluster else question.machines)
    return [
        *_less_asked(made, made.job),
        *_lighter(question, made.job),
        *_hardware(question, made.job, machines, start=max(each.count for each in machines) + 1),
    ]


def described(job: Job, layout: Layout) -> str:
    text = " + ".join(map(str, layout.machines))
    if len(layout.machines) > 2 and len(set(map(str, layout.machines))) == 1:
        text = f"{len(layout.machines)} machines of {layout.machines[0]}"
    if job.is_layered or job.engine == "transformers":
        return text
    sizes = {"tensorParallel": layout.tensor_parallel, "pipelineParallel": layout.pipeline_parallel}
    return ", ".join([text, *(f"{name} {size}" for name, size in sizes.items() if size > 1)])


def _with(question: Question, **options: object) -> Question:
    return replace(question, options=question.options.model_copy(update=options))


def _less_asked(made: Plan, job: Job) -> Iterator[Advice]:
    if context := made.longest_context:
        yield Advice("context", f"A context of {context:,} tokens", ("--max-model-len", str(context)))
    if requests := made.most_requests:
        yield Advice("requests", f"{requests:,} at once", ("--max-batch-size", str(requests)))
    smaller = "q8_0" if job.is_layered else "fp8"
    can_shrink = job.cache_bits > 8.5 and job.engine != "transformers"
    if can_shrink and plan(_with(made.question, kv_cache_dtype=smaller)).fits:
        yield Advice("kvCacheDtype", f"A KV cache in {smaller}", ("--kv-cache-dtype", smaller))


def _lighter(question: Question, job: Job) -> Iterator[Advice]:
    """The largest quantization that fits."""
    model = question.model
    if job.is_layered:
        names = sorted(model.other_files, key=lambda name: -model.other_files[name])
        names += [name for name in USUAL_GGUF_TYPES if model.parameters and name not in names]
    else:
        names = [] if model.is_quantized else list(_LIGHTER.get(job.engine, ("fp8", "awq")))
    for name in names:
        if (other := plan(_with(question, quantization=name))).fits and other.weights:
            if name in model.other_files:
                text = f"The {name} file beside this one"
            elif other.weights.is_another_model:
                text = f"A copy of the model in {name}"
            else:
                text = f"Quantizing to {name} while loading"
            yield Advice(
                "quantization", f"{text}, about {other.weights.total / GIB:.1f} GiB", ("--quantization", name)
            )
            return


def _hardware(question: Question, job: Job, machines: list[Machine], start: int) -> Iterator[Advice]:
    """More devices in one machine, and more machines; or on the CPU, more memory."""
    best = max(machines, key=lambda each: (each.accelerator != "cpu", each.memory, each.count))
    if best.accelerator == "cpu":
        (load,) = place(job, Layout((best,))).devices
        larger = replace(best, memory=math.ceil(load.total * best.memory / max(load.usable, 1) / GIB) * GIB)
        yield Advice("memory", f"{larger.memory // GIB:,} GiB of memory", ("--devices", str(larger)))
        return
    # Without a machine to copy, workers are full ones.
    worker = replace(best, count=_FULL_MACHINE) if start == 1 else best
    present = [worker] if start == 1 else machines
    tries = {
        "devices": [[replace(best, count=count)] for count in range(start, _FULL_MACHINE + 1)],
        "workers": [
            present + [worker] * more
            for more in range(1, MAX_MACHINES - len(present) + 1)
            if job.engine in WITH_WORKERS
        ],
    }
    for kind, groups in tries.items():
        plans = (plan(replace(question, machines=tuple(group), in_cluster=False)) for group in groups)
        fitting = (each.placement.layout for each in plans if each.placement and each.fits)
        if kind == "devices" and not job.is_layered and job.engine != "transformers":
            # Stages leave devices waiting for each other, so a valid tensor-parallel size comes first.
            fitting = (each for each in sorted(fitting, key=lambda each: each.pipeline_parallel > 1))
        if layout := next(fitting, None):
            flags = tuple(word for machine in layout.machines for word in ("--devices", str(machine)))
            yield Advice(
                kind, f"{'With workers: ' if kind == 'workers' else ''}{described(job, layout)}", flags
            )
