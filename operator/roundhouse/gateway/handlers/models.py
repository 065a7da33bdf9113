"""The answers to /v1/models and /roundhouse/v1/models."""

from collections.abc import Iterable
from typing import Any

from roundhouse.api.demand import Report
from roundhouse.gateway.auth.keys import Caller
from roundhouse.gateway.discovery.table import Model, Table
from roundhouse.gateway.routes import Target


def describe_models(target: Target, caller: Caller, table: Table) -> dict[str, Any]:
    if name := target.base or target.item:
        model = caller.resolve(name, table)
        if target.item:
            adapter = model.adapter_named(target.item)
            return _entry(target.item, adapter) if adapter else _entry(name, model)
        models = {name: model} | {each: model.through(each) for each in model.adapters if not model.adapter}
    else:
        models = table.names(caller.scopes)
    return {"object": "list", "data": [_entry(name, model) for name, model in models.items()]}


def overview_entry(model: Model, reports: Iterable[Report]) -> dict[str, Any]:
    """`reports` has one from each gateway."""
    usages = [report[model.full_name] for report in reports if model.full_name in report]
    in_flight, waiting = sum(each.in_flight for each in usages), sum(each.waiting for each in usages)
    idle = [each.idle_seconds for each in usages if each.idle_seconds is not None]
    return {
        "name": model.name,
        "namespace": model.namespace,
        "engine": model.engine,
        "model": model.summary.model,
        "task": model.task or "generate",
        "state": model.state,
        "degraded": model.summary.degraded,
        "reason": model.summary.reason,
        "message": model.summary.message,
        "pool": model.summary.pool,
        "accelerator": model.summary.accelerator,
        "readyReplicas": model.ready_replicas,
        "pods": [
            {"name": pod.name, "node": pod.node, "ready": pod.ready, "stopping": pod.stopping}
            for pod in model.pods
        ],
        "inFlight": in_flight,
        "waiting": waiting,
        "idleSeconds": None if in_flight or waiting else min(idle, default=None),
    }


def _entry(name: str, model: Model) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": model.created,
        "owned_by": model.namespace,
        "endpoint": model.full_name,
        "adapter": model.adapter or None,
        "engine": model.engine,
        "state": model.state,
    }
