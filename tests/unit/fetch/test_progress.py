from roundhouse.fetch.progress import progress_line


def test_the_progress_line():
    line = progress_line(1_234_000_000, 4_500_000_000, "model.gguf")
    assert line == "downloading 1.2 GB of 4.5 GB (27%) of model.gguf"
    assert progress_line(999_999, None, "m") == "downloading 1.0 MB of m"
