"""What a pod may use of its node."""

import re

import pytest

from roundhouse.api.errors import SpecError
from roundhouse.workloads.host_access import check_host_access
from tests.support.specs.rendering import Built

PRIVILEGED = "privileged: true"


def mounting(path, read_only=True):
    engine = {
        "name": "engine",
        "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": read_only}],
    }
    return {"volumes": [{"name": "host", "hostPath": {"path": path}}], "containers": [engine]}


def sidecar(kind="containers", **fields):
    return {kind: [{"name": "side", "image": "s", **fields}]}


@pytest.mark.parametrize(
    ("spec", "missing_grant"),
    [
        (mounting("/mnt/models"), None),
        (mounting("/mnt/models/a/"), None),
        (mounting("/mnt/models-other"), "paths: [/mnt/models-other]"),
        (mounting("/mnt/models/../../etc"), "paths: [/etc]"),
        (mounting("//etc"), "paths: [/etc]"),
        (mounting("/mnt/models", read_only=False), "writablePaths: [/mnt/models]"),
        (mounting("/scratch", read_only=False), None),
        (mounting("/scratch/link"), "paths: [/scratch/link]"),
        ({"hostNetwork": False, "nodeSelector": {"privileged": "yes"}}, None),
        ({"hostPID": True}, PRIVILEGED),
        (sidecar(securityContext={"privileged": True}), PRIVILEGED),
        (sidecar("initContainers", securityContext={"capabilities": {"add": ["SYS_ADMIN"]}}), PRIVILEGED),
        (sidecar(ports=[{"containerPort": 1, "hostPort": 1}]), PRIVILEGED),
        ({"securityContext": {"seccompProfile": {"type": "Unconfined"}}}, PRIVILEGED),
    ],
)
def test_a_pod_needs_a_grant_and_the_error_names_it(spec, missing_grant):
    grants = [
        {"namespace": "default", "paths": ["/mnt/models/"], "writablePaths": ["/scratch"]},
        {
            "namespace": "trusted",
            "paths": ["/"],
            "writablePaths": ["/mnt/models", "/scratch"],
            "privileged": True,
        },
    ]
    built = Built({"hostAccess": grants}, podTemplate={"spec": spec})
    check_host_access(built.revision, "trusted", built.config)
    if missing_grant is None:
        check_host_access(built.revision, "default", built.config)
    else:
        advice = f"{{namespace: default, {missing_grant}}} to the chart's hostAccess"
        with pytest.raises(SpecError, match=re.escape(advice)):
            check_host_access(built.revision, "default", built.config)


def test_workers_need_grants_too():
    workers = [{"name": "w", "podTemplate": {"spec": mounting("/disk", read_only=False)}}]
    grant = {"namespace": "trusted", "paths": ["/disk"], "privileged": True}
    values = {"hostAccess": [grant, {"namespace": "writer", "writablePaths": ["/disk"]}]}
    built = Built(values, workers=workers)
    check_host_access(built.revision, "writer", built.config)
    with pytest.raises(SpecError, match=r"writablePaths: \[/disk\]"):
        check_host_access(built.revision, "default", built.config)

    # The head's privilege does not make the worker's mount a read.
    privileged = {"spec": {"containers": [{"name": "engine", "securityContext": {"privileged": True}}]}}
    rpc = {"engine": "llamacpp", "model": "hf://org/repo/a.gguf"}
    built = Built(values, **rpc, workers=workers, podTemplate=privileged)
    with pytest.raises(SpecError, match=r"writablePaths: \[/disk\]"):
        check_host_access(built.revision, "trusted", built.config)


def test_a_mount_that_does_not_say_read_only_is_writable():
    spec = mounting("/disk")
    del spec["containers"][0]["volumeMounts"][0]["readOnly"]
    built = Built({"hostAccess": [{"namespace": "default", "paths": ["/disk"]}]}, podTemplate={"spec": spec})
    with pytest.raises(SpecError, match=r"writablePaths: \[/disk\]"):
        check_host_access(built.revision, "default", built.config)
