"""Why a pod cannot be set up on its node."""

import pytest

from roundhouse.api.objects import KubeEvent, Pod
from roundhouse.diagnosis.scheduling import setup_problem

POD = Pod.parse({"metadata": {"name": "chat-1"}, "spec": {"nodeName": "a"}})


@pytest.mark.parametrize(
    "message",
    [
        "failed to fetch PVC from API server: no relationship found between node 'a' and this object",
        'MountVolume.SetUp failed for volume "guard" : failed to sync configmap cache: timed out',
    ],
)
def test_a_mount_that_the_kubelet_tried_too_early_is_a_problem_only_if_it_keeps_failing(message):
    def problem(count):
        return setup_problem(
            POD, KubeEvent.parse({"reason": "FailedMount", "message": message, "count": count})
        )

    assert problem(1) is None
    assert problem(3).reason == "MountFailed"
