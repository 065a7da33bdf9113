from roundhouse.workloads.prefetch_job import prefetch_job
from tests.support.specs.rendering import Built


def test_no_request_for_memory_is_above_its_limit():
    own = {"name": "own", "image": "busybox", "resources": {"limits": {"cpu": "100m", "memory": "64Mi"}}}
    built = Built(cache={"size": "1Gi"}, podTemplate={"spec": {"initContainers": [own]}})
    pod = prefetch_job(built.endpoint, built.revision, ())["spec"]["template"]["spec"]
    assert {each["name"]: each["resources"]["requests"] for each in pod["initContainers"]} == {
        "fetch": {"cpu": "10m", "memory": "128Mi"},
        "own": {"cpu": "10m", "memory": "64Mi"},
    }
