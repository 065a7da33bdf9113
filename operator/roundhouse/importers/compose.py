"""The services of a compose file."""

import shlex
from typing import Any

from roundhouse.api.documents import MAX_DEPTH
from roundhouse.api.errors import InputError
from roundhouse.api.names import Object
from roundhouse.importers.data import at, expect, mappings, whole_number
from roundhouse.importers.docker import add_mount, set_option, set_resource
from roundhouse.importers.envfile import ReadBeside, include
from roundhouse.importers.expansion import Scope, known
from roundhouse.importers.workload import Workload, quotable, servers_among

_OPTIONS = {
    "container_name": "name",
    "runtime": "runtime",
    "cpus": "cpus",
    "mem_limit": "memory",
    "mem_reservation": "memory-reservation",
}


def read_compose(document: Object, scope: Scope, read_beside: ReadBeside) -> list[Workload]:
    services = at(document, "services", dict)
    read = []
    for name in services:
        service = _interpolated(_extended(services, name), scope)
        read.append((_identity(name, service, scope, read_beside), service))
    servers = servers_among([workload for workload, _ in read])
    chosen = {id(server) for server in servers}
    for workload, service in read:
        if id(workload) in chosen:  # another service's undefined variables do not matter
            _machine(workload, service)
            _storage(workload, service)
    return servers


def _extended(services: Object, name: str) -> Object:
    service = expect(services.get(name), dict, f"services.{quotable(name)}")
    for _ in range(MAX_DEPTH):
        base = service.get("extends")
        if not base or (isinstance(base, dict) and base.get("file")):
            return service
        base_name = at(base, "service", str) if isinstance(base, dict) else expect(base, str, "extends")
        inherited = expect(services.get(base_name), dict, "extends")
        merged = {
            "environment": _environment(inherited) | _environment(service),
            "volumes": at(inherited, "volumes", list) + at(service, "volumes", list),
            "extends": inherited.get("extends"),
        }
        service = inherited | service | merged
    raise InputError(f"services.{quotable(name)} extends itself")


def _interpolated(data: Any, scope: Scope) -> Any:
    if isinstance(data, dict):
        return {key: _interpolated(value, scope) for key, value in data.items() if key != "healthcheck"}
    if isinstance(data, list):
        return [_interpolated(value, scope) for value in data]
    return scope.interpolate(data) if isinstance(data, str) and "$" in data else data


def _environment(service: Object) -> Object:
    """None stands for a variable that is taken from the shell."""
    if not isinstance(service.get("environment"), list):
        return at(service, "environment", dict)
    entries = (
        expect(entry, str, "each entry of environment").partition("=") for entry in service["environment"]
    )
    return {name.strip(): _unquoted(value) if equals else None for name, equals, value in entries}


def _unquoted(value: str) -> str:
    """In `- NAME="value"` compose keeps the quotes, which no author means."""
    return value[1:-1] if len(value) > 1 and value[0] == value[-1] and value[0] in "'\"" else value


def _identity(name: str, service: Object, scope: Scope, read_beside: ReadBeside) -> Workload:
    workload = Workload(names=[name], image=at(service, "image", str), secrets=scope.secrets())
    workload.command = _words(service, "entrypoint") + _words(service, "command")
    files = service.get("env_file") or []
    for file in files if isinstance(files, list) else [files]:
        path = at(file, "path", str) if isinstance(file, dict) else expect(file, str, "env_file")
        include(path, workload, scope, read_beside)
    for key, value in _environment(service).items():
        place = f"environment.{quotable(key)}"
        workload.variables[key] = scope.value(key) if value is None else expect(value, str, place)
    if service.get("extends"):
        workload.warn("extends names another file, which is not read; pipe in `docker compose config`")
    return workload


def _words(service: Object, field: str) -> list[str]:
    if not isinstance(service.get(field), str):
        return [expect(word, str, f"each entry of {field}") for word in at(service, field, list)]
    try:
        return [word for word in shlex.split(service[field]) if word.strip() or not word]
    except ValueError:
        raise InputError(f"{field} has a quote that is never closed") from None


def _machine(workload: Workload, service: Object) -> None:
    for field, option in _OPTIONS.items():
        if value := at(service, field, str):
            set_option(workload, option, value)
    for field, kind in (("limits", "limits"), ("reservations", "requests")):
        for name in ("cpus", "memory"):
            if amount := at(service, f"deploy.resources.{field}.{name}", str):
                set_resource(workload, kind, name, amount)
    if replicas := at(service, "deploy.replicas", str) or at(service, "scale", str):
        workload.replicas = whole_number(replicas, "replicas")
    for device in at(service, "devices", list):
        set_option(workload, "device", str(device.get("source") if isinstance(device, dict) else device))
    requests = mappings(service, "deploy.resources.reservations.devices")
    requests += [{}] if service.get("gpus") == "all" else mappings(service, "gpus")
    for request in requests:
        ids = ",".join(expect(each, str, "device_ids") for each in at(request, "device_ids", list))
        count = f"device={ids.replace('=', '')}" if ids else at(request, "count", str) or "all"
        set_option(workload, "gpus", known(count, "the number of GPUs"))


def _storage(workload: Workload, service: Object) -> None:
    for volume in at(service, "volumes", list):
        if isinstance(volume, dict):
            add_mount(workload, at(volume, "source", str), at(volume, "target", str))
        else:
            set_option(workload, "volume", expect(volume, str, "each entry of volumes"))
    for port in at(service, "ports", list):
        if isinstance(port, str):
            set_option(workload, "publish", port)
        elif isinstance(port, dict) and port.get("published"):
            set_option(workload, "publish", f"{at(port, 'published', str)}:{at(port, 'target', str)}")
