"""`roundhouse images`."""

import json

from roundhouse.cli.options import Format, Output, Values, read_values


def images(values: Values = None, output: Output = Format.TEXT) -> None:
    """List the default engine images, for mirroring."""
    from roundhouse.workloads.pod.images import default_images

    rows = default_images(read_values(values))
    if output is Format.JSON:
        print(json.dumps(rows, indent=2))
    else:
        distinct_images = dict.fromkeys(row["image"] for row in rows)
        print(*distinct_images, sep="\n")
