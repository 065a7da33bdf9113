"""What cannot run here is at least accepted by the real API server."""

import json

import pytest
import yaml

from hack.clients import apply, kubectl
from hack.paths import EXAMPLES
from hack.settings import NODE
from tests.support.cluster.chart_values import DEVICE_CLASS
from tests.support.cluster.namespace import SMOL
from tests.support.specs.pairs import PAIRS, spec_of
from tests.support.specs.rendering import endpoint, roundhouse


def check_accepted(space, manifests):
    """The children, and a Pod from each template, which the server checks more closely than a template."""
    rendered = roundhouse("render", "-", f"--namespace={space.name}", stdin=manifests)
    assert rendered.returncode == 0, rendered.stderr
    objects = list(yaml.safe_load_all(rendered.stdout))
    deployments = [each for each in objects if each["kind"] == "Deployment"]
    for deployment in deployments:
        template = deployment["spec"]["template"]
        metadata = template["metadata"] | {"name": deployment["metadata"]["name"]}
        objects.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": template["spec"]})
    space.enforce("privileged")
    space.kubectl("wait", "--for=create", "serviceaccount/default")
    stream = "\n---\n".join(map(json.dumps, objects))
    answer = space.kubectl("create", "--dry-run=server", "--filename=-", stdin=stream)
    assert len(answer.splitlines()) == len(objects)
    return len(deployments)


def test_every_pair_renders_pods_that_are_accepted(space):
    specs = [
        endpoint(f"{engine}-{family}", space.name, **spec_of(engine, family)) for engine, family in PAIRS
    ]
    assert check_accepted(space, "\n---\n".join(map(json.dumps, specs))) == len(PAIRS)


def test_every_example_renders_pods_that_are_accepted(space):
    examples = sorted(EXAMPLES.glob("*.yaml"))
    manifests = "\n---\n".join(path.read_text() for path in examples)
    admitting = manifests.replace("namespaces: [default]", f"namespaces: [{space.name}]")
    assert check_accepted(space, admitting) >= len(examples)


@pytest.fixture
def dra_device():
    """One device on the node, as a DRA driver would publish it. No driver is there to prepare it."""
    api = {"apiVersion": "resource.k8s.io/v1", "metadata": {"name": DEVICE_CLASS}}
    pool = {"name": NODE, "generation": 1, "resourceSliceCount": 1}
    devices = {"driver": "test.example.com", "nodeName": NODE, "pool": pool, "devices": [{"name": "gpu-0"}]}
    apply(api | {"kind": "DeviceClass", "spec": {}}, api | {"kind": "ResourceSlice", "spec": devices})
    yield
    kubectl("delete", "deviceclass,resourceslice", DEVICE_CLASS)


def test_a_dra_profile_claims_devices(space, dra_device):
    space.apply("model", **SMOL, accelerator={"type": "dra", "count": 2})
    space.wait_for("model", "Ready", False, "InsufficientDevices")

    space.apply("model", **SMOL, accelerator={"type": "dra"})
    space.wait_for("model", "Progressing", True, "PullingImage")
    (pod,) = space.pods("model")
    claim = space.get("resourceclaim", pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"])
    assert [each["device"] for each in claim["status"]["allocation"]["devices"]["results"]] == ["gpu-0"]
    assert "limits" not in pod["spec"]["containers"][0]["resources"]
    assert len(space.get("resourceclaimtemplates")["items"]) == 1
