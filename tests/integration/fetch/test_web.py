import gzip
import os
import re
import shutil
import stat
import subprocess
import sys
from collections import namedtuple

import pytest

from hack.process import free_port, wait_until
from roundhouse.api.downloads import FIRST_GGUF, REQUEST_VARIABLE, parse_failure
from roundhouse.fetch import http, progress
from tests.support.models.files import WEIGHTS, gguf, read, sha256, tarball, under, write

MODEL, OTHER = gguf(1), gguf(2)


@pytest.fixture
def url(web, served):
    write(served, {"m.gguf": MODEL})
    return f"{web.url}/m.gguf"


def kill_midway(fetch, web, source):
    web.settings.faults = ["stall"]
    with fetch.start(source) as process:
        wait_until(lambda: fetch.cached_bytes() > web.settings.after // 2, "the first bytes", 60, 0.02)
        process.kill()
    assert not fetch.into.exists()


def roundhouse(*arguments, **env):
    command = [sys.executable, "-m", "roundhouse", "fetch", *map(str, arguments)]
    return subprocess.run(command, env=os.environ | env, capture_output=True, text=True)


def test_a_file_keeps_its_name_and_gets_the_link(fetch, web, served):
    write(served, {"My Model+1.GGUF": MODEL})
    folder = fetch(f"{web.url}/My%20Model+1.GGUF?download=true")
    assert read(folder) == {"My Model+1.GGUF": MODEL, FIRST_GGUF: MODEL}
    assert str((folder / FIRST_GGUF).readlink()) == "My Model+1.GGUF"


def test_cut_connections_are_resumed_however_many_as_long_as_bytes_arrive(fetch, web, url):
    web.settings.faults, web.settings.after = ["cut"] * 9, 100_000
    assert (fetch(f"{url}#sha256={sha256(MODEL)}") / "m.gguf").read_bytes() == MODEL
    assert web.transfers() == list(range(0, 1_000_000, 100_000))


@pytest.mark.parametrize("checksum", ["", f"#sha256={sha256(MODEL)}"])
def test_a_killed_process_is_resumed_even_with_a_new_signature(fetch, web, url, checksum):
    kill_midway(fetch, web, f"{url}?X-Amz-Signature=one{checksum}")
    assert (fetch(f"{url}?X-Amz-Signature=two{checksum}") / "m.gguf").read_bytes() == MODEL
    first, second = web.transfers()
    assert first == 0 < second


def test_a_file_that_changed_after_a_kill_is_not_spliced(fetch, web, served, url):
    kill_midway(fetch, web, url)
    write(served, {"m.gguf": OTHER})
    assert (fetch(url) / "m.gguf").read_bytes() == OTHER
    assert list(fetch.cache.rglob("*.partial")) == []


@pytest.mark.parametrize("new", [OTHER, gguf(2, 100), gguf(2, 2_000_000)], ids=len)
def test_a_file_that_changes_during_a_cut_is_not_spliced(fetch, web, served, url, new):
    web.settings.faults = [lambda: write(served, {"m.gguf": new})]
    assert (fetch(url) / "m.gguf").read_bytes() == new


def test_a_wrong_beginning_is_fetched_again_before_the_checksum_is_blamed(fetch, web, served, url):
    web.settings.faults = [lambda: write(served, {"m.gguf": OTHER})]
    assert (fetch(f"{url}#sha256={sha256(OTHER)}") / "m.gguf").read_bytes() == OTHER


@pytest.mark.parametrize("lacks", ["ranges", "etags"])
def test_a_server_that_cannot_resume_safely_sends_it_all_again(fetch, web, served, url, lacks):
    setattr(web.settings, lacks, False)
    web.settings.faults = [lambda: write(served, {"m.gguf": OTHER})]
    assert (fetch(url) / "m.gguf").read_bytes() == OTHER


def test_a_server_that_gives_no_size(fetch, web, url):
    web.settings.ranges = web.settings.lengths = False
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL


def test_a_very_large_file_comes_in_several_ranges(fetch, web, url, monkeypatch):
    monkeypatch.setattr(http, "MAX_RANGE_BYTES", 400_000)
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert web.transfers() == [0, 400_000, 800_000]


def test_compression_in_transit_is_undone_and_a_stored_one_is_not(fetch, web):
    encoded = {"Content-Encoding": "gzip"}
    packed = tarball(WEIGHTS)
    web.settings.responses = {
        "/m.gguf": (200, encoded, gzip.compress(MODEL)),
        "/m.tgz": (200, encoded, packed),
    }
    assert (fetch(f"{web.url}/m.gguf") / "m.gguf").read_bytes() == MODEL
    assert read(fetch(f"{web.url}/m.tgz#sha256={sha256(packed)}", "weights")) == WEIGHTS


def test_retries_are_bounded(fetch, web, url):
    web.settings.ranges, web.settings.faults = False, ["cut"] * 50
    assert fetch.failure(url).startswith("DownloadFailed: ")
    assert len(web.transfers()) == 4


def test_a_busy_server_is_asked_again(fetch, web, url):
    web.settings.statuses = [503, 429, 500]
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL


@pytest.mark.parametrize(
    ("status", "reason"),
    [(404, "ModelNotFound"), (401, "AccessDenied"), (403, "AccessDenied"), (400, "DownloadFailed")],
)
def test_a_refusal_is_not_retried(fetch, web, url, status, reason):
    web.settings.statuses = [status]
    assert fetch.failure(url).startswith(f"{reason}: {url}: ")
    assert len(web.requests) == 1


def test_a_wrong_checksum_names_both_and_stops_costing_downloads(fetch, web, served, url):
    source = f"{url}#sha256={sha256(OTHER)}"
    (message,) = {fetch.failure(source) for _ in range(4)}
    assert re.match(rf"ChecksumMismatch: .* {sha256(MODEL)}, not sha256 {sha256(OTHER)}", message)
    assert web.transfers() == [0, 0]
    assert fetch.cached_bytes() < 1000
    write(served, {"m.gguf": OTHER})
    assert (fetch(source) / "m.gguf").read_bytes() == OTHER


def test_too_little_room_is_refused_before_the_download(fetch, web, url, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "total free")(10**6, 5000))
    assert re.match(r"DiskFull: .* needs 1.0 MB more, .* 5.0 kB free; .*cache.size", fetch.failure(url))
    assert web.transfers() == []


def test_a_second_start_downloads_nothing_and_needs_no_source(fetch, web, served, url):
    fetch(url)
    fetch(url)
    web.settings.statuses = [503, 403]
    fetch(url)
    fetch(url)
    web.__exit__()
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert web.transfers() == [0]


def test_a_second_start_writes_nothing_to_the_cache(fetch, url):
    def state():
        return {path: path.lstat().st_mtime_ns for path in fetch.cache.rglob("*")}

    fetch(url)
    before = state()
    fetch(url)
    assert state() == before


def test_a_pinned_source_is_not_asked_again(fetch, web, url):
    fetch(f"{url}#sha256={sha256(MODEL)}")
    web.requests.clear()
    fetch(f"{url}#sha256={sha256(MODEL)}")
    assert web.requests == []


def test_a_replaced_file_is_fetched_and_running_pods_keep_the_old_one(fetch, served, url):
    old = fetch(url).resolve()
    write(served, {"m.gguf": OTHER})
    assert (fetch(url) / "m.gguf").read_bytes() == OTHER
    assert (old / "m.gguf").read_bytes() == MODEL


def test_a_query_that_picks_the_file_is_part_of_the_source(fetch, web, url):
    fetch(f"{url}?id=1")
    web.settings.statuses = [404]
    assert fetch.failure(f"{url}?id=2").startswith("ModelNotFound")


def test_the_cache_is_group_writable_movable_and_free_of_secrets(fetch, web, served, tmp_path):
    write(served, {"m.tgz": tarball(under("top", {"m.gguf": MODEL}))})
    source = f"{web.url}/m.tgz?token=opensesame"
    fetch(source)
    paths = [fetch.cache, *fetch.cache.rglob("*")]
    assert [path for path in paths if not path.stat().st_mode & stat.S_IWGRP] == []
    assert not any(b"opensesame" in content for content in read(fetch.cache).values())
    fetch.cache = fetch.cache.rename(tmp_path / "elsewhere")
    assert (fetch(source) / FIRST_GGUF).read_bytes() == MODEL
    assert web.transfers() == [0]


def test_simultaneous_fetches_download_once(fetch, web, url, tmp_path):
    web.settings.faults = ["stall"]
    folders = [tmp_path / f"pod-{number}" for number in range(3)]
    with fetch.start(url, into=folders[0]) as holder:
        wait_until(lambda: fetch.cached_bytes() > web.settings.after // 2, "the first bytes", 60, 0.02)
        waiters = [fetch.start(url, into=folder) for folder in folders[1:]]
        for waiter in waiters:
            assert waiter.stdout.readline().startswith("waiting for another download")
        assert not any(folder.exists() for folder in folders)
        holder.kill()  # its lock goes with it
    for waiter, folder in zip(waiters, folders[1:], strict=True):
        waiter.communicate()
        assert waiter.returncode == 0
        assert (folder / "m.gguf").read_bytes() == MODEL
    first, second = web.transfers()
    assert first == 0 < second


def test_the_parts_of_a_split_model_come_along(fetch, web, served):
    parts = {f"m-0000{number}-of-00003.gguf": gguf(number, 100) for number in (1, 2, 3)}
    write(served, under("q4", parts))
    folder = fetch(f"{web.url}/q4/m-00001-of-00003.gguf#sha256={sha256(gguf(1, 100))}")
    assert read(folder) == parts | {FIRST_GGUF: gguf(1, 100)}
    assert "name the first, m-00001-of-00003.gguf" in fetch.failure(f"{web.url}/q4/m-00002-of-00003.gguf")
    (served / "q4/m-00003-of-00003.gguf").unlink()
    missing = fetch.failure(f"{web.url}/q4/m-00001-of-00003.gguf")
    assert re.match("ModelNotFound: .*its part m-00003-of-00003.gguf", missing)


@pytest.mark.parametrize("compression", ["", "gz", "xz", "bz2"])
def test_a_tarball_is_unpacked_and_its_top_folder_looked_through(fetch, web, served, compression):
    name = f"m.tar.{compression}".rstrip(".")
    write(served, {name: tarball(under("./top", WEIGHTS) | {"./._top": b"litter"}, compression)})
    assert read(fetch(f"{web.url}/{name}", "weights")) == WEIGHTS
    assert list(fetch.cache.rglob(name)) == []


def test_an_address_without_a_telling_name(fetch, web, served):
    write(served, {"one": MODEL, "two": tarball(WEIGHTS)})
    assert (fetch(f"{web.url}/one?id=1") / FIRST_GGUF).read_bytes() == MODEL
    assert read(fetch(f"{web.url}/two?id=1", "weights")) == WEIGHTS


@pytest.mark.parametrize(
    ("name", "content", "want", "words"),
    [
        ("m.gguf", b"\n<!DOCTYPE html>", "gguf", "is a web page"),
        ("m.gguf", b"version https://git-lfs.github.com/spec/v1", "gguf", "Git LFS pointer"),
        ("m.gguf", b"", "gguf", "not a GGUF file"),
        ("mmproj-f16.gguf", b"GGUF", "gguf", "only a projector"),
        ("m.tgz", b"<html>", "weights", "not a whole tarball"),
        ("m.zip", b"PK", "weights", "only these archives"),
        ("m.tgz", tarball(WEIGHTS), "gguf", "set engine: vllm"),
        ("m.tgz", tarball({"m.gguf": b"GGUF"}), "weights", "set engine: llamacpp"),
        ("m.tgz", tarball(WEIGHTS), "qpc", "no programqpc.bin; options.compiledModel"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_wrong_thing_gets_a_suggestion_and_is_downloaded_once(
    fetch, web, served, name, content, want, words
):
    write(served, {name: content})
    for _ in range(2):
        assert re.match(f"WrongFormat: .*{words}", fetch.failure(f"{web.url}/{name}", want))
    assert len(web.transfers()) <= 1
    assert not fetch.into.exists()


def test_on_a_volume_an_archive_is_unpacked_once_and_a_folder_is_not_copied(fetch, served, capsys):
    qpc = {"programqpc.bin": b"compiled"}
    write(served, {"qpc.tgz": tarball(under("out/qpc-1f/qpc", qpc) | {"out/log": b""})} | under("a/b", qpc))
    assert fetch(f"file://{served}", "qpc").resolve() == served / "a/b"
    assert not fetch.cache.exists()
    for _ in range(2):
        assert read(fetch(f"file://{served}/qpc.tgz", "qpc")) == qpc
    assert capsys.readouterr().err.count("unpacking") == 1
    write(served, {"qpc.tgz": tarball({"programqpc.bin": b"another"})})
    assert read(fetch(f"file://{served}/qpc.tgz", "qpc")) == {"programqpc.bin": b"another"}
    assert fetch.failure(f"file://{served}/gone.tgz", "qpc").startswith("ModelNotFound")


def test_progress_is_logged_while_bytes_arrive(fetch, web, url, capsys, monkeypatch):
    monkeypatch.setattr(progress, "INTERVAL_SECONDS", 0)
    fetch(url)
    *lines, _ = capsys.readouterr().err.splitlines()
    assert all(
        re.fullmatch(r"downloading [\d.]+ [kM]?B of 1.0 MB \(\d+%\) of m.gguf", each) for each in lines
    )
    assert lines[-1] == "downloading 1.0 MB of 1.0 MB (100%) of m.gguf"
    fetch(url)
    assert capsys.readouterr().err == f"{url} is in the cache\n"


def test_a_failure_ends_the_log_and_shows_no_query(fetch, web, url):
    web.settings.statuses = [503, 403]
    with fetch.start(f"{url}?signed=opensesame") as process:
        log = process.stdout.read()
    assert process.returncode == 1
    assert parse_failure(log.splitlines()[-1])[0] == "AccessDenied"
    assert "opensesame" not in log
    assert "Traceback" not in log


def test_a_server_that_is_not_there(fetch):
    message = fetch.failure(f"http://127.0.0.1:{free_port()}/m.gguf?signed=opensesame")
    assert re.match("DownloadFailed: .*Connection refused.*HTTPS_PROXY", message)
    assert "opensesame" not in message


def test_a_stopping_pod_ends_it_at_once(fetch, web, url):
    web.settings.faults = ["stall"]
    with fetch.start(url) as process:
        assert web.stalled.wait(60)
        process.terminate()
        assert process.wait(30) == 143


def test_without_a_cache_the_folder_gets_the_files_themselves(fetch, url, tmp_path):
    folder = tmp_path / "mine"
    assert roundhouse(url, "--into", folder).returncode == 0
    assert sorted(path.name for path in folder.iterdir()) == [FIRST_GGUF, "m.gguf"]
    assert not (folder / "m.gguf").is_symlink()
    again = roundhouse(url, "--into", folder)
    assert (again.returncode, "already holds something" in again.stderr) == (2, True)
    assert (folder / FIRST_GGUF).read_bytes() == MODEL


@pytest.mark.parametrize(
    ("arguments", "request_text", "words"),
    [
        (["org/repo"], "", "give SOURCE and --into"),
        (["ftp://opensesame/m", "--into", "x"], "", "must be org/repo"),
        (["pvc://claim/m", "--into", "x"], "", "are not downloaded"),
        (["org/repo", "--into", "x", "--want", "all"], "", "--want must be one of"),
        (["--cache", "x"], '[{"source": "opensesame"}]', "check 0.want, 0.folder"),
    ],
)
def test_bad_input(fetch, arguments, request_text, words, tmp_path):
    arguments = [tmp_path / each if each == "x" else each for each in arguments]
    done = roundhouse(*arguments, **{REQUEST_VARIABLE: request_text})
    assert done.returncode == 2
    assert words in parse_failure(done.stderr)[1]
    assert "opensesame" not in done.stderr


def test_a_silent_connection_is_given_up_and_resumed(fetch, web, url, monkeypatch):
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 1)
    web.settings.faults = ["stall"]
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert web.transfers()[:2] == [0, web.settings.after]
