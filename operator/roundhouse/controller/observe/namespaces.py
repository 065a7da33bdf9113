"""Finds out that an endpoint's namespace is being deleted.

From Kubernetes 1.33 on, a namespace loses its pods first, and its endpoints only once the last pod has
drained. Until then nothing in an endpoint shows that it will never get a pod again. To watch namespaces the
operator would need a cluster-wide right. So it asks for the dry run of a creation, which the API server
refuses in a namespace that is being deleted.
"""

import asyncio
from collections.abc import Callable

from roundhouse.controller.background import BackgroundTasks
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Key
from roundhouse.kube.kinds import EVENT

# The first check waits, so that it does not compete with the writes that wake an endpoint.
_FIRST_CHECK_SECONDS = 0.25
_POLL_SECONDS = 1
_TERMINATING = "because it is being terminated"


class NamespacePoller:
    """Checks namespaces in the `background`, and calls `on_terminating` with each that is being deleted."""

    def __init__(
        self, client: Client, background: BackgroundTasks, on_terminating: Callable[[str], None]
    ) -> None:
        self._client = client
        self._background = background
        self._on_terminating = on_terminating
        self._followers: dict[str, set[str]] = {}
        """For each namespace that has a polling task, the names of the endpoints that keep it polling."""

    def check_once(self, namespace: str) -> None:
        """Have the namespace checked soon, unless it is being polled already."""
        if namespace not in self._followers:
            self._followers[namespace] = set()
            self._background.start(self._poll(namespace))

    def follow(self, endpoint: Key) -> None:
        """Have the endpoint's namespace checked every second, until `unfollow`."""
        namespace, name = endpoint
        self.check_once(namespace)
        self._followers[namespace].add(name)

    def unfollow(self, endpoint: Key) -> None:
        namespace, name = endpoint
        self._followers.get(namespace, set()).discard(name)

    async def _poll(self, namespace: str) -> None:
        """Check the namespace until it is terminating or no endpoint follows it."""
        try:
            await asyncio.sleep(_FIRST_CHECK_SECONDS)
            while not await self._is_terminating(namespace):
                if not self._followers[namespace]:
                    return
                await asyncio.sleep(_POLL_SECONDS)
            self._on_terminating(namespace)
        finally:
            del self._followers[namespace]

    async def _is_terminating(self, namespace: str) -> bool:
        """Return whether the API server refuses new objects in the namespace because of its deletion."""
        # An Event, because webhooks and quotas seldom look at those.
        event = {
            "metadata": {"generateName": "roundhouse-", "namespace": namespace},
            "involvedObject": {"namespace": namespace},
        }
        try:
            await self._client.call("POST", EVENT.path(namespace), event, query={"dryRun": "All"})
        except ApiError as error:
            return error.status == 403 and _TERMINATING in str(error)
        return False
