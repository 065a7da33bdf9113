"""Keeps the caches that a pass reads, and says which endpoint each change concerns."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import datetime

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.endpoint import Endpoint
from roundhouse.api.names import ENDPOINT_LABEL, FETCH_ROLE, WORKER_ROLE, Object, label_value
from roundhouse.api.pods import role_of
from roundhouse.api.pool import Pool
from roundhouse.api.routing import Link
from roundhouse.autoscaling.demand import Demand
from roundhouse.controller.allocation.board import Board
from roundhouse.controller.endpoint.decide.observed import Observed, is_owned_by
from roundhouse.controller.endpoint.decide.worker_status import unread_heads
from roundhouse.controller.observe.demand_client import Gateways
from roundhouse.controller.observe.nodes import HardwareWatch
from roundhouse.controller.observe.pod_logs import LogReader
from roundhouse.controller.observe.startup import (
    POLL_SECONDS,
    is_newly_ready,
    news_of,
    refused_workers,
    start_log,
    worth_polling,
)
from roundhouse.controller.pool.scheduler_input import Applicant
from roundhouse.kube import kinds
from roundhouse.kube.client import Client
from roundhouse.kube.informer import Cache, Key, key_of
from roundhouse.settings.environment import config_map_names

CHILD_KINDS = (
    kinds.DEPLOYMENT,
    kinds.STATEFUL_SET,
    kinds.SERVICE,
    kinds.NETWORK_POLICY,
    kinds.DISRUPTION_BUDGET,
    kinds.REVISION,
    kinds.CLAIM,
    kinds.CLAIM_TEMPLATE,
    kinds.JOB,
)


class Observer:
    def __init__(
        self,
        client: Client,
        config: ClusterConfig,
        home: str,
        enqueue: Callable[[Key], None],
        enqueue_pool: Callable[[str], None],
    ) -> None:
        namespaces = config.watch_namespaces
        self._client = client
        self._logs = LogReader(client)
        self._enqueue = enqueue
        self._enqueue_pool = enqueue_pool
        self._pool_names: dict[Key, str] = {}
        self._most_demand: dict[Key, int] = {}
        self._polls: dict[Key, asyncio.TimerHandle] = {}
        self._refusals: dict[Key, dict[str, str]] = {}
        self._links: defaultdict[str, dict[str, Link]] = defaultdict(dict)
        self._names_by_label: dict[Key, str] = {}
        self._config_map_data: dict[Key, Object] = {}
        self._config_map_readers: defaultdict[Key, set[Key]] = defaultdict(set)
        self.endpoints = Cache(
            client, kinds.ENDPOINT, namespaces=namespaces, on_change=self._endpoint_changed
        )
        self.labelled = {
            kind.name: Cache(
                client, kind, namespaces=namespaces, selector=ENDPOINT_LABEL, on_change=self._child_changed
            )
            for kind in (*CHILD_KINDS, kinds.POD)
        }
        # Users' ConfigMaps carry no label of ours. Only the few that endpoints name are read whole.
        self._config_maps = Cache(
            client,
            kinds.CONFIG_MAP,
            namespaces=namespaces,
            on_change=self._config_map_changed,
            metadata_only=True,
        )
        self.pools = Cache(client, kinds.POOL, on_change=self._pool_changed)
        self.hardware = HardwareWatch(client, self._hardware_changed)
        self.gateways = Gateways(client, home, self._demand_changed)
        self.custom_resources = [self.endpoints, self.pools] if config.has_pools else [self.endpoints]
        self._built_in = [self._config_maps, *self.labelled.values()]
        self._caches = [*self.custom_resources, *self._built_in]

    async def run(self) -> None:
        """Watch the gateways and Kubernetes' built-in kinds. The caller fills `custom_resources`."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self.hardware.run())
            tasks.create_task(self.gateways.run())
            for cache in self._built_in:
                tasks.create_task(cache.run())

    def is_synced(self) -> bool:
        return all(cache.synced.is_set() for cache in self._caches)

    async def until_synced(self) -> None:
        for cache in self._caches:
            await cache.synced.wait()

    async def read_config_maps(self, endpoint: Endpoint) -> dict[str, Mapping[str, str]]:
        namespace = endpoint.metadata.namespace
        found = {}
        for name in config_map_names(endpoint.spec):
            self._config_map_readers[namespace, name].add((namespace, endpoint.metadata.name))
            if config_map := await self._config_map(namespace, name):
                found[name] = config_map.get("data", {})
        return found

    async def read_logs(self, key: Key) -> None:
        """Before the plan, which may give a start up and must then know why."""
        await self._logs.catch_up(key, self.labelled["Pod"].of_endpoint(key[0], label_value(key[1])))

    def observe(
        self, endpoint: Endpoint, config_maps: Mapping[str, Mapping[str, str]], rejected: Mapping[str, str]
    ) -> Observed:
        owner = (endpoint.metadata.namespace, label_value(endpoint.metadata.name))
        children = [
            child
            for kind in CHILD_KINDS
            for child in self.labelled[kind.name].of_endpoint(*owner)
            if is_owned_by(child, endpoint.metadata.uid)
        ]
        pods = self.labelled["Pod"].of_endpoint(*owner)
        return Observed(
            endpoint,
            config_maps,
            children,
            [pod for pod in pods if role_of(pod) not in (FETCH_ROLE, WORKER_ROLE)],
            rejected,
            demand=self.gateways.book.of(endpoint.full_name),
            pool=self._pool_of(endpoint),
            fetchers=[pod for pod in pods if role_of(pod) == FETCH_ROLE],
            links=list(self._links[endpoint.metadata.namespace].values())
            if endpoint.spec.routing.fallback
            else [],
            logs=self._logs.known((endpoint.metadata.namespace, endpoint.metadata.name), pods),
            workers=[pod for pod in pods if role_of(pod) == WORKER_ROLE],
            refused_workers=self._refusals.get((endpoint.metadata.namespace, endpoint.metadata.name), {}),
        )

    def applicants(self, pool: Pool, board: Board) -> list[Applicant]:
        name = pool.metadata.name
        keys = sorted(key for key, named in self._pool_names.items() if named == name)
        return [
            Applicant(
                *key,
                board.claim_of(key, pool.metadata.uid),
                self.gateways.book.of(f"{key[1]}@{key[0]}"),
                self.labelled["Pod"].of_endpoint(key[0], label_value(key[1])),
            )
            for key in keys
            if not board.is_refused(key, name)
        ]

    def expect_demand(self, key: Key, up_to: int | None) -> None:
        """More brings the endpoint up at once. Most other changes of demand can wait for its alarm."""
        self._most_demand.pop(key, None)
        if up_to is not None:
            self._most_demand[key] = up_to

    async def with_news(self, seen: Observed, now: datetime) -> Observed:
        """While there may be more of it, the endpoint comes up again by the clock."""
        key = (seen.endpoint.metadata.namespace, seen.endpoint.metadata.name)
        pods = worth_polling([*seen.engine_pods, *seen.fetchers], now)
        news = {pod["metadata"]["name"]: await news_of(self._client, pod, now) for pod in pods}
        heads = unread_heads(seen)
        news |= {pod["metadata"]["name"]: await start_log(self._client, pod) for pod in heads}
        refusals = await refused_workers(self._client, seen.short_sets)
        self._refusals.pop(key, None)
        if refusals:  # for the next plan too, which may give the start up
            self._refusals[key] = refusals
        if timer := self._polls.pop(key, None):
            timer.cancel()
        if pods or seen.short_sets or any(is_newly_ready(pod, now) for pod in heads):
            self._polls[key] = asyncio.get_running_loop().call_later(POLL_SECONDS, self._poll, key)
        return replace(seen, news=news, refused_workers=refusals)

    def _pool_of(self, endpoint: Endpoint) -> Pool | None:
        if endpoint.spec.pool and (raw := self.pools.get("", endpoint.spec.pool.name)):
            with suppress(ValidationError):
                return Pool.model_validate(raw)
        return None

    def _poll(self, key: Key) -> None:
        del self._polls[key]
        self._enqueue(key)

    async def _config_map(self, namespace: str, name: str) -> Object | None:
        known = self._config_map_data.get((namespace, name))
        listed = self._config_maps.get(namespace, name)
        if known and listed and known["metadata"]["resourceVersion"] == listed["metadata"]["resourceVersion"]:
            return known
        # Asked even when it is not listed: one applied together with its endpoint may not have arrived yet.
        fresh = await self._client.find(kinds.CONFIG_MAP.path(namespace, name))
        if fresh:
            self._config_map_data[namespace, name] = fresh
        return fresh

    def _endpoint_changed(self, before: Object | None, after: Object | None) -> None:
        namespace, name = key_of(after or before or {})
        self._pool_names.pop((namespace, name), None)
        if after:
            self._names_by_label[namespace, label_value(name)] = name
            if pool := after["spec"].get("pool"):
                self._pool_names[namespace, name] = pool["name"]
        else:
            self._names_by_label.pop((namespace, label_value(name)), None)
            self._most_demand.pop((namespace, name), None)
            self._refusals.pop((namespace, name), None)
            self._logs.forget((namespace, name))
            self.gateways.book.forget(f"{name}@{namespace}")
        self._enqueue((namespace, name))
        self._link_changed(namespace, name, after and after["spec"])

    def _link_changed(self, namespace: str, name: str, spec: Object | None) -> None:
        """Any name may open or close a cycle of fallbacks."""
        links = self._links[namespace]
        before = links.pop(name, None)
        if spec is not None:
            links[name] = Link(name, spec.get("aliases", ()), spec.get("routing", {}).get("fallback"))
        if before != links.get(name):
            for link in links.values():
                if link.fallback:
                    self._enqueue((namespace, link.name))

    def _enqueue_with_pool(self, key: Key) -> None:
        self._enqueue(key)
        if pool := self._pool_names.get(key):
            self._enqueue_pool(pool)

    def _demand_changed(self, model: str, before: Demand) -> None:
        name, _, namespace = model.partition("@")
        demand = self.gateways.book.of(model)
        if demand.calls != before.calls:
            self._enqueue_with_pool((namespace, name))
        elif demand.total > self._most_demand.get((namespace, name), demand.total):
            self._enqueue((namespace, name))

    def _pool_changed(self, before: Object | None, after: Object | None) -> None:
        _, name = key_of(after or before or {})
        self.hardware.start()
        self._enqueue_pool(name)
        versions = [each and (each["metadata"]["uid"], each["spec"]) for each in (before, after)]
        if versions[0] != versions[1]:
            for key, named in self._pool_names.items():
                if named == name:
                    self._enqueue(key)

    def _hardware_changed(self) -> None:
        for pool in self.pools:
            self._enqueue_pool(pool["metadata"]["name"])

    def _child_changed(self, before: Object | None, after: Object | None) -> None:
        for child in filter(None, (before, after)):
            namespace = child["metadata"]["namespace"]
            if name := self._names_by_label.get((namespace, child["metadata"]["labels"][ENDPOINT_LABEL])):
                (self._enqueue_with_pool if child["kind"] == "Pod" else self._enqueue)((namespace, name))

    def _config_map_changed(self, before: Object | None, after: Object | None) -> None:
        key = key_of(after or before or {})
        self._config_map_data.pop(key, None)
        for reader in self._config_map_readers.pop(key, ()):  # each signs up again in its next pass
            self._enqueue(reader)
