import pytest

from roundhouse.kube.client import ApiError, unreachable_as_api_error


@pytest.mark.parametrize(
    ("error", "cause"), [(TimeoutError(), "TimeoutError"), (OSError("no route"), "no route")]
)
def test_an_unreachable_server_is_reported_with_its_cause(error, cause):
    with pytest.raises(ApiError) as raised, unreachable_as_api_error():
        raise error
    assert str(raised.value) == f"cannot reach the API server: {cause}"
