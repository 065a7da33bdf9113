"""Runs doctor's checks in order: the cluster, the connection to the gateway, and then one model."""

import re
from collections.abc import Callable
from contextlib import AsyncExitStack

from roundhouse.api.base import DNS_LABEL
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import FullName
from roundhouse.cli.client.endpoint import StoredEndpoint
from roundhouse.cli.client.errors import ForbiddenError, UnknownModelError
from roundhouse.cli.client.gateway import GatewayClient, connect_to_gateway
from roundhouse.cli.client.kube import connect_to_cluster, context_namespace
from roundhouse.cli.client.models import ModelState
from roundhouse.cli.client.target import Target, check_namespace, qualify_model_name
from roundhouse.cli.commands.doctor.findings import Check, Finding, broken, ok, pluralize, unknown, warning
from roundhouse.cli.commands.doctor.gather.cluster_checks import ClusterChecks
from roundhouse.cli.commands.doctor.gather.hardware import check_hardware
from roundhouse.cli.commands.doctor.gather.installation import Installation, find_installation
from roundhouse.cli.commands.doctor.gather.pods import EndpointPods
from roundhouse.cli.commands.doctor.gather.pools import check_evictions, check_pools
from roundhouse.cli.commands.doctor.gather.request import RequestFlags, RequestTracer
from roundhouse.cli.commands.doctor.judge import endpoints
from roundhouse.cli.commands.doctor.judge.advice import EndpointSetup
from roundhouse.kube.kinds import ENDPOINT


class Doctor:
    """One run of doctor's checks, against the cluster and its gateway, or with --url only the gateway."""

    def __init__(self, target: Target, on_finding: Callable[[Finding], None]) -> None:
        """Prepare a run that passes each finding to `on_finding` as soon as it is made."""
        self._target = target
        self._on_finding = on_finding
        self._connections = AsyncExitStack()
        self._installation: Installation | None = None
        self._gateway: GatewayClient | None = None
        self._listed_models: list[ModelState] = []

    async def run(self, name: str | None, request: RequestFlags | None) -> None:
        """Check the cluster and the gateway, and then the model `name` in depth.

        If `name` is None, every endpoint is checked briefly instead. `request` describes the test request for
        the model, and is None with --no-request.
        """
        target = self._target
        default_namespace = None if target.url else context_namespace(target.context)
        model = qualify_model_name(name, target.namespace, default_namespace) if name else None
        namespace = FullName.parse(model or "").namespace or target.namespace
        check_namespace("NAME@NAMESPACE", namespace)
        async with self._connections:
            if default_namespace is None:
                cause = "the install, devices, NetworkPolicy and hardware need a kubeconfig"
                self._report(unknown(Check.CLUSTER, cause))
            else:
                self._installation = await self._connect_to_cluster()
                if self._installation is None:
                    return
                checks = ClusterChecks(
                    self._installation, namespace=namespace, context_namespace=default_namespace
                )
                self._report(*await checks.run(with_endpoints=not model))
            self._report(await self._connect_to_gateway())
            if model:
                await self._check_model(model, request)
            elif self._gateway and not self._installation:
                self._check_listed_models(namespace)

    def _report(self, *findings: Finding) -> None:
        for finding in findings:
            self._on_finding(finding)

    async def _connect_to_cluster(self) -> Installation | None:
        """Connect to the API server, report the result, and return Roundhouse's installation there.

        Returns None if the API server cannot be reached.
        """
        try:
            client = await self._connections.enter_async_context(connect_to_cluster(self._target.context))
            version = await client.call("GET", "/version")
        except InputError:
            raise
        except RoundhouseError as error:
            advice = "see to the kubeconfig and its login, or give a gateway's --url"
            self._report(broken(Check.CLUSTER, str(error), advice))
            return None
        self._report(ok(Check.CLUSTER, f"Kubernetes {version.get('gitVersion')} answers"))
        return await find_installation(client, self._target.gateway_namespace)

    async def _connect_to_gateway(self) -> Finding:
        """Connect to the gateway, and return a finding about the connection.

        If the gateway is usable, keep the client and the gateway's listing of endpoints for later checks.
        """
        try:
            gateway = await self._connections.enter_async_context(connect_to_gateway(self._target))
            usable_models = await gateway.call("GET", "/v1/models")
        except (ForbiddenError, UnknownModelError) as error:  # the URL may name a model hidden from this key
            return unknown(Check.CONNECTION, error)
        except RoundhouseError as error:
            return broken(Check.CONNECTION, str(error))
        try:
            listing = await gateway.list_models()
        except RoundhouseError as error:
            # Without a key, a client can use the open models, but cannot read their state.
            if self._target.key or not usable_models.get("data"):
                return broken(Check.CONNECTION, str(error))
            self._gateway = gateway
            return unknown(Check.CONNECTION, error)
        self._gateway = gateway
        self._listed_models = listing.data
        if not listing.complete:
            message = "the gateway answers, but did not hear from all its replicas"
            return warning(
                Check.CONNECTION, message, "see that gateway pods reach each other's operations port"
            )
        return ok(
            Check.CONNECTION, f"the gateway answers, and lists {pluralize(len(listing.data), 'endpoint')}"
        )

    def _check_listed_models(self, namespace: str | None) -> None:
        """Judge the endpoints in `namespace` (None for all) by the gateway's listing, without a cluster."""
        models = [model for model in self._listed_models if namespace in (None, model.namespace)]
        where = f"in {namespace}" if namespace else "in this key's reach"
        self._report(*endpoints.summarize([endpoints.judge_listed_model(model) for model in models], where))

    async def _check_model(self, model: str, request: RequestFlags | None) -> None:
        """Check the endpoint that serves `model`, its pool and its hardware, and trace a test request.

        No request is sent if `request` is None, or if the request could not succeed.
        """
        name, resolve_error = await self._resolve_endpoint(model)
        state = next((listed for listed in self._listed_models if listed.full_name == name), None)
        endpoint = await self._check_endpoint(FullName.parse(name), state, resolve_error)
        pods = None
        if self._installation and endpoint:
            reader = self._installation.reader
            self._report(*await check_pools(reader, [endpoint]), *await check_evictions(reader, endpoint))
            pods = EndpointPods(self._installation, endpoint)
        elif self._installation:
            self._report(unknown(Check.HARDWARE, "the endpoint could not be read"))

        obstacle = resolve_error or endpoints.why_no_request(endpoint, state)
        if request and self._gateway and not obstacle:
            tracer = RequestTracer(self._gateway, model=model, endpoint=name, pods=pods)
            self._report(*await tracer.run(request, self._describe_setup(endpoint, state)))
            return
        if pods:
            self._report(*await check_hardware(pods))
        if request:
            self._report(unknown(Check.REQUEST, obstacle or "the gateway was not reached"))

    async def _resolve_endpoint(self, model: str) -> tuple[str, RoundhouseError | None]:
        """Ask the gateway which endpoint serves `model`, which may be an alias or an adapter's name.

        Returns the endpoint's name, and the gateway's error or None. If the gateway fails or was not reached,
        `model` itself is returned as the name.
        """
        if self._gateway is None:
            return model, None
        try:
            return await self._gateway.resolve_endpoint(model), None
        except RoundhouseError as error:
            return model, error

    async def _check_endpoint(
        self, name: FullName, state: ModelState | None, resolve_error: RoundhouseError | None
    ) -> StoredEndpoint | None:
        """Judge the endpoint by its status, or else by its `state` in the gateway's listing.

        `resolve_error` is the gateway's error, if any, from looking up the model's name. Returns the endpoint
        if it could be read from the cluster. Raises InputError if the endpoint does not exist.
        """
        endpoint = None
        read_error = None
        try:
            endpoint = await self._read_endpoint(name)
        except RoundhouseError as error:
            read_error = error
        if endpoint:
            self._report(endpoints.judge_endpoint(endpoint), *endpoints.judge_settings(endpoint))
        elif state:
            self._report(endpoints.judge_listed_model(state))
        elif isinstance(resolve_error, InputError):
            raise resolve_error
        elif self._installation and not read_error:
            raise InputError(f"there is no InferenceEndpoint {name.name} in {name.namespace}")
        else:
            cause = read_error or f"the gateway did not give the state of {name}"
            self._report(unknown(Check.ENDPOINT, cause))
        return endpoint

    async def _read_endpoint(self, name: FullName) -> StoredEndpoint | None:
        """Fetch the endpoint. Returns None if there is no cluster, or the name is invalid or not found."""
        if self._installation is None or not re.fullmatch(rf"{DNS_LABEL}(\.{DNS_LABEL})*", name.name):
            return None
        raw = await self._installation.reader.get(ENDPOINT, name.namespace, name.name)
        return StoredEndpoint.parse(raw) if raw else None

    def _describe_setup(self, endpoint: StoredEndpoint | None, state: ModelState | None) -> EndpointSetup:
        """Combine what the cluster and the gateway's listing say about the endpoint, for the advice."""
        spec = endpoint.spec if endpoint else {}
        return EndpointSetup(
            engine=state.engine if state else spec.get("engine", ""),
            on_cpu=state is not None and state.accelerator == "cpu",
            spec=spec,
            is_on_standby=state is not None and state.state == "Standby",
            is_port_forwarded=self._installation is not None,
        )
