"""How the gateway has an engine count a prompt's tokens without running the model."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class _Counter:
    path: str
    result_field: str
    """The field of the route's response that holds the number of tokens, or the list of their ids."""
    fixed_fields: Mapping[str, object] = field(default_factory=dict)
    """Fields for every request, which make the route count what inference would see."""
    truncation_field: str | None = None
    """The field of the client's request that makes the engine cut a prompt to that many tokens."""

    @property
    def paths(self) -> tuple[str, ...]:
        """The routes that a count calls, with POST."""
        return (self.path,)


@dataclass(frozen=True, kw_only=True)
class TextCounter(_Counter):
    """A route that tokenizes one text. It counts a field that holds a text, or a list of them."""

    text_field: str
    """The field of the route's request that takes the text."""
    client_switches: tuple[str, ...] = ()
    """True-or-false fields that change the count, and are copied from the client's request."""


@dataclass(frozen=True, kw_only=True)
class ChatCounter(_Counter):
    """A route that takes the client's whole request, and counts it with the chat template applied."""


@dataclass(frozen=True, kw_only=True)
class TemplateCounter(_Counter):
    """A route that takes the client's whole request, and only applies the chat template to it.

    Its response has no field but `result_field`, which holds the text that `text_counter` then counts.
    """

    text_counter: TextCounter

    @property
    def paths(self) -> tuple[str, ...]:
        return (self.path, self.text_counter.path)


TokenCounter = TextCounter | ChatCounter | TemplateCounter
