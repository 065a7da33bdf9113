"""Measures the time to first token of ten models that take turns on two devices, with standby and without."""

import random
import statistics
from collections.abc import Sequence

from benchmarks import dev_cluster
from benchmarks.harness import Figure, Report
from benchmarks.standby import MORE_THAN_HALF, SPECS
from benchmarks.testbed import new_testbed
from hack import pretend_devices
from hack.process import step
from roundhouse.api.names import Object
from roundhouse.kube.client import Client

_MODELS = [f"model-{rank}" for rank in range(1, 11)]
_DEVICES = 2


async def run(count: int) -> Report:
    """Send the same `count` requests to a pool with standby and to a pool without, and compare the times.

    The models' popularity follows Zipf's law: the model of rank n gets 1/n of the first model's requests.
    """
    weights = [1 / rank for rank in range(1, len(_MODELS) + 1)]
    requests = random.Random(0).choices(_MODELS, weights, k=count)
    async with dev_cluster.roundhouse() as client:
        pretend_devices.install()
        with_standby = await _percentiles(client, {"standbyMemory": "8Gi"}, requests)
        without = await _percentiles(client, {}, requests)
    report: Report = []
    for name in with_standby:
        report += [
            Figure(f"{name} with standby, s", with_standby[name]),
            Figure(f"{name} without, s", without[name]),
            Figure(f"{name} with standby / without", with_standby[name] / without[name]),
        ]
    return report


async def _percentiles(client: Client, sharing: Object, requests: Sequence[str]) -> dict[str, float]:
    """Serve each model once in a new pool, and then time the requests, which are sent one after another.

    Returns the median and the 95th percentile of the seconds to the first token, by their names.
    """
    async with new_testbed(client) as testbed:
        accelerator = {"type": pretend_devices.PROFILE}
        with testbed.pool(accelerator=accelerator, capacity=_DEVICES, sharing=sharing) as pool:
            with step(f"Starting {len(_MODELS)} models"):
                for name in reversed(_MODELS):
                    await testbed.serve(
                        name, **SPECS["llamacpp"], accelerator=MORE_THAN_HALF, pool={"name": pool}
                    )
            with step(f"Sending {len(requests)} requests"):
                seconds = [await testbed.request_token(name) for name in requests]
    twentieths = statistics.quantiles(seconds, n=20, method="inclusive")
    return {"median": statistics.median(seconds), "95th percentile": twentieths[-1]}
