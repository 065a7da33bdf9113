"""Why a pod is not made or does not start, from what Kubernetes says about it."""

import re
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime

from roundhouse.api.downloads import parse_failure
from roundhouse.api.names import (
    ENGINE_CONTAINER,
    RESTARTED_AT_ANNOTATION,
    Object,
)
from roundhouse.api.pods import condition, created, has_ended, is_live, limits
from roundhouse.api.status import Reason
from roundhouse.diagnosis.findings import Finding, News, quoted
from roundhouse.diagnosis.logs import last_words, recognised
from roundhouse.diagnosis.scheduling import scheduling_problem, setup_problem
from roundhouse.diagnosis.signatures import IMPAIRMENTS

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
# `args` outrank `options`, so a fix that names the option is not enough beside one of these.
_FLAGS = {
    "maxModelLen": ("--max-model-len", "--max-total-tokens", "--ctx-size", "-c"),
    "maxBatchTokens": ("--max-num-batched-tokens", "--max-batch-prefill-tokens", "--batch-size", "-b"),
    "memoryFraction": ("--gpu-memory-utilization", "--cuda-memory-fraction"),
    "tensorParallel": ("--tensor-parallel-size", "-tp", "--num-shard"),
    "dtype": ("--dtype",),
}


def creation_problem(deployment: Object) -> Finding | None:
    failure = condition(deployment, "ReplicaFailure")
    if failure.get("status") != "True":
        return None
    return pod_refusal(failure.get("message", ""), "a pod")


def pod_refusal(message: str, what: str) -> Finding:
    # Each attempt has a new pod name, which would change the status for nothing.
    return refusal(
        re.sub(r'^(create Pod .*? failed error: )?(pods "[^"]*" is forbidden: )?', "", message), what
    )


def refusal(message: str, what: str) -> Finding:
    """Explains why admission refused `what`."""
    if "exceeded quota" in message:
        return Finding(Reason.QUOTA_EXCEEDED, f"{what} {quoted(message)}. Raise the quota, or ask for less")
    if "failed quota" in message:
        return Finding(Reason.QUOTA_EXCEEDED, f"{what} {quoted(message)}. Set these in resources")
    if "violates PodSecurity" in message:
        fix = "Remove that from the endpoint, or give the namespace a looser level"
        return Finding(Reason.POD_SECURITY, f"{what} {quoted(message)}. {fix}")
    return Finding(Reason.REFUSED, f"Kubernetes refused {what}: {quoted(message)}")


def pod_problem(pod: Object, news: News, now: datetime, log: str = "") -> Finding | None:
    status = pod.get("status", {})
    if has_ended(pod):
        cause = quoted(f"{status.get('reason', 'it ended')}: {status.get('message', '')}").rstrip(":")
        node = pod["spec"].get("nodeName", "")
        if known := recognised(cause, pod):
            return replace(known, message=f"a pod failed on node {node}: {known.message}")
        return Finding(
            Reason.POD_FAILED, f"a pod failed on node {node}: {cause}. Check that node and its devices"
        )
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable":
        return scheduling_problem(pod, scheduled.get("message", ""), now)
    for container in (*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())):
        if not container["ready"] and (problem := _container_problem(pod, container, log)):
            # A download that broke off, or was killed, and now goes on needs nobody.
            is_resumed = news.download and problem.reason in (Reason.DOWNLOAD_FAILED, Reason.ENGINE_CRASHED)
            return None if is_resumed else replace(problem, is_passing=_had_served(pod, container))
    return setup_problem(pod, news.last_event)


def is_still_failing(failed: Object, pods: list[Object]) -> bool:
    """Whether no pod that was made after this failed one has been let onto a node."""
    later = (pod for pod in pods if is_live(pod) and created(pod)[0] >= created(failed)[0])
    return not any(pod.get("status", {}).get("startTime") for pod in later)


def stuck_problem(pod: Object) -> Finding:
    name, node = pod["metadata"]["name"], pod["spec"].get("nodeName", "")
    message = f"pod {name} does not stop. If node {node} is gone, run kubectl delete pod {name} --force"
    return Finding(Reason.POD_FAILED, message, is_passing=True)


def _had_served(pod: Object, container: Object) -> bool:
    """Whether the run that ended had been ready: only then has readiness changed since it began."""
    ended = last_end(container)
    changed = condition(pod, "Ready").get("lastTransitionTime", "")
    began = ended.get("startedAt") or "1970"  # the runtime's word for a container that could not start
    return not began.startswith("1970") and bool(changed > began)


def _container_problem(pod: Object, container: Object, log: str) -> Finding | None:
    name = container["name"]
    waiting = container["state"].get("waiting", {})
    if waiting.get("reason") in _PULL_FAILURES:
        # Back-off wraps the same cause in more words.
        cause = re.sub(r'^Back-off pulling image "[^"]*"(: \w+: )?', "", waiting.get("message", ""))
        return Finding(
            Reason.IMAGE_PULL_FAILED,
            f"cannot pull {container['image']}: {quoted(cause) or waiting['reason']}. "
            "Check the name and the pull Secret. "
            f"After a fix in the chart's values, change the annotation {RESTARTED_AT_ANNOTATION}",
        )
    if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
        cause = waiting.get("message", "")
        is_missing = re.search(r"not found|couldn't find key", cause)
        fix = (
            "Create it in this namespace, or correct credentials, env or envFrom"
            if is_missing
            else "Check podTemplate"
        )
        return recognised(cause, pod) or Finding(
            Reason.CONTAINER_CONFIG, f"{name} cannot start: {quoted(cause)}. {fix}"
        )

    # The last state too, so that the finding holds while a crashing container is between crashes.
    ended = last_end(container)
    if not ended or ended.get("reason") == "Unknown":  # the node restarted
        return None
    if name == ENGINE_CONTAINER and container.get("started"):  # it has loaded since
        return None
    if failure := parse_failure(ended.get("message", "")):  # from the fetch, or from an engine that pulls
        return Finding(failure[0], quoted(failure[1]))
    if ended["exitCode"] == 0 and name != ENGINE_CONTAINER:
        return None
    if ended.get("reason") == "OOMKilled":
        limit = limits(pod, name).get("memory")
        fix = f"Raise resources.limits.memory above {limit}" if limit else "Set resources.requests.memory"
        return Finding(Reason.HOST_OUT_OF_MEMORY, f"{name} ran out of host memory. {fix}")
    if name != ENGINE_CONTAINER:
        return Finding(Reason.ENGINE_CRASHED, f"{name} {_ending(ended, pod)}")
    return recognised(log or ended.get("message", ""), pod) or Finding(
        Reason.ENGINE_CRASHED, f"{name} {_ending(ended, pod, log)}"
    )


def impairment(pod: Object, log: str) -> Finding | None:
    """What is wrong with a pod that answers."""
    known = recognised(log, pod, IMPAIRMENTS)
    where = f"on node {pod['spec'].get('nodeName')}"
    return known and replace(
        known, message=f"it holds a device {where}, and runs on the CPU: {known.message}"
    )


def beside_args(problem: Finding, args: Sequence[str]) -> Finding:
    given = {word.partition("=")[0].replace("_", "-") for word in args}
    flags = [flag for field, own in _FLAGS.items() if f"options.{field}" in problem.message for flag in own]
    winner = next((flag for flag in flags if flag in given), None)
    return (
        replace(problem, message=f"{problem.message}, and remove {winner} from args") if winner else problem
    )


def last_crash(pod: Object) -> str | None:
    """How the pod's engine last ended, if it ever has."""
    containers = pod.get("status", {}).get("containerStatuses", ())
    ends = (last_end(each) for each in containers if each["name"] == ENGINE_CONTAINER)
    return next((_ending(ended, pod) for ended in ends if ended), None)


def last_end(container: Object) -> Object:
    return container["state"].get("terminated") or container.get("lastState", {}).get("terminated") or {}


def _ending(ended: Object, pod: Object, log: str = "") -> str:
    return f"exited with code {ended['exitCode']}: {last_words(log or ended.get('message', ''), pod)}"
