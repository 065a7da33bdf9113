"""Finds the replicas whose engines have stopped answering.

Only the status uses this. A busy engine can look the same, so nothing is restarted or rolled back for it.
"""

from dataclasses import replace
from datetime import datetime

from roundhouse.api.objects import Pod, creation_order
from roundhouse.controller.endpoint.decide.observed import Observed
from roundhouse.diagnosis.findings import Finding
from roundhouse.diagnosis.problems import pod_problem
from roundhouse.diagnosis.unresponsive import lost_readiness, silent_engine, stalled_engine


def unresponsive_engine(observed: Observed, now: datetime) -> Finding | None:
    """Return the finding for the oldest head that should take requests and has stopped answering."""
    heads = sorted(observed.heads, key=creation_order)
    in_service = (pod for pod in heads if pod.is_live and pod.is_awake)
    findings = [finding for pod in in_service if (finding := _finding_for(observed, pod, now))]
    if len(findings) > 1:
        count = f"In all, {len(findings)} replicas stopped answering"
        return replace(findings[0], message=f"{findings[0].message}. {count}")
    return findings[0] if findings else None


def _finding_for(observed: Observed, pod: Pod, now: datetime) -> Finding | None:
    """Return how it shows that the pod's engine has stopped answering, or None if nothing says so."""
    if not pod.is_ready:
        # A known cause, such as the crash of the guard that the probes go through, says more.
        return None if pod_problem(pod, observed.polled_details(pod), now) else lost_readiness(pod)
    if pod.uid in observed.demand.silent_pods:
        return silent_engine(pod)
    if pod.uid in observed.demand.stalled_pods:
        return stalled_engine(pod)
    return None
