"""Downloads over several connections. The other kinds of source are tested in their own files."""

import json
import threading

import pytest

from hack.process import wait_until
from roundhouse.fetch import segments, transfer
from tests.support.models.files import gguf, sha256, write

MODEL, OTHER = gguf(1), gguf(2)
CHECKSUMS = pytest.mark.parametrize("checksum", ["", f"#sha256={sha256(MODEL)}"], ids=["etag", "sha256"])


@pytest.fixture
def url(web, served, small_segments):
    write(served, {"m.gguf": MODEL})
    web.settings.after = 10_000
    return f"{web.url}/m.gguf"


def segment_starts(start=0):
    return [first for first, _ in segments.plan_segments(start, len(MODEL))]


def whole_transfers(web):
    return sum(each["range"] is None for each in web.requests)


def on_segment(web, respond):
    """Have `respond(offset)` called for each segment's request. It returns a fixed response, or None."""

    def handle(headers):
        first, _, last = (headers["Range"] or "bytes=-").removeprefix("bytes=").partition("-")
        return respond(int(first)) if last not in ("", "0") else None

    web.settings.responses["/m.gguf"] = handle


@CHECKSUMS
def test_eight_connections_are_open_at_once_and_no_byte_comes_twice(fetch, web, url, checksum):
    together = threading.Barrier(8, timeout=60)

    def meet(offset):
        if offset in segment_starts()[:8]:
            together.wait()

    on_segment(web, meet)
    assert (fetch(url + checksum) / "m.gguf").read_bytes() == MODEL
    ranges = [f"bytes={start}-{end - 1}" for start, end in segments.plan_segments(0, len(MODEL))]
    assert sorted(each["range"] for each in web.requests[1:]) == sorted(ranges)
    assert fetch.cached_bytes() < 2 * len(MODEL) + 1000  # the file, and the link to it


def test_the_checksum_is_computed_while_the_last_segment_is_still_missing(fetch, web, url, monkeypatch):
    hashed_up_to, last = [0], segment_starts()[-1]
    read = transfer.PartialFile.read

    def record(self, offset, length):
        hashed_up_to[0] = offset + length
        return read(self, offset, length)

    def hold_the_last(offset):
        if offset == last:
            wait_until(lambda: hashed_up_to[0] == last, "the hash", 60, 0.01)

    monkeypatch.setattr(transfer.PartialFile, "read", record)
    on_segment(web, hold_the_last)
    assert (fetch(f"{url}#sha256={sha256(MODEL)}") / "m.gguf").read_bytes() == MODEL
    assert web.transfers().count(last) == 1


@CHECKSUMS
def test_cut_segments_go_on_where_they_ended(fetch, web, url, checksum):
    web.settings.faults = ["cut"] * 20
    assert (fetch(url + checksum) / "m.gguf").read_bytes() == MODEL
    assert len(set(web.transfers())) == len(web.transfers()) == len(segment_starts()) + 20


def test_a_killed_process_fetches_only_what_is_missing(fetch, web, served):
    model = gguf(3, segments.CONNECTIONS * segments.MIN_SEGMENT_BYTES)
    write(served, {"m.gguf": model})
    source = f"{web.url}/m.gguf#sha256={sha256(model)}"
    web.settings.faults = ["stall"]

    def recorded_gaps():
        gaps = [gap for path in fetch.cache.rglob("*.gaps") for gap in json.loads(path.read_text())]
        return [start for start, end in gaps if start < end]

    with fetch.start(source) as process:
        wait_until(lambda: len(recorded_gaps()) == 1, "all segments but one", 60, 0.02)
        process.kill()
    assert not fetch.into.exists()
    missing = recorded_gaps()
    web.requests.clear()
    assert (fetch(source) / "m.gguf").read_bytes() == model
    assert web.transfers() == missing


@pytest.mark.parametrize("start", [MODEL[:300_000], OTHER[:300_000]], ids=["intact", "wrong"])
def test_the_beginning_that_one_connection_left_is_resumed_and_verified(fetch, web, url, start):
    source = f"{url}#sha256={sha256(MODEL)}"
    web.settings.ranges = False
    web.settings.faults = ["cut"] * 99
    fetch.failure(source)
    (partial_path,) = fetch.cache.rglob("parts/*")
    partial_path.write_bytes(start)  # every release has stored a download in this form
    web.settings.ranges, web.settings.faults = True, []
    web.requests.clear()

    assert (fetch(source) / "m.gguf").read_bytes() == MODEL
    restart = [] if MODEL.startswith(start) else [0]
    assert sorted(web.transfers()) == restart + segment_starts(300_000)


@CHECKSUMS
def test_a_server_that_ignores_ranges_gets_one_connection(fetch, web, url, checksum):
    web.settings.ranges = False
    assert (fetch(url + checksum) / "m.gguf").read_bytes() == MODEL
    assert whole_transfers(web) == 1


def test_a_server_that_ignores_the_end_of_a_range_overwrites_nothing(fetch, web, url):
    def to_the_end(offset):
        return 206, {"Content-Range": f"bytes {offset}-{len(MODEL) - 1}/{len(MODEL)}"}, MODEL[offset:]

    on_segment(web, to_the_end)
    assert (fetch(f"{url}#sha256={sha256(MODEL)}") / "m.gguf").read_bytes() == MODEL
    assert sorted(web.transfers()) == segment_starts()


def test_a_file_whose_change_would_go_unnoticed_gets_one_connection(fetch, web, url):
    web.settings.etags = False
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert web.transfers() == [0]


@pytest.mark.parametrize(
    ("new", "checksum"), [(OTHER, ""), (OTHER, f"#sha256={sha256(OTHER)}"), (gguf(2, 100), "")], ids=len
)
def test_a_file_that_changes_between_segments_is_not_spliced(fetch, web, served, url, new, checksum):
    def replace():
        write(served, {"new": new})
        (served / "new").replace(served / "m.gguf")

    web.settings.faults = [replace]
    assert (fetch(url + checksum) / "m.gguf").read_bytes() == new


def test_mirrors_with_their_own_etags_get_one_connection(fetch, web, url):
    on_segment(web, lambda offset: (200, {"ETag": '"mirror"'}, MODEL))
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert whole_transfers(web) == 1


@pytest.mark.parametrize("status", [403, 429])
def test_a_server_that_refuses_a_connection_is_continued_with_one(fetch, web, url, status, capsys):
    refusals = [(status, {}, "")] * (1 if status == 403 else 4)
    last = segment_starts()[-1]
    on_segment(web, lambda offset: refusals.pop() if offset == last and refusals else None)
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert "continuing m.gguf over one connection" in capsys.readouterr().err
    assert whole_transfers(web) == 0


def test_a_segment_that_never_arrives_fails_the_fetch_and_the_rest_is_kept(fetch, web, url):
    last = segment_starts()[-1]
    on_segment(web, lambda offset: (503, {}, "") if offset == last else None)
    assert fetch.failure(url).startswith("DownloadFailed: ")
    assert not fetch.into.exists()
    web.settings.responses.clear()
    web.requests.clear()
    assert (fetch(url) / "m.gguf").read_bytes() == MODEL
    assert web.transfers() == [last]


def test_a_signed_address_is_used_only_at_the_start(fetch, web, url):
    assert (fetch(f"{url}?X-Amz-Signature=one") / "m.gguf").read_bytes() == MODEL
    assert len(web.transfers()) == segments.CONNECTIONS < len(segment_starts())


def test_a_wrong_checksum_costs_two_downloads_in_all(fetch, web, url):
    for _ in range(3):
        assert fetch.failure(f"{url}#sha256={sha256(OTHER)}").startswith("ChecksumMismatch: ")
    assert web.transfers().count(0) == 2
    assert fetch.cached_bytes() < 1000
