from datetime import datetime

from roundhouse.api.timestamps import format_timestamp, parse_timestamp

TIME = datetime.fromisoformat("2026-01-31T13:00:00.999999+01:00")


def test_timestamps_are_written_in_utc_and_never_rounded_up():
    assert format_timestamp(TIME) == "2026-01-31T12:00:00Z"
    assert format_timestamp(TIME, "milliseconds") == "2026-01-31T12:00:00.999Z"
    assert format_timestamp(TIME, "microseconds") == "2026-01-31T12:00:00.999999Z"


def test_seconds_since_the_epoch_are_written_and_read_back():
    assert format_timestamp(60) == "1970-01-01T00:01:00Z"
    assert parse_timestamp("1970-01-01T00:01:00Z") == 60
