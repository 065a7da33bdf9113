"""Builds the parts of an endpoint's status that describe its workers and where its layers are."""

from collections import Counter
from collections.abc import Callable

from roundhouse.api.names import ENGINE_LABEL, GROUP_LABEL, WORKER_SET_LABEL
from roundhouse.api.objects import Pod
from roundhouse.api.quantities import format_quantity
from roundhouse.api.status import DeviceLayers, Layers, Worker
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.engines.placement import LayerPlacement
from roundhouse.engines.registry import find_engine
from roundhouse.workloads.revisions import Revision

_MAX_LISTED_WORKERS = 256


def worker_statuses(observed: Observed, revision: Revision | None) -> list[Worker]:
    """Return the entries of `status.workers`, one for each live worker.

    A worker of any revision but `revision` is listed without its accelerator.
    """
    accelerators = {}
    if revision:
        for worker_set in revision.workers:
            accelerators[revision.id, worker_set.name] = _describe(worker_set.accelerator, worker_set.devices)
    live = sorted((pod for pod in observed.workers if pod.is_live), key=lambda pod: (pod.group, pod.name))
    return [
        Worker(
            pod=pod.name,
            group=pod.group,
            node=pod.node_name,
            accelerator=accelerators.get((pod.revision, pod.label(WORKER_SET_LABEL))),
            ready=pod.is_ready,
        )
        for pod in live[:_MAX_LISTED_WORKERS]
    ]


def describe_accelerators(revision: Revision) -> str:
    """Return the head's devices and then the total of one replica's workers, as in "cpu + nvidia x4".

    A share of one device reads as in "4Gi of nvidia".
    """
    if revision.share is not None:
        return f"{format_quantity(revision.share)} of {revision.accelerator}"
    worker_devices: Counter[str] = Counter()
    for worker_set in revision.workers:
        worker_devices[worker_set.accelerator] += worker_set.pods * worker_set.devices
    of_head = _describe(revision.accelerator, revision.devices)
    of_workers = [_describe(accelerator, devices) for accelerator, devices in worker_devices.items()]
    return " + ".join([of_head, *of_workers])


def heads_with_unknown_layers(observed: Observed) -> list[Pod]:
    """Return the ready heads whose logs must be read to learn which devices hold the model's layers."""
    return [pod for pod in _heads_with_layers(observed) if pod.name not in observed.recorded.layers_by_head]


def layer_statuses(observed: Observed) -> list[Layers]:
    """Return the entries of `status.layers`, which say for each group which devices hold the model's layers.

    An entry is carried over from the previous status, because a log is read once and may be rotated away.
    """
    entries = []
    for head in _heads_with_layers(observed):
        entry = observed.recorded.layers_by_head.get(head.name)
        entry = entry or _layers_from_log(head, observed.polled_details(head).startup_log)
        if entry:
            entries.append(entry)
    return sorted(entries, key=lambda entry: entry.group)


def _describe(accelerator: str, devices: int) -> str:
    """Return the accelerator's name with its number of devices, if it has any, as in "nvidia x4"."""
    return f"{accelerator} x{devices}" if devices else accelerator


def _heads_with_layers(observed: Observed) -> list[Pod]:
    """Return the ready heads that have workers, and whose engine logs where it put the layers."""
    return [pod for pod in observed.heads if pod.is_ready and pod.label(GROUP_LABEL) and _log_parser(pod)]


def _log_parser(head: Pod) -> Callable[[str], LayerPlacement | None] | None:
    """Return the function that finds the placement of the model's layers in this head's log.

    Returns None if the head's engine does not log that.
    """
    engine = find_engine(head.label(ENGINE_LABEL))
    return engine.parse_placement if engine else None


def _layers_from_log(head: Pod, startup_log: str) -> Layers | None:
    """Return the head's entry for `status.layers`, or None if its log does not say where the layers are."""
    parse = _log_parser(head)
    placement = parse(startup_log) if parse else None
    if placement is None:
        return None
    devices = [
        DeviceLayers(
            device=share.device, pod=share.host or head.name, layers=share.layers, mebibytes=share.mebibytes
        )
        for share in placement.devices
    ]
    return Layers(
        group=head.group,
        head=head.name,
        total=placement.layers,
        on_cpu=placement.cpu.layers,
        cpu_mebibytes=placement.cpu.mebibytes,
        devices=devices,
    )
