"""The `roundhouse` command. Each subcommand imports what it needs when it runs, so `--help` is quick."""

import sys
from typing import Annotated

import typer

from roundhouse import __version__
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.cli.commands.bench.command import bench
from roundhouse.cli.commands.chat.command import chat
from roundhouse.cli.commands.doctor.command import doctor
from roundhouse.cli.commands.explain import explain
from roundhouse.cli.commands.fetch import fetch
from roundhouse.cli.commands.gateway import gateway
from roundhouse.cli.commands.import_ import import_
from roundhouse.cli.commands.keys import command as keys
from roundhouse.cli.commands.listings import crds, images
from roundhouse.cli.commands.load.command import load, unload
from roundhouse.cli.commands.logs.command import logs
from roundhouse.cli.commands.operator import operator
from roundhouse.cli.commands.plan.command import plan
from roundhouse.cli.commands.ps import ps
from roundhouse.cli.commands.render.command import render
from roundhouse.cli.commands.run.command import run
from roundhouse.cli.output import printable

# Plain help: rich's table cuts long flags short on a terminal of 80 columns.
app = typer.Typer(
    no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None
)
for daily in (run, chat, logs, bench, doctor):
    app.command()(daily)
for command in (ps, load, unload, render, explain, plan, images, crds, operator, gateway, fetch):
    app.command()(command)
app.command("import")(import_)
app.add_typer(keys.app, name="keys")


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"roundhouse {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve language models on Kubernetes behind one OpenAI-compatible gateway."""


def main() -> None:
    try:
        app()
    except RoundhouseError as error:
        print(*map(printable, f"error: {error}".split("\n")), sep="\n", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
