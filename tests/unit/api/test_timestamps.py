from datetime import datetime

import pytest

from roundhouse.api.timestamps import format_timestamp, parse_timestamp, timestamp_or

TIME = datetime.fromisoformat("2026-01-31T13:00:00.999999+01:00")


def test_timestamps_are_written_in_utc_and_never_rounded_up():
    assert format_timestamp(TIME) == "2026-01-31T12:00:00Z"
    assert format_timestamp(TIME, "milliseconds") == "2026-01-31T12:00:00.999Z"
    assert format_timestamp(TIME, "microseconds") == "2026-01-31T12:00:00.999999Z"


def test_seconds_since_the_epoch_are_written_and_read_back():
    assert format_timestamp(60) == "1970-01-01T00:01:00Z"
    assert parse_timestamp("1970-01-01T00:01:00Z") == 60


def test_a_timestamp_may_be_in_lower_case():
    assert parse_timestamp(timestamp_or("1970-01-01t00:01:00z", "")) == 60


@pytest.mark.parametrize("value", [None, 5, "", "soon", "0000-01-01T00:00:00Z", "2026-01-31T12:00:00"])
def test_what_is_no_point_in_time_gives_the_default(value):
    assert timestamp_or(value, "default") == "default"
