from contextlib import closing
from unittest.mock import Mock

import pytest

from roundhouse.fetch import partial_file
from roundhouse.fetch.partial_file import Gap, PartialFile, stored_bytes

CONTENT = b"0123456789"


@pytest.fixture
def path(tmp_path):
    """A sparse partial file with the bytes 0, 1, 5 and 6 recorded, and 7 stored after the record."""
    path = tmp_path / "part"
    path.write_bytes(CONTENT[:2])
    with closing(PartialFile(path, 10)) as file:
        file.make_sparse([Gap(2, 5), Gap(5, 10)])
        file.write(file.gaps[1], CONTENT[5:7])
        file.save_progress()
        file.write(file.gaps[1], CONTENT[7:8])
        assert (file.leading_bytes, file.stored_bytes) == (2, 5)
    return path


def test_a_sparse_file_resumes_from_its_record_and_leaves_only_the_result(path, tmp_path):
    assert stored_bytes(path, 10) == 4
    with closing(PartialFile(path, 10)) as file:
        assert file.gaps == [Gap(2, 5), Gap(7, 10)]
        for gap in file.gaps:
            file.write(gap, CONTENT[gap.start : gap.end])
        assert file.leading_bytes == 10
        file.finish(tmp_path / "whole")
    assert {each.name: each.read_bytes() for each in tmp_path.iterdir()} == {"whole": CONTENT}


def test_a_file_with_holes_never_has_the_name_whose_length_counts_as_progress(path):
    assert not path.exists()


@pytest.mark.parametrize(
    "record", [None, "", "[]", "[[2,5],[7,", "[[7,10],[2,5]]", "[[2,11]]", "[[-1,5]]", "{}"]
)
def test_without_an_intact_record_a_sparse_file_starts_again(path, record):
    gaps = path.with_suffix(".gaps")
    gaps.unlink() if record is None else gaps.write_text(record)
    assert stored_bytes(path, 10) == 0
    with closing(PartialFile(path, 10)) as file:
        assert (file.gaps, file.is_sparse) == ([Gap(0, 10)], False)
    assert [each.name for each in path.parent.iterdir()] == ["part"]


@pytest.mark.parametrize("data", [None, b"01"])
def test_a_record_without_its_data_counts_for_nothing(path, data):
    sparse = path.with_suffix(".sparse")
    sparse.unlink() if data is None else sparse.write_bytes(data)
    with closing(PartialFile(path, 10)) as file:
        assert file.stored_bytes == 0


def test_clearing_returns_to_an_empty_plain_file(path):
    with closing(PartialFile(path, 10)) as file:
        file.clear()
        file.write(file.gaps[0], CONTENT[:3])
    assert {each.name: each.read_bytes() for each in path.parent.iterdir()} == {"part": CONTENT[:3]}


def test_a_plain_file_keeps_its_bytes_if_its_gaps_cannot_be_recorded(tmp_path, monkeypatch):
    (path := tmp_path / "part").write_bytes(CONTENT[:4])
    monkeypatch.setattr(partial_file, "replace_text", Mock(side_effect=OSError("No space left on device")))
    with closing(PartialFile(path, 10)) as file, pytest.raises(OSError, match="No space"):
        file.make_sparse([Gap(4, 7), Gap(7, 10)])
    with closing(PartialFile(path, 10)) as file:
        assert file.read(0, file.stored_bytes) == CONTENT[:4]


def test_a_plain_file_that_is_too_long_starts_again(tmp_path):
    (tmp_path / "part").write_bytes(CONTENT)
    with closing(PartialFile(tmp_path / "part", 9)) as file:
        assert file.gaps == [Gap(0, 9)]
