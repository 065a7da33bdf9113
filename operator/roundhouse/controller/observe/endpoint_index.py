"""Looks up endpoints by their label, by their pool and by their namespace, without going through all."""

from roundhouse.api.names import Object, label_value
from roundhouse.api.routing import FallbackLink
from roundhouse.kube.informer import Key


class EndpointIndex:
    """Indexes a few fields of each endpoint's raw spec, so it also covers a spec that cannot be parsed."""

    def __init__(self) -> None:
        self._names_by_label: dict[Key, str] = {}
        self._pool_names: dict[Key, str] = {}
        self._links_by_namespace: dict[str, dict[str, FallbackLink]] = {}

    def add(self, key: Key, spec: Object) -> None:
        """Index the endpoint, replacing what was known about it."""
        self.remove(key)
        namespace, name = key
        self._names_by_label[namespace, label_value(name)] = name
        if pool := spec.get("pool"):
            self._pool_names[key] = pool["name"]
        fallback = spec.get("routing", {}).get("fallback")
        links = self._links_by_namespace.setdefault(namespace, {})
        links[name] = FallbackLink(name, spec.get("aliases", ()), fallback)

    def remove(self, key: Key) -> None:
        namespace, name = key
        self._names_by_label.pop((namespace, label_value(name)), None)
        self._pool_names.pop(key, None)
        links = self._links_by_namespace.get(namespace, {})
        links.pop(name, None)
        if not links:
            self._links_by_namespace.pop(namespace, None)

    def key_for_label(self, namespace: str, label: str) -> Key | None:
        """Return the key of the endpoint whose children carry this endpoint label, or None if none does.

        The label's value is the endpoint's name, except that a long name is shortened.
        """
        name = self._names_by_label.get((namespace, label))
        return (namespace, name) if name else None

    def pool_of(self, key: Key) -> str | None:
        """Return the name of the pool in the endpoint's spec, or None if the endpoint has no pool."""
        return self._pool_names.get(key)

    def members_of(self, pool_name: str) -> list[Key]:
        """Return the endpoints whose specs name this pool."""
        return [key for key, named_pool in self._pool_names.items() if named_pool == pool_name]

    def link_of(self, key: Key) -> FallbackLink | None:
        """Return the endpoint's name, aliases and fallback, or None if the endpoint is not indexed."""
        namespace, name = key
        return self._links_by_namespace.get(namespace, {}).get(name)

    def links_in(self, namespace: str) -> list[FallbackLink]:
        """Return the name, aliases and fallback of each endpoint in the namespace."""
        return list(self._links_by_namespace.get(namespace, {}).values())
