"""Gives the engine a folder in the cache for its compiled code, unless writing there would fail."""

import shutil
import tempfile
from pathlib import Path

from roundhouse.api.quantities import GIB
from roundhouse.fetch.cache import replace_link

_MIN_FREE_BYTES = GIB


def link_compile_cache(folder: Path, link: Path) -> None:
    """Make `link` lead to `folder` in the cache, if that folder is writable and has room.

    An engine that cannot write its compiled code does not start. Without the link it writes into the pod.
    """
    try:
        folder.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        usage = shutil.disk_usage(folder)
        if usage.free >= _MIN_FREE_BYTES or not usage.total:  # some network volumes report no size
            replace_link(link, folder)
            return
        problem = "the cache has less than 1Gi free"
    except OSError as error:
        problem = f"{folder} cannot be written: {error.strerror}"
    print(f"compiled code is kept only until the pod ends, because {problem}", flush=True)
