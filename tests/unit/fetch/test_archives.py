import os
import tempfile
from contextlib import suppress
from pathlib import Path
from tarfile import CHRTYPE, DIRTYPE, FIFOTYPE, LNKTYPE, SYMTYPE

import pytest
from hypothesis import given
from hypothesis import strategies as st

from roundhouse.fetch.archives import Unpacker
from roundhouse.fetch.errors import FetchError
from tests.support.models.files import gguf, read, tarball, write
from tests.support.models.work import count_lines


def unpack(folder, *archives, is_layer=False):
    """Unpack the archives, given as bytes, into a new folder under `folder`, and return that folder."""
    root = folder / "root"
    root.mkdir()
    unpacker = Unpacker(root)
    for content in archives:
        unpacker.unpack(write(folder, {"archive": content}) / "archive", is_layer)
    unpacker.create_symlinks()
    return root


def test_links_inside_work_and_devices_are_left_out(tmp_path):
    members = {
        "snapshot/model": (SYMTYPE, "../blobs/1"),
        "/blobs/1": b"weights",
        "same": (LNKTYPE, "blobs/1"),
        "empty": (DIRTYPE, ""),
        "device": (CHRTYPE, ""),
        "pipe": (FIFOTYPE, ""),
    }
    root = unpack(tmp_path, tarball(members))
    assert read(root) == dict.fromkeys(["snapshot/model", "blobs/1", "same"], b"weights")
    assert sorted(path.name for path in root.iterdir()) == ["blobs", "empty", "same", "snapshot"]


@pytest.mark.parametrize(
    "members",
    [
        {"../m": b""},
        {"a/../../m": b""},
        {"m": (SYMTYPE, "../x")},
        {"m": (SYMTYPE, "/x")},
        {"m": (LNKTYPE, "../x")},
    ],
)
def test_what_points_outside_is_refused(tmp_path, members):
    with pytest.raises(FetchError, match=r"WrongFormat: .*points outside"):
        unpack(tmp_path, tarball(members))


_PATHS = st.lists(
    st.sampled_from(["a", "b", "a", ".", "..", "kept", ".wh.a", ".wh..."]), min_size=1, max_size=3
).map("/".join)
_CONTENTS = st.just(b"new") | st.tuples(st.sampled_from([SYMTYPE, LNKTYPE, DIRTYPE]), _PATHS)


@given(st.lists(st.tuples(_PATHS, _CONTENTS), max_size=5), st.booleans())
def test_no_archive_touches_or_leads_to_anything_outside(members, is_layer):
    with tempfile.TemporaryDirectory() as name:
        outer = Path(name).resolve()
        folder = write(outer / "1/2/3/4", {"kept": b"old"})
        with suppress(FetchError):
            unpack(folder, tarball(members, ""), is_layer=is_layer)
        root = folder / "root"
        paths = [Path(parent, each) for parent, *names in os.walk(outer) for each in names[0] + names[1]]
        outside = {path.name for path in paths if not path.is_relative_to(root)}
        assert outside == {"1", "2", "3", "4", "kept", "archive"}
        assert ((folder / "kept").read_bytes(), (folder / "kept").stat().st_nlink) == (b"old", 1)
        links = [path for path in paths if path.is_symlink()]
        assert all(Path(os.path.realpath(link)).is_relative_to(root) for link in links)


@pytest.mark.parametrize("compression", ["", "gz", "xz", "bz2"])
@pytest.mark.parametrize("length", [0, 100, 1536, 2000, 3072])
def test_an_archive_that_is_cut_short_is_refused(tmp_path, compression, length):
    whole = tarball({"a": gguf(1, 1024), "b": gguf(2, 1024)}, compression)
    with pytest.raises(FetchError, match="not a whole tarball"):
        unpack(tmp_path, whole[: min(length, len(whole) - 4)])


def test_a_flipped_bit_is_noticed(tmp_path):
    damaged = bytearray(tarball({"a": gguf(1, 100_000)}))
    damaged[50_000] ^= 1
    with pytest.raises(FetchError, match="not a whole tarball"):
        unpack(tmp_path, damaged)


def test_a_file_where_a_folder_must_be(tmp_path):
    with pytest.raises(FetchError, match="both a file and a folder"):
        unpack(tmp_path, tarball({"a": b"", "a/b": b""}))


def test_layers_replace_and_delete_what_lies_below(tmp_path):
    lower = {"d/old": b"1", "gone": b"1", "same": b"1", "twin": (LNKTYPE, "same"), "link": (SYMTYPE, "/same")}
    upper = {"d/new": b"2", "d/.wh..wh..opq": b"", ".wh.gone": b"", "same": b"2"}
    root = unpack(tmp_path, tarball(lower), tarball(upper), is_layer=True)
    assert read(root) == {"d/new": b"2", "same": b"2", "twin": b"1", "link": b"2"}


@pytest.mark.parametrize(
    ("members", "words"),
    [
        ({"d/" * 1200 + "f": b""}, "limit of 128 levels"),
        ({"x" * 300: b""}, "limit of 255 bytes"),
        ({"/".join(["x" * 200] * 30): b""}, "limit of 2,048 bytes"),
        ({"link": (SYMTYPE, "x" * 5000)}, "limit of 2,048 bytes"),
        ({"é\0x": b""}, "null character"),
        ({"a": b"", "a/link": (SYMTYPE, "b")}, "both a file and a folder"),
    ],
)
def test_a_path_that_cannot_be_stored_is_refused_briefly(tmp_path, members, words):
    with pytest.raises(FetchError, match=f"^WrongFormat: .*{words}") as caught:
        unpack(tmp_path, tarball(members))
    assert len(str(caught.value)) < 200


def test_a_layer_deletes_the_links_below_a_folder_and_no_others(tmp_path):
    links = dict.fromkeys(["d/e/link", "dd/link", "gone"], (SYMTYPE, "/file"))
    lower = {"file": b"1"} | links | {"d/twin": (LNKTYPE, "dd/link")}
    root = unpack(tmp_path, tarball(lower), tarball({".wh.d": b"", ".wh.gone": b""}), is_layer=True)
    assert read(root) == {"file": b"1", "dd/link": b"1"}


def test_the_work_for_links_and_repeated_names_is_linear(tmp_path):
    def lines(count):
        links = [(f"link{number}", (SYMTYPE, "same")) for number in range(count)]
        archive = tarball(links + [("same", b"")] * count, "")
        (folder := tmp_path / str(count)).mkdir()
        return count_lines(lambda: unpack(folder, archive))

    assert lines(80) < 2.2 * lines(40)
