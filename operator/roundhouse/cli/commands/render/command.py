"""`roundhouse render`."""

import sys
from typing import Annotated

import typer

from roundhouse.api.errors import InputError, SpecError
from roundhouse.api.names import SYSTEM_NAMESPACE
from roundhouse.cli.options import Values


def render(
    file: Annotated[
        str, typer.Argument(help="InferenceEndpoints and their ConfigMaps; - is standard input.")
    ],
    values: Values = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NS", help="For objects that name none.")
    ] = "default",
) -> None:
    """Print the objects that the operator would make. Needs no cluster."""
    from roundhouse.api.config import ClusterConfig, read_config
    from roundhouse.api.documents import dump_documents
    from roundhouse.api.manifests import read_manifests
    from roundhouse.cli.commands.render.offline import revision_of
    from roundhouse.workloads.children import children
    from roundhouse.workloads.host_access import check_revision
    from roundhouse.workloads.multinode.objects import first_start

    if file == values == "-":
        raise InputError("the file and --values cannot both be standard input")
    config = read_config(values) if values else ClusterConfig()
    objects = []
    for manifest in read_manifests(file, namespace):
        endpoint = manifest.endpoint
        try:
            revision = revision_of(manifest, config)
        except SpecError as error:
            raise InputError(f"{manifest.place}: {error}") from None
        try:
            check_revision(revision, endpoint.metadata.namespace, config)
        except SpecError as error:
            if values:
                raise InputError(f"{manifest.place}: {error}") from None
            print(f"note: {manifest.place}: host access is assumed: {error}", file=sys.stderr)
        for warning in revision.warnings:
            print(f"warning: {manifest.place}: {warning}", file=sys.stderr)
        objects += (first_start if revision.workers else children)(
            endpoint, revision, config, SYSTEM_NAMESPACE
        )
    print(dump_documents(objects), end="")
