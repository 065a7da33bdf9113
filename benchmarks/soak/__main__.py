"""The command behind `make soak`."""

import signal
import sys
from typing import Annotated

import typer

from benchmarks.soak.judge.verdict import judge, report
from benchmarks.soak.records import Run
from benchmarks.soak.run import run_soak
from benchmarks.soak.sizes import FULL, SMALL, Size
from hack import cluster, install, pretend_devices
from hack.process import HackError


def main(small: Annotated[bool, typer.Option("--small", help="Run the short soak of CI.")] = False) -> None:
    """Send load while processes are killed and frozen, and exit 1 if any check fails."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM then cleans up as Ctrl-C does.
    size = SMALL if small else FULL
    try:
        checks = judge(_install_and_run(size), size)
    except HackError as failure:
        sys.exit(f"error: {failure}")
    print(report(checks))
    sys.exit(any(check.problems for check in checks))


def _install_and_run(size: Size) -> Run:
    """Install Roundhouse and run the soak. A cluster that this function started is taken down afterwards."""
    started = cluster.ensure_up()
    try:
        install.install()
        pretend_devices.install()
        return run_soak(size)
    finally:
        if started:
            cluster.down()


if __name__ == "__main__":
    typer.run(main)
