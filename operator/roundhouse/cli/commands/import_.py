"""`roundhouse import`."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from roundhouse.api.errors import InputError, SpecError
from roundhouse.cli.options import engine_named

if TYPE_CHECKING:
    from roundhouse.api.endpoint import Endpoint
    from roundhouse.importers.workload import Note


def import_(
    file: Annotated[
        str,
        typer.Argument(
            help="A Deployment, StatefulSet, compose file, docker run line, .env file or SageMaker "
            "environment; - is standard input."
        ),
    ],
    engine: Annotated[str, typer.Option("--engine", metavar="ENGINE", help="What is to run it.")] = "tgi",
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="A shell variable that the file uses. Repeatable."),
    ] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The endpoint's name.")] = None,
    service: Annotated[
        bool, typer.Option("--service", help="Also print a Service that points the old name at the gateway.")
    ] = False,
) -> None:
    """Print the InferenceEndpoint for a TGI deployment. Notes go to standard error. Needs no cluster."""
    from roundhouse.api.documents import display_name, dump_documents, read_text
    from roundhouse.importers.endpoint import Choices, import_servers
    from roundhouse.importers.expansion import Scope
    from roundhouse.importers.formats import read_servers

    engine = engine_named(engine)
    scope = Scope(_given(assignments or []))
    folder = Path(file).parent
    servers = read_servers(read_text(file), display_name(file), scope, lambda path: _read_in(folder, path))
    try:
        results = import_servers(servers, scope, Choices(engine, name, service))
    except InputError as error:
        raise InputError(f"{display_name(file)}: {error}") from None
    text = dump_documents(each for result in results for each in result.objects)
    typer.echo(text.encode(), nl=False)  # YAML is UTF-8, whatever the terminal's encoding
    for result in results:
        notes = [*result.notes, *_on_engine(result.endpoint)]
        for note in sorted(notes, key=lambda note: note.is_warning):
            level = "warning" if note.is_warning else "note"
            print(f"{level}: {result.endpoint.metadata.name}: {note.text}", file=sys.stderr)


def _given(assignments: list[str]) -> dict[str, str]:
    given = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals or not name.replace("_", "a").isalnum():
            raise InputError("--set takes NAME=VALUE")
        given[name] = value
    return given


def _read_in(folder: Path, path: str) -> str | None:
    """Keeps to the folder, so that someone else's file cannot make this print an arbitrary one of yours."""
    from roundhouse.api.documents import read_text

    try:
        file = (folder / path).resolve()
        if not file.is_relative_to(folder.resolve()) or not file.is_file():
            return None
    except (OSError, RuntimeError, ValueError):
        return None
    return read_text(file).replace("\r\n", "\n").replace("\0", "")


def _on_engine(endpoint: "Endpoint") -> Iterator["Note"]:
    """What the operator will make of each setting that does not simply carry over."""
    from roundhouse.api.config import ClusterConfig
    from roundhouse.engines.registry import ENGINES
    from roundhouse.importers.workload import Note
    from roundhouse.settings.environment import config_map_names, resolve
    from roundhouse.workloads.launch.report import SettingsError
    from roundhouse.workloads.revisions import build_revision

    title = ENGINES[endpoint.spec.engine].title
    if names := config_map_names(endpoint.spec):
        yield Note(
            f"ConfigMap {', '.join(sorted(names))} is not in the file, so it stays a reference and the "
            f"settings are not checked against {title}; add it to the file, or run `roundhouse explain` "
            "once the endpoint is applied",
            is_warning=True,
        )
        return
    refusal, warnings = "", []
    try:
        revision = build_revision(endpoint, resolve(endpoint.spec, {}), ClusterConfig())
        settings, warnings = revision.settings, revision.warnings
    except SpecError as error:
        settings, refusal = error.report if isinstance(error, SettingsError) else [], str(error)
    said = set()
    for setting in settings:
        text = f"{setting.name}: {setting.note}"
        said.add(text)
        if setting.note and text in refusal:
            continue
        if setting.outcome not in ("translated", "passed"):
            yield Note(f"{setting.name} is {setting.outcome} on {title}: {setting.note}")
        elif setting.result not in ("", setting.value, f"{setting.name}={setting.value}"):
            yield Note(f"{setting.name} becomes {setting.result}{setting.note and '; '}{setting.note}")
        elif setting.note:
            yield Note(text)
    yield from (Note(warning) for warning in warnings if warning not in said)
    if refusal:
        yield Note(f"WILL NOT START on {title} until you change this: {refusal}", is_warning=True)
