"""`roundhouse crds` and `roundhouse images`."""

import json

from roundhouse.cli.options import Format, Output, Values


def crds() -> None:
    """Print the CustomResourceDefinitions."""
    from roundhouse.api.crd import definitions
    from roundhouse.api.documents import dump_documents

    print(dump_documents(definitions()), end="")


def images(values: Values = None, output: Output = Format.TEXT) -> None:
    """List the default engine images, for mirroring."""
    from roundhouse.api.config import ClusterConfig, read_config
    from roundhouse.workloads.pod.images import default_images

    rows = default_images(read_config(values) if values else ClusterConfig())
    if output is Format.JSON:
        print(json.dumps(rows, indent=2))
    else:
        print(*dict.fromkeys(row["image"] for row in rows), sep="\n")
