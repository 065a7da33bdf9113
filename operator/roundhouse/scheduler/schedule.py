"""Who gets a pool's devices. docs/pools.md states the rules."""

from collections.abc import Sequence
from dataclasses import replace

from roundhouse.scheduler import messages as wording
from roundhouse.scheduler.admission import hasten, serve_queue, share_rest
from roundhouse.scheduler.inputs import Member, Node, Rules
from roundhouse.scheduler.snapshot import Books
from roundhouse.scheduler.state import Decision, Displacement, Doomed, Ledger
from roundhouse.scheduler.sync import keep_up
from roundhouse.scheduler.ungate import stalled_grants, start

_MOST_ROUNDS = 16


def decide(
    rules: Rules, nodes: Sequence[Node], members: Sequence[Member], ledger: Ledger, now: float
) -> Decision:
    # One step can make room for an earlier one, so they are repeated until the ledger is at rest.
    evictions: list[Displacement] = []
    for _ in range(_MOST_ROUNDS):
        decision = _round(Books(rules, nodes, members, ledger, now))
        evictions += decision.evictions
        if decision.ledger == ledger:
            break
        ledger = decision.ledger
    else:
        decision = replace(decision, recheck_at=now + 1)
    return replace(decision, evictions=tuple(evictions))


def _round(books: Books) -> Decision:
    keep_up(books)
    reservations = serve_queue(books)
    has_moved = hasten(books, stalled_grants(books), reservations)
    # What an eviction or a move leaves over is the queue's first, in the next round.
    if not has_moved and not books.evictions:
        share_rest(books, reservations)
    stalled = stalled_grants(books)
    releases = start(books, stalled)
    for name, numbers in books.replicas().items():
        if all(number in stalled for number in numbers):
            grant = books.grants[numbers[0]]
            books.waits[name] = wording.draining(books, grant)
            if (since := books.members[name].waiting_since) is not None:
                books.is_due(since + books.members[name].wake_timeout)
    doomed = sorted((each.member, each.seat.pod or "") for each in books.live_leavers())
    return Decision(
        books.ledger(),
        tuple(books.evictions),
        tuple(releases),
        tuple(Doomed(*each) for each in doomed),
        books.waits,
        books.recheck_at,
    )
