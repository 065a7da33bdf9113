"""The pods of a group: what each entry of `workers` takes from the head, its devices and its addresses.

A *group* is one replica of an endpoint that has workers: a head, which serves requests, and those workers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from roundhouse.api import names
from roundhouse.api.base import Resources
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Cache, Endpoint, Spec, Workers
from roundhouse.api.errors import SpecError
from roundhouse.api.status import Reason
from roundhouse.engines.registry import ENGINES
from roundhouse.settings.environment import GROUP_VARIABLE
from roundhouse.settings.values import WorkerPods
from roundhouse.workloads.launch.parallelism import device_count
from roundhouse.workloads.pod.accelerators import Hardware, hardware_named
from roundhouse.workloads.pod.images import check_engine_supports
from roundhouse.workloads.pod.storage import CACHE_VOLUME, effective_cache

# All groups share one pod template, so the kubelet fills in the group's number.
_GROUP_NUMBER = f"$({GROUP_VARIABLE})"


@dataclass(frozen=True)
class WorkerEntry:
    """One entry of `spec.workers`, completed with what it takes from the head and the cluster's values."""

    name: str
    spec: Spec
    """The spec that holds for these pods."""
    hardware: Hardware
    devices: int | None
    """How many devices each pod holds. None means as many as the head, whose count is not known yet."""
    hosts: tuple[str, ...]
    """Each pod's name in DNS."""
    keeps_cache: bool
    """Whether what a pod writes to the cache outlives the pod."""

    def worker_pods(self, head_devices: int) -> WorkerPods:
        """Return what the engine's module is told about these pods, once the head's devices are known."""
        return WorkerPods(
            name=self.name,
            family=self.hardware.family,
            devices=head_devices if self.devices is None else self.devices,
            hosts=self.hosts,
            keeps_cache=self.keeps_cache,
        )


@dataclass(frozen=True)
class Topology:
    """The head's name in DNS, and the workers. Both are empty for an endpoint without workers."""

    head_host: str = ""
    workers: tuple[WorkerEntry, ...] = ()


def has_symmetric_workers(spec: Spec) -> bool:
    """Return whether the spec has workers that each run the whole engine with the head's model and settings.

    Other workers only lend their devices to the head, and get neither its model nor its secrets.
    """
    multi_node = ENGINES[spec.engine].multi_node
    return bool(spec.workers and multi_node and multi_node.has_symmetric_workers)


def worker_spec(spec: Spec, workers: Workers) -> Spec:
    """Return the effective spec of the pods of one entry of `workers`: the head's, with the entry's fields.

    Workers that only lend their devices do not inherit the head's resources, placement, credentials,
    variables or args. No worker inherits the head's `podTemplate` here.
    """
    if not has_symmetric_workers(spec):
        not_inherited = {
            "resources": Resources(),
            "node_selector": {},
            "tolerations": [],
            "credentials": None,
            "env": [],
            "env_from": [],
            "args": [],
        }
        spec = spec.model_copy(update=not_inherited)
    of_entry = {key: value for key, value in workers if value is not None and key in Spec.model_fields}
    return spec.model_copy(update=of_entry)


@contextmanager
def worker_errors(index: int) -> Iterator[None]:
    """Put `workers[index].` before the message of any SpecError, which must begin with a field's path."""
    try:
        yield
    except SpecError as error:
        raise SpecError(error.reason, f"workers[{index}].{error}") from None


def build_topology(endpoint: Endpoint, config: ClusterConfig) -> Topology:
    """Return the head's DNS name and the completed entries of `workers`, which every group shares.

    Raises a SpecError if the engine cannot use these workers.
    """
    if not endpoint.spec.workers:
        return Topology()
    if ENGINES[endpoint.spec.engine].multi_node is None:
        raise SpecError(Reason.INVALID_SPEC, f"workers: {endpoint.spec.engine} runs a model in one pod")
    entries = []
    for index, workers in enumerate(endpoint.spec.workers):
        with worker_errors(index):
            entries.append(_worker_entry(endpoint, workers, config))
    head_host = _dns_name(endpoint, names.head_hostname(endpoint.metadata.name, _GROUP_NUMBER))
    return Topology(head_host, tuple(entries))


def _worker_entry(endpoint: Endpoint, workers: Workers, config: ClusterConfig) -> WorkerEntry:
    """Work out the hardware, devices, addresses and cache of the pods of one entry of `workers`."""
    spec = worker_spec(endpoint.spec, workers)
    is_symmetric = has_symmetric_workers(spec)
    hardware = hardware_named(spec.accelerator.type or "cpu", config)
    check_engine_supports(spec.engine, hardware)
    has_heads_devices = workers.accelerator is None or (is_symmetric and not spec.accelerator.count)

    cache = effective_cache(spec, config)
    cache_is_on_every_node = cache.node or cache.access_mode == "ReadWriteMany"
    if not cache_is_on_every_node and not is_symmetric:
        spec = spec.model_copy(update={"cache": Cache()})  # the claim may be tied to the head's node

    set_name = names.worker_set_name(endpoint.metadata.name, workers.name, _GROUP_NUMBER)
    return WorkerEntry(
        name=workers.name,
        spec=spec,
        hardware=hardware,
        devices=None if has_heads_devices else device_count(spec.accelerator, hardware, {}),
        hosts=tuple(_dns_name(endpoint, f"{set_name}-{ordinal}") for ordinal in range(workers.pods)),
        keeps_cache=cache_is_on_every_node or _declares_cache_volume(workers),
    )


def _declares_cache_volume(workers: Workers) -> bool:
    """Return whether the entry's `podTemplate`, whose shape is not checked yet, replaces the cache volume."""
    volumes = workers.pod_template.spec.get("volumes")
    return isinstance(volumes, list) and any(
        isinstance(each, dict) and each.get("name") == CACHE_VOLUME for each in volumes
    )


def _dns_name(endpoint: Endpoint, hostname: str) -> str:
    """Return the name under which the endpoint's headless Service publishes a head or worker."""
    return (
        f"{hostname}.{names.workers_service_name(endpoint.metadata.name)}.{endpoint.metadata.namespace}.svc"
    )
