"""Measures vLLM's second cold start, which finds its compiled code on the cache volume, against its first."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import dev_cluster
from benchmarks.harness import Report, Sample, ratio
from benchmarks.testbed import new_testbed
from hack import cluster
from hack.clients import apply, kubectl
from hack.process import say
from hack.settings import NODE

_CLAIM = "cache"


async def run(rounds: int) -> Report:
    """In each round, start a compiled model twice on an empty cache, and time each start's first token."""
    first, second = [], []
    async with dev_cluster.roundhouse(["vllm"]) as client:
        for _ in range(rounds):
            async with new_testbed(client) as testbed:
                with _empty_claim(testbed.namespace):
                    spec = {"cache": {"claimName": _CLAIM}, "scaling": {"idleTimeout": "1h"}}
                    started = time.perf_counter()
                    await testbed.serve("model", **dev_cluster.SMALL_VLLM, **spec)
                    first.append(time.perf_counter() - started)
                    await testbed.unload("model")
                    second.append(await testbed.request_token("model"))
                    await testbed.unload("model")
            say(f"    first start: {first[-1]:.2f} s, second start: {second[-1]:.2f} s")
    samples = Sample("second start", second), Sample("first start", first)
    return [*samples, ratio(*samples, at_most=0.6)]


@contextmanager
def _empty_claim(namespace: str) -> Iterator[None]:
    """Give the namespace a claim on an empty folder of the node, and remove the folder afterwards."""
    folder = f"/var/lib/roundhouse-test-volumes/{namespace}"
    cluster.run_inside("mkdir", "--parents", folder)
    size = {"storage": "1Gi"}
    shared = {"accessModes": ["ReadWriteOnce"], "storageClassName": ""}
    this_node = {"key": "kubernetes.io/hostname", "operator": "In", "values": [NODE]}
    volume = {
        "capacity": size,
        "local": {"path": folder},
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [this_node]}]}},
    }
    claim = {"resources": {"requests": size}, "volumeName": namespace}
    apply(
        {
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": {"name": namespace},
            "spec": shared | volume,
        },
        {
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": _CLAIM, "namespace": namespace},
            "spec": shared | claim,
        },
    )
    try:
        kubectl("wait", "--for=jsonpath={.status.phase}=Bound", f"--namespace={namespace}", f"pvc/{_CLAIM}")
        yield
    finally:
        kubectl("delete", "persistentvolume", namespace, "--wait=false")
        cluster.run_inside("rm", "--recursive", "--force", folder)
