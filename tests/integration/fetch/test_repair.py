"""Downloads that are cut or incomplete, and caches in which an earlier release stored such a model."""

import os
import re

import pytest

from hack import models
from roundhouse.fetch import populate
from roundhouse.fetch.completeness import check_model
from tests.support.models.files import LFS_POINTER, WEIGHTS, gguf, read, safetensors, sha256, tarball, write

MODEL = gguf(1)
LARGE = WEIGHTS | {"model.safetensors": safetensors(1_000_000)}


@pytest.fixture
def url(web, served):
    """The address of a model on a server that gives no size, so that HTTP cannot show a cut."""
    web.settings.ranges = web.settings.lengths = False
    write(served, {"m.gguf": MODEL})
    return f"{web.url}/m.gguf"


@pytest.fixture
def fetch_unchecked(fetch, monkeypatch):
    """A function that fetches as releases did that stored whatever had arrived."""

    def fetch_unchecked(source, want="gguf"):
        with monkeypatch.context() as patch:
            patch.setattr(populate, "check_model", lambda *_: None)
            return fetch(source, want).resolve()

    return fetch_unchecked


def test_a_cut_that_http_cannot_show_is_downloaded_again(fetch, web, url):
    web.settings.faults = ["cut"]
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert web.transfers() == [0, 0]


@pytest.mark.parametrize(
    ("name", "want", "files"), [("m.gguf", "gguf", {"m.gguf": MODEL}), ("m.tar", "weights", LARGE)]
)
def test_a_download_that_stays_cut_fails_and_the_next_fetch_succeeds(
    fetch, web, served, url, name, want, files
):
    write(served, {"m.tar": tarball(LARGE, "")})
    web.settings.faults = ["cut"] * 2
    assert re.match("DownloadFailed: .*gives no size", fetch.failure(f"{web.url}/{name}", want))
    assert not fetch.into.exists()
    assert read(fetch(f"{web.url}/{name}", want)).items() >= files.items()


@pytest.mark.parametrize(
    ("name", "content", "want", "words"),
    [
        ("m.gguf", MODEL[:30], "gguf", "cut short"),
        ("m.tgz", tarball(WEIGHTS | {"model.safetensors": LFS_POINTER}), "weights", "Git LFS pointer"),
        (
            "m.tgz",
            tarball({"config.json": b"{}", "model-00001-of-00003.safetensors": safetensors()}),
            "weights",
            "1 of the 3 shards",
        ),
    ],
    ids=["cut", "pointer", "shards"],
)
@pytest.mark.parametrize("was_stored", [False, True])
def test_an_incomplete_source_is_refused_and_downloaded_once(
    fetch, fetch_unchecked, web, served, name, content, want, words, was_stored
):
    write(served, {name: content})
    if was_stored:
        fetch_unchecked(f"{web.url}/{name}", want)
        web.requests.clear()
    for _ in range(2):
        assert re.match(f"WrongFormat: .*{words}", fetch.failure(f"{web.url}/{name}", want))
    assert web.transfers() == [0]


def test_a_folder_on_a_volume_is_checked(fetch, served):
    write(served, WEIGHTS | {"model.safetensors": safetensors()[:-1]})
    assert re.match("WrongFormat: .*cut short", fetch.failure(f"file://{served}", "weights"))


def test_a_stored_cut_is_repaired_at_the_same_path(fetch, fetch_unchecked, web, url, capsys):
    web.settings.faults = ["cut"]
    folder = fetch_unchecked(url)
    with (folder / "m.gguf").open("rb") as held_by_a_pod:
        assert fetch(url).resolve() == folder
        assert held_by_a_pod.read() == MODEL[: web.settings.after]
    assert (folder / "m.gguf").read_bytes() == MODEL
    assert "is damaged in the cache, and is fetched again: m.gguf: it is cut short" in capsys.readouterr().err
    assert list(fetch.cache.rglob("*.partial")) == []
    fetch(url)
    assert web.transfers() == [0, 0]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 1000)], ids=["gone", "cut"])
def test_a_pinned_source_is_repaired_too(fetch, url, damage):
    source = f"{url}#sha256={sha256(MODEL)}"
    damage(fetch(source) / "m.gguf")
    assert (fetch(source) / "m.gguf").read_bytes() == MODEL


def test_a_stored_cut_is_not_served_while_the_source_is_away(fetch, fetch_unchecked, web, url):
    web.settings.faults = ["cut"]
    fetch_unchecked(url)
    web.settings.statuses = [503] * 4
    assert re.match("DownloadFailed: .*HTTP 503.*cache is damaged.*cut short", fetch.failure(url))


def test_pods_that_repair_together_download_once(fetch, fetch_unchecked, web, url, tmp_path):
    web.settings.faults = ["cut"]
    folder = fetch_unchecked(url)
    others = []

    def start_another_pod_during_the_download(headers):
        if not headers["Range"] and not others:
            others.append(fetch.start(url, into=tmp_path / "other"))
            others.append(any("waiting for another download" in line for line in others[0].stdout))
            others.append((folder / "m.gguf").exists())

    web.settings.responses["/m.gguf"] = start_another_pod_during_the_download
    fetch(url)
    other, has_waited, was_left_in_place = others
    other.communicate()
    assert (other.returncode, has_waited, was_left_in_place) == (0, True, True)
    assert (tmp_path / "other/m.gguf").read_bytes() == MODEL
    assert web.transfers() == [0, 0]


def test_real_models_and_adapters_pass_and_a_cut_of_a_real_gguf_does_not(fetch, web, served):
    for name in (models.FOLDER, models.EMBEDDER, models.ADAPTER):
        check_model(models.directory() / name, "weights")
    adapter = (models.directory() / models.ADAPTER_GGUF).read_bytes()
    with (models.directory() / models.GGUF).open("rb") as file:
        write(served, {"adapter.gguf": adapter, "cut.gguf": file.read(3 * 2**20)})
    assert (fetch(f"{web.url}/adapter.gguf") / "adapter.gguf").read_bytes() == adapter
    assert "a tensor ends after the file does" in fetch.failure(f"{web.url}/cut.gguf")
