"""Parsers for the values of TGI's variables. A parser returns None if the value changes no default."""

import math
import re
from collections.abc import Callable

from roundhouse.api.sources import Source, parse_source
from roundhouse.settings import parsing
from roundhouse.settings.values import TgiMethod

_parse_method = parsing.one_of(
    *("awq", "gptq", "marlin", "exl2", "eetq", "fp8", "compressed-tensors"),
    *("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
)
_LEVELS = ("trace", "debug", "info", "warn", "error")
_MAX_ADAPTERS = 64


def quantization(text: str) -> TgiMethod | None:
    """Parse QUANTIZE, which names a method or is a switch for bitsandbytes."""
    if text.lower() in ("true", "false", "1", "0"):  # a switch, up to TGI 0.6
        return TgiMethod("bitsandbytes") if parsing.boolean(text) else None
    return TgiMethod(_parse_method(text))


def graph_sizes(text: str) -> tuple[int, ...] | bool:
    """Parse CUDA_GRAPHS into the batch sizes to capture, or False for none."""
    try:
        sizes = {parsing.whole_number(size.strip()) for size in text.split(",")}
    except ValueError:
        raise ValueError("must be batch sizes with commas between them, or 0 for off") from None
    return tuple(sorted(sizes - {0})) or False


def kv_cache_dtype(text: str) -> str:
    """Parse TGI's name for a KV cache type, and return it as `options.kvCacheDtype` spells it."""
    return parsing.one_of("fp8_e4m3fn", "fp8_e5m2")(text).removesuffix("fn")


def memory_fraction(text: str) -> float | None:
    """Parse a share of the device's memory. Return None for 1, which leaves the engine's default."""
    # TGI's 1 keeps a margin and is its default. Other engines would take it literally, and fail.
    value = parsing.fraction(text)
    return value if value < 1 else None


def sharded(text: str) -> int | None:
    """Parse SHARDED into a number of shards: false means 1, and true leaves the number open."""
    return None if parsing.boolean(text) else 1


def only_if(wanted: bool, value: bool) -> Callable[[str], bool | None]:
    """Return a parser for a switch that gives `value` if the switch is set to `wanted`, and else None.

    It is for a switch whose other position is every engine's default.
    """
    return lambda text: value if parsing.boolean(text) == wanted else None


def usage_stats(text: str) -> bool | None:
    """Return False if the value turns usage statistics off, and None for TGI's other values."""
    return False if parsing.one_of("on", "off", "no-stack")(text) == "off" else None


def positive_number(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+|[0-9]+\.", text) or not 0 < float(text) < math.inf:
        raise ValueError("must be a number above 0")
    return float(text)


def address(text: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:/\[\]-]*", text, re.ASCII):
        raise ValueError("must be an address such as http://collector:4317")
    return text


def log_level(text: str) -> str | None:
    """Return the general level of a filter such as `info,text_generation_router=debug`, if it has one."""
    general = [part.strip().lower().replace("warning", "warn") for part in text.split(",") if "=" not in part]
    return parsing.one_of(*_LEVELS)(general[-1]) if general else None


def adapters(text: str) -> tuple[tuple[str, Source], ...] | None:
    """Parse LORA_ADAPTERS into names and sources: `id`, `id=path` or `id@revision`, with commas between."""
    found: dict[str, Source] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(
            r"(?P<id>\w[\w./-]{0,200})(?:=(?P<path>[^@]+))?(?P<revision>@.+)?", entry, re.ASCII
        )
        if not match or match["id"] in found or len(found) == _MAX_ADAPTERS:
            raise ValueError(f"must be up to {_MAX_ADAPTERS} different entries: id, id=path or id@revision")
        source = match["path"] or match["id"]
        if not source.startswith("/"):
            source += match["revision"] or ""
        found[match["id"]] = parse_source(source)
    return tuple(found.items()) or None
