"""Lists the Events about one object. Watching every Event would cost more than asking for a few."""

from roundhouse.api.objects import KubeEvent, KubeObject
from roundhouse.kube.client import Client
from roundhouse.kube.kinds import EVENT


async def list_events(client: Client, about: KubeObject, reason: str | None = None) -> list[KubeEvent]:
    """Return the Events about this object, or only those with the given `reason`."""
    selector = f"involvedObject.uid={about.uid}"
    if reason:
        selector += f",reason={reason}"
    response = await client.call("GET", EVENT.path(about.namespace), query={"fieldSelector": selector})
    return [KubeEvent.parse(raw) for raw in response["items"] or ()]


async def newest_event(client: Client, about: KubeObject) -> KubeEvent | None:
    """Return the Event about this object that was written last, or None if it has no Events."""
    events = await list_events(client, about)
    return max(events, key=lambda event: event.resource_version, default=None)
