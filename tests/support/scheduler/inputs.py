"""Short ways to write a pool's members."""

from roundhouse.scheduler.inputs import Member, MemberPod, Node, PodRequest, Rules
from roundhouse.scheduler.reporting.status import build_status
from roundhouse.scheduler.schedule import schedule
from roundhouse.scheduler.snapshot import PoolSnapshot
from roundhouse.scheduler.state import PoolState
from tests.support.scheduler.history import pool_of

NOW = 10_000
EVERY_NODE = frozenset("abc")


def member(name, devices=1, nodes=EVERY_NODE, wanted=1, **fields):
    return Member(name, (PodRequest("head", devices, frozenset(nodes)),), wanted, **fields)


def waiter(name, devices=1, since=NOW, **fields):
    return member(name, devices, waiting_since=since, **fields)


def running(name, node="a", devices=1, ready_since=0, **fields):
    return MemberPod(name, "head", devices, node, is_bound=True, ready_since=ready_since, **fields)


def gated(name, devices=1):
    return MemberPod(name, "head", devices)


def holder(name, devices=1, node="a", ready_since=0, **fields):
    return member(name, devices, pods=(running(f"{name}-0", node, devices, ready_since),), **fields)


class Lab:
    """A pool that carries its state from one decision to the next."""

    def __init__(self, rules=None, **devices):
        self.rules = rules or Rules()
        self.nodes = [Node(name, count) for name, count in devices.items()]
        self.state = PoolState()

    def decide(self, *members, now=NOW):
        self.members = members
        self.decision = schedule(self.rules, self.nodes, members, self.state, now)
        self.state = self.decision.state
        return self.decision

    def status(self, before=None, problem=None, now=NOW):
        """Return the status that stores the last decision."""
        snapshot = PoolSnapshot(self.rules, self.nodes, self.members, self.state, now)
        return build_status(pool_of(self.rules, before), snapshot, self.decision, problem)

    def degraded(self, now=NOW):
        """Return the reason and the message of the Degraded condition."""
        condition = self.status(now=now)["conditions"][1]
        return condition["reason"], condition.get("message", "")

    def victims(self, *members, now=NOW):
        return [each.victim for each in self.decide(*members, now=now).preemptions]

    @property
    def nodes_by_holder(self):
        found = {}
        for holder in self.state.holders:
            found.setdefault(holder.member, []).extend(seat.node for seat in holder.seats)
        return found
