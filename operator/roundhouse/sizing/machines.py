"""Machines and their devices, as people write them or as a cluster's nodes tell."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from roundhouse.api.base import did_you_mean
from roundhouse.api.errors import InputError
from roundhouse.api.names import Object
from roundhouse.api.redaction import shortened
from roundhouse.scheduler.nodes import nodes_of, usable_nodes
from roundhouse.sizing.model import GIB, MIB

MAX_DEVICES = 64
MAX_MACHINES = 16

# In MiB. Cards with error correction offer less than their name says.
_NVIDIA = {
    "T4": 15_360,
    "L4": 23_034,
    "A10": 23_028,
    "A10G": 23_028,
    "A30": 24_576,
    "A40": 46_068,
    "L40": 46_068,
    "L40S": 46_068,
    "H100": 81_559,
    "H200": 143_771,
    "B200": 183_359,
    "P40": 23_040,
    "A5000": 24_564,
    "A6000": 49_140,
    "3090": 24_576,
    "4080": 16_376,
    "4090": 24_564,
    "5090": 32_607,
}
_AMD = {"MI210": 65_520, "MI300X": 196_592, "MI325X": 262_128, "7900XTX": 24_560}
_SEVERAL_SIZES = {"A100": (40, 80), "V100": (16, 32), "M40": (12, 24), "P100": (12, 16), "3060": (8, 12)}
_SIZE = r"(?P<size>[0-9]{1,9}(?:\.[0-9]{1,3})?) ?(?P<unit>[MGT])I?B?"
_UNITS = {"M": MIB, "G": GIB, "T": 1024 * GIB}
_TIMES = "[X*\N{MULTIPLICATION SIGN}]"
_DEVICES = re.compile(
    rf"(?:(?P<count>[0-9]{{1,3}}) ?{_TIMES} ?)?(?P<card>.*?)(?:(?<![0-9.]){_SIZE})?"
    rf"(?: ?{_TIMES} ?(?P<count_after>[0-9]{{1,3}}))?"
)
# In what is left as the card's name.
_ANOTHER_MACHINE = re.compile(rf"[,+]|[0-9] ?[MGT]I?B|(?:^| )[0-9]+ ?{_TIMES}(?![A-Z])")
_FILLER = re.compile(r"NVIDIA|AMD|GEFORCE|TESLA|RADEON|INSTINCT|RTX|RX|SXM[0-9]?|PCIE|[-_: ]")
_LABELS = {
    "nvidia": ("nvidia.com/gpu.memory", "nvidia.com/gpu.product"),
    "amd": ("amd.com/gpu.vram", "amd.com/gpu.product-name"),
}


@dataclass(frozen=True)
class Machine:
    name: str
    accelerator: str
    """`nvidia`, `amd`, or `cpu`, whose one device is the machine's memory."""
    count: int
    memory: int
    """Of each device."""
    card: str = ""
    selector: dict[str, str] = field(default_factory=dict, compare=False)

    def __str__(self) -> str:
        """`parse_machines` reads it back."""
        size = f"{self.memory // GIB}GiB" if self.memory % GIB == 0 else f"{self.memory // MIB}MiB"
        if self.accelerator == "cpu":
            return f"cpu:{size}"
        return f"{self.count}x{self.card or ('amd:' if self.accelerator == 'amd' else '') + size}"


def parse_machines(texts: Iterable[str]) -> list[Machine]:
    machines = [_machine(text, f"machine {number}") for number, text in enumerate(texts, 1)]
    if len(machines) > MAX_MACHINES:
        raise InputError(f"--devices: more than the limit of {MAX_MACHINES} machines")
    if any(each.accelerator == "cpu" for each in machines[1:]):
        raise InputError("--devices: only the first machine, which is the head, can be planned for as cpu")
    if {"nvidia", "amd"} <= {each.accelerator for each in machines}:
        raise InputError(
            "--devices: several machines must all have devices of one maker, as they share an image"
        )
    return machines


def _machine(text: str, name: str) -> Machine:
    words = " ".join(text.upper().split())
    problem = f"--devices {shortened(text, 40)!r}"
    found = _DEVICES.fullmatch(words) if 0 < len(words) <= 80 else None
    if not found or _ANOTHER_MACHINE.search(found["card"]) or (found["count"] and found["count_after"]):
        raise InputError(
            f"{problem}: write one machine, such as 4x24GB or 2xH100, and repeat the flag for more"
        )
    count = int(found["count"] or found["count_after"] or 1)
    card = _FILLER.sub("", found["card"])
    is_amd = card in _AMD or re.search(r"AMD|RADEON|RX ?[0-9]|MI[0-9]", words)
    accelerator = "cpu" if card == "CPU" else "amd" if is_amd else "nvidia"
    most = 1 if accelerator == "cpu" else MAX_DEVICES
    if not 1 <= count <= most:
        raise InputError(f"{problem}: the count must be from 1 to {most}")
    if card in _SEVERAL_SIZES and not found["size"]:
        sizes = " or ".join(f"{card}-{size}GB" for size in _SEVERAL_SIZES[card])
        raise InputError(f"{problem}: it comes in several sizes; write {sizes}")
    cards = _NVIDIA | _AMD
    memory = _bytes(found) if found["size"] else None
    if card in cards and (memory is None or 0.9 < cards[card] * MIB / max(memory, 1) <= 1):
        return Machine(name, accelerator, count, cards[card] * MIB, card)
    if memory is None:
        hint = did_you_mean(card, [*cards, *_SEVERAL_SIZES], cutoff=0.8)
        raise InputError(f"{problem}: give the memory with its unit, as in 2x24GB or cpu:64GB{hint}")
    if not MIB <= memory <= 64 * _UNITS["T"]:
        raise InputError(f"{problem}: the memory must be from 1MiB to 64TiB")
    return Machine(name, accelerator, count, memory)


def _bytes(found: re.Match[str]) -> int:
    """Memory is sold in powers of two, whether the box says GB or GiB."""
    return int(float(found["size"]) * _UNITS[found["unit"]]) // MIB * MIB


def machines_of(nodes: list[Object]) -> tuple[list[Machine], list[str]]:
    """Those with devices, or where there are none, each node's memory; and notes on what is left out."""
    machines, notes = [], []
    by_name = {node["metadata"]["name"]: node for node in nodes}
    has_devices = False
    for accelerator, (memory_label, product_label) in _LABELS.items():
        resource = f"{accelerator}.com/gpu"
        usable = usable_nodes({"tolerations": [{"key": resource, "operator": "Exists"}]}, nodes, ())
        for node in nodes_of({}, resource, nodes, ()):
            has_devices = True
            labels = by_name[node.name]["metadata"].get("labels", {})
            memory = _labelled_memory(labels.get(memory_label, ""))
            if not node.is_open or node.name not in usable:
                notes.append(f"{node.name} is left out: it is not ready, cordoned or tainted.")
            elif not memory:
                notes.append(f"{node.name} is left out: it has no size in the label {memory_label}.")
            else:
                count = min(node.devices, MAX_DEVICES)
                replicas = labels.get("nvidia.com/gpu.replicas", "")
                shares = max(int(replicas), 1) if replicas.isdecimal() else 1
                if shares > 1 or "-MIG-" in labels.get(product_label, ""):
                    count = 1
                    notes.append(f"{node.name} offers shares of its devices, so a pod counts on one.")
                if labels.get("nvidia.com/gpu.sharing-strategy") == "mps":
                    memory //= shares
                selector = {key: labels[key] for key in (memory_label, product_label) if key in labels}
                machines.append(Machine(node.name, accelerator, count, memory, selector=selector))
    if has_devices:
        return machines, notes
    usable = usable_nodes({}, nodes, ())
    for node in nodes_of({}, "memory", nodes, ()):
        if node.is_open and node.name in usable:
            machines.append(Machine(node.name, "cpu", 1, node.devices // MIB * MIB))
    return machines, ["No node offers nvidia.com/gpu or amd.com/gpu, so this plan is for the CPU."]


def _labelled_memory(text: str) -> int:
    """NVIDIA's labeller writes MiB with no unit, and AMD's writes 16G."""
    found = re.fullmatch(_SIZE, f"{text}M" if text.isdecimal() else text.upper())
    return _bytes(found) if found else 0
