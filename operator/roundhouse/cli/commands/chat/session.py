"""A chat in the terminal: one question, or one after another."""

import asyncio
import math
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from roundhouse.api.documents import read_text
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import Object
from roundhouse.cli.client.gateway import Gateway, connected
from roundhouse.cli.client.streaming import Timed, timed_chat
from roundhouse.cli.client.target import Target, full_name
from roundhouse.cli.commands.load.wait import POLL_SECONDS, endpoint_of, state_of
from roundhouse.cli.terminal import say, say_step, write

_FENCE = '"""'
_HELP = f"Ctrl-C stops an answer, /clear forgets the chat, {_FENCE} encloses several lines, Ctrl-D leaves."


@dataclass(frozen=True)
class Manner:
    system: str | None
    max_tokens: int | None
    temperature: float | None

    def __post_init__(self) -> None:
        if self.temperature is not None and not math.isfinite(self.temperature):
            raise InputError("--temperature takes a number such as 0.7")

    def body(self, model: str, messages: list[Object]) -> Object:
        first = [_message("system", self.system)] if self.system else []
        sampling = {"max_tokens": self.max_tokens, "temperature": self.temperature}
        given = {key: value for key, value in sampling.items() if value is not None}
        return {"model": model, "messages": first + messages} | given


def question_in(words: list[str]) -> str | None:
    """The arguments, then piped input. None where a person is there to type it."""
    is_piped = sys.stdin is not None and (words == ["-"] or not sys.stdin.isatty())
    if sys.stdin is not None and not (words or is_piped):
        return None
    parts = ["" if words == ["-"] else " ".join(words), read_text("-") if is_piped else ""]
    return "\n\n".join(part.replace("\r\n", "\n").strip("\n") for part in parts if part.strip())


def talk(name: str, target: Target, manner: Manner, question: str | None) -> None:
    if question is None:
        _converse(name, target, manner)
        return
    timed = _Answer().ask(name, target, manner, [_message("user", question)])
    if sys.stderr.isatty():
        say(figures_of(timed))
    elif timed.finish_reason == "length":
        say("note: the answer ended at its limit of tokens")


def figures_of(timed: Timed) -> str:
    parts = [f"first token after {timed.first_token:.2f} s"]
    if timed.completion_tokens is not None:
        parts.append(f"{timed.completion_tokens} tokens")
    if timed.tokens_per_second:
        parts.append(f"{timed.tokens_per_second:.1f} tokens/s")
    if timed.finish_reason == "length":
        parts.append("ended at its limit of tokens")
    return f"({', '.join(parts)})"


def _converse(name: str, target: Target, manner: Manner) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  gives input() editing and history

    say(f"Chatting with {asyncio.run(_look_up(name, target))}. {_HELP}")
    history: list[Object] = []
    while (line := _typed()) is not None and line.strip() not in ("/bye", "/exit", "/quit"):
        if line.strip() == "/clear":
            history = []
        elif line.strip() in ("/help", "/?"):
            say(_HELP)
        elif line.strip():
            asked, answer = [*history, _message("user", line)], _Answer()
            try:
                say(figures_of(answer.ask(name, target, manner, asked)))
            except KeyboardInterrupt:
                say("(stopped)")
            except RoundhouseError as error:
                say(f"error: {error}")
                continue
            if answer.text:  # some chat templates refuse two questions in a row
                history = [*asked, _message("assistant", answer.text)]


def _typed() -> str | None:
    """None at the end of input."""
    try:
        text = input(">>> ")
        if not text.startswith(_FENCE):
            return text
        text = text.removeprefix(_FENCE)
        while not text.rstrip().endswith(_FENCE):
            text += "\n" + input("... ")
        return text.rstrip().removesuffix(_FENCE).strip("\n")
    except KeyboardInterrupt:
        say("")
        say("(Ctrl-D leaves)")
        return ""
    except EOFError:
        say("")
        return None


def _message(role: str, text: str) -> Object:
    # Bytes that were not text reach us as surrogates, which JSON cannot carry.
    return {"role": role, "content": text.encode(errors="replace").decode()}


async def _look_up(name: str, target: Target) -> str:
    async with connected(target) as gateway:
        return await endpoint_of(gateway, full_name(name, target.namespace, gateway.namespace))


class _Answer:
    """Writes an answer as it comes, and keeps what came before a stop."""

    def __init__(self) -> None:
        self.text = ""
        self._is_reasoning = False

    def ask(self, name: str, target: Target, manner: Manner, messages: list[Object]) -> Timed:
        """Connects anew each time, so a chat that is left open outlives a gateway pod or a login's token."""
        try:
            return asyncio.run(self._ask(name, target, manner, messages))
        finally:
            self._end_reasoning()
            if self.text and not self.text.endswith("\n"):
                print(flush=True)

    async def _ask(self, name: str, target: Target, manner: Manner, messages: list[Object]) -> Timed:
        async with connected(target) as gateway:
            model = full_name(name, target.namespace, gateway.namespace)
            waking = asyncio.create_task(self._show_wake(gateway, model))
            try:
                with gateway.explaining():
                    body = manner.body(model, messages)
                    return await timed_chat(gateway.http, body, self._show, on_reasoning=self._show_reasoning)
            finally:
                waking.cancel()
                await asyncio.wait([waking])

    def _show(self, text: str) -> None:
        self._end_reasoning()
        self.text += text
        write(text, sys.stdout)

    def _show_reasoning(self, text: str) -> None:
        self._is_reasoning = True
        write(text, sys.stderr)

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            write("\n\n", sys.stderr)

    async def _show_wake(self, gateway: Gateway, model: str) -> None:
        """Says what a held question waits for."""
        started, shown = time.monotonic(), None
        await asyncio.sleep(POLL_SECONDS)
        with suppress(RoundhouseError):  # the request itself reports what matters
            endpoint = await endpoint_of(gateway, model)
            while True:
                state = await state_of(gateway, endpoint)
                if not state or state.ready_replicas or self.text or self._is_reasoning:
                    return
                if state.step != shown:
                    shown = state.step
                    say_step(time.monotonic() - started, shown)
                await asyncio.sleep(POLL_SECONDS)
