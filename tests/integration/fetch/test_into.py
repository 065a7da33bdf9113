"""`--into` a folder of the user's."""

import subprocess
import sys
import tarfile

import pytest

from roundhouse.fetch import command, folders
from roundhouse.fetch.errors import FetchError, RequestError
from tests.support.models.files import WEIGHTS, gguf, read, tarball, under, write
from tests.support.specs.rendering import roundhouse


def pack(tmp_path, *names):
    for name in names:
        path = tmp_path / "packed" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(WEIGHTS.get(name, b"theirs"))
    with tarfile.open(tmp_path / "model.tar", "w") as tar:
        tar.add(tmp_path / "packed", ".")


def test_a_failed_try_does_not_allow_overwriting(tmp_path):
    arguments = ("fetch", f"file://{tmp_path}/model.tar", "--into", tmp_path / "into")
    (tmp_path / "model.tar").write_text("damaged")
    assert roundhouse(*arguments).returncode == 1
    (tmp_path / "into" / "config.json").write_text("mine")

    pack(tmp_path, "config.json", "model.safetensors")
    assert roundhouse(*arguments).returncode == 2
    assert (tmp_path / "into" / "config.json").read_text() == "mine"


def test_junk_does_not_become_a_triton_model(tmp_path):
    pack(tmp_path, "a/config.pbtxt", "b/config.pbtxt", "__MACOSX/a/._config.pbtxt", ".git/HEAD")
    done = roundhouse("fetch", f"file://{tmp_path}/model.tar", "--want=files", "--into", tmp_path / "into")
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in (tmp_path / "into").iterdir()) == ["a", "b"]


def test_a_second_fetch_waits_until_the_folder_is_whole_and_is_then_refused(fetch, web, served, monkeypatch):
    write(served, {"m.tgz": tarball(WEIGHTS)})
    url = f"{web.url}/m.tgz"
    link_or_copy = folders.link_or_copy
    others = []

    def start_another_fetch_while_copying(source, target):
        link_or_copy(source, target)
        if not others:
            arguments = [sys.executable, "-m", "roundhouse", "fetch", url, "--into", fetch.into]
            others.append(subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True))
            assert others[0].stderr.readline().startswith("waiting for another download")

    monkeypatch.setattr(folders, "link_or_copy", start_another_fetch_while_copying)
    command.fetch_one(url, fetch.into, None, None)
    _, log = others[0].communicate()
    assert (others[0].returncode, "already holds something" in log) == (2, True)
    assert read(fetch.into) == WEIGHTS


def test_a_fetch_that_was_stopped_while_copying_is_finished_by_the_next(fetch, web, served, monkeypatch):
    write(served, {"m.tgz": tarball(WEIGHTS)})
    link_or_copy = folders.link_or_copy

    def copy_and_stop(source, target):
        link_or_copy(source, target)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(folders, "link_or_copy", copy_and_stop)
        with pytest.raises(KeyboardInterrupt):
            command.fetch_one(f"{web.url}/m.tgz", fetch.into, None, None)
    (fetch.into / ".roundhouse-lock").touch()  # as a kill leaves it
    command.fetch_one(f"{web.url}/m.tgz", fetch.into, None, None)
    assert read(fetch.into) == WEIGHTS
    assert web.transfers() == [0]


def test_a_folder_of_other_files_is_refused_without_a_write(fetch, web):
    modified = write(fetch.into, {"mine": b""}).stat().st_mtime_ns
    with pytest.raises(RequestError, match="already holds something"):
        command.fetch_one(f"{web.url}/m.tgz", fetch.into, None, None)
    assert fetch.into.stat().st_mtime_ns == modified


def test_a_cut_model_never_reaches_the_folder(fetch, web, served):
    write(served, {"m.gguf": gguf()})
    web.settings.ranges = web.settings.lengths = False
    web.settings.faults = ["cut"] * 2
    with pytest.raises(FetchError, match="cut short"):
        command.fetch_one(f"{web.url}/m.gguf", fetch.into, None, None)
    assert [path.name for path in fetch.into.iterdir()] == [".roundhouse-partial"]
    command.fetch_one(f"{web.url}/m.gguf", fetch.into, None, None)
    assert (fetch.into / "m.gguf").read_bytes() == gguf()


def test_a_link_to_a_folder_is_kept(fetch, served):
    repository = {"a/config.pbtxt": b"", "a/1/model.onnx": b"graph", "b/1": (tarfile.SYMTYPE, "../a/1")}
    write(served, {"m.tgz": tarball(under("repo", repository | {"b/config.pbtxt": b""}))})
    command.fetch_one(f"file://{served}/m.tgz", fetch.into, "files", None)
    moved = fetch.into.rename(served / "moved")
    assert (moved / "b/1/model.onnx").read_bytes() == b"graph"


def test_a_linked_folder_outside_the_models_own_is_copied_even_in_a_loop(fetch, served):
    links = {
        "model/extra": (tarfile.SYMTYPE, "../shared"),
        "model/top": (tarfile.SYMTYPE, ".."),
        "shared/back": (tarfile.SYMTYPE, "../model"),
    }
    write(served, {"m.tgz": tarball(under("model", WEIGHTS) | {"shared/notes.txt": b"notes"} | links)})
    command.fetch_one(f"file://{served}/m.tgz", fetch.into, None, None)
    for path in ("extra", "extra/back/extra", "top/shared", "top/model/top/shared"):
        assert (fetch.into / path / "notes.txt").read_bytes() == b"notes"
