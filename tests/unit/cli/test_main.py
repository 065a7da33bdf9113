"""The command's help."""

import re
import subprocess
import sys

import pytest

from tests.support.cli import run_in_process


@pytest.mark.parametrize("command", [(), ("gateway",), ("keys",), ("keys", "create")], ids=" ".join)
def test_help_cuts_nothing_short_on_80_columns(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    done = run_in_process(*command, "--help")
    assert "Show this message" in done.stdout
    assert not re.findall(r".*(?:…|\w\.\.\.$)", done.stdout.partition("\n")[2], re.MULTILINE)


def test_help_loads_nothing_that_only_a_subcommand_needs():
    command = [sys.executable, "-X", "importtime", "-m", "roundhouse", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"aiohttp", "asyncio", "httpx", "jinja2", "kopf", "kubernetes", "pydantic", "yaml"}
