"""Turns the running totals that other gateways report into the spending that is new since the last report."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

from roundhouse.api.demand import BucketReport, BucketReports, SpendingReport
from roundhouse.gateway.auth.bucket import MAX_DEBT_MINUTES

MAX_GAP_SECONDS = 60
"""After a silence up to this long, all that a gateway has spent meanwhile counts."""
RESERVATION_SECONDS = 10
"""How long the reservations of a silent gateway count. It may have died, and its requests with it."""

# After this long, nothing that a gateway reported counts against a limit any more.
_FORGET_SECONDS = MAX_DEBT_MINUTES * 60


class NewSpending(NamedTuple):
    """What one key or end user has spent through another gateway. Negative amounts are refunds."""

    key_name: str
    owner: str
    requests: float
    tokens: float


class _LastReport(NamedTuple):
    heard_at: float
    buckets: BucketReports
    # The keys that were not known here. For these, `buckets` has the totals that were last counted, if any.
    skipped_names: Container[str] = ()


class PeerLedger:
    """Remembers each other gateway's last report, also while that gateway is silent."""

    def __init__(self) -> None:
        # By gateway id.
        self._last_reports: dict[str, _LastReport] = {}

    def record(self, report: SpendingReport, key_names: Container[str], now: float) -> list[NewSpending]:
        """Remember a gateway's report, and return the spending in it that was not counted yet.

        A key that is not in `key_names` is skipped, so that its spending is new once the key is known here.
        It may also be one that was deleted and is about to be created again, with days of totals.
        """
        reported = _buckets_of(report)
        last = self._last_reports.get(report.gateway) or _LastReport(-math.inf, {})
        buckets = {name: owners for name, owners in reported.items() if name in key_names}
        skipped = {name: last.buckets.get(name, {}) for name in reported if name not in key_names}
        self._last_reports[report.gateway] = _LastReport(now, buckets | skipped, set(skipped))
        spending = []
        for key_name, owners in buckets.items():
            previous = last.buckets.get(key_name, {})
            is_up_to_date = now - last.heard_at <= MAX_GAP_SECONDS and key_name not in last.skipped_names
            for owner, current in owners.items():
                requests, tokens = _growth(previous.get(owner), current)
                if not is_up_to_date:  # The growth may be hours old, so only what has not leaked counts.
                    requests = min(requests, current.recent_requests)
                    tokens = min(tokens, current.recent_tokens)
                if requests or tokens:
                    spending.append(NewSpending(key_name, owner, requests, tokens))
        return spending

    def reservations(self, now: float) -> Iterator[tuple[str, str, BucketReport]]:
        """Yield the key's name, the owner and the report of each bucket with reservations at a gateway."""
        for heard_at, buckets, _ in self._last_reports.values():
            if now - heard_at <= RESERVATION_SECONDS:
                for key_name, owners in buckets.items():
                    for owner, report in owners.items():
                        if report.reserved_prompt_tokens or report.reserved_completion_tokens:
                            yield key_name, owner, report

    def forget_departed(self, now: float) -> None:
        """Drop the reports of the gateways that have long been silent."""
        for gateway, last in list(self._last_reports.items()):
            if now - last.heard_at > _FORGET_SECONDS:
                del self._last_reports[gateway]


def _buckets_of(report: SpendingReport) -> BucketReports:
    """Return a report's buckets. Those of a gateway that reports only totals get the serial 0."""
    if report.buckets is not None:
        return report.buckets
    return {
        key_name: {owner: BucketReport(0, *totals) for owner, totals in owners.items()}
        for key_name, owners in report.keys.items()
    }


def _growth(previous: BucketReport | None, current: BucketReport) -> tuple[float, float]:
    """Return the (requests, tokens) that another gateway spent between two reports of a bucket."""
    # A bucket that was deleted and created again has begun its totals at 0.
    if previous is None or previous.serial != current.serial:
        return current.requests, current.tokens
    if not current.serial and current.requests < previous.requests:  # Without serials, the only sign of that.
        return current.requests, current.tokens
    return current.requests - previous.requests, current.tokens - previous.tokens
