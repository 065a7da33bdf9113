from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings

from roundhouse.api.names import GROUP_LABEL, REVISION_LABEL, SHARE_ANNOTATION
from roundhouse.api.objects import KubeEvent, KubeObject, Pod, Workload, creation_order, is_owned_by
from roundhouse.api.timestamps import format_timestamp, parse_timestamp
from tests.support.kube.shapes import odd_objects

NOON = "2026-01-31T12:00:00Z"
READY = {"type": "Ready", "status": "True", "lastTransitionTime": NOON}


@pytest.mark.parametrize("kind", [KubeObject, Pod, Workload, KubeEvent])
@pytest.mark.parametrize("raw", [{}, {"metadata": None, "spec": None, "status": None}])
def test_an_empty_object_parses(kind, raw):
    assert isinstance(kind.parse(raw), kind)


def test_null_fields_count_as_missing():
    container = {"name": "engine", "state": {"terminated": {"exitCode": 1, "startedAt": None}}}
    pod = Pod.parse(
        {
            "metadata": {"labels": None, "creationTimestamp": NOON},
            "status": {
                "conditions": [READY | {"lastTransitionTime": None}],
                "initContainerStatuses": None,
                "containerStatuses": [container],
            },
        }
    )
    assert pod.ready_since == parse_timestamp(NOON)
    assert pod.engine_status.last_termination.started_at == ""
    assert (pod.revision, pod.group, pod.engine_restarts, pod.limits("engine")) == ("", 0, 0, {})


@pytest.mark.parametrize(
    ("metadata", "phase", "is_ready"),
    [({}, "Running", True), ({"deletionTimestamp": NOON}, "Running", False), ({}, "Failed", False)],
)
def test_only_a_live_pod_is_ready(metadata, phase, is_ready):
    pod = Pod.parse({"metadata": metadata, "status": {"phase": phase, "conditions": [READY]}})
    assert pod.is_ready is is_ready
    assert (pod.ready_since is not None) is is_ready


def test_a_pod_is_overdue_a_minute_after_its_grace_period():
    pod = Pod.parse({"metadata": {"deletionTimestamp": NOON}})
    assert not pod.is_overdue(datetime(2026, 1, 31, 12, 1, 0, tzinfo=UTC))
    assert pod.is_overdue(datetime(2026, 1, 31, 12, 1, 1, tzinfo=UTC))


def test_a_restarted_container_keeps_its_last_termination():
    engine = {"name": "engine", "state": {"running": {}}, "lastState": {"terminated": {"exitCode": 137}}}
    status = Pod.parse({"status": {"containerStatuses": [engine]}}).engine_status
    assert status.is_running
    assert status.terminated is None
    assert status.last_termination.exit_code == 137


def test_a_workload_tells_its_own_revision_from_its_templates():
    deployment = Workload.parse(
        {
            "metadata": {"generation": 2, "labels": {REVISION_LABEL: "new", GROUP_LABEL: "3"}},
            "spec": {"template": {"metadata": {"labels": {REVISION_LABEL: "old"}}}},
            "status": {"observedGeneration": 1},
        }
    )
    assert (deployment.revision, deployment.template_revision, deployment.group) == ("new", "old", 3)
    assert not deployment.is_status_current


def test_objects_of_the_same_age_sort_by_name():
    objects = [KubeObject.parse({"metadata": {"name": name, "creationTimestamp": NOON}}) for name in "ba"]
    assert [each.name for each in sorted(objects, key=creation_order)] == ["a", "b"]


def test_a_timestamp_survives_parsing_and_formatting():
    assert format_timestamp(datetime.fromtimestamp(parse_timestamp(NOON), UTC)) == NOON


def properties_of(view):
    """Return the value of every property of a view."""
    names = (name for name in dir(view) if isinstance(getattr(type(view), name), property))
    return {name: getattr(view, name) for name in names}


@settings(max_examples=200)
@given(odd_objects)
def test_any_shape_gives_views_whose_fields_have_their_types_and_whose_methods_answer(raw):
    pod, workload, event = Pod.parse(raw), Workload.parse(raw), KubeEvent.parse(raw)
    for view in (pod, workload, event):
        assert msgspec.convert(msgspec.to_builtins(view), type(view)) == view
        for name, value in properties_of(view).items():
            declared = getattr(type(view), name).fget.__annotations__["return"]
            msgspec.convert(msgspec.to_builtins(value), declared)

    now = datetime.fromisoformat(NOON)
    assert pod.age_seconds(now) == pytest.approx(now.timestamp() - parse_timestamp(pod.creation_timestamp))
    assert pod.is_terminating or not pod.is_overdue(now)
    assert isinstance(pod.limits("engine"), dict)
    assert isinstance(pod.port_named("engine"), int | None)
    assert not is_owned_by(raw, None)


def test_a_number_that_is_too_long_to_read_counts_as_missing():
    digits = "9" * 5000
    pod = Pod.parse(
        {"metadata": {"labels": {GROUP_LABEL: digits}, "annotations": {SHARE_ANNOTATION: digits}}}
    )
    assert (pod.group, pod.share) == (0, None)
