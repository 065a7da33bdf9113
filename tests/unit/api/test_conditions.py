import pytest

from roundhouse.api.conditions import ConditionBuilder
from roundhouse.api.status import Reason

EARLIER = "1970-01-01T00:00:00Z"
NOW = "1970-01-01T00:01:00Z"


@pytest.mark.parametrize(
    ("previous", "expected"),
    [
        ([{"type": "Ready", "status": "True", "reason": "Other", "lastTransitionTime": EARLIER}], EARLIER),
        ([{"type": "Ready", "status": "False", "lastTransitionTime": EARLIER}], NOW),
        ([{"type": "Degraded", "status": "True", "lastTransitionTime": EARLIER}], NOW),
        ([{"type": "Ready", "status": "True"}], NOW),
        (["not a condition"], NOW),
        (7, NOW),
    ],
)
def test_the_transition_time_is_kept_while_the_status_stays_the_same(previous, expected):
    condition = ConditionBuilder({"conditions": previous}, 3, 60).build("Ready", True, Reason.SERVING, "")
    assert (condition.status, condition.observed_generation) == ("True", 3)
    assert condition.last_transition_time == expected
