"""Whether a live object still says what the operator applied."""

import pytest

from roundhouse.controller.drift import matches, with_applied_hash


@pytest.mark.parametrize(
    ("desired", "live", "same"),
    [
        ({"a": 1}, {"a": 1, "default": 2}, True),
        ({"value": "", "stdin": False}, {}, True),
        ({"automountServiceAccountToken": False}, {}, False),
        ({"replicas": 0}, {"replicas": 1}, False),
        ({"emptyDir": {}}, {"hostPath": {"path": "/"}}, False),
        ({"emptyDir": {}}, {"emptyDir": {}}, True),
        ({"podSelector": {}}, {"ipBlock": {"cidr": "0.0.0.0/0"}}, False),
        ({"minAvailable": 0}, {"maxUnavailable": 0}, False),
        ({"runAsUser": 0}, {}, False),
        ({"annotations": {}, "limits": {}, "env": [], "initialDelaySeconds": 0, "image": None}, {}, True),
        ({"limits": {"cpu": "0.5", "memory": "1024Mi"}}, {"limits": {"cpu": "500m", "memory": "1Gi"}}, True),
        ({"value": "0.5"}, {"value": "500m"}, False),
        ({"env": [{"name": "A"}]}, {"env": [{"name": "A"}, {"name": "B"}]}, False),
        ({"selector": {"a": "1"}}, {"selector": {"a": "1", "b": "2"}}, False),
    ],
)
def test_drift(desired, live, same):
    assert matches(desired, live) is same


def test_a_dropped_field_counts_as_a_difference():
    assert not matches(
        with_applied_hash({"metadata": {}, "spec": {}}), with_applied_hash({"metadata": {}, "spec": {"a": 1}})
    )


def test_the_hash_is_added_to_an_objects_own_annotations():
    annotations = with_applied_hash({"metadata": {"annotations": {"own": "kept"}}})["metadata"]["annotations"]
    assert (annotations["own"], len(annotations)) == ("kept", 2)
