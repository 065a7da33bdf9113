"""What `roundhouse plan` does: read the metadata and the machines, plan, and print."""

import asyncio
import json
import re
import sys
from dataclasses import dataclass, replace

import typer
from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import describe, dump_documents
from roundhouse.api.endpoint import Endpoint, Options
from roundhouse.api.errors import InputError, RoundhouseError, SpecError
from roundhouse.api.names import Object
from roundhouse.api.sources import OnHost, Remote, Source, parse_source
from roundhouse.cli.commands.plan.text import text_of
from roundhouse.cli.options import Format, engine_named
from roundhouse.settings.environment import resolve
from roundhouse.sizing.endpoint import endpoint_of
from roundhouse.sizing.machines import Machine, machines_of, parse_machines
from roundhouse.sizing.precision import GGUF_ENGINES
from roundhouse.sizing.readers.metadata import Found, read_model
from roundhouse.sizing.report import report_of
from roundhouse.sizing.search import Plan, Question, plan
from roundhouse.workloads.revisions import build_revision


@dataclass(frozen=True)
class Request:
    model: str
    engine: str | None
    options: Object
    devices: list[str]
    in_cluster: bool
    context: str | None
    wants_endpoint: bool
    name: str | None
    source: str | None


def run(request: Request, output: Format) -> None:
    engine = None if request.engine is None else engine_named(request.engine)
    options = _options(request.options)
    machines, notes = _machines(request)
    found = read_model(request.model, engine in GGUF_ENGINES if engine else None, options.quantization)
    if found.is_picked:
        options = options.model_copy(update={"quantization": None})
    engine = engine or ("llamacpp" if found.model.is_gguf else "vllm")
    made = plan(Question(found.model, engine, options, tuple(machines), request.in_cluster))
    report: Object = {"model": found.shown} | report_of(made)
    report["notes"] += notes
    if request.wants_endpoint:
        try:
            report["endpoint"] = _endpoint(request, found, made, report["notes"])
        except RoundhouseError:
            print(text_of(report), file=sys.stderr)
            raise
    if output is Format.JSON:
        print(json.dumps(report, indent=2))
    elif request.wants_endpoint:
        print(text_of(report), file=sys.stderr)
        typer.echo(dump_documents([report["endpoint"]]).encode(), nl=False)
    else:
        print(text_of(report))


def _options(values: Object) -> Options:
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = re.sub("([A-Z])", r"-\1", str(problem["loc"][0])).lower()
        raise InputError(f"--{flag}: {problem['msg']}") from None


def _machines(request: Request) -> tuple[list[Machine], list[str]]:
    if request.devices and request.in_cluster:
        raise InputError("give --devices, or else --cluster or --context")
    if request.wants_endpoint and not (request.devices or request.in_cluster):
        raise InputError("--endpoint needs --devices or --cluster")
    if (request.name or request.source) and not request.wants_endpoint:
        raise InputError("--name and --source are for --endpoint")
    if not request.in_cluster:
        return parse_machines(request.devices), []
    if request.context and re.fullmatch(r"[0-9]+[kK]?", request.context):
        print("note: --context names a kubeconfig context; tokens go in --max-model-len", file=sys.stderr)
    machines, notes = machines_of(asyncio.run(_nodes(request.context)))
    if not machines:
        raise RoundhouseError("\n".join(["no node can be planned for; give --devices instead", *notes[:10]]))
    return machines, notes


async def _nodes(context: str | None) -> list[Object]:
    from roundhouse.cli.client.kube import list_nodes, logged_in

    async with logged_in(context) as client:
        return await list_nodes(client, RoundhouseError("you may not list nodes; give --devices instead"))


def _endpoint(request: Request, found: Found, made: Plan, notes: list[str]) -> Object:
    job, placement = made.job, made.placement
    if not (job and placement):
        raise RoundhouseError("no endpoint is printed, as its memory is not known")
    if not placement.runs:
        raise RoundhouseError("no endpoint is printed, as the model does not fit")
    source = _source(request, found, job.weights.is_another_model, notes)
    document = endpoint_of(made.question, job, placement, source, request.name)
    try:
        endpoint = Endpoint.model_validate(document)
        notes += build_revision(endpoint, resolve(endpoint.spec, {}), ClusterConfig()).warnings
    except ValidationError as error:
        raise InputError(f"the endpoint: {describe(error)}") from None
    except SpecError as error:
        raise InputError(f"the endpoint would not start: {error}") from None
    return document


def _source(request: Request, found: Found, is_another_model: bool, notes: list[str]) -> Source:
    try:
        source = parse_source(request.source) if request.source else found.source
    except ValueError as error:
        raise InputError(f"--source: {error}") from None
    if source is None or (is_another_model and not request.source):
        raise InputError("--endpoint needs --source here: where the cluster finds the weights of this plan")
    if isinstance(source, Remote) and "?" in source.url:
        notes.append("The address's query is left out, as it may be a secret; add it to spec.model yourself.")
        return replace(source, url=source.url.partition("?")[0])
    if isinstance(source, OnHost) and not request.source:
        notes.append(
            "host:// needs this path on the node, and the chart's hostAccess; --source names another."
        )
    return source
