"""`roundhouse render`."""

import sys
from typing import TYPE_CHECKING, Annotated

import typer

from roundhouse.api.errors import InputError, SpecError
from roundhouse.api.names import SYSTEM_NAMESPACE, Object
from roundhouse.cli.options import Values, read_values

if TYPE_CHECKING:
    from roundhouse.api.config import ClusterConfig
    from roundhouse.api.manifests import EndpointManifest


def render(
    file: Annotated[
        str, typer.Argument(help="InferenceEndpoints, their ConfigMaps and pools; - is standard input.")
    ],
    values: Values = None,
    namespace: Annotated[
        str, typer.Option("--namespace", "-n", metavar="NS", help="For objects that name none.")
    ] = "default",
) -> None:
    """Print the objects that the operator would make. Needs no cluster."""
    from roundhouse.api.documents import dump_documents
    from roundhouse.api.manifests import read_manifests

    if file == values == "-":
        raise InputError("the file and --values cannot both be standard input")
    config = read_values(values)
    objects = []
    for manifest in read_manifests(file, namespace):
        try:
            objects += _render_endpoint(manifest, config, assume_host_access=not values)
        except SpecError as error:
            raise InputError(f"{manifest.place}: {error}") from None
    print(dump_documents(objects), end="")


def _render_endpoint(
    manifest: "EndpointManifest", config: "ClusterConfig", *, assume_host_access: bool
) -> list[Object]:
    """Return the Kubernetes objects that the operator would create for a new endpoint, and print warnings.

    The chart's values say which namespaces may use a node's own files or privileges. `assume_host_access` is
    for when no values were given: an endpoint that needs such access then gets a note, and not an error.
    """
    from roundhouse.cli.offline import revision_from_manifest
    from roundhouse.workloads.host_access import check_host_access
    from roundhouse.workloads.render import render_children

    endpoint = manifest.endpoint
    revision = revision_from_manifest(manifest, config)
    try:
        check_host_access(revision, endpoint.metadata.namespace, config)
    except SpecError as error:
        if not assume_host_access:
            raise
        print(f"note: {manifest.place}: host access is assumed: {error}", file=sys.stderr)
    for warning in revision.warnings:
        print(f"warning: {manifest.place}: {warning}", file=sys.stderr)
    return render_children(endpoint, revision, config, SYSTEM_NAMESPACE)
