import fcntl

import pytest

from roundhouse.fetch.cache import locked


def test_a_lock_whose_file_was_deleted_during_the_wait_is_taken_again(tmp_path, monkeypatch):
    path = tmp_path / "lock"
    flock = fcntl.flock

    def flock_as_the_holder_leaves(file, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        path.unlink()
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock_as_the_holder_leaves)
    with locked(path, "a model", delete=True), path.open("a") as newcomer, pytest.raises(BlockingIOError):
        flock(newcomer, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert not path.exists()
