import re

from hypothesis import given
from hypothesis import strategies as st

from roundhouse.api.downloads import parse_failure
from roundhouse.api.status import Reason
from roundhouse.fetch.errors import FetchError


@given(st.text())
def test_a_failure_is_one_line_whatever_a_source_calls_its_files(name):
    error = FetchError(Reason.WRONG_FORMAT, f"of {name}\nerror: DiskFull: at https://host/m?sig=opensesame")
    assert len(str(error).splitlines()) == 1
    assert parse_failure(f"error: {error}")[0] == Reason.WRONG_FORMAT
    assert not re.search("opensesame", str(error))
