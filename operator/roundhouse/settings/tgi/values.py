"""Parsers for the values of TGI's variables. None means that a value asks for nothing."""

import math
import re
from collections.abc import Callable

from roundhouse.api.sources import Source, parse_source
from roundhouse.settings import parsing
from roundhouse.settings.values import TgiMethod

_METHODS = parsing.one_of(
    *("awq", "gptq", "marlin", "exl2", "eetq", "fp8", "compressed-tensors"),
    *("bitsandbytes", "bitsandbytes-nf4", "bitsandbytes-fp4"),
)
_LEVELS = ("trace", "debug", "info", "warn", "error")
_MOST_ADAPTERS = 64


def method(text: str) -> TgiMethod | None:
    if text.lower() in ("true", "false", "1", "0"):  # a switch, up to TGI 0.6
        return TgiMethod("bitsandbytes") if parsing.boolean(text) else None
    return TgiMethod(_METHODS(text))


def graph_sizes(text: str) -> tuple[int, ...] | bool:
    try:
        sizes = {parsing.whole_number(size.strip()) for size in text.split(",")}
    except ValueError:
        raise ValueError("must be batch sizes with commas between them, or 0 for off") from None
    return tuple(sorted(sizes - {0})) or False


def kv_cache_dtype(text: str) -> str:
    return parsing.one_of("fp8_e4m3fn", "fp8_e5m2")(text).removesuffix("fn")


def memory_fraction(text: str) -> float | None:
    # TGI's 1 keeps a margin and is its default. Other engines would take it literally, and fail.
    value = parsing.fraction(text)
    return value if value < 1 else None


def unsharded(text: str) -> int | None:
    return None if parsing.boolean(text) else 1


def only_if(wanted: bool, value: bool) -> Callable[[str], bool | None]:
    """For a switch whose other position is every engine's default."""
    return lambda text: value if parsing.boolean(text) == wanted else None


def usage_stats(text: str) -> bool | None:
    return False if parsing.one_of("on", "off", "no-stack")(text) == "off" else None


def factor(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+|[0-9]+\.", text) or not 0 < float(text) < math.inf:
        raise ValueError("must be a number above 0")
    return float(text)


def address(text: str) -> str:
    if not re.fullmatch(r"[\w\[][\w.:/\[\]-]*", text, re.ASCII):
        raise ValueError("must be an address such as http://collector:4317")
    return text


def log_level(text: str) -> str | None:
    """Of a filter such as `info,text_generation_router=debug`, the part that is not about TGI's modules."""
    general = [part.strip().lower().replace("warning", "warn") for part in text.split(",") if "=" not in part]
    return parsing.one_of(*_LEVELS)(general[-1]) if general else None


def adapters(text: str) -> tuple[tuple[str, Source], ...] | None:
    """`id`, `id=path` or `id@revision`, with commas between them."""
    found: dict[str, Source] = {}
    for entry in filter(None, map(str.strip, text.split(","))):
        match = re.fullmatch(
            r"(?P<id>\w[\w./-]{0,200})(?:=(?P<path>[^@]+))?(?P<revision>@.+)?", entry, re.ASCII
        )
        if not match or match["id"] in found or len(found) == _MOST_ADAPTERS:
            raise ValueError(f"must be up to {_MOST_ADAPTERS} different entries: id, id=path or id@revision")
        place = match["path"] or match["id"]
        found[match["id"]] = parse_source(
            place if place.startswith("/") else place + (match["revision"] or "")
        )
    return tuple(found.items()) or None
