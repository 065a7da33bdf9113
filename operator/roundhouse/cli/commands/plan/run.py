"""Reads a model's metadata and the machines, works out whether the model fits, and prints the result."""

import asyncio
import json
import re
import sys
from dataclasses import dataclass, replace

import typer
from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import describe_validation_error, dump_documents
from roundhouse.api.endpoint import Endpoint, Options
from roundhouse.api.errors import InputError, RoundhouseError, SpecError
from roundhouse.api.names import Object
from roundhouse.api.sources import OnHost, Remote, Source, parse_source
from roundhouse.cli.commands.plan.text import format_report
from roundhouse.cli.options import Format, parse_engine
from roundhouse.engines.formats import ModelFormat
from roundhouse.engines.registry import default_engine
from roundhouse.settings.environment import resolve_variables
from roundhouse.sizing.endpoint import build_endpoint
from roundhouse.sizing.machines import Machine, machines_in_cluster, parse_machines
from roundhouse.sizing.precision import GGUF_ENGINES
from roundhouse.sizing.readers.metadata import FoundModel, read_model
from roundhouse.sizing.report import build_report
from roundhouse.sizing.search import MemoryPlan, PlanInputs, plan
from roundhouse.workloads.revisions import build_revision


@dataclass(frozen=True, kw_only=True)
class PlanFlags:
    """The argument and the flags of `roundhouse plan`."""

    model: str
    engine: str | None
    options: Object
    """The flags that stand for fields of the spec's `options`, by the fields' names."""
    devices: list[str]
    use_cluster: bool
    context: str | None
    print_endpoint: bool
    endpoint_name: str | None
    source: str | None


def print_plan(flags: PlanFlags, output: Format) -> None:
    """Work out whether the model fits the devices, and print the report.

    With --endpoint and text output, an InferenceEndpoint goes to standard output, and the report goes to
    standard error.
    """
    engine = None if flags.engine is None else parse_engine(flags.engine)
    options = _parse_options(flags.options)
    _check_combination(flags)
    machines, notes = _find_machines(flags)
    wants_gguf = engine in GGUF_ENGINES if engine else None
    metadata = read_model(flags.model, wants_gguf, options.quantization)
    if metadata.has_requested_quantization:
        # --quantization chose the file, so the weights are quantized already.
        options = options.model_copy(update={"quantization": None})
    engine = engine or default_engine(
        ModelFormat.GGUF if metadata.model.is_gguf else ModelFormat.TRANSFORMERS
    )
    result = plan(PlanInputs(metadata.model, engine, options, tuple(machines), flags.use_cluster))
    report: Object = {"model": metadata.display_name} | build_report(result)
    report["notes"] += notes
    if flags.print_endpoint:
        try:
            report["endpoint"] = _build_endpoint(flags, metadata, result, report["notes"])
        except RoundhouseError:
            print(format_report(report), file=sys.stderr)
            raise
    if output is Format.JSON:
        print(json.dumps(report, indent=2))
    elif flags.print_endpoint:
        print(format_report(report), file=sys.stderr)
        typer.echo(dump_documents([report["endpoint"]]).encode(), nl=False)
    else:
        print(format_report(report))


def _parse_options(values: Object) -> Options:
    """Validate the flags as the spec's `options`. An error names the flag, not the field."""
    try:
        return Options.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        flag = re.sub("([A-Z])", r"-\1", str(problem["loc"][0])).lower()
        raise InputError(f"--{flag}: {problem['msg']}") from None


def _check_combination(flags: PlanFlags) -> None:
    """Refuse flags that contradict each other, or that need a flag which is missing."""
    if flags.devices and flags.use_cluster:
        raise InputError("give --devices, or else --cluster or --context")
    if flags.print_endpoint and not (flags.devices or flags.use_cluster):
        raise InputError("--endpoint needs --devices or --cluster")
    if (flags.endpoint_name or flags.source) and not flags.print_endpoint:
        raise InputError("--name and --source are for --endpoint")


def _find_machines(flags: PlanFlags) -> tuple[list[Machine], list[str]]:
    """Return the machines of --devices or of the cluster, and notes for the report about the nodes."""
    if not flags.use_cluster:
        return parse_machines(flags.devices), []
    if flags.context and re.fullmatch(r"[0-9]+[kK]?", flags.context):
        print("note: --context names a kubeconfig context; tokens go in --max-model-len", file=sys.stderr)
    machines, notes = machines_in_cluster(asyncio.run(_list_cluster_nodes(flags.context)))
    if not machines:
        raise RoundhouseError("\n".join(["no node can be planned for; give --devices instead", *notes[:10]]))
    return machines, notes


async def _list_cluster_nodes(context: str | None) -> list[Object]:
    """List the nodes of the cluster in this kubeconfig context, or in the current context if it is None."""
    # Imported late, so that --devices does not wait for the Kubernetes client to load.
    from roundhouse.cli.client.kube import connect_to_cluster, list_nodes

    async with connect_to_cluster(context) as client:
        return await list_nodes(
            client, if_forbidden=RoundhouseError("you may not list nodes; give --devices instead")
        )


def _build_endpoint(flags: PlanFlags, metadata: FoundModel, result: MemoryPlan, notes: list[str]) -> Object:
    """Return the InferenceEndpoint that runs the plan, and append any warnings about it to `notes`."""
    scenario = result.scenario
    placement = result.placement
    if not (scenario and placement):
        raise RoundhouseError("no endpoint is printed, as its memory is not known")
    if not placement.runs:
        raise RoundhouseError("no endpoint is printed, as the model does not fit")
    source = _endpoint_source(flags, metadata, scenario.weights.is_conversion, notes)
    document = build_endpoint(result.inputs, scenario, placement, source, flags.endpoint_name)
    try:
        endpoint = Endpoint.model_validate(document)
        notes += build_revision(endpoint, resolve_variables(endpoint.spec, {}), ClusterConfig()).warnings
    except ValidationError as error:
        raise InputError(f"the endpoint: {describe_validation_error(error)}") from None
    except SpecError as error:
        raise InputError(f"the endpoint would not start: {error}") from None
    return document


def _endpoint_source(flags: PlanFlags, metadata: FoundModel, is_conversion: bool, notes: list[str]) -> Source:
    """Return where the endpoint gets its weights: from --source, or else from where the metadata was read.

    `is_conversion` means that the plan is for other weights than MODEL's, such as a quantized copy, so
    --source is required. Any step that is left for the user to take is appended to `notes`.
    """
    try:
        source = parse_source(flags.source) if flags.source else metadata.source
    except ValueError as error:
        raise InputError(f"--source: {error}") from None
    if source is None or (is_conversion and not flags.source):
        raise InputError("--endpoint needs --source here: where the cluster finds the weights of this plan")
    if isinstance(source, Remote) and "?" in source.url:
        notes.append("The address's query is left out, as it may be a secret; add it to spec.model yourself.")
        return replace(source, url=source.url.partition("?")[0])
    if isinstance(source, OnHost) and not flags.source:
        notes.append(
            "host:// needs this path on the node, and the chart's hostAccess; --source names another."
        )
    return source
