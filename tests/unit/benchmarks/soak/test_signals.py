import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.soak.signals import frozen, kill
from hack.paths import ROOT
from hack.process import HackError, wait_until

FREEZE_AND_WAIT = """
import sys
from benchmarks.soak.signals import frozen
with frozen([], [int(sys.argv[1])]):
    input()
"""


@pytest.fixture
def sleeper():
    with subprocess.Popen(["sleep", "60"]) as process:
        yield process
        process.kill()


def wait_for_state(process, state):
    status = Path(f"/proc/{process.pid}/status")
    wait_until(lambda: f"({state})" in status.read_text(), f"the process to be {state}", 10, interval=0.01)


def test_an_interruption_thaws_the_process(sleeper):
    def interrupt():
        with frozen([], [sleeper.pid]):
            wait_for_state(sleeper, "stopped")
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        interrupt()
    wait_for_state(sleeper, "sleeping")


def test_the_process_is_thawed_when_the_soak_is_killed(sleeper):
    command = [sys.executable, "-c", FREEZE_AND_WAIT, str(sleeper.pid)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT) as soak:
        wait_for_state(sleeper, "stopped")
        soak.kill()
    wait_for_state(sleeper, "sleeping")


def test_a_freeze_that_misses_is_an_error(sleeper):
    sleeper.kill()
    sleeper.wait()
    with pytest.raises(HackError, match="cannot freeze"), frozen([], [sleeper.pid]):
        pass


def test_a_kill_returns_once_the_process_has_ended_although_nobody_has_reaped_it(sleeper):
    kill([], [sleeper.pid])
    assert "(zombie)" in Path(f"/proc/{sleeper.pid}/status").read_text()
