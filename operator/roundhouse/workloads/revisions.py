"""A revision: the inputs that affect pods, and the pod template that they gave when it was first made."""

import json
from typing import Literal

from pydantic import ConfigDict

from roundhouse.api.base import Free, Model
from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import RESTARTED_AT_ANNOTATION, REVISION_LABEL, SYSTEM_NAMESPACE, Object, digest
from roundhouse.api.status import Setting
from roundhouse.engines.registry import ENGINES
from roundhouse.settings.environment import Variable
from roundhouse.workloads.launch.configure import configure
from roundhouse.workloads.multinode import networking
from roundhouse.workloads.multinode.topology import are_peers, layout_of
from roundhouse.workloads.multinode.worker_pods import WorkerSet, build_workers, with_group_image
from roundhouse.workloads.pod import prestop as draining
from roundhouse.workloads.pod.accelerators import hardware_named
from roundhouse.workloads.pod.devices import devices_of
from roundhouse.workloads.pod.images import check_pair
from roundhouse.workloads.pod.overlay import overlay
from roundhouse.workloads.pod.storage import storage_of
from roundhouse.workloads.pod.template import pod_template

_NOT_IN_PODS = ("replicas", "aliases", "rollout", "scaling", "pool", "routing")


class Revision(Model):
    """Stored in a ControllerRevision, and read by every later release: add only fields with defaults."""

    model_config = ConfigDict(extra="ignore", validate_by_name=True)

    format: Literal[1]
    id: str
    model: str
    accelerator: str
    devices: int
    pod: Free
    parts: list[Free] = []
    """Objects that the pod refers to, such as the cache's claim."""
    adapters: list[str] = []
    settings: list[Setting] = []
    warnings: list[str] = []
    workers: list[WorkerSet] = []
    head_admits_workers: bool = False
    """Workers connect to their head and to each other. Else only the head connects to them."""

    @property
    def pods(self) -> list[Object]:
        """The head's template, and then the workers'."""
        return [self.pod, *(each.pod for each in self.workers)]

    @property
    def device_types(self) -> set[str]:
        """The profiles of the pods that hold devices."""
        own = {self.accelerator} if self.devices else set()
        return own | {each.accelerator for each in self.workers if each.devices}


def revision_id(endpoint: Endpoint, variables: list[Variable]) -> str:
    """Leaves out the chart's values and Roundhouse's version, so that an upgrade restarts no model.

    For the same reason, a given endpoint must keep its id in every release.
    """
    inputs: dict[str, object] = {
        "spec": {key: value for key, value in endpoint.spec.dump().items() if key not in _NOT_IN_PODS},
        "variables": [[variable.name, variable.written] for variable in variables],
        "restartedAt": endpoint.metadata.annotations.get(RESTARTED_AT_ANNOTATION, ""),
    }
    if (seconds := draining.chosen_seconds(endpoint.spec)) is not None:
        inputs["drainSeconds"] = seconds
    return digest(json.dumps(inputs, sort_keys=True), 10)


def build_revision(
    endpoint: Endpoint, variables: list[Variable], config: ClusterConfig, home: str = SYSTEM_NAMESPACE
) -> Revision:
    """`home` is Roundhouse's namespace."""
    spec = endpoint.spec
    hardware = hardware_named(spec.accelerator.type or "cpu", config)
    check_pair(spec.engine, hardware)
    layout = layout_of(endpoint, config)
    launch = configure(endpoint.metadata.name, spec, variables, ENGINES[spec.engine], hardware, layout)
    identity = revision_id(endpoint, variables)
    devices = devices_of(endpoint, hardware, launch.settings)
    storage = storage_of(endpoint, launch.command.weights, config)
    head = with_group_image(endpoint, launch, hardware, layout, config)
    generated = pod_template(head, launch, hardware, devices, storage, config, home)
    pod = draining.with_fitting_grace(generated, overlay(generated, spec.pod_template), spec, launch.settings)
    if spec.workers:
        pod = networking.addressable(pod)
        if not are_peers(spec):
            networking.check_admissible(pod)
    built = build_workers(endpoint, launch, generated["spec"]["containers"][0]["image"], layout, config, home)

    templates = [pod, *(each.workers.pod for each in built)]
    for template in templates:
        template["metadata"]["labels"][REVISION_LABEL] = identity
    parts = [*storage.claims, *devices.templates, *(part for each in built for part in each.parts)]
    of_pods = [*draining.hook_warnings(generated, pod), *(text for each in built for text in each.warnings)]
    if spec.workers and any(template["spec"].get("hostNetwork") for template in templates):
        of_pods.append(networking.UNFENCED)
    return Revision(
        format=1,
        id=identity,
        model=launch.model,
        accelerator=hardware.name,
        devices=launch.settings.devices,
        pod=pod,
        parts=list({part["metadata"]["name"]: part for part in parts}.values()),
        adapters=[name for name, _ in launch.settings.adapters],
        settings=draining.truthful_report(launch.report, spec, launch.settings),
        warnings=launch.warnings + list(dict.fromkeys(of_pods)),
        workers=[each.workers for each in built],
        head_admits_workers=are_peers(spec),
    )
