"""What a pod's status leaves out, and only its log or an Event says."""

from contextlib import suppress
from datetime import datetime

from roundhouse.api.downloads import PROGRESS_PREFIX
from roundhouse.api.names import ENGINE_CONTAINER, FETCH_CONTAINER, Object
from roundhouse.api.pods import age, created, is_live, ready_since
from roundhouse.diagnosis.findings import News
from roundhouse.diagnosis.steps import has_begun, is_downloading
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import key_of
from roundhouse.kube.kinds import EVENT, POD

POLL_SECONDS = 3

_USUAL_SETUP_SECONDS = 8
_MOST_PODS = 3  # the status speaks of the oldest
_TAIL = {"container": FETCH_CONTAINER, "tailLines": "5", "limitBytes": "8192"}
_START = {"container": ENGINE_CONTAINER, "limitBytes": str(2**20)}
_LOG_SECONDS = 30


def worth_polling(pods: list[Object], now: datetime) -> list[Object]:
    """Logs cannot be watched, and watching every Event would cost more than asking for a few."""
    waiting = (
        pod
        for pod in pods
        if is_downloading(pod)
        or (is_live(pod) and not has_begun(pod) and (pod["spec"].get("nodeName") or age(pod, now) < 60))
    )
    return sorted(waiting, key=created)[:_MOST_PODS]


async def news_of(client: Client, pod: Object, now: datetime) -> News:
    with suppress(ApiError):  # the step is known without it
        if is_downloading(pod):
            log = await client.text(f"{POD.path(*key_of(pod))}/log", _TAIL)
            return News(
                download=next(
                    (line for line in log.splitlines()[::-1] if line.startswith(PROGRESS_PREFIX)), ""
                )
            )
        if pod["spec"].get("nodeName") and age(pod, now) > _USUAL_SETUP_SECONDS:
            return News(last_event=await _last_event(client, pod))
    return News()


def is_newly_ready(pod: Object, now: datetime) -> bool:
    """After that, a log that says nothing of layers is read again only when something else happens."""
    return now.timestamp() - (ready_since(pod) or 0) < _LOG_SECONDS


async def start_log(client: Client, pod: Object) -> News:
    with suppress(ApiError):
        return News(start_log=await client.text(f"{POD.path(*key_of(pod))}/log", _START))
    return News()


async def refused_workers(client: Client, sets: list[Object]) -> dict[str, str]:
    """Unlike a Deployment, a StatefulSet has no condition for that."""
    refusals = {}
    for each in sets[:_MOST_PODS]:
        with suppress(ApiError):
            if (event := await _last_event(client, each)).get("reason") == "FailedCreate":
                refusals[each["metadata"]["name"]] = event.get("message", "")
    return refusals


async def _last_event(client: Client, item: Object) -> Object:
    about = {"fieldSelector": f"involvedObject.uid={item['metadata']['uid']}"}
    events = (await client.call("GET", EVENT.path(key_of(item)[0]), query=about))["items"] or []
    return max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default={})
