"""Helpers that run commands, wait for conditions and show progress."""

import os
import shlex
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

HEARTBEAT_SECONDS = 30


class HackError(Exception):
    """A failure whose message is all that a developer needs to see."""


def run(
    *command: str | Path,
    stdin: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
) -> str:
    """Run a command and return its standard output.

    A failure raises HackError with the last lines of the output. `env` is added to the environment.
    """
    words = [str(word) for word in command]
    try:
        done = subprocess.run(
            words,
            input=stdin or "",
            env={**os.environ, **(env or {})},
            cwd=cwd,
            capture_output=True,
            text=True,
            errors="replace",
        )
    except FileNotFoundError as error:
        raise HackError(f"cannot run {words[0]}: {error}") from None
    if done.returncode:
        output = f"{tail(done.stdout)}\n{tail(done.stderr)}".strip()
        raise HackError(f"`{shlex.join(words)}` exited with {done.returncode}:\n{output}")
    return done.stdout


def succeeds(*command: str | Path, env: Mapping[str, str] | None = None) -> bool:
    try:
        run(*command, env=env)
    except HackError:
        return False
    return True


def tail(text: str, lines: int = 30) -> str:
    return "\n".join(text.splitlines()[-lines:])


def wait_until(check: Callable[[], object], what: str, timeout: float, interval: float = 0.3) -> None:
    """Call `check` until its result is truthy. After `timeout` seconds, raise HackError naming `what`."""
    deadline = time.monotonic() + timeout
    while not check():
        if time.monotonic() > deadline:
            raise HackError(f"gave up after {timeout:g} s of waiting for {what}")
        time.sleep(interval)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def say(message: str) -> None:
    """Print a progress message to standard error."""
    print(message, file=sys.stderr, flush=True)


@contextmanager
def step(title: str) -> Iterator[None]:
    """Announce a step, print a heartbeat while it runs, and say how long it took."""
    started, finished = time.monotonic(), threading.Event()

    def heartbeat() -> None:
        while not finished.wait(HEARTBEAT_SECONDS):
            say(f"    still at it ({time.monotonic() - started:.0f} s)")

    say(f"==> {title}")
    threading.Thread(target=heartbeat, daemon=True).start()
    try:
        yield
    finally:
        finished.set()
    say(f"    done in {time.monotonic() - started:.1f} s")
