"""What the status says of workers, and of where a model's layers are. Pure."""

from contextlib import suppress
from itertools import starmap

from pydantic import ValidationError

from roundhouse.api.names import ENGINE_LABEL, GROUP_LABEL, WORKER_SET_LABEL, Object
from roundhouse.api.pods import group_of, is_live, is_ready, label_of, revision_of
from roundhouse.api.status import DeviceLayers, Layers, Worker
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.engines.llamacpp.layers import parse_placement
from roundhouse.workloads.revisions import Revision

_MOST_WORKERS = 256


def unread_heads(seen: Observed) -> list[Object]:
    """Those whose log has something to say that the status lacks."""
    known = _known(seen)
    return [pod for pod in _serving_heads(seen) if pod["metadata"]["name"] not in known]


def layers_of(seen: Observed) -> list[Layers]:
    """Kept from status to status, as a log is read once and may be rotated away."""
    known = _known(seen)
    found = (known.get(pod["metadata"]["name"]) or _from_log(pod, seen) for pod in _serving_heads(seen))
    return sorted(filter(None, found), key=lambda each: each.group)


def workers_of(seen: Observed, revision: Revision | None) -> list[Worker]:
    sets = {(revision.id, each.name): each for each in revision.workers} if revision else {}
    workers = []
    for pod in sorted(
        filter(is_live, seen.workers), key=lambda pod: (group_of(pod), pod["metadata"]["name"])
    ):
        own = sets.get((revision_of(pod), label_of(pod, WORKER_SET_LABEL)))
        workers.append(
            Worker(
                pod=pod["metadata"]["name"],
                group=group_of(pod),
                node=pod["spec"].get("nodeName"),
                accelerator=_described(own.accelerator, own.devices) if own else None,
                ready=is_ready(pod),
            )
        )
    return workers[:_MOST_WORKERS]


def hardware_of(revision: Revision) -> str:
    """The head's, and then the workers' in all."""
    devices: dict[str, int] = {}
    for each in revision.workers:
        devices[each.accelerator] = devices.get(each.accelerator, 0) + each.pods * each.devices
    return " + ".join(starmap(_described, [(revision.accelerator, revision.devices), *devices.items()]))


def _described(accelerator: str, devices: int) -> str:
    return f"{accelerator} x{devices}" if devices else accelerator


def _serving_heads(seen: Observed) -> list[Object]:
    return [
        pod
        for pod in seen.pods
        if is_ready(pod) and label_of(pod, GROUP_LABEL) and label_of(pod, ENGINE_LABEL) == "llamacpp"
    ]


def _known(seen: Observed) -> dict[str, Layers]:
    known = {}
    for entry in seen.endpoint.status.get("layers", ()):
        with suppress(ValidationError):
            known[entry["head"]] = Layers.model_validate(entry)
    return known


def _from_log(pod: Object, seen: Observed) -> Layers | None:
    placement = parse_placement(seen.news_of(pod).start_log)
    if placement is None:
        return None
    head = pod["metadata"]["name"]
    return Layers(
        group=group_of(pod),
        head=head,
        total=placement.layers,
        on_cpu=placement.cpu.layers,
        cpu_mebibytes=placement.cpu.mebibytes,
        devices=[
            DeviceLayers(
                device=each.device, pod=each.host or head, layers=each.layers, mebibytes=each.mebibytes
            )
            for each in placement.devices
        ],
    )
