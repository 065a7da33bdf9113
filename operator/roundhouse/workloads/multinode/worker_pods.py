"""The pod templates of an endpoint's workers: a head's pod, less what serves requests."""

import copy
from dataclasses import dataclass, replace
from importlib.resources import files

from pydantic import ConfigDict

from roundhouse.api import names
from roundhouse.api.base import Free, Model
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint, PodTemplate
from roundhouse.api.errors import SpecError
from roundhouse.api.limits import LIMITS_ANNOTATION
from roundhouse.api.names import Object
from roundhouse.api.status import Reason
from roundhouse.engines.registry import ENGINES
from roundhouse.settings.command import Command
from roundhouse.settings.values import WorkerPods
from roundhouse.workloads.launch.configure import Launch, own_variables
from roundhouse.workloads.multinode import networking
from roundhouse.workloads.multinode.topology import Layout, Member, are_peers, blaming
from roundhouse.workloads.pod import prestop as draining
from roundhouse.workloads.pod.accelerators import Hardware
from roundhouse.workloads.pod.devices import devices_of
from roundhouse.workloads.pod.images import default_image
from roundhouse.workloads.pod.overlay import overlay
from roundhouse.workloads.pod.storage import Storage, storage_of
from roundhouse.workloads.pod.template import pod_template

_LINES = [line.strip() for line in files(__package__).joinpath("hold.sh").read_text().splitlines()]
HOLD_SCRIPT = "\n".join(line for line in _LINES if line and not line.startswith("#"))

_FOR_THE_GATEWAY = (names.SERVED_MODEL_ANNOTATION, names.ADAPTERS_ANNOTATION, LIMITS_ANNOTATION)
_FOR_SERVING = ("ports", "startupProbe", "readinessProbe", "livenessProbe")
_HEADS_OWN = (*_FOR_SERVING, "lifecycle", "command", "args")


class WorkerSet(Model):
    """Part of a stored revision: add only fields with defaults."""

    model_config = ConfigDict(extra="ignore")

    name: str
    pods: int
    accelerator: str
    devices: int
    """For each pod."""
    pod: Free


@dataclass(frozen=True)
class Built:
    workers: WorkerSet
    parts: list[Object]
    warnings: list[str]


def with_group_image(
    endpoint: Endpoint, head: Launch, hardware: Hardware, layout: Layout, config: ClusterConfig
) -> Endpoint:
    """A head without devices takes its workers' image: two builds may not speak one protocol."""
    spec = endpoint.spec
    holders = [each.hardware for each in layout.members if each.hardware.family != "cpu"]
    if spec.image or hardware.family != "cpu" or not holders:
        return endpoint
    image = default_image(spec.engine, head.command.image_variant, holders[0], config)
    return endpoint.model_copy(update={"spec": spec.model_copy(update={"image": image})})


def build_workers(
    endpoint: Endpoint, head: Launch, head_image: str, layout: Layout, config: ClusterConfig, home: str
) -> list[Built]:
    built = []
    for index, (member, pods) in enumerate(zip(layout.members, head.settings.workers, strict=True)):
        launch = _launch(endpoint, head, pods)
        spec = member.spec if pods.devices else member.spec.model_copy(update={"image": head_image})
        own = endpoint.model_copy(update={"spec": spec})
        storage = storage_of(own, launch.command.weights, config)
        _check_shareable(storage, endpoint)
        inherited = _inherited(endpoint.spec.pod_template) if are_peers(spec) else PodTemplate()
        with blaming(index):
            built.append(_built(own, member, launch, storage, inherited, config, home))
    return built


def _launch(endpoint: Endpoint, head: Launch, pods: WorkerPods) -> Launch:
    engine = ENGINES[endpoint.spec.engine]
    assert engine.spreading
    if engine.spreading.are_peers:
        command, flags, env = copy.deepcopy(head.command), head.flags, head.env
    else:
        command, flags, env = Command(engine.syntax), [], []
    engine.spreading.worker(head.settings, pods, command)
    return replace(
        head,
        settings=replace(head.settings, family=pods.family, devices=pods.devices),
        command=command,
        args=command.arguments(flags),
        env=[*own_variables(command), *env],
    )


def _check_shareable(storage: Storage, endpoint: Endpoint) -> None:
    if storage.claims and storage.cache.access_mode != "ReadWriteMany":
        whose = "the chart's cache.default" if endpoint.spec.cache is None else "it"
        raise SpecError(
            Reason.INVALID_SPEC,
            f"cache: every worker loads the model, but {whose} is ReadWriteOnce, which suits one node; "
            "give cache a size with accessMode: ReadWriteMany, or set cache: {node: true}, or cache: {}",
        )


def _inherited(template: PodTemplate) -> PodTemplate:
    """It has been laid over the head's pod already, so its shape is known."""
    spec = _without(template.spec, ("readinessGates",))
    if spec.get("containers"):
        spec["containers"] = [
            _without(each, _HEADS_OWN) if each["name"] == names.ENGINE_CONTAINER else each
            for each in spec["containers"]
        ]
    return template.model_copy(update={"spec": spec})


def _built(
    endpoint: Endpoint,
    member: Member,
    launch: Launch,
    storage: Storage,
    inherited: PodTemplate,
    config: ClusterConfig,
    home: str,
) -> Built:
    spec = endpoint.spec
    devices = devices_of(endpoint, member.hardware, launch.settings)
    as_head = pod_template(endpoint, launch, member.hardware, devices, storage, config, home)
    generated = _as_worker(as_head, member.name, launch, draining.drain_seconds(spec, launch.settings))
    pod = networking.addressable(overlay(overlay(generated, inherited), spec.pod_template))
    if not are_peers(spec):
        networking.check_unpublished(pod)
    workers = WorkerSet(
        name=member.name,
        pods=len(member.hosts),
        accelerator=member.hardware.name,
        devices=launch.settings.devices,
        pod=pod,
    )
    return Built(workers, storage.claims + devices.templates, draining.hook_warnings(generated, pod))


def _as_worker(head: Object, name: str, launch: Launch, drain_seconds: int) -> Object:
    (container,) = head["spec"]["containers"]
    # Readiness says only that the head may start. Whether a worker is alive, its head finds out.
    kept = ("startupProbe", "readinessProbe") if launch.command.ready_check else ()
    container = _without(container, _FOR_SERVING) | {key: container[key] for key in kept}
    arguments = [str(launch.command.group_port), str(drain_seconds)]
    hold = ["bash", "-pc", f"{HOLD_SCRIPT}\n{draining.KILL_SCRIPT}", "hold", *arguments]
    container["lifecycle"] = {"preStop": {"exec": {"command": hold}}}
    labels = head["metadata"]["labels"] | {names.ROLE_LABEL: names.WORKER_ROLE, names.WORKER_SET_LABEL: name}
    annotations = _without(head["metadata"]["annotations"], _FOR_THE_GATEWAY)
    return {
        "metadata": {"labels": labels, "annotations": annotations},
        "spec": head["spec"] | {"containers": [container]},
    }


def _without(fields: Object, keys: tuple[str, ...]) -> Object:
    return {key: value for key, value in fields.items() if key not in keys}
