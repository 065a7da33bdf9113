"""Finds where and with which values Roundhouse is installed."""

from contextlib import suppress
from dataclasses import dataclass

from pydantic import ValidationError

from roundhouse.api.config import ClusterConfig
from roundhouse.api.documents import parse_documents
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.names import SYSTEM_NAMESPACE, component_selector
from roundhouse.api.objects import Pod
from roundhouse.cli.client.discovery import find_gateway_namespace
from roundhouse.cli.commands.doctor.gather.reader import ClusterReader
from roundhouse.kube.client import Client
from roundhouse.kube.kinds import CONFIG_MAP

_VALUES_CONFIG_MAP = "roundhouse-operator"


@dataclass(frozen=True)
class Installation:
    """Roundhouse in one cluster, and the way to read from that cluster."""

    reader: ClusterReader
    system_namespace: str
    config: ClusterConfig

    async def gateway_pods(self) -> list[Pod]:
        return await self.reader.list_pods(self.system_namespace, labelSelector=component_selector("gateway"))


async def find_installation(client: Client, gateway_namespace: str | None) -> Installation:
    """Find Roundhouse's namespace, unless `gateway_namespace` gives it, and read the chart's values.

    If the namespace or the values cannot be found, the defaults are used.
    """
    try:
        system_namespace = gateway_namespace or await find_gateway_namespace(client)
    except InputError:
        raise
    except RoundhouseError:  # the check of the gateways will say what is wrong
        system_namespace = SYSTEM_NAMESPACE
    reader = ClusterReader(client)
    return Installation(reader, system_namespace, await _read_chart_values(reader, system_namespace))


async def _read_chart_values(reader: ClusterReader, system_namespace: str) -> ClusterConfig:
    """Read the chart's values from the operator's ConfigMap, to learn its accelerator profiles.

    If the values cannot be read, return the defaults, which have only the built-in profiles.
    """
    with suppress(RoundhouseError, ValidationError):
        config_map = await reader.get(CONFIG_MAP, system_namespace, _VALUES_CONFIG_MAP) or {}
        text = config_map.get("data", {}).get("values.yaml", "")
        for values in parse_documents(text, _VALUES_CONFIG_MAP):
            return ClusterConfig.model_validate(values)
    return ClusterConfig()
