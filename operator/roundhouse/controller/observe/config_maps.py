"""Reads the ConfigMaps that endpoints name, and reconciles those endpoints when a ConfigMap changes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import Object
from roundhouse.kube import kinds
from roundhouse.kube.client import Client
from roundhouse.kube.informer import Informer, Key, key_of
from roundhouse.settings.environment import config_map_names


class ConfigMapReader:
    """Watches the metadata of all ConfigMaps, and fetches the data of only those that endpoints name.

    Users' ConfigMaps carry no label by which a watch could select the few that matter.
    """

    def __init__(self, client: Client, namespaces: Sequence[str], enqueue: Callable[[Key], None]) -> None:
        self._client = client
        self._enqueue = enqueue
        self._fetched: dict[Key, Object] = {}
        self._endpoints_by_config_map: defaultdict[Key, set[Key]] = defaultdict(set)
        self._names_by_endpoint: dict[Key, set[str]] = {}
        self.informer = Informer(
            client, kinds.CONFIG_MAP, namespaces=namespaces, on_change=self._changed, metadata_only=True
        )

    async def read(self, endpoint: Endpoint) -> dict[str, Mapping[str, str]]:
        """Return, by name, the data of each existing ConfigMap that the endpoint names.

        The endpoint is enqueued when any ConfigMap that it names is created, changed or deleted.
        """
        namespace = endpoint.metadata.namespace
        names = config_map_names(endpoint.spec)
        self._set_names((namespace, endpoint.metadata.name), names)
        data_by_name = {}
        for name in names:
            if config_map := await self._get(namespace, name):
                data_by_name[name] = config_map.get("data", {})
        return data_by_name

    def forget(self, endpoint: Key) -> None:
        """Drop what is kept for a deleted endpoint alone."""
        self._set_names(endpoint, set())

    def _set_names(self, endpoint: Key, names: set[str]) -> None:
        """Record which ConfigMaps the endpoint names, and drop the copy of any that no endpoint names now."""
        namespace, _ = endpoint
        for name in self._names_by_endpoint.pop(endpoint, set()) - names:
            readers = self._endpoints_by_config_map[namespace, name]
            readers.remove(endpoint)
            if not readers:
                del self._endpoints_by_config_map[namespace, name]
                self._fetched.pop((namespace, name), None)
        for name in names:
            self._endpoints_by_config_map[namespace, name].add(endpoint)
        if names:
            self._names_by_endpoint[endpoint] = names

    async def _get(self, namespace: str, name: str) -> Object | None:
        """Return the ConfigMap with its data, or None if it does not exist.

        A copy that was fetched earlier is reused if it has the version that the informer last saw.
        """
        fetched = self._fetched.get((namespace, name))
        watched = self.informer.get(namespace, name)
        if fetched and watched and _version(fetched) == _version(watched):
            return fetched
        # Fetch even if the informer lacks the ConfigMap, which may have been created only a moment ago.
        fetched = await self._client.find(kinds.CONFIG_MAP.path(namespace, name))
        if fetched and (namespace, name) in self._endpoints_by_config_map:
            self._fetched[namespace, name] = fetched
        return fetched

    def _changed(self, before: Object | None, after: Object | None) -> None:
        """Drop the fetched copy of a ConfigMap that has changed, and enqueue the endpoints that name it."""
        key = key_of(after or before or {})
        self._fetched.pop(key, None)
        for endpoint in self._endpoints_by_config_map.get(key, ()):
            self._enqueue(endpoint)


def _version(config_map: Object) -> str:
    return str(config_map["metadata"]["resourceVersion"])
