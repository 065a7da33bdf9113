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
    """Parse QUANTIZE into a method. The older value `true` means bitsandbytes, and `false` gives None."""
    if text.lower() in ("true", "false", "1", "0"):  # a switch, up to TGI 0.6
        return TgiMethod("bitsandbytes") if parsing.boolean(text) else None
    return TgiMethod(_parse_method(text))


def graph_sizes(text: str) -> tuple[int, ...] | bool:
    """Parse CUDA_GRAPHS into the batch sizes to capture graphs for. Returns False for `0`, which is off."""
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
    """Parse SHARDED into a number of shards: 1 for `false`, and None (not decided here) for `true`."""
    return None if parsing.boolean(text) else 1


def only_if(wanted: bool, value: bool) -> Callable[[str], bool | None]:
    """Return a parser for a true-or-false variable that matters in only one of its two positions.

    The parser returns `value` if the variable equals `wanted`. Otherwise it returns None, which leaves the
    engine's default.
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
    """Return the text unchanged if it looks like a URL or `host:port`. Raise ValueError otherwise."""
    if not re.fullmatch(r"[\w\[][\w.:/\[\]-]*", text, re.ASCII):
        raise ValueError("must be an address such as http://collector:4317")
    return text


def log_level(text: str) -> str | None:
    """Parse LOG_LEVEL, a filter such as `info,text_generation_router=debug`, into its general level: `info`.

    Returns None if the filter only sets the levels of single modules.
    """
    general = [part.strip().lower().replace("warning", "warn") for part in text.split(",") if "=" not in part]
    return parsing.one_of(*_LEVELS)(general[-1]) if general else None


def adapters(text: str) -> tuple[tuple[str, Source], ...] | None:
    """Parse LORA_ADAPTERS into (name, source) pairs. Returns None if the text lists no adapter.

    Commas separate the entries, and each entry is `id`, `id=path` or `id@revision`.
    """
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
