"""Models and keys from the Kubernetes API. While the API server is away, the last ones known stay."""

import asyncio
import base64
import logging
import re
from collections.abc import Callable, Sequence

from roundhouse.api import demand, names
from roundhouse.api.keys import ApiKey, InvalidKeyError, key_from_secret
from roundhouse.api.names import Object
from roundhouse.gateway.auth.keys import Keyring, keyring
from roundhouse.gateway.discovery.parse import Verdict, model_of
from roundhouse.gateway.discovery.readiness_overrides import Verdicts
from roundhouse.gateway.discovery.table import Model, Table
from roundhouse.kube import kinds
from roundhouse.kube.client import Client
from roundhouse.kube.informer import Cache, Key, key_of

log = logging.getLogger(__name__)


class ClusterDirectory:
    """Each change updates one model or key. The indexes over them are rebuilt when next asked for."""

    def __init__(self, client: Client, namespaces: Sequence[str], home: str, *, reads_keys: bool) -> None:
        self._endpoints = Cache(
            client, kinds.ENDPOINT, namespaces=namespaces, on_change=self._endpoint_changed
        )
        self._pods = Cache(
            client,
            kinds.POD,
            namespaces=namespaces,
            selector=f"{names.ROLE_LABEL}={names.HEAD_ROLE}",
            on_change=self._pod_changed,
        )
        tokens = Cache(
            client,
            kinds.SECRET,
            namespaces=[home],
            selector=f"{demand.SECRET_LABEL}=true",
            on_change=self._token_changed,
        )
        self._caches = [self._endpoints, self._pods, tokens]
        if reads_keys:
            secrets = Cache(
                client,
                kinds.SECRET,
                namespaces=[home],
                selector=f"{names.API_KEY_LABEL}=true",
                on_change=self._secret_changed,
            )
            self._caches.append(secrets)

        self.token = ""
        self._models: dict[str, Model] = {}
        self._pod_by_uid: dict[str, Object] = {}
        self._verdicts = Verdicts(on_expiry=self._verdict_expired)
        self._listeners: list[Callable[[str], None]] = []
        self._name_by_label: dict[Key, str] = {}
        self._keys: dict[str, ApiKey] = {}
        self._table: Table | None = None
        self._keyring: Keyring | None = None

    @property
    def synced(self) -> bool:
        return all(cache.synced.is_set() for cache in self._caches)

    @property
    def table(self) -> Table:
        if self._table is None:
            self._table = Table(self._models.values())
        return self._table

    @property
    def keys(self) -> Keyring:
        if self._keyring is None:
            self._keyring = keyring(self._keys.values())
        return self._keyring

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for cache in self._caches:
                tasks.create_task(cache.run())

    def get(self, full_name: str) -> Model | None:
        return self._models.get(full_name)

    def subscribe(self, listener: Callable[[str], None]) -> None:
        self._listeners.append(listener)

    def routes_to(self, backend_id: str) -> bool:
        pod = self._pod_by_uid.get(backend_id)
        endpoint = self._endpoint_of(pod) if pod else None
        model = self._models.get(_full_name(endpoint)) if endpoint else None
        return bool(model and any(backend.id == backend_id for backend in model.backends))

    def vouch_for(self, backend_id: str) -> None:
        if (pod := self._pod_by_uid.get(backend_id)) and backend_id not in self._verdicts.by_uid:
            self._verdicts.give(pod, Verdict.ANSWERS)
            self._refresh_owner(pod)

    def withdraw(self, backend_id: str, address: str) -> None:
        pod = self._pod_by_uid.get(backend_id, {})
        status = pod.get("status", {})
        if address in (status.get("podIP"), *(each.get("ip") for each in status.get("podIPs") or ())):
            self._verdicts.give(pod, Verdict.LEAVING)
            self._refresh_owner(pod)

    def _endpoint_changed(self, before: Object | None, after: Object | None) -> None:
        namespace, name = key_of(after or before or {})
        if after:
            self._name_by_label[namespace, names.label_value(name)] = name
            self._refresh(after)
        elif before:
            self._name_by_label.pop((namespace, names.label_value(name)), None)
            self._models.pop(_full_name(before), None)
            self._announce(_full_name(before))

    def _pod_changed(self, before: Object | None, after: Object | None) -> None:
        uid = after["metadata"]["uid"] if after else None
        if before and (gone := before["metadata"]["uid"]) != uid:
            del self._pod_by_uid[gone]
            self._verdicts.forget(gone)
        if after and uid:
            self._pod_by_uid[uid] = after
            self._verdicts.observe(after)
        for pod in filter(None, (before, after)):  # both, as its label may have changed
            self._refresh_owner(pod)

    def _verdict_expired(self, uid: str) -> None:
        self._pod_changed(None, self._pod_by_uid[uid])

    def _endpoint_of(self, pod: Object) -> Object | None:
        namespace, _ = key_of(pod)
        label = pod["metadata"].get("labels", {}).get(names.ENDPOINT_LABEL, "")
        return self._endpoints.get(namespace, self._name_by_label.get((namespace, label), ""))

    def _refresh_owner(self, pod: Object) -> None:
        if endpoint := self._endpoint_of(pod):
            self._refresh(endpoint)

    def _refresh(self, endpoint: Object) -> None:
        namespace, name = key_of(endpoint)
        pods = self._pods.of_endpoint(namespace, names.label_value(name))
        model = model_of(endpoint, pods, self._verdicts.by_uid)
        if model != self._models.get(model.full_name):
            self._models[model.full_name] = model
            self._announce(model.full_name)

    def _announce(self, full_name: str) -> None:
        self._table = None
        for listener in self._listeners:
            listener(full_name)

    def _token_changed(self, before: Object | None, after: Object | None) -> None:
        if key_of(after or before or {})[1] == demand.SECRET:
            data = (after or {}).get("data") or {}
            token = base64.b64decode(data.get(demand.SECRET_KEY, "")).strip()
            self.token = token.decode() if re.fullmatch(rb"[ -~]+", token) else ""
            if after and not self.token:
                log.warning(
                    "Ignoring %s: its `%s` must be one line of ASCII", demand.SECRET, demand.SECRET_KEY
                )

    def _secret_changed(self, before: Object | None, after: Object | None) -> None:
        _, name = key_of(after or before or {})
        self._keys.pop(name, None)
        self._keyring = None
        if after and not after["metadata"].get("deletionTimestamp"):
            try:
                self._keys[name] = key_from_secret(name, after.get("data") or {})
            except InvalidKeyError as error:
                log.warning("Ignoring the key Secret %s: %s", name, error)


def _full_name(endpoint: Object) -> str:
    namespace, name = key_of(endpoint)
    return f"{name}@{namespace}"
