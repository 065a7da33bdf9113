import random

import pytest

from roundhouse.fetch.segments import CONNECTIONS, MIN_SEGMENT_BYTES, plan_segments


@pytest.mark.parametrize("one_round", [False, True])
def test_segments_cover_the_missing_bytes_once_and_in_order(one_round):
    generator = random.Random(0)
    for _ in range(200):
        start = generator.choice([0, generator.randrange(2**32)])
        end = start + int(2 ** generator.uniform(26, 40))
        starts, ends = zip(*plan_segments(start, end, one_round=one_round), strict=True)
        assert (*starts, end) == (start, *ends)
        assert min(last - first for first, last in zip(starts, ends, strict=True)) >= MIN_SEGMENT_BYTES
        assert len(starts) == CONNECTIONS if one_round else len(starts) % CONNECTIONS == 0


@pytest.mark.parametrize("missing", [0, 1, CONNECTIONS * MIN_SEGMENT_BYTES - 1])
def test_few_bytes_are_not_divided(missing):
    assert plan_segments(7, 7 + missing) == [(7, 7 + missing)]


def test_a_huge_file_takes_few_requests_and_ends_with_small_ones():
    segments = plan_segments(0, 50 * 10**9)
    assert len(segments) <= 80
    assert max(end - start for start, end in segments[-CONNECTIONS:]) <= 2 * MIN_SEGMENT_BYTES
