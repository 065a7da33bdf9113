"""Which devices a server ran on, and how many."""

import re

from roundhouse.api.names import Object
from roundhouse.importers.data import whole_number
from roundhouse.importers.expansion import known
from roundhouse.importers.workload import Workload, quotable

_RESOURCES = {"nvidia.com/gpu": "nvidia", "amd.com/gpu": "amd", "habana.ai/gaudi": "gaudi"}
_IMAGES = {"rocm": "amd", "gaudi": "gaudi", "intel-cpu": "cpu"}
# The first that is set counts, as it chooses among the devices that the later ones let in.
_LISTS = {
    "CUDA_VISIBLE_DEVICES": "nvidia",
    "NVIDIA_VISIBLE_DEVICES": "nvidia",
    "HIP_VISIBLE_DEVICES": "amd",
    "ROCR_VISIBLE_DEVICES": "amd",
    "HABANA_VISIBLE_DEVICES": "gaudi",
}


def accelerator_of(workload: Workload) -> Object:
    """Takes what names devices out of the workload's resources and variables."""
    _from_resources(workload)
    _from_variables(workload)
    of_image = next((family for word, family in _IMAGES.items() if word in workload.image), None)
    family = of_image or workload.family
    if other := re.search(r"xpu|neuron|\btpu\b", workload.image):
        workload.warn(f"its image is built for {other[0]} devices, for which there is no accelerator type")
    if family is None and not workload.states_devices:
        workload.note("the file does not say which devices it ran on, so accelerator.type is nvidia")
        family = "nvidia"
    if family in (None, "cpu") or workload.devices == 0:
        workload.note("it asks for no GPU, so the endpoint runs on the CPU; accelerator.type changes that")
        return {}
    if workload.devices:
        return {"type": family, "count": workload.devices}
    shards = (workload.text("SM_NUM_GPUS") or workload.text("NUM_SHARD")).strip()
    if re.fullmatch(r"[1-9][0-9]{0,2}", shards):
        return {"type": family, "count": int(shards)}
    if workload.text("SHARDED") == "false":
        return {"type": family, "count": 1}
    workload.warn("the file does not say how many GPUs it ran on; set accelerator.count, or it gets one")
    return {"type": family}


def _from_resources(workload: Workload) -> None:
    for amounts in workload.resources.values():
        for name in [name for name in amounts if name in _RESOURCES or name.startswith("nvidia.com/")]:
            if not (count := whole_number(amounts.pop(name), quotable(name))):
                continue
            workload.family, workload.devices = _RESOURCES.get(name, "nvidia"), count
            if name not in _RESOURCES:
                workload.warn(
                    f"it asked for {quotable(name)}, and accelerator.type nvidia takes whole GPUs; add a "
                    "profile with that resource to the chart's accelerators, and name it there"
                )


def _from_variables(workload: Workload) -> None:
    lists = {name: workload.text(name).strip() for name in _LISTS if workload.text(name).strip()}
    for name in _LISTS:
        workload.variables.pop(name, None)  # a machine's own numbers mean nothing in a pod
    if not lists:
        return
    name, listed = next(iter(lists.items()))
    workload.family = workload.family or _LISTS[name]
    if workload.devices and "\0" in listed:
        return
    if known(listed, name) in ("void", "none", "-1"):
        workload.devices = workload.devices if workload.namespace or workload.labels else 0
    elif listed != "all":
        count = len(listed.strip(",").split(","))
        workload.devices = min(count, workload.devices or count)
    workload.note(f"{name} is left out: Kubernetes chooses the devices, and accelerator says how many")
