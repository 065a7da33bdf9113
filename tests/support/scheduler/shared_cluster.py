"""Devices that book memory, on a virtual clock, with placeholders and with engines that suspend and resume.

It carries out a decision's orders without asking whether they are wise, so a history can check the results.
"""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count

from roundhouse.api.quantities import GIB
from roundhouse.api.standby import EngineState
from roundhouse.scheduler.inputs import Member, MemberPod, Node, NodeCheck, Slot, SlotState
from roundhouse.scheduler.state import EngineAction

STEP = 5
"""Seconds."""
MAX_LOAD_SECONDS = 4 * STEP
MAX_DRAIN_SECONDS = 2 * STEP
MAX_SUSPEND_SECONDS = STEP
PLACEHOLDER_SECONDS = 2 * STEP


@dataclass
class Machine:
    name: str
    devices: int
    memory: int
    is_open: bool = True
    is_checked: bool = True
    taken_outside: set = field(default_factory=set)
    withdrawn: int = 0
    """How many of its devices the node does not advertise."""

    @property
    def uuids(self):
        return [f"GPU-{self.name}-{number}" for number in range(self.devices)]


@dataclass
class Placeholder:
    uuid: str
    ready_at: float
    is_terminating: bool = False


@dataclass
class Pod:
    name: str
    kind: str
    devices: int
    share: int | None
    revision: str
    state: EngineState | None
    node: str | None = None
    uuids: tuple = ()
    memory: int = 0
    done_at: float = 0
    """When its load, drain, suspend or resume ends."""
    ready_since: float | None = None
    gone_at: float | None = None
    has_slept: bool = False
    failure: str | None = None

    @property
    def is_awake(self):
        return self.state in (None, EngineState.AWAKE)

    @property
    def is_changing(self):
        """Whether it starts, suspends or resumes."""
        is_loading = self.node is not None and self.ready_since is None
        return self.gone_at is None and (is_loading or self.state in ("suspending", "resuming"))


@dataclass
class Model:
    name: str
    pod_requests: tuple
    popularity: float
    """The chance of a request in each step."""
    can_standby: bool = False
    remainder: int = 0
    host_memory: int = 0
    keeps_host_memory: bool = False
    max_replicas: int = 1
    priority: int = 0
    pinned: bool = False
    avoided_devices: frozenset = frozenset()
    revision: str = "1"
    wanted: int = 0
    is_unloaded: bool = False
    replicas: int = 0
    waiting_since: float | None = None
    last_used: float | None = None
    in_flight: int = 0
    pods: list = field(default_factory=list)

    @property
    def namespace(self):
        return self.name.partition("@")[2]

    def live(self):
        return [pod for pod in self.pods if pod.gone_at is None]

    def is_serving(self):
        ready = Counter(pod.kind for pod in self.live() if pod.ready_since is not None and pod.is_awake)
        return ready >= Counter(request.kind for request in self.pod_requests)


class SharedCluster:
    def __init__(self, random, machines, models, has_sharing):
        self.random = random
        self.machines = {machine.name: machine for machine in machines}
        self.models = {model.name: model for model in models}
        self.has_sharing = has_sharing
        self.placeholders = {}
        self.now = 1_800_000_000.125
        self._numbers = count()

    def pods(self):
        return [(model, pod) for model in self.models.values() for pod in model.pods]

    def pod(self, order):
        """Return the live pod that an order is about, or None."""
        return next((pod for pod in self.models[order.member].live() if pod.name == order.pod), None)

    def free_uuids(self, machine):
        """Return the devices that the device plugin can still give out."""
        taken = machine.taken_outside | {each.uuid for each in self.placeholders.values()}
        if not self.has_sharing:
            taken |= {uuid for _, pod in self.pods() for uuid in pod.uuids}
        return [uuid for uuid in machine.uuids if uuid not in taken]

    # What the scheduler sees

    def nodes(self):
        return [self._node(machine) for machine in self.machines.values()]

    def _node(self, machine):
        slots = []
        for (node, number), each in self.placeholders.items():
            if node == machine.name and each.ready_at > self.now:
                slots.append(Slot(number, SlotState.STARTING))
            elif node == machine.name:
                state = SlotState.LOST if each.is_terminating else SlotState.READY
                slots.append(Slot(number, state, each.uuid, device_memory=machine.memory))
        check = NodeCheck(machine.memory) if self.has_sharing and machine.is_checked else None
        outside = len(machine.taken_outside)
        advertised = machine.devices - machine.withdrawn
        return Node(machine.name, advertised, outside, machine.is_open, check, tuple(slots))

    def members(self):
        return [
            Member(
                model.name,
                model.pod_requests,
                model.wanted,
                model.waiting_since,
                model.in_flight,
                model.last_used,
                model.priority,
                model.pinned,
                pods=tuple(self._member_pod(model, pod) for pod in model.pods),
                revision=model.revision,
                may_be_on_standby=model.can_standby and not model.is_unloaded,
                avoided_devices=model.avoided_devices,
            )
            for model in self.models.values()
        ]

    def _member_pod(self, model, pod):
        return MemberPod(
            pod.name,
            pod.kind,
            pod.devices,
            pod.node,
            is_bound=pod.node is not None,
            is_terminating=pod.gone_at is not None,
            ready_since=pod.ready_since if pod.gone_at is None else None,
            is_bound_by_pool=self.has_sharing,
            share=pod.share,
            device_ids=pod.uuids if self.has_sharing else (),
            memory=pod.memory if self.has_sharing else 0,
            revision=pod.revision,
            engine_state=pod.state,
            is_drained=pod.state == "draining" and pod.done_at <= self.now,
            remainder=model.remainder,
            host_memory=model.host_memory,
            keeps_host_memory=model.keeps_host_memory and pod.has_slept,
            standby_failure=pod.failure,
        )

    # What the operator does

    def stop(self, pod):
        pod.gone_at = self.now + (self.random.uniform(0, MAX_DRAIN_SECONDS) if pod.node else 0)

    def release(self, pod, order):
        machine = self.machines[order.node]
        pod.node = order.node
        pod.uuids = order.device_ids if self.has_sharing else tuple(self.free_uuids(machine)[: pod.devices])
        pod.memory = order.share if self.has_sharing else machine.memory
        pod.done_at = self.now + self.random.uniform(0, MAX_LOAD_SECONDS)

    def carry_out(self, pod, action):
        """Begin the step of an engine order. Returns whether the pod was not at that step yet."""
        before, after, seconds = {
            EngineAction.DRAIN: (EngineState.AWAKE, EngineState.DRAINING, MAX_DRAIN_SECONDS),
            EngineAction.CANCEL_DRAIN: (EngineState.DRAINING, EngineState.AWAKE, 0),
            EngineAction.SUSPEND: (EngineState.DRAINING, EngineState.SUSPENDING, MAX_SUSPEND_SECONDS),
            EngineAction.RESUME: (EngineState.SUSPENDED, EngineState.RESUMING, MAX_SUSPEND_SECONDS),
        }[action]
        if pod.state is after:
            return False
        assert pod.state is before, (pod, action)
        pod.state, pod.done_at = after, self.now + self.random.uniform(0, seconds)
        pod.has_slept |= after is EngineState.SUSPENDING
        return True

    def hold(self, slots):
        """Keep a placeholder in exactly these slots. The device plugin gives each any free device."""
        in_use = {uuid for _, pod in self.pods() for uuid in pod.uuids}
        for slot, each in list(self.placeholders.items()):
            if slot not in slots or (each.is_terminating and each.uuid not in in_use):
                del self.placeholders[slot]
        for node, number in sorted(slots - self.placeholders.keys()):
            if free := self.free_uuids(self.machines[node]):
                uuid = self.random.choice(free)
                self.placeholders[node, number] = Placeholder(uuid, self.now + PLACEHOLDER_SECONDS)

    # What happens by itself

    def request(self, model):
        if model.is_serving():
            model.last_used, model.in_flight = self.now, int(self.random.random() < 0.5)
        elif model.waiting_since is None:
            model.waiting_since = self.now
        model.wanted, model.is_unloaded = max(model.wanted, 1), False

    def crash_on_standby(self):
        for _, pod in self.pods():
            if not pod.is_awake:
                pod.failure = "its engine restarted"

    def advance(self, pods_to_stop):
        self.now += STEP
        for model in self.models.values():
            self._scale(model, pods_to_stop)
            model.pods = [pod for pod in model.pods if pod.gone_at is None or pod.gone_at > self.now]
            for pod in model.live():
                self._run(pod)
            if model.waiting_since is not None and model.is_serving():
                model.waiting_since, model.last_used = None, self.now

    def _scale(self, model, pods_to_stop):
        state = EngineState.AWAKE if model.can_standby else None
        for request, each in Counter(model.pod_requests).items():
            live = [pod for pod in model.live() if pod.kind == request.kind]
            surplus = len(live) - each * model.replicas
            for _ in range(-surplus):
                name = f"{request.kind}-{next(self._numbers)}"
                model.pods.append(
                    Pod(name, request.kind, request.devices, request.share, model.revision, state)
                )
            # A ReplicaSet's order: the deletion cost counts only among pods that are equally far.
            live.sort(key=lambda pod: (bool(pod.node), bool(pod.ready_since), pod.name not in pods_to_stop))
            for pod in live[: max(0, surplus)]:
                self.stop(pod)

    def _run(self, pod):
        if pod.node is None or pod.done_at > self.now or pod.failure:
            return
        if pod.ready_since is None:
            pod.ready_since = self.now
        elif pod.state is EngineState.SUSPENDING:
            pod.state = EngineState.SUSPENDED
        elif pod.state is EngineState.RESUMING:
            pod.state = EngineState.AWAKE


def gibibytes(random, *choices):
    return int(random.choice(choices) * GIB)
