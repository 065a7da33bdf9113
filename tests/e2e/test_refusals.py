"""What is wrong is said, and harms nothing."""

import json
import re
from contextlib import contextmanager

import pytest

from hack.clients import apply, kubectl
from hack.paths import EXAMPLES
from hack.process import HackError, wait_until
from tests.support.cluster.namespace import SMOL
from tests.support.specs.bad_specs import BAD_SPECS
from tests.support.specs.rendering import endpoint


@pytest.mark.parametrize(("spec", "path"), BAD_SPECS)
def test_a_bad_spec_is_refused_at_apply(spec, path):
    with pytest.raises(HackError, match=re.escape(path)):
        kubectl("apply", "--filename=-", stdin=json.dumps(endpoint("bad", **spec)))


def test_the_examples_are_accepted(space):
    assert "inferenceendpoint" in space.kubectl("apply", "--dry-run=server", f"--filename={EXAMPLES}")


def test_someone_elses_service_is_untouched(space):
    # With our label, which must not be taken for ownership.
    labels = {"labels": {"roundhouse.dev/endpoint": "labelled"}}
    space.create("Service", "plain", spec={"ports": [{"port": 5432}]})
    space.create("Service", "labelled", metadata=labels, spec={"ports": [{"port": 5432}]})
    before = space.get("services")["items"]
    for name in ("plain", "labelled"):
        space.apply(name, **SMOL)
        assert f"Service {name}" in space.wait_for(name, "Configured", False, "NameClash")["message"]
    space.kubectl("delete", "ie/labelled")
    assert space.get("services")["items"] == before
    assert not space.get("deployments")["items"]

    space.kubectl("delete", "service/plain")
    space.wait_ready("plain")


def test_awkward_names_work(space, client):
    names = ["a" * 63, "long-" * 50 + "one", "long-" * 50 + "two", "llama-3.1.8b", "7b"]
    for name in names:
        space.apply(name, **SMOL)
    for name in names:
        space.wait_ready(name)
        assert "Paris" in space.ask(client, name)
        assert space.events(name)
    assert len(space.get("services")["items"]) == len(names)


@pytest.mark.parametrize(
    ("change", "reason", "words"),
    [
        ({"env": [{"name": "MAX_BATCH_SIZE", "value": "many"}]}, "InvalidSetting", "MAX_BATCH_SIZE: must be"),
        ({"podTemplate": {"spec": {"hostNetwork": True}}}, "HostAccessDenied", "privileged: true"),
        ({"podTemplate": {"spec": {"nodeSelecter": {}}}}, "Rejected", "nodeSelecter"),
    ],
    ids=["setting", "host", "typo"],
)
def test_a_bad_edit_leaves_running_pods_alone(space, client, change, reason, words):
    space.serve("model")
    before = space.pod_ids("model")
    space.apply("model", **SMOL | change)

    assert words in space.wait_for("model", "Configured", False, reason)["message"]
    space.wait_for("model", "Ready", False, reason)
    space.wait_for("model", "Available", True)
    assert "Paris" in space.ask(client, "model")
    space.kubectl("scale", "ie/model", "--replicas=2")
    wait_until(
        lambda: len(space.pod_ids("model") - before) == 1, "a second pod of the last good revision", 30
    )

    space.serve("model", replicas=2)
    assert before < space.pod_ids("model")


@contextmanager
def admission_policy(space, operation, group, resource, expression, message):
    """Deny the operation on this resource in the namespace, with `message`, unless `expression` holds."""
    name = f"{space.name}-{resource}"
    api = {"apiVersion": "admissionregistration.k8s.io/v1", "metadata": {"name": name}}
    rule = {"apiGroups": [group], "apiVersions": ["v1"], "operations": [operation], "resources": [resource]}
    here = {"matchLabels": {"kubernetes.io/metadata.name": space.name}}
    policy = {
        "matchConstraints": {"resourceRules": [rule], "namespaceSelector": here},
        "validations": [{"expression": expression, "message": message}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    apply(
        api | {"kind": "ValidatingAdmissionPolicy", "spec": policy},
        api | {"kind": "ValidatingAdmissionPolicyBinding", "spec": binding},
    )
    try:
        yield
    finally:
        kubectl("delete", "validatingadmissionpolicy,validatingadmissionpolicybinding", name)


def test_a_policy_neither_condemns_the_revision_nor_blocks_other_writes(space):
    with (
        admission_policy(space, "UPDATE", "apps", "deployments", "object.spec.replicas < 2", "one is enough"),
        admission_policy(space, "DELETE", "policy", "poddisruptionbudgets", "false", "budgets stay"),
    ):
        space.serve("model")
        space.kubectl("scale", "ie/model", "--replicas=2")
        assert "one is enough" in space.wait_for("model", "Degraded", True, "Refused")["message"]
        space.kubectl("scale", "ie/model", "--replicas=1")
        assert "budgets stay" in space.wait_for("model", "Degraded", True, "Refused")["message"]
        space.wait_ready("model")

        space.kubectl("scale", "ie/model", "--replicas=0")
        space.wait_for("model", "Ready", False, "Stopped")
        wait_until(lambda: not space.pods("model"), "its pod to stop", 30)
        assert "budgets stay" in space.wait_for("model", "Degraded", True, "Refused")["message"]
        assert "budgets stay" in str([each for each in space.events("model") if each["type"] == "Warning"])


def test_failures_to_start_are_named(space):
    cases = {
        "crash": ({"args": ["--no-such-flag"]}, "BadArgument", "--no-such-flag"),
        "secret": ({"credentials": {"secretName": "absent"}}, "ContainerConfig", '"absent" not found'),
        "claim": ({"model": "pvc://absent/a.gguf"}, "ClaimUnbound", '"absent" not found'),
        "nowhere": ({"nodeSelector": {"pool": "absent"}}, "Unschedulable", "nodeSelector"),
        "root": (
            {"podTemplate": {"spec": {"securityContext": {"runAsUser": 0}}}},
            "PodSecurity",
            "restricted",
        ),
    }
    for name, (change, _, _) in cases.items():
        space.apply(name, **SMOL | change)
    for name, (_, reason, words) in cases.items():
        assert words in space.wait_for(name, "Degraded", True, reason)["message"]
        space.wait_for(name, "Ready", False, reason)


def test_an_unsupported_setting_is_a_warning(space):
    env = [{"name": "MAX_WAITING_TOKENS", "value": "20"}, {"name": "HF_TOKEN", "value": "not-for-status"}]
    space.apply("model", **SMOL, env=env, replicas=0)
    space.wait_for("model", "Configured", True)
    wait_until(lambda: any(each["type"] == "Warning" for each in space.events("model")), "a warning", 30)
    (warning,) = (each for each in space.events("model") if each["type"] == "Warning")
    assert (warning["reason"], warning["message"].split(":")[0]) == ("SettingIgnored", "MAX_WAITING_TOKENS")
    assert "not-for-status" not in str([space.status("model"), space.events("model")])
