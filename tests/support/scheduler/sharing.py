"""Short ways to write a pool with sharing and its members. Sizes are in GiB, and each device has 24."""

from dataclasses import replace

from roundhouse.api.quantities import GIB
from roundhouse.api.standby import EngineState
from roundhouse.scheduler.inputs import (
    Member,
    MemberPod,
    Node,
    NodeCheck,
    PodRequest,
    Rules,
    Sharing,
    Slot,
    SlotState,
)
from tests.support.scheduler.inputs import EVERY_NODE, NOW, Lab

DEVICE = 24 * GIB


def checked(name, devices, **fields):
    """Return a node that has passed its check, with ready placeholders for the devices `a0`, `a1`..."""
    node = replace(Node(name, devices, check=NodeCheck(DEVICE)), **fields)
    memory = node.check.device_memory if node.check else 0
    slots = [Slot(each, SlotState.READY, f"{name}{each}", device_memory=memory) for each in range(devices)]
    return replace(node, slots=fields.get("slots", tuple(slots)))


class SharedLab(Lab):
    def __init__(self, standby=100, rules=None, **devices):
        sharing = Sharing(standby_memory=None if standby is None else standby * GIB)
        super().__init__(replace(rules or Rules(), sharing=sharing))
        self.nodes = [checked(name, count) for name, count in devices.items()]

    def orders(self, *members, now=NOW):
        return [(each.member, each.action.name) for each in self.decide(*members, now=now).engine_orders]

    @property
    def devices_by_holder(self):
        return {
            holder.member: [f"{seat.node}{slot}" for seat in holder.seats for slot in seat.slots]
            for holder in self.state.holders
        }

    @property
    def on_standby(self):
        return [each.member for each in self.state.standby]

    @property
    def stopped(self):
        """The reason for each pod that the pool deletes, by member."""
        return {each.member: each.cause.reason for each in self.decision.pods_to_stop if each.cause}


def asleep(name, share=None, devices=1, nodes=EVERY_NODE, **fields):
    """Return a member without a pod that wants none. Without a share it takes whole devices."""
    request = PodRequest("head", devices, frozenset(nodes), share and int(share * GIB))
    return Member(name, (request,), **{"wanted": 0, "may_be_on_standby": True} | fields)


def requested(member, since=NOW):
    """Return the member with a held request, and with a gated pod if it has no other."""
    (request,) = member.pod_requests
    gated = MemberPod("next", "head", request.devices, is_bound_by_pool=True, share=request.share)
    return replace(member, wanted=1, waiting_since=since, pods=member.pods or (gated,))


def awake(name, share=None, on="a0", remainder=1, host=4, **fields):
    """Return a member with a ready pod that can go on standby. `on` has its devices, separated by spaces."""
    member = asleep(name, share, len(on.split()), wanted=1, **fields)
    (request,) = member.pod_requests
    pod = MemberPod(
        "pod",
        "head",
        request.devices,
        node=on[0],
        is_bound=True,
        ready_since=0,
        is_bound_by_pool=True,
        share=request.share,
        device_ids=tuple(on.split()),
        memory=request.share or DEVICE * 9 // 10,
        engine_state=EngineState.AWAKE,
        remainder=int(remainder * GIB),
        host_memory=host * GIB,
    )
    return replace(member, pods=(pod,))


def with_pod(member, **fields):
    return replace(member, pods=(replace(member.pods[0], **fields),))


def in_state(member, state, **fields):
    return with_pod(member, engine_state=EngineState(state), **fields)


def suspended(*arguments, **fields):
    """Return a member on standby, from the arguments of `awake`."""
    return replace(in_state(awake(*arguments, **fields), "suspended"), wanted=0)
