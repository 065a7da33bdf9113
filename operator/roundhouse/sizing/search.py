"""Chooses a layout and a context, and finds how far each can go."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import groupby

from roundhouse.api.endpoint import Options
from roundhouse.api.errors import InputError
from roundhouse.sizing.device_memory import DEFAULT_MEMORY_FRACTION, Job, Layout, Placement, place
from roundhouse.sizing.layouts import using_fewest, using_most
from roundhouse.sizing.machines import Machine
from roundhouse.sizing.model import Model
from roundhouse.sizing.precision import GGUF_ENGINES, Loaded, cache_type, loaded

USEFUL_CONTEXT = 4096
"""A context that was not asked for is shortened until the model fits, but not below this."""
MOST_REQUESTS = 4096
_MOST_SLOTS = 256  # llama.cpp refuses to start with more
_CONTEXT_STEP = 256


@dataclass(frozen=True)
class Question:
    model: Model
    engine: str
    options: Options
    machines: tuple[Machine, ...] = ()
    in_cluster: bool = False


@dataclass(frozen=True)
class Plan:
    question: Question
    weights: Loaded | None
    job: Job | None = None
    """None where the architecture or the size of the weights is not known."""
    placement: Placement | None = None

    @property
    def fits(self) -> bool | None:
        """None where that cannot be told."""
        if self.placement:
            return self.placement.fits
        memory = sum(machine.count * machine.memory for machine in self.question.machines)
        return False if self.weights and 0 < memory < self.weights.total else None

    @property
    def longest_context(self) -> int | None:
        """For the planned number of requests."""
        return _longest(self.job, self.placement.layout) if self.job and self.placement else None

    @property
    def most_requests(self) -> int | None:
        """Each with the whole of the planned context."""
        if not (self.job and self.placement):
            return None
        job, layout = replace(self.job, has_batch_size=True), self.placement.layout
        most = _MOST_SLOTS if job.is_layered else MOST_REQUESTS
        return _largest(most, lambda requests: place(replace(job, requests=requests), layout).fits)


def plan(question: Question) -> Plan:
    _check(question)
    model, engine, options = question.model, question.engine, question.options
    weights = loaded(model, model.weights, engine, options) if model.weights else None
    _, cache_bits = cache_type(model, engine, options)
    if not (model.shape and weights):
        return Plan(question, weights)
    context = options.max_model_len or model.shape.longest_context
    fraction = options.memory_fraction or DEFAULT_MEMORY_FRACTION
    shape, batch = model.shape, options.max_batch_size
    if engine in GGUF_ENGINES and all(layer.window for layer in shape.layers):
        # llama.cpp heeds a window only in the architectures whose layers take turns.
        shape = replace(shape, layers=tuple(replace(layer, window=None) for layer in shape.layers))
    job = Job(engine, shape, weights, cache_bits, fraction, context, batch or 1, bool(batch))
    if not question.machines:
        return Plan(question, weights, job)

    least = job if options.max_model_len else replace(job, context=min(context, USEFUL_CONTEXT))
    layouts = (using_fewest if question.in_cluster else using_most)(job, question.machines)
    # In a cluster, a context that nobody asked for is not worth another machine.
    for _, tier in groupby(layouts, key=lambda each: question.in_cluster and len(each.machines)):
        if able := [layout for layout in tier if place(least, layout).fits]:
            if not options.max_model_len:
                job = replace(job, context=max(_longest(job, layout) for layout in able))
            placements = (place(job, layout) for layout in able)
            return Plan(question, weights, job, next(each for each in placements if each.fits))
    nearest = min((place(least, layout) for layout in layouts), key=lambda each: each.missing)
    return Plan(question, weights, least, nearest)


def _check(question: Question) -> None:
    model, options = question.model, question.options
    machines = () if question.in_cluster else question.machines
    if len(machines) > 1 and machines[0].accelerator == "cpu" and question.engine != "llamacpp":
        raise InputError("--devices: only llamacpp has a head without devices; leave the cpu machine out")
    if question.engine in GGUF_ENGINES:
        if (options.max_batch_size or 0) > _MOST_SLOTS:
            raise InputError(f"--max-batch-size: {question.engine} takes at most {_MOST_SLOTS}")
        if options.dtype not in (None, "auto"):
            raise InputError("--dtype: a GGUF file decides this; name another file, or give --quantization")
        if options.memory_fraction:
            raise InputError(
                f"--memory-fraction: {question.engine} has no such setting; name smaller --devices"
            )
    elif model.is_gguf:
        raise InputError(f"--engine: {question.engine} does not take GGUF; use {' or '.join(GGUF_ENGINES)}")
    if model.shape and (options.max_model_len or 0) > model.shape.longest_context:
        raise InputError(f"--max-model-len: this model takes at most {model.shape.longest_context} tokens")


def _longest(job: Job, layout: Layout) -> int:
    def tokens(steps: int) -> int:
        return min(steps * _CONTEXT_STEP, job.shape.longest_context)

    most = job.shape.longest_context // _CONTEXT_STEP + 1
    return tokens(_largest(most, lambda steps: place(replace(job, context=tokens(steps)), layout).fits))


def _largest(most: int, fits: Callable[[int], bool]) -> int:
    """0 where not even 1 fits."""
    if fits(most):
        return most
    return bisect_left(range(1, most), True, key=lambda number: not fits(number))
