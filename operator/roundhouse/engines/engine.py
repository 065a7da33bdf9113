"""What each engine module states about its engine."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Self

from roundhouse.api.config import Family
from roundhouse.api.sources import Hub, InImage, Source, parse_source
from roundhouse.engines.formats import ModelFormat
from roundhouse.engines.metrics import EngineMetrics
from roundhouse.engines.placement import LayerPlacement
from roundhouse.engines.traits import Traits
from roundhouse.settings.command import Command
from roundhouse.settings.flags import Syntax
from roundhouse.settings.values import Settings, WorkerPods

GATEWAY_CHECKS_KEYS = "the gateway checks keys and sends none to the engine; add the key there"
TOKEN_IN_CREDENTIALS = (
    "a token does not belong in arguments; put HF_TOKEN in a Secret and name it in credentials"
)


@dataclass(frozen=True)
class Spreading:
    """How an engine uses `spec.workers`. The head's part is in `translate`, by `Settings.workers`."""

    worker: Callable[[Settings, WorkerPods, Command], None]
    """Fills in a worker's command, given the head's settings. A peer's begins as a copy of the head's."""
    are_peers: bool = False
    """Each worker runs the whole engine with the head's model, settings and secrets, and connects to the
    head and the others. Else it gets none of these, and only listens for its head."""
    refused: Mapping[str, str] = field(default_factory=dict)
    """Flags that cannot work beside workers, each with what to do instead."""
    refused_variables: Mapping[str, str] = field(default_factory=dict)
    settings: Mapping[str, tuple[str, Callable[[str], Any]]] = field(default_factory=dict)
    """As in `Syntax`, for flags that matter only beside workers."""


@dataclass(frozen=True)
class Engine:
    title: str
    images: Mapping[Family, str]
    """The pinned default for each accelerator family that it runs on."""
    port: int
    health_path: str
    """Answers 200 only while the model is loaded."""
    traits: Traits
    syntax: Syntax
    translate: Callable[[Settings, Command], None]
    refused_variables: Mapping[str, str] = field(default_factory=dict)
    """Variables that are kept from the engine, each with the reason."""
    image_variants: Mapping[str, Mapping[Family, str]] = field(default_factory=dict)
    """Other default images, which `translate` may choose."""
    reads_tgi_variables: bool = False
    """TGI's variables that have no neutral meaning pass through to it."""
    finishing_flag: str | None = None
    """With it, the engine goes on with its requests after SIGTERM."""
    needs_root: bool = False
    """Its image works only as root, on a writable root file system."""
    metrics: EngineMetrics | None = None
    """None if the engine serves no metrics unless it is asked to. Its pods are then not scraped."""
    spreading: Spreading | None = None
    falls_back_to_cpu: bool = False
    """The engine runs on the CPU when it finds no device, so a ready pod's log must be checked for that."""
    parse_placement: Callable[[str], LayerPlacement | None] | None = None
    """Reads where the layers went from the start of a head's log. It returns None if the log does not say."""
    default_for: ModelFormat | None = None
    """The format of the models that get this engine when the user names none."""
    suggested_cpu_env: Mapping[str, str] = field(default_factory=dict)
    """Variables that `roundhouse run` writes into the spec of an endpoint on the CPU."""

    @property
    def metrics_port(self) -> int | None:
        return self.metrics.port if self.metrics else None

    def with_workers(self) -> Self:
        more = self.spreading
        assert more
        syntax = replace(
            self.syntax,
            refused={**self.syntax.refused, **more.refused},
            settings={**self.syntax.settings, **more.settings},
        )
        return replace(
            self, syntax=syntax, refused_variables={**self.refused_variables, **more.refused_variables}
        )


def model_in_args(text: str) -> Source:
    """The engine gets the flag as written, so only a hub id is worth fetching ahead."""
    with suppress(ValueError):
        if isinstance(source := parse_source(text), Hub) and text == source.repo:
            return source
    return InImage(text)


def any_address(text: str) -> str:
    if text not in ("0.0.0.0", "::"):
        raise ValueError("must be 0.0.0.0 or ::, or neither probes nor the gateway could reach the engine")
    return text


def is_template_path(chat_template: str) -> bool:
    """`options.chatTemplate` holds either a path or the template itself."""
    return chat_template.startswith("/") and "{" not in chat_template
