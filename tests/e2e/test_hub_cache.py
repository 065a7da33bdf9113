"""An engine that is given a hub id finds what the fetch left, with no hub in reach."""

import pytest

from hack import cluster, models
from tests.support.cluster.namespace import ONE_THREAD, SMOL
from tests.support.specs.rendering import roundhouse


@pytest.mark.heavy
def test_vllm_starts_from_the_cache_alone(space, client, reinstall, tmp_path):
    filled = roundhouse(
        "fetch", models.REPOSITORY, "--into", tmp_path / "link", "--cache", tmp_path / "cache"
    )
    assert filled.returncode == 0, filled.stderr
    on_node = f"/var/lib/roundhouse/cache/{space.name}"
    copy = 'mkdir -p "$2" && cp -a "$1/." "$2" && chmod -R g+rwX "$2"'
    cluster.run_inside("sh", "-c", copy, "copy", tmp_path / "cache", on_node)
    space.enforce("privileged")
    reinstall({"hostAccess": [{"namespace": space.name, "writablePaths": [on_node]}]})

    options = {"maxModelLen": 512, "maxBatchSize": 2, "cudaGraphs": False, "dtype": "float32"}
    space.apply(
        "model", model=models.REPOSITORY, cache={"node": True}, options=options, podTemplate=ONE_THREAD
    )
    space.wait_ready("model", seconds=300)
    assert "Paris" in space.ask(client, "model")


def test_a_claim_that_the_user_takes_over_outlives_the_endpoint(space):
    spec = SMOL | {"model": "org/repo", "replicas": 0}
    space.apply("model", **spec, cache={"size": "1Gi"})
    space.kubectl("wait", "--for=create", "pvc/model-cache")
    space.apply("model", **spec, cache={"claimName": "model-cache"})
    space.wait_for("model", "Configured", True)
    space.kubectl("delete", "ie/model", "--cascade=foreground")
    assert "deletionTimestamp" not in space.get("pvc", "model-cache")["metadata"]
