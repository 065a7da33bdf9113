"""`plan` against a real node, and its endpoint against the real API server."""

import json

import yaml

from hack.clients import kubectl
from hack.paths import KUBECONFIG
from hack.settings import NODE
from tests.support.models.sizing import LLAMA_70B
from tests.support.specs.rendering import roundhouse


def test_a_plan_for_the_clusters_own_devices(space, gpus, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", str(KUBECONFIG))
    context = yaml.safe_load(KUBECONFIG.read_text())["current-context"]
    gpus(8)
    kubectl("label", "--overwrite", "node", NODE, "nvidia.com/gpu.memory=81559")
    try:
        flags = ["--context", context, "--endpoint", "--source", "org/repo"]
        done = roundhouse("plan", "-", *flags, stdin=json.dumps(LLAMA_70B))
    finally:
        kubectl("label", "node", NODE, "nvidia.com/gpu.memory-")
    assert done.returncode == 0, done.stderr
    accepted = space.kubectl("create", "--dry-run=server", "--filename=-", "--output=json", stdin=done.stdout)
    spec = json.loads(accepted)["spec"]
    assert (spec["accelerator"]["count"], spec["nodeSelector"]) == (4, {"nvidia.com/gpu.memory": "81559"})
