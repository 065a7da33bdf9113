"""Who is in a group: what each entry of `workers` takes from the head, its devices, and its addresses."""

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
from roundhouse.workloads.pod.images import check_pair
from roundhouse.workloads.pod.storage import CACHE_VOLUME

_GROUP = f"$({GROUP_VARIABLE})"


@dataclass(frozen=True)
class Member:
    name: str
    spec: Spec
    hardware: Hardware
    devices: int | None
    """None for as many as the head."""
    hosts: tuple[str, ...]
    keeps_cache: bool

    def pods(self, head_devices: int) -> WorkerPods:
        devices = head_devices if self.devices is None else self.devices
        return WorkerPods(self.name, self.hardware.family, devices, self.hosts, self.keeps_cache)


@dataclass(frozen=True)
class Layout:
    head_host: str = ""
    members: tuple[Member, ...] = ()


def are_peers(spec: Spec) -> bool:
    spreading = ENGINES[spec.engine].spreading
    return bool(spec.workers and spreading and spreading.are_peers)


def spec_of_workers(spec: Spec, workers: Workers) -> Spec:
    """The spec as it holds for these pods. Its `podTemplate` is theirs alone."""
    if not are_peers(spec):
        bare = {"resources": Resources(), "node_selector": {}, "tolerations": []}
        spec = spec.model_copy(update=bare | {"credentials": None, "env": [], "env_from": [], "args": []})
    return spec.model_copy(
        update={key: value for key, value in workers if value is not None and key in Spec.model_fields}
    )


@contextmanager
def blaming(index: int) -> Iterator[None]:
    """For errors whose message begins with a field that an entry of `workers` has too."""
    try:
        yield
    except SpecError as error:
        raise SpecError(error.reason, f"workers[{index}].{error}") from None


def layout_of(endpoint: Endpoint, config: ClusterConfig) -> Layout:
    if not endpoint.spec.workers:
        return Layout()
    if ENGINES[endpoint.spec.engine].spreading is None:
        raise SpecError(Reason.INVALID_SPEC, f"workers: {endpoint.spec.engine} runs a model in one pod")
    members = []
    for index, workers in enumerate(endpoint.spec.workers):
        with blaming(index):
            members.append(_member(endpoint, workers, config))
    return Layout(_address(endpoint, names.head_host(endpoint.metadata.name, _GROUP)), tuple(members))


def _member(endpoint: Endpoint, workers: Workers, config: ClusterConfig) -> Member:
    spec = spec_of_workers(endpoint.spec, workers)
    hardware = hardware_named(spec.accelerator.type or "cpu", config)
    check_pair(spec.engine, hardware)
    follows_head = workers.accelerator is None or (are_peers(spec) and not spec.accelerator.count)
    cache = config.cache.default if spec.cache is None else spec.cache
    is_reachable = cache.node or cache.access_mode == "ReadWriteMany"
    if not (is_reachable or are_peers(spec)):
        spec = spec.model_copy(update={"cache": Cache()})  # the claim may be tied to the head's node
    name = names.worker_set_name(endpoint.metadata.name, workers.name, _GROUP)
    return Member(
        name=workers.name,
        spec=spec,
        hardware=hardware,
        devices=None if follows_head else device_count(spec.accelerator, hardware, {}),
        hosts=tuple(_address(endpoint, f"{name}-{ordinal}") for ordinal in range(workers.pods)),
        keeps_cache=is_reachable or _has_own_cache(workers),
    )


def _has_own_cache(workers: Workers) -> bool:
    volumes = workers.pod_template.spec.get("volumes")
    return isinstance(volumes, list) and any(
        isinstance(each, dict) and each.get("name") == CACHE_VOLUME for each in volumes
    )


def _address(endpoint: Endpoint, host: str) -> str:
    return f"{host}.{names.workers_service(endpoint.metadata.name)}.{endpoint.metadata.namespace}.svc"
