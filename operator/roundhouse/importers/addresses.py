"""The endpoint's name, and how clients of the old one reach it."""

import re
from dataclasses import dataclass

from roundhouse.api.errors import InputError
from roundhouse.api.names import GATEWAY_SERVICE, SYSTEM_NAMESPACE, Object
from roundhouse.importers.expansion import unknowns
from roundhouse.importers.workload import Workload, quotable

_SUFFIX = "-endpoint"
_GATEWAY_PORT = "80"


@dataclass(frozen=True)
class Names:
    endpoint: str
    aliases: list[str]
    services: list[str]


def names_of(
    workload: Workload, model: str, wanted: str | None, with_service: bool, taken: set[str]
) -> Names:
    """The endpoint's Deployment and Service are named like it, so it cannot have an old object's name."""
    if wanted is not None and wanted != _label(wanted):
        raise InputError("--name takes up to 50 of a-z, 0-9 and -, beginning with a letter")
    old = list(dict.fromkeys(filter(None, map(_address, workload.names + workload.addresses))))
    if not old and with_service:
        old = [wanted or _after(model)]
        workload.note(f"the file names no address, so the Service is {old[0]}; --name changes that")
    name = wanted or (_label(old[0]) if old else _after(model))
    if name in old and wanted and not with_service:
        workload.warn(f"delete any Deployment or Service named {name} first: the endpoint makes its own")
    elif old and (name in old or not wanted):
        name += _SUFFIX
    stem, number = name, 1
    while name in taken or (name in old and name != wanted):
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    if name != wanted and old:
        workload.note(f"named apart from {old[0]}, so that both can run; the old name is an alias")
    services = [_address(each) for each in workload.addresses] or old[:1]
    return Names(name, [each for each in old if each != name], services if with_service else [])


def _label(text: str) -> str:
    return re.sub(r"^[^a-z]+", "", _address(text))[:50].strip("-")


def _address(text: str) -> str:
    if unknowns(text) or quotable(text) != text:
        return ""
    return re.sub(r"[^a-z0-9-]+", "-", text.lower())[:63].strip("-")


def _after(model: str) -> str:
    return _label(model.strip().rstrip("/").rpartition("/")[2]) or "tgi"


def services_of(workload: Workload, names: Names) -> list[Object]:
    gateway = f"{GATEWAY_SERVICE}.{SYSTEM_NAMESPACE}.svc.cluster.local"
    full_name = f"{names.endpoint}@{workload.namespace or 'NAMESPACE'}"
    if workload.variables.get("API_KEY"):
        workload.warn("API_KEY: the gateway checks keys, not the engine; add this one to the gateway's keys")
    elif names.services:
        workload.warn(
            f"old clients send no key, and the gateway asks for one; add {full_name} to the chart's "
            "gateway.auth.openModels, or give them a key"
        )
    if names.services:
        workload.warn(
            f"Service {', '.join(names.services)} takes over the old address as soon as it is applied; "
            "wait until the endpoint is Ready"
        )
        if ports := [port for port in dict.fromkeys(workload.ports) if port != _GATEWAY_PORT]:
            workload.warn(
                f"clients use port {quotable(', '.join(ports))}, and an ExternalName Service cannot change "
                f"it; set the chart's gateway.service.port to it, or have them use port {_GATEWAY_PORT}"
            )
    return [
        {
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": metadata(name, workload),
            "spec": {"type": "ExternalName", "externalName": gateway},
        }
        for name in names.services
    ]


def metadata(name: str, workload: Workload) -> Object:
    return {"name": name} | ({"namespace": workload.namespace} if workload.namespace else {})
