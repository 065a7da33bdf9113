"""How many pods an endpoint that is awake should have."""

import math

from roundhouse.api.durations import seconds_of
from roundhouse.api.endpoint import Spec
from roundhouse.autoscaling.demand import Demand

_USUAL_CONCURRENCY = 8


def target_concurrency(spec: Spec) -> int:
    return spec.scaling.target_concurrency or spec.options.max_batch_size or _USUAL_CONCURRENCY


def awake_replicas(spec: Spec, current: int, demand: Demand, now: float) -> int:
    """Up at once. Down only to what the whole quiet window needed, and only if all of it was seen."""
    window_began = now - seconds_of(spec.scaling.scale_down_delay)
    target = target_concurrency(spec)
    is_seen = demand.is_complete and demand.watched_since <= window_began
    kept = min(current, math.ceil(demand.peak_since(window_began) / target)) if is_seen else current
    return min(max(kept, math.ceil(demand.total / target), spec.replicas), spec.most_replicas)
