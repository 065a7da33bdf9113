"""What lands on each device, for engines that place whole layers and for those that shard them."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from roundhouse.sizing.machines import Machine
from roundhouse.sizing.model import GIB, MIB, Attention, Shape
from roundhouse.sizing.precision import GGUF_ENGINES, Loaded

DEFAULT_MEMORY_FRACTION = 0.92

# llama.cpp's defaults.
_CELLS = 256
_MICRO_BATCH = 512
_FIT_MARGIN = GIB
_SHARING_SLOTS = 4
# vLLM's defaults.
_BLOCK = 16
_STEP_TOKENS = 2048
_STEP_REQUESTS = 256
# Allowances: the driver's context or on the CPU the process, and with PyTorch also graphs and communication.
_GGML_RUNTIME = 512 * MIB
_TORCH_RUNTIME = GIB
_TORCH_PEERS = 512 * MIB


@dataclass(frozen=True)
class Job:
    engine: str
    shape: Shape
    weights: Loaded
    cache_bits: float
    memory_fraction: float
    context: int
    requests: int
    has_batch_size: bool
    """Without one, llama.cpp has slots that share the context, and keeps a window for each."""

    @property
    def is_layered(self) -> bool:
        return self.engine in GGUF_ENGINES

    def cache(self, layer: Attention, tensor_parallel: int = 1) -> int:
        """One layer's bytes on one device. Devices beyond the number of KV heads hold copies."""
        unit, ahead = (_CELLS, _MICRO_BATCH) if self.is_layered else (_BLOCK, 2 * _STEP_TOKENS)
        windows = _SHARING_SLOTS if self.engine == "llamacpp" and not self.has_batch_size else 1
        tokens = min(self.context, windows * layer.window + ahead) if layer.window else self.context
        values = _divided(layer.kv_heads, tensor_parallel) * layer.width
        return int(self.requests * _divided(tokens, unit) * unit * values * self.cache_bits / 8)

    def overhead(self, devices: int, on_cpu: bool = False) -> int:
        """On each device."""
        hidden, vocabulary = self.shape.hidden, self.shape.vocabulary
        if self.is_layered:
            # One micro-batch in float32: its logits, or else its activations and attention mask.
            compute = 4 * _MICRO_BATCH * max(vocabulary + 2 * hidden, 16 * hidden + 2 * self.context)
            return compute + _GGML_RUNTIME + (0 if on_cpu else _FIT_MARGIN)
        # The sampler holds about 8 float32 copies of the logits, and a layer 16 of its 16-bit input.
        compute = 32 * (_STEP_REQUESTS * vocabulary + _STEP_TOKENS * hidden)
        return compute + _TORCH_RUNTIME + (_TORCH_PEERS if devices > 1 else 0)


@dataclass(frozen=True)
class Layout:
    machines: tuple[Machine, ...]
    """The head comes first. Each has the number of devices that are used."""
    tensor_parallel: int = 1

    @property
    def devices(self) -> list[Machine]:
        """The CPU of a head that has workers is not one."""
        machines = [each for each in self.machines if each.accelerator != "cpu"] or self.machines
        return [machine for machine in machines for _ in range(machine.count)]

    @property
    def pipeline_parallel(self) -> int:
        return len(self.devices) // self.tensor_parallel


@dataclass(frozen=True)
class Load:
    machine: str
    layers: int
    weights: int
    cache: int
    overhead: int
    usable: int

    @property
    def total(self) -> int:
        return self.weights + self.cache + self.overhead


@dataclass(frozen=True)
class Placement:
    layout: Layout
    devices: tuple[Load, ...]
    left_on_cpu: Load | None = None
    """The layers that no device had room for. Its `usable` is 0 where the head's memory is not known."""

    @property
    def missing(self) -> int:
        """Bytes, over all devices."""
        spilled = self.left_on_cpu.total if self.left_on_cpu else 0
        return spilled + sum(max(0, load.total - load.usable) for load in self.devices)

    @property
    def fits(self) -> bool:
        return not self.missing

    @property
    def runs(self) -> bool:
        """If need be with layers on the head's CPU."""
        left = self.left_on_cpu
        return not 0 < left.usable < left.total if left else self.fits


def place(job: Job, layout: Layout) -> Placement:
    if not job.is_layered:
        return _sharded(job, layout)
    if (head := layout.devices[0]).accelerator != "cpu":
        return _layered(job, layout)
    cache, overhead = sum(map(job.cache, job.shape.layers)), job.overhead(1, on_cpu=True)
    return Placement(
        layout, (Load(head.name, len(job.shape.layers), job.weights.total, cache, overhead, head.memory),)
    )


def can_shard(shape: Shape, size: int) -> bool:
    """Whether vLLM takes this tensor-parallel size."""
    kv_heads = shape.layers[0].kv_heads
    return not (shape.heads % size or shape.feed_forward % size or (kv_heads % size and size % kv_heads))


def _layered(job: Job, layout: Layout) -> Placement:
    """The output goes to a device first, then the layers from the last. The embedding stays on the CPU."""
    weights, devices = job.weights, layout.devices
    tied = weights.embedding if job.shape.vocabulary else 0
    output = weights.rest + (tied if weights.output is None else weights.output)
    left = [(1, size, job.cache(layer)) for size, layer in zip(weights.layers, job.shape.layers, strict=True)]
    left.append((0, output, 0))
    overhead = job.overhead(len(devices))
    rooms = [max(0, device.memory - overhead) for device in devices]
    for is_even in (True, False):  # by memory, as llama.cpp splits; failing that, each device to the brim
        pieces, loads = list(left), []
        for index, (device, room) in enumerate(zip(devices, rooms, strict=True)):
            share = sum(size + cache for _, size, cache in pieces) * room / max(sum(rooms[index:]), 1)
            taken, used = [], 0
            while pieces and used + sum(pieces[-1][1:]) <= room and not (is_even and used >= share):
                taken.append(pieces.pop())
                used += sum(taken[-1][1:])
            loads.append(_load(device.name, taken, overhead if taken else 0, device.memory))
        if not pieces:
            return Placement(layout, tuple(loads))
    head = layout.machines[0]
    memory = head.memory if head.accelerator == "cpu" else 0
    return Placement(layout, tuple(loads), _load(head.name, pieces, 0, memory))


def _load(machine: str, pieces: list[tuple[int, int, int]], overhead: int, usable: int) -> Load:
    layers, weights, cache = (sum(piece[index] for piece in pieces) for index in range(3))
    return Load(machine, layers, weights, cache, overhead, usable)


def _sharded(job: Job, layout: Layout) -> Placement:
    weights, devices = job.weights, layout.devices
    size, stages = layout.tensor_parallel, layout.pipeline_parallel
    each, extra = divmod(len(weights.layers), stages)
    # Spare layers go to the stages before the last, which has the output to hold.
    counts = [each + (stages - 1 - extra <= stage < stages - 1) for stage in range(stages)]
    loads = []
    for stage, (first, end) in enumerate(pairwise(accumulate(counts, initial=0))):
        held = sum(weights.layers[first:end])
        if stage == 0:
            held += weights.embedding + weights.rest
        if stage == stages - 1:
            held += weights.embedding if weights.output is None and stages > 1 else weights.output or 0
        cache = sum(job.cache(layer, size) for layer in job.shape.layers[first:end])
        overhead = job.overhead(len(devices))
        for device in devices[stage * size : (stage + 1) * size]:
            usable = int(device.memory * job.memory_fraction)
            loads.append(Load(device.name, end - first, _divided(held, size), cache, overhead, usable))
    return Placement(layout, tuple(loads))


def _divided(number: int, by: int) -> int:
    return -(-number // by)
