"""What a model's metadata tells about its memory, whatever the format."""

from dataclasses import dataclass, field
from typing import Literal

from roundhouse.api.errors import InputError

MIB = 2**20
GIB = 2**30
MAX_LAYERS = 1024
MAX_NUMBER = 2**31 - 1

Task = Literal["embed", "rerank"]


@dataclass(frozen=True)
class Tensor:
    name: str
    elements: int
    size: int
    kind: str
    """The format's name for its type, such as BF16 or Q4_K."""


@dataclass(frozen=True)
class Attention:
    """What one layer keeps for each token."""

    kv_heads: int
    width: int
    """Values for each of those heads, key and value together."""
    window: int | None = None


@dataclass(frozen=True)
class Shape:
    layers: tuple[Attention, ...]
    heads: int
    hidden: int
    vocabulary: int
    longest_context: int
    feed_forward: int = 0
    experts: int = 0
    is_latent: bool = False


@dataclass(frozen=True)
class Part:
    floats: int = 0
    """Values that take whichever type the engine loads."""
    fixed: int = 0
    """Bytes that stay as they are stored."""

    def __add__(self, other: "Part") -> "Part":
        return Part(self.floats + other.floats, self.fixed + other.fixed)

    def size(self, bits: float) -> int:
        return self.fixed + round(self.floats * bits / 8)


@dataclass(frozen=True)
class Weights:
    layers: tuple[Part, ...]
    embedding: Part = Part()
    output: Part | None = None
    """None where it is tied to the embedding."""
    rest: Part = Part()
    is_exact: bool = True


@dataclass(frozen=True)
class Model:
    architecture: str
    shape: Shape | None
    """None for an architecture whose cache is not known."""
    weights: Weights | None
    parameters: int | None
    stored_as: str
    task: Task | None = None
    """Of a model that does not generate."""
    is_gguf: bool = False
    is_quantized: bool = False
    other_files: dict[str, int] = field(default_factory=dict)
    """The size of each other GGUF quantization beside it."""
    notes: tuple[str, ...] = ()


def whole_number(value: object, name: str, least: int = 1, most: int = MAX_NUMBER) -> int:
    if value is None:
        raise InputError(f"{name} is missing")
    if isinstance(value, str):
        raise InputError(f"{name} must be a number, not text in quotes")
    if (
        not isinstance(value, int | float)
        or isinstance(value, bool)
        or not least <= value <= most
        or value % 1
    ):
        raise InputError(f"{name} must be a whole number from {least} to {most:,}")
    return int(value)


def alternating(layers: int, period: int) -> list[bool]:
    """Which layers slide, where each `period`th sees the whole context."""
    return [(index + 1) % period != 0 for index in range(layers)]
