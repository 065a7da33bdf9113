"""The operator's Prometheus metrics."""

import asyncio
import collections
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from roundhouse.api.names import ENDPOINT_LABEL, FullName, Object, label_value
from roundhouse.api.objects import Pod
from roundhouse.api.quantities import quantity_value
from roundhouse.api.status import Phase

_ENDPOINT_LABELS = ("endpoint_namespace", "endpoint_name")
# `model` is the endpoint's full name, which joins these series to the gateway's.
_MODEL_LABELS = (*_ENDPOINT_LABELS, "model")
_WAKE_LABELS = (*_ENDPOINT_LABELS, "kind")

WakeKind = Literal["cold", "standby"]
"""Whether a wake starts a pod, or resumes a pod that is on standby."""


class OperatorMetrics:
    """The counters and gauges that the operator updates as it works, and the registry of all its metrics."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self.reconciles = Counter(
            "roundhouse_operator_reconciles",
            "Reconciles of endpoints and pools.",
            ["result"],
            registry=registry,
        )
        self.reconcile_seconds = Histogram(
            "roundhouse_operator_reconcile_duration_seconds", "How long a reconcile took.", registry=registry
        )
        self.writes = Counter(
            "roundhouse_operator_api_writes",
            "Writes for endpoints and pools, by kind.",
            ["kind"],
            registry=registry,
        )
        self.queue_depth = Gauge(
            "roundhouse_operator_queue_depth", "Endpoints awaiting a reconcile.", registry=registry
        )
        self.leader = Gauge("roundhouse_operator_leader", "1 on the active operator.", registry=registry)
        self.unheard_gateways = Gauge(
            "roundhouse_operator_unheard_gateways", "Gateway pods whose demand is unknown.", registry=registry
        )
        self.wakes = Counter(
            "roundhouse_endpoint_wakes", "Wakes that a request caused.", _WAKE_LABELS, registry=registry
        )
        self.wake_seconds = Histogram(
            "roundhouse_endpoint_wake_duration_seconds",
            "From the request that woke it to a pod that serves.",
            _WAKE_LABELS,
            buckets=(0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 40, 60, 120, 300, 600, 1800),
            registry=registry,
        )
        self.evictions = Counter(
            "roundhouse_pool_evictions", "Members that gave way to another.", ["pool"], registry=registry
        )
        self.standby_failures = Counter(
            "roundhouse_pool_standby_failures",
            "Pods that were deleted because they failed to suspend or resume, or crashed on standby.",
            ["pool"],
            registry=registry,
        )

    def forget(self, endpoint: tuple[str, str]) -> None:
        """Remove the series of a deleted endpoint, given its namespace and name."""
        for metric in (self.wakes, self.wake_seconds):
            for kind in get_args(WakeKind):
                with suppress(KeyError):
                    metric.remove(*endpoint, kind)

    async def render(self) -> AsyncIterator[bytes]:
        """Yield all metrics in Prometheus' text format, one metric at a time.

        The informers must be read in the event loop. Formatting takes far longer, so a thread does that.
        """
        for metric in self.registry.collect():
            yield await asyncio.to_thread(generate_latest, _Collected(metric))


@dataclass
class _Collected(Collector):
    """One metric whose series have already been read."""

    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


class EndpointStates(Collector):
    """Exports each endpoint's phase, conditions and ready replicas.

    They are read from the informer at each scrape, so that a deleted endpoint leaves no series behind.
    """

    def __init__(self, endpoints: Iterable[Object]) -> None:
        self._endpoints = endpoints

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the number of endpoints by phase, and each one's conditions, phase and ready replicas."""
        phases = GaugeMetricFamily("roundhouse_endpoints", "Endpoints by phase.", labels=["phase"])
        conditions = GaugeMetricFamily(
            "roundhouse_endpoint_condition",
            "1 while the condition is true.",
            labels=[*_ENDPOINT_LABELS, "condition", "reason"],
        )
        phase_by_endpoint = GaugeMetricFamily(
            "roundhouse_endpoint_phase",
            "1 for the endpoint's phase, else 0.",
            labels=[*_MODEL_LABELS, "phase"],
        )
        ready = GaugeMetricFamily(
            "roundhouse_endpoint_ready_replicas", "Pods that answer.", labels=_MODEL_LABELS
        )
        counts = collections.Counter(map(_phase_of, self._endpoints))
        for phase in get_args(Phase):
            phases.add_metric([phase], counts[phase])
        for endpoint in self._endpoints:
            labels = _model_labels(endpoint)
            status = endpoint.get("status", {})
            for each in status.get("conditions", ()):
                conditions.add_metric([*labels[:2], each["type"], each["reason"]], each["status"] == "True")
            for phase in get_args(Phase):
                phase_by_endpoint.add_metric([*labels, phase], phase == _phase_of(endpoint))
            ready.add_metric(labels, status.get("readyReplicas", 0))
        yield from (phases, conditions, phase_by_endpoint, ready)


class EndpointPods(Collector):
    """Exports each pod's endpoint, so that a query can join other exporters' pod series, such as a GPU's."""

    def __init__(self, endpoints: Iterable[Object], pods: Iterable[Object]) -> None:
        self._endpoints = endpoints
        self._pods = pods

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield one series for each pod that has not ended, labelled with the pod's endpoint.

        A pod on shared devices also has a series for each device, because a GPU's exporter credits such a
        device to its placeholder. The label `UUID` is spelled as in NVIDIA's exporter.
        """
        # The label is not called `pod`, because Prometheus sets that one to the operator's own pod.
        info = GaugeMetricFamily(
            "roundhouse_endpoint_pod_info",
            "1 for each pod, workers included.",
            labels=[*_MODEL_LABELS, "endpoint_pod"],
        )
        shares = GaugeMetricFamily(
            "roundhouse_endpoint_share_bytes",
            "The memory that a pod may use on a shared device while it is awake.",
            labels=[*_MODEL_LABELS, "endpoint_pod", "UUID"],
        )
        # Maps a pod's namespace and endpoint label to the metric labels of that endpoint.
        owners = {
            (labels[0], label_value(labels[1])): labels for labels in map(_model_labels, self._endpoints)
        }
        for pod in map(Pod.parse, self._pods):
            labels = owners.get((pod.namespace, pod.label(ENDPOINT_LABEL)))
            if labels and not pod.has_ended:
                info.add_metric([*labels, pod.name], 1)
                for uuid in set(pod.device_ids):
                    shares.add_metric([*labels, pod.name, uuid], pod.share or 0)
        yield from (info, shares)


def _model_labels(endpoint: Object) -> tuple[str, str, str]:
    """Return the values of `_MODEL_LABELS` for an endpoint: its namespace, its name and its full name."""
    full_name = FullName.of(endpoint)
    return full_name.namespace, full_name.name, str(full_name)


def _phase_of(endpoint: Object) -> str:
    return str(endpoint.get("status", {}).get("phase", "Pending"))


class PoolStates(Collector):
    """Exports what each pool's status says: its devices, its members, its memory and its conditions."""

    def __init__(self, pools: Iterable[Object]) -> None:
        self._pools = pools

    def collect(self) -> Iterator[GaugeMetricFamily]:
        """Yield the series of every pool. Only a pool with sharing has series of memory."""
        statuses = {pool["metadata"]["name"]: pool.get("status", {}) for pool in self._pools}
        yield from _pool_counts(statuses)
        yield _pool_conditions(statuses)
        yield from _device_memory(statuses)
        yield from _standby_memory(self._pools)


def _pool_counts(statuses: Mapping[str, Object]) -> Iterator[GaugeMetricFamily]:
    """Yield each pool's capacity, its used devices, and how many members wait or are on standby."""
    devices = GaugeMetricFamily("roundhouse_pool_devices", "The pool's capacity.", labels=["pool"])
    used = GaugeMetricFamily("roundhouse_pool_devices_used", "Devices that members hold.", labels=["pool"])
    waiters = GaugeMetricFamily("roundhouse_pool_waiters", "Members waiting for devices.", labels=["pool"])
    standby = GaugeMetricFamily("roundhouse_pool_standby_members", "Members on standby.", labels=["pool"])
    for pool, status in statuses.items():
        devices.add_metric([pool], status.get("capacity", 0))
        used.add_metric([pool], status.get("used", 0))
        waiters.add_metric([pool], len(status.get("waiters", ())))
        standby.add_metric([pool], len(status.get("standby", ())))
    yield from (devices, used, waiters, standby)


def _pool_conditions(statuses: Mapping[str, Object]) -> GaugeMetricFamily:
    """Return a series for each condition of each pool, labelled with its reason, such as Thrashing."""
    conditions = GaugeMetricFamily(
        "roundhouse_pool_condition", "1 while the condition is true.", labels=["pool", "condition", "reason"]
    )
    for pool, status in statuses.items():
        for each in status.get("conditions", ()):
            conditions.add_metric([pool, each["type"], each["reason"]], each["status"] == "True")
    return conditions


def _device_memory(statuses: Mapping[str, Object]) -> Iterator[GaugeMetricFamily]:
    """Yield, for each shared device that a pool holds, its memory and how much of that is given out."""
    labels = ["pool", "node", "slot"]
    memory = GaugeMetricFamily(
        "roundhouse_pool_device_memory_bytes", "The memory of a device that members may share.", labels=labels
    )
    used = GaugeMetricFamily(
        "roundhouse_pool_device_memory_used_bytes", "Shares and remainders on a device.", labels=labels
    )
    for pool, status in statuses.items():
        for device in status.get("devices", ()):
            values = [pool, device["node"], str(device["slot"])]
            memory.add_metric(values, device.get("memory", 0))
            used.add_metric(values, device.get("used", 0))
    yield from (memory, used)


def _standby_memory(pools: Iterable[Object]) -> Iterator[GaugeMetricFamily]:
    """Yield, for each node of a pool that has `standbyMemory`, that limit and how much of it is taken."""
    labels = ["pool", "node"]
    memory = GaugeMetricFamily(
        "roundhouse_pool_standby_memory_bytes", "A node's host memory for standby.", labels=labels
    )
    used = GaugeMetricFamily(
        "roundhouse_pool_standby_memory_used_bytes", "Host memory that standby has taken.", labels=labels
    )
    for pool in pools:
        limit = pool.get("spec", {}).get("sharing", {}).get("standbyMemory")
        if limit is None:
            continue
        for node in pool.get("status", {}).get("nodes", ()):
            values = [pool["metadata"]["name"], node["name"]]
            memory.add_metric(values, quantity_value(limit))
            used.add_metric(values, node.get("standbyMemoryUsed", 0))
    yield from (memory, used)
