"""How long a stopping pod may finish its requests, and what the report says about that."""

import math
from collections.abc import Mapping

from roundhouse.api.durations import duration_seconds
from roundhouse.api.endpoint import DEFAULT_DRAIN_TIMEOUT, Spec
from roundhouse.settings.inputs import SettingOutcome, overridden, translated
from roundhouse.settings.values import Settings

GRACE_PERIOD_FIELD = "terminationGracePeriodSeconds"
EXIT_SECONDS = 10
"""What the grace period adds to the drain, for the engine to exit."""


def drain_timeout_seconds(spec: Spec) -> int | None:
    """Return `rollout.drainTimeout` in whole seconds, or None if the spec does not set it."""
    timeout = spec.rollout.drain_timeout
    return None if timeout is None else math.ceil(duration_seconds(timeout))


def drain_seconds(spec: Spec, settings: Settings) -> int:
    """Return how long a stopping pod may take to finish its requests.

    That is `rollout.drainTimeout`, or else TGI's GRACEFUL_TERMINATION_TIMEOUT, or else the default.
    """
    if (seconds := drain_timeout_seconds(spec)) is not None:
        return seconds
    if settings.stop_seconds is not None:
        return settings.stop_seconds
    return int(duration_seconds(DEFAULT_DRAIN_TIMEOUT))


def engine_got_stop_seconds(engine_outcomes: Mapping[str, SettingOutcome]) -> bool:
    """Return whether the engine is told to go on with its requests for `stop_seconds` after SIGTERM."""
    return "stop_seconds" in engine_outcomes and engine_outcomes["stop_seconds"].kind == "translated"


def stop_seconds_outcome(settings: Settings, engine_outcomes: Mapping[str, SettingOutcome]) -> SettingOutcome:
    """Return the report on TGI's GRACEFUL_TERMINATION_TIMEOUT (`stop_seconds`), if it sets the grace period.

    The outcome shows the pod's grace period, after any flag or variable that the engine got for the setting.
    """
    for_engine = engine_outcomes.get("stop_seconds", translated()).result
    for_pod = f"{GRACE_PERIOD_FIELD}={(settings.stop_seconds or 0) + EXIT_SECONDS}"
    note = (
        "" if engine_got_stop_seconds(engine_outcomes) else "only requests through the gateway are waited for"
    )
    return translated(f"{for_engine} {for_pod}".strip(), note)


def overridden_stop_seconds_outcome(
    spec: Spec, engine_outcomes: Mapping[str, SettingOutcome]
) -> SettingOutcome | None:
    """Return the report on TGI's GRACEFUL_TERMINATION_TIMEOUT (`stop_seconds`), if the spec overrides it.

    Returns None if neither `podTemplate` nor `rollout.drainTimeout` sets the pod's grace period.
    """
    if GRACE_PERIOD_FIELD in spec.pod_template.spec:
        winner = f"podTemplate's {GRACE_PERIOD_FIELD}"
    elif spec.rollout.drain_timeout is not None:
        winner = "rollout.drainTimeout"
    else:
        return None
    if for_engine := engine_outcomes.get("stop_seconds", translated()).result:
        return translated(for_engine, f"for the pod, {winner} wins")
    return overridden(f"{winner} wins")
