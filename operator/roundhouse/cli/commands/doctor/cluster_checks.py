"""Gathers what each check of the cluster needs. One that fails leaves the others standing."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.crd import definitions
from roundhouse.api.documents import parse_documents
from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import ADMIN_KEY_SECRET, API_VERSION, ENDPOINT_LABEL, Object, component_selector
from roundhouse.cli.client import discovery
from roundhouse.cli.commands.doctor import devices, endpoints, install, policies
from roundhouse.cli.commands.doctor.findings import Finding, broken, ok, unknown
from roundhouse.cli.commands.doctor.reader import Reader, RefusedError
from roundhouse.controller import leader_election as lease
from roundhouse.kube.client import ApiError
from roundhouse.kube.kinds import CONFIG_MAP, ENDPOINT, LEASE, NETWORK_POLICY, NODE, POD, Kind
from roundhouse.workloads.pod.accelerators import device_resources

Findings = AsyncIterator[Finding]

_DEFINITION = Kind("apiextensions.k8s.io/v1", "CustomResourceDefinition", "customresourcedefinitions")
_DAEMON_SET = Kind("apps/v1", "DaemonSet", "daemonsets")
_NAMESPACE = Kind("v1", "Namespace", "namespaces")
_SLICE = Kind("resource.k8s.io/v1", "ResourceSlice", "resourceslices")
_VALUES = "roundhouse-operator"
_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


def is_about_rights(error: RoundhouseError) -> bool:
    """`discovery` and `connection` word every refusal so."""
    return isinstance(error, RefusedError) or "you may not" in str(error)


async def chart_values(reader: Reader, home: str) -> ClusterConfig:
    """For the admin's accelerator profiles. Without them, the built-in ones are still known."""
    with suppress(RoundhouseError, ValidationError):
        text = (await reader.get(CONFIG_MAP, home, _VALUES) or {}).get("data", {}).get("values.yaml", "")
        for values in parse_documents(text, _VALUES):
            return ClusterConfig.model_validate(values)
    return ClusterConfig()


class ClusterChecks:
    def __init__(
        self, reader: Reader, home: str, config: ClusterConfig, namespace: str | None, usual: str
    ) -> None:
        """Without a `namespace` it looks at all, or at the `usual` one if the user may see no more."""
        self._reader = reader
        self._home = home
        self._config = config
        self._namespace = namespace
        self._usual = usual

    async def run(self, *, with_endpoints: bool) -> list[Finding]:
        checks = {
            "crds": self._crds,
            "operator": self._operator,
            "gateways": self._gateways,
            "device-plugins": self._devices,
            policies.CHECK: self._policies,
        } | ({endpoints.CHECK: self._endpoints} if with_endpoints else {})
        results = await asyncio.gather(*(_guarded(name, check()) for name, check in checks.items()))
        return [finding for result in results for finding in result]

    async def _in_scope(self, kind: Kind, **query: str) -> tuple[list[Object], str | None]:
        if not self._namespace:
            with suppress(RefusedError):
                return await self._reader.items(kind, None, **query), None
        namespace = self._namespace or self._usual
        return await self._reader.items(kind, namespace, **query), namespace

    async def _crds(self) -> Findings:
        yield install.judge_served(definitions(), await self._reader.client.find(f"/apis/{API_VERSION}"))
        for ours in definitions():
            try:
                installed = await self._reader.get(_DEFINITION, None, ours["metadata"]["name"])
            except RefusedError as error:
                raise RefusedError(f"whether they are current: {error}") from None
            for finding in install.judge_schema(ours, installed) if installed else ():
                yield finding

    async def _operator(self) -> Findings:
        earlier = held = await self._reader.get(LEASE, self._home, lease.NAME)
        if held and not install.is_fresh(held, time.time()):
            await asyncio.sleep(lease.RENEW_SECONDS + 1)
            held = await self._reader.get(LEASE, self._home, lease.NAME)
        yield install.judge_lease(earlier, held, time.time(), self._home)

    async def _gateways(self) -> Findings:
        try:
            pods = await self._reader.items(POD, self._home, labelSelector=component_selector("gateway"))
        except RefusedError as error:
            yield unknown("admin-key", error)
            raise
        yield install.judge_gateways(pods, self._home)
        if pods:
            yield await self._admin_key(pods[0])

    async def _admin_key(self, gateway: Object) -> Finding:
        try:
            key = await discovery.admin_key(self._reader.client, gateway)
        except RoundhouseError as error:
            if is_about_rights(error):
                return unknown("admin-key", f"needs `get` on the Secret {ADMIN_KEY_SECRET} in {self._home}")
            return (unknown if isinstance(error, ApiError) else broken)("admin-key", str(error))
        return ok("admin-key", f"the Secret {ADMIN_KEY_SECRET} holds one" if key else "keys are turned off")

    async def _devices(self) -> Findings:
        try:
            nodes = await self._reader.items(NODE)
        except RoundhouseError as error:
            for check in ("device-plugins", "free-devices"):
                yield unknown(check, error)
            return
        slices = None
        with suppress(RoundhouseError):
            slices = await self._reader.items(_SLICE)
        resources = devices.offered(nodes, device_resources(self._config))
        for finding in devices.judge_plugins(nodes, resources, slices):
            yield finding
        for finding in await _guarded("free-devices", self._free(nodes, resources, bool(slices))):
            yield finding

    async def _free(self, nodes: list[Object], resources: list[str], has_slices: bool) -> Findings:
        pods = await self._reader.items(POD, fieldSelector=_UNFINISHED) if resources else []
        for resource in resources:
            yield devices.judge_free(resource, nodes, pods)
        if has_slices:
            yield unknown("free-devices", "devices offered through DRA are not counted")

    async def _policies(self) -> Findings:
        pods: list[Object] = []
        try:
            pods, namespace = await self._in_scope(POD, labelSelector=ENDPOINT_LABEL)
            rules = await self._reader.items(NETWORK_POLICY, namespace)
            for finding in policies.judge_unguarded(pods, rules):
                yield finding
            yield await self._try_connecting(pods, rules, namespace)
        except RoundhouseError as untested:
            try:
                yield policies.judge_plugin(await self._reader.items(_DAEMON_SET), str(untested), pods)
            except RoundhouseError as error:
                yield unknown(policies.CHECK, f"{untested}; naming the network plugin: {error}")

    async def _try_connecting(self, pods: list[Object], rules: list[Object], only: str | None) -> Finding:
        if only:
            spaces = list(filter(None, [await self._reader.get(_NAMESPACE, None, only)]))
        else:
            spaces = await self._reader.items(_NAMESPACE)
        labels = {each["metadata"]["name"]: each["metadata"].get("labels", {}) for each in spaces}
        if not (trial := policies.choose_trial(pods, rules, labels)):
            where = f" in {only}" if only else ""
            raise RoundhouseError(f"a test needs two ready engine pods{where} that a policy keeps apart")
        ran = await self._reader.run(trial.source, trial.command)
        if not (finding := policies.judge_trial(trial, ran.code, ran.output, ran.errors, pods)):
            raise RoundhouseError(f"a test from {trial.source['metadata']['name']} showed nothing")
        return finding

    async def _endpoints(self) -> Findings:
        items, namespace = await self._in_scope(ENDPOINT)
        judged = list(map(endpoints.judge_endpoint, items))
        for finding in endpoints.overview(judged, f"in {namespace or 'the cluster'}"):
            yield finding


async def _guarded(check: str, findings: Findings) -> list[Finding]:
    found = []
    try:
        async for finding in findings:
            found.append(finding)
    except RoundhouseError as error:
        found.append(unknown(check, error))
    return found
