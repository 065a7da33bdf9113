"""Kills and freezes processes by their ids. `prefix` is the command prefix that leads to their machine."""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hack.process import HackError, run

# A probe's process may have ended since it was listed, so it is enough that one process gets the signal.
_SEND = 'status=1; for pid; do kill -s "$0" "$pid" 2>/dev/null && status=0; done; exit $status'
# A process has ended when all its threads are gone or are zombies, which a pod's sandbox may never reap.
_KILL = f"""
({_SEND}) || exit
for pid; do
    while grep -qs '^State:.[^ZX]' "/proc/$pid"/task/*/status; do sleep 0.02; done
done
"""
# The shell thaws the processes when its input ends, which happens even if the soak itself is killed.
_FREEZE = f"""
trap '' HUP INT PIPE TERM
({_SEND}) || exit
echo frozen
read -r _
kill -s CONT "$@" 2>/dev/null
"""


def terminate(prefix: Sequence[str], pids: Sequence[int]) -> None:
    run(*prefix, "sh", "-c", _SEND, "TERM", *map(str, pids))


def kill(prefix: Sequence[str], pids: Sequence[int]) -> None:
    """Send SIGKILL, and wait until the processes have ended. Until then, their ports accept connections."""
    run(*prefix, "timeout", "30", "sh", "-c", _KILL, "KILL", *map(str, pids))


@contextmanager
def frozen(prefix: Sequence[str], pids: Sequence[int]) -> Iterator[None]:
    """Stop the processes until the block is left, or until this process ends in any other way."""
    command = [*prefix, "sh", "-c", _FREEZE, "STOP", *map(str, pids)]
    pipe = subprocess.PIPE
    # In a session of its own, the command does not get the terminal's Ctrl-C.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, start_new_session=True) as shell:
        assert shell.stdout
        if shell.stdout.readline() != "frozen\n":
            raise HackError(f"cannot freeze the processes {list(pids)}")
        yield
