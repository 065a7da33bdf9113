"""Finds an endpoint's running pods, and scrapes the metrics of its engines and of the gateways."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.guard import is_guarded
from roundhouse.api.names import ENDPOINT_LABEL, FETCH_ROLE, HEAD_ROLE, HTTP_PORT_NAME, label_value
from roundhouse.api.objects import Pod
from roundhouse.cli.client.endpoint import StoredEndpoint
from roundhouse.cli.client.errors import ForbiddenError
from roundhouse.cli.commands.doctor.gather.installation import Installation
from roundhouse.cli.commands.doctor.parse.prometheus import Scrapes


@dataclass(frozen=True)
class EndpointPods:
    """The pods that an endpoint's requests pass through."""

    installation: Installation
    endpoint: StoredEndpoint

    async def running(self) -> list[Pod]:
        """List the endpoint's running pods, except those whose only job is to download the model."""
        selector = f"{ENDPOINT_LABEL}={label_value(self.endpoint.name)}"
        pods = await self.installation.reader.list_pods(self.endpoint.namespace, labelSelector=selector)
        return [pod for pod in pods if is_running(pod) and pod.role != FETCH_ROLE]

    async def scrape_gateways(self) -> Scrapes:
        """Return the metrics text of each running gateway pod that responds, by the pod's name."""
        pods = [pod for pod in await self.installation.gateway_pods() if is_running(pod)]
        return await self._scrape_all(pods, "ops")

    async def scrape_engines(self) -> Scrapes:
        """Return the metrics text of each head pod (a pod that takes requests), by the pod's name."""
        heads = [pod for pod in await self.running() if pod.role == HEAD_ROLE]
        return await self._scrape_all(heads, HTTP_PORT_NAME)

    async def _scrape_all(self, pods: Sequence[Pod], port_name: str) -> Scrapes:
        """Fetch each pod's metrics text from the named port, by pod name. Pods without any are left out."""
        texts = await asyncio.gather(*(self._scrape(pod, port_name) for pod in pods))
        return {pod.name: text for pod, text in zip(pods, texts, strict=True) if text}

    async def _scrape(self, pod: Pod, port_name: str) -> str | None:
        """Fetch a pod's metrics text from the named port.

        Returns None if the pod lacks the port or does not respond. Raises only for a missing permission.
        """
        port = find_port(pod, lambda name: name == port_name)
        if not port:
            return None
        try:
            return await self.installation.reader.scrape_by_port_forward(pod, port)
        except ForbiddenError:
            raise
        except RoundhouseError:  # the pod is still loading, or has no metrics
            if is_guarded(pod.raw):
                # A port-forward bypasses the guard, which adds the query that some engines' metrics need.
                with suppress(RoundhouseError):
                    return await self.installation.reader.scrape_by_proxy(pod, port)
            return None


def is_running(pod: Pod) -> bool:
    """Return whether the pod is running and not terminating.

    Readiness is not required, because the gateway uses a woken pod before the kubelet marks it Ready.
    """
    return pod.is_live and pod.phase == "Running"


def find_port(pod: Pod, name_matches: Callable[[str], bool]) -> int | None:
    """Return the number of the pod's first container port whose name matches."""
    ports = (port for container in pod.spec["containers"] for port in container.get("ports", ()))
    return next((int(port["containerPort"]) for port in ports if name_matches(port.get("name", ""))), None)
