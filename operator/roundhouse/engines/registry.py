"""Finds every engine in this package, so that no list of engines is kept by hand."""

import pkgutil
from collections.abc import Mapping
from importlib import import_module
from typing import cast

from roundhouse import engines
from roundhouse.api.engine_names import EngineName
from roundhouse.engines.engine import Engine
from roundhouse.engines.formats import ModelFormat


def _discover_engines() -> dict[EngineName, Engine]:
    """Import each module and folder of this package, and return the `ENGINE` of those that define one."""
    found: dict[EngineName, Engine] = {}
    for module in pkgutil.iter_modules(engines.__path__):
        engine = getattr(import_module(f"{engines.__name__}.{module.name}"), "ENGINE", None)
        if engine is not None:
            # `make generate` writes EngineName from the names that are found here.
            found[cast(EngineName, module.name)] = engine
    in_order = sorted(found, key=lambda name: (found[name].list_position, name))
    return {name: found[name] for name in in_order}


ENGINES: Mapping[EngineName, Engine] = _discover_engines()
"""Every engine by its name in `spec.engine`, in the order in which users see them listed."""


def _merge_option_flags() -> dict[str, list[str]]:
    """Return, for each field of `spec.options`, the flags of every engine that would override the field."""
    merged: dict[str, list[str]] = {}
    for engine in ENGINES.values():
        for option, flags in engine.option_flags.items():
            merged.setdefault(option, []).extend(flags)
    return merged


OPTION_FLAGS: Mapping[str, list[str]] = _merge_option_flags()
"""The `option_flags` of all engines together: for an option, the flags in `args` that would override it."""


def find_engine(name: str) -> Engine | None:
    """Return the engine of this name, or None. Use it for a name that is not validated, such as a label."""
    return ENGINES.get(cast(EngineName, name))


def default_engine(model_format: ModelFormat) -> EngineName:
    """Return the name of the engine that serves a model of this format when the user names none."""
    return next(name for name, engine in ENGINES.items() if engine.default_for is model_format)
