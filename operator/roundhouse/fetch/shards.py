"""Decides, from file names and indexes, whether a folder holds all shards of a model's weights.

Published models are not tidy. Some number their shards from 0, some have fewer than their names count, and
some keep the index or a few shards of an earlier upload. All of these load, so they must pass.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Set
from dataclasses import dataclass

from roundhouse.fetch.errors import wrong_format

# A shard is named like model-00001-of-00003.safetensors.
_SHARD = re.compile(r"(?P<stem>.*)-[0-9]+-of-(?P<count>[0-9]{1,9})(?P<suffix>\.[a-z]+)", re.I)
INDEX_SUFFIX = ".index.json"


@dataclass(frozen=True)
class _Series:
    """The shards of one set of weights that are present."""

    unsharded_name: str
    """The name that the weights would have as one file, such as model.safetensors."""
    count: int
    """How many shards their names say that there are."""
    names: Set[str]

    @property
    def is_complete(self) -> bool:
        return len(self.names) >= self.count


def is_stale_index(index_name: str, indexed: Set[str], weights: Set[str]) -> bool:
    """Return whether an index describes other weights than those in its folder.

    `indexed` are the files that the index names, and `weights` are the names of the folder's weight files.
    """
    if indexed.isdisjoint(weights):
        return True
    return any(
        series.unsharded_name + INDEX_SUFFIX == index_name
        and series.is_complete
        and indexed.isdisjoint(series.names)
        for series in _find_series(weights)
    )


def check_numbering(names: Collection[str]) -> None:
    """Raise a FetchError if the file `names` of one folder include fewer shards than those names count."""
    all_series = _find_series(names)
    whole = {*names, *(series.unsharded_name for series in all_series if series.is_complete)}
    for series in all_series:
        if series.unsharded_name not in whole:
            raise wrong_format(
                f"it has {len(series.names)} of the {series.count} shards of {series.unsharded_name}; "
                "put all the shards in one folder"
            )


def _find_series(names: Collection[str]) -> list[_Series]:
    """Group the `names` that are numbered as shards by the weights that they belong to."""
    groups: dict[tuple[str, int], set[str]] = defaultdict(set)
    for name in sorted(names):
        if shard := _SHARD.fullmatch(name):
            groups[shard["stem"] + shard["suffix"], int(shard["count"])].add(name)
    return [_Series(unsharded_name, count, shards) for (unsharded_name, count), shards in groups.items()]
