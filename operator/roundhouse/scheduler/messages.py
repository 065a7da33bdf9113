"""Why a member waits. No message holds an age, so a status changes only when the facts do."""

from roundhouse.api.durations import worded
from roundhouse.scheduler.inputs import Member
from roundhouse.scheduler.packing import arrangements
from roundhouse.scheduler.placement import Plan
from roundhouse.scheduler.preemption import Candidate
from roundhouse.scheduler.snapshot import Books, counted, listed, load_of
from roundhouse.scheduler.state import Grant, Setback, Wait


def impossible(books: Books, member: Member) -> Wait | None:
    if not member.parts:
        return Wait("what its pods need is not known yet")
    needs = f"it needs {_need(member)}"
    if sum(part.devices for part in member.parts) > books.cap:
        return Wait(f"{needs}, and the pool's capacity is {books.cap}", never_fits=True)
    empty = {name: node.devices for name, node in books.nodes.items()}
    if next(arrangements(member.parts, empty), None) is not None:
        return None
    usable = [empty[name] for name in _usable(books, member)]
    if not any(empty.values()):
        why = "the pool's nodes offer none"
    elif not usable:
        why = "its node selector, affinity, tolerations or volumes rule out every node of the pool"
    elif len(member.parts) == 1:
        why = f"the largest node that it can use has {max(usable)}"
    else:
        why = f"they do not fit the nodes that it can use, which have {sum(usable)} in all"
    return Wait(f"{needs}, and {why}", never_fits=True)


def blocked(books: Books, member: Member) -> Wait:
    """For one that no eviction it may ask for would help."""
    usable = _usable(books, member)
    holders = [
        books.members[grant.member]
        for grant in books.grants.values()
        if books.rules.capacity is not None or not set(grant.nodes).isdisjoint(usable)
    ]
    causes = {
        "pinned members hold devices": [each.name for each in holders if each.pinned],
        "members of higher priority hold devices": [
            each.name for each in holders if each.priority > member.priority and not each.pinned
        ],
        "pods outside the pool hold devices": [name for name in usable if books.nodes[name].foreign],
        "nodes are cordoned or not ready": [name for name in usable if not books.nodes[name].is_open],
    }
    if (setback := books.setbacks.get(member.name)) and books.now < setback.evict_at:
        causes["it displaces nobody for now, as its last pod was not scheduled"] = list(setback.nodes)
    said = [f"{cause} ({listed(names)})" if any(names) else cause for cause, names in causes.items() if names]
    return Wait(f"waiting for {_need(member)}: {'; '.join(said)}")


def queued(books: Books, plan: Plan, reserved: dict[str, str], is_leaving: bool) -> Wait:
    lasting = [each for each in plan.victims if each.evictable_at > books.now]
    not_before = max((each.evictable_at for each in lasting if each.is_ready), default=None)
    ahead = [reserved[node] for node in load_of(plan.seats) if node in reserved]
    if lasting and not ahead:
        message = "waiting for " + listed(_excuse(books, each) for each in lasting)
    elif is_leaving and not ahead:
        message = "waiting for its own last pod to stop"
    else:
        message = f"waiting in the queue behind {listed(ahead or reserved.values())}"
    return Wait(message, not_before=not_before)


def _excuse(books: Books, holder: Candidate) -> str:
    if not holder.is_ready:
        return f"{holder.member.name} to load and serve its requests"
    if holder.member.waiting_since is not None:
        return f"{holder.member.name} to serve the requests that waited for it"
    return f"{holder.member.name} to have had its minResidency of {worded(books.rules.min_residency)}"


def draining(books: Books, grant: Grant) -> Wait:
    near = [each.member for each in books.leavers if each.seat.node in grant.nodes]
    names = sorted(near or (each.member for each in books.leavers))
    if not names:
        return Wait(f"waiting for room under the pool's capacity of {books.cap}")
    whom = listed("its own last pod" if name == grant.member else name for name in names)
    return Wait(f"waiting for {whom} to finish running requests and stop")


def backing_off(setback: Setback) -> Wait:
    where = f" on {setback.nodes[-1]}" if setback.nodes and setback.nodes[-1] else ""
    return Wait(
        f"its pod was not scheduled{where} although devices were free, and it will be tried again;"
        " check that the node has the CPU, memory and volumes that it asks for"
    )


def unasked(member: Member) -> Wait:
    return Wait(f"waiting for {_need(member)} to come free; it displaces others only for a request")


def _need(member: Member) -> str:
    sizes = [part.devices for part in member.parts if part.devices]
    return counted(sum(sizes)) + (f" for {len(sizes)} pods" if len(sizes) > 1 else "")


def _usable(books: Books, member: Member) -> list[str]:
    return [name for name in books.nodes if any(p.devices and books.may_use(p, name) for p in member.parts)]
