"""Which log `roundhouse logs` picks, and how it cleans a line."""

import pytest

from roundhouse.api.names import ROLE_LABEL
from roundhouse.api.objects import Pod
from roundhouse.cli.client.endpoint import StoredEndpoint
from roundhouse.cli.commands.logs.saved import saved_logs, select_saved_log
from roundhouse.cli.commands.logs.selection import LogFlags, select_pods, select_runs, why_no_run
from roundhouse.cli.commands.logs.stream import strip_terminal_codes

RUNNING = {"running": {}}
WAITING = {"waiting": {"reason": "CrashLoopBackOff"}}


def ended(code):
    return {"terminated": {"exitCode": code}}


def pod(name, state=RUNNING, *, ready=False, last_state=None, role="head", fetch=None):
    engine = {"name": "engine", "state": state, "lastState": last_state or {}, "ready": ready}
    raw = {
        "metadata": {"name": name, "labels": {ROLE_LABEL: role}},
        "spec": {"containers": [{"name": "engine"}], "initContainers": [{"name": "fetch"}] if fetch else []},
        "status": {
            "conditions": [{"type": "Ready", "status": str(ready)}],
            "containerStatuses": [engine],
            "initContainerStatuses": [{"name": "fetch", "state": fetch}] if fetch else [],
        },
    }
    return Pod.parse(raw)


@pytest.mark.parametrize(
    ("pods", "expected"),
    [
        ([pod("a", WAITING, fetch=RUNNING)], ("a", "fetch", False)),
        ([pod("a", fetch=ended(0))], ("a", "engine", False)),
        ([pod("a", WAITING, last_state=ended(1))], ("a", "engine", True)),
        ([pod("a", last_state=ended(1))], ("a", "engine", True)),
        ([pod("a", ended(1), last_state=ended(1))], ("a", "engine", False)),
        ([pod("a", ready=True, last_state=ended(1))], ("a", "engine", False)),
        ([pod("a"), pod("b", ready=True)], ("a", "engine", False)),
        ([pod("a", ready=True), pod("w", role="worker")], ("a", "engine", False)),
        ([pod("z", ended(1)), pod("w", ended(137), role="worker")], ("w", "engine", False)),
        ([pod("a", ended(1)), pod("w", ended(143), role="worker")], ("a", "engine", False)),
        ([pod("job", role="fetch", fetch=ended(0))], ("job", "fetch", False)),
    ],
)
def test_the_log_that_says_most(pods, expected):
    (chosen,) = select_pods(pods, LogFlags())
    run = select_runs(chosen, LogFlags())[0]
    assert (run.pod, run.container, run.is_previous) == expected


def test_flags_overrule_the_choice():
    crashed, worker = pod("a", last_state=ended(1), fetch=ended(0)), pod("w", role="worker")
    assert [run.is_previous for run in select_runs(crashed, LogFlags(previous=False))] == [False]
    assert [run.container for run in select_runs(crashed, LogFlags(container="fetch"))] == ["fetch"]
    assert select_pods([crashed, worker], LogFlags(workers=True)) == [worker]
    assert select_pods([crashed, worker], LogFlags(pod="w")) == [worker]
    assert select_runs(worker, LogFlags(previous=True)) == select_runs(pod("b", WAITING), LogFlags()) == []
    assert (
        why_no_run(pod("b", WAITING), LogFlags()) == "engine in the pod b has not started (CrashLoopBackOff)"
    )


def test_a_line_loses_its_colours_and_its_overwritten_parts():
    assert strip_terminal_codes("10%\r\x1b[1;32m100%\x1b[0m\r") == "100%"


HEALTHY = pod("a", ready=True)


@pytest.mark.parametrize(
    ("fields", "pods", "flags", "expected"),
    [
        (["rollback"], [HEALTHY], LogFlags(), "rollback"),
        (["rollback"], [HEALTHY], LogFlags(previous=True), "rollback"),
        (["rollback"], [HEALTHY], LogFlags(pod="rollback"), "rollback"),
        (["rollback"], [HEALTHY], LogFlags(previous=False), None),
        (["rollback"], [HEALTHY], LogFlags(pod="a"), None),
        (["rollback"], [HEALTHY], LogFlags(container="fetch"), None),
        (["rollback"], [pod("a", ended(1))], LogFlags(), None),
        (["rollback", "failedStart"], [], LogFlags(), "failedStart"),
        (["failedStart"], [pod("a")], LogFlags(), None),
        (["failedStart"], [pod("a")], LogFlags(previous=True), "failedStart"),
    ],
)
def test_when_the_log_of_a_deleted_pod_is_shown(fields, pods, flags, expected):
    status = {
        field: {"run": {"pod": field, "container": "engine", "exitCode": 1, "log": ""}} for field in fields
    }
    endpoint = StoredEndpoint.parse({"metadata": {"name": "m"}, "status": status})
    runs = [run for each in select_pods(pods, flags) for run in select_runs(each, flags)]
    saved = select_saved_log(saved_logs(endpoint), runs, flags)
    assert (saved and saved.pod) == expected
