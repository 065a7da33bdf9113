"""The link by which an engine reaches its compiled code in the cache."""

import json
import os
from types import SimpleNamespace

import pytest

from roundhouse.api.downloads import COMPILE_CACHE_VARIABLE
from roundhouse.api.quantities import GIB
from roundhouse.fetch import compile_cache
from tests.support.models.files import gguf, write


@pytest.mark.parametrize(
    ("total", "free", "can_write", "is_linked"),
    [(GIB, GIB, True, True), (GIB, GIB - 1, True, False), (GIB, GIB, False, False), (0, 0, True, True)],
    ids=["room", "full", "unwritable", "unknown size"],
)
def test_the_link_is_made_only_if_the_cache_can_take_compiled_code(
    fetch, web, served, tmp_path, monkeypatch, total, free, can_write, is_linked
):
    write(served, {"m.gguf": gguf(1)})
    folder, link = tmp_path / "compiled", fetch.into.with_name("compile-cache")
    if not can_write:
        folder.touch()  # unlike a lack of permission, a file in the way stops root too
    usage = SimpleNamespace(total=total, free=free)
    monkeypatch.setattr(compile_cache, "shutil", SimpleNamespace(disk_usage=lambda _: usage))
    os.environ[COMPILE_CACHE_VARIABLE] = json.dumps({"folder": str(folder), "link": str(link)})
    assert (fetch(f"{web.url}/m.gguf") / "m.gguf").exists()
    assert (link.resolve() == folder.resolve()) is is_linked
