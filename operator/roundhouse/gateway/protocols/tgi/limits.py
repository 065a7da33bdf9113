"""A pod's limits with TGI's defaults filled in, and the answer to /info."""

from roundhouse import __version__
from roundhouse.api.limits import Limits
from roundhouse.engines.traits import Completions
from roundhouse.gateway.discovery.table import Backend, Model

_DEFAULTS = {
    "max_concurrent_requests": 128,
    "max_best_of": 2,
    "max_stop_sequences": 4,
    "max_top_n_tokens": 5,
    "max_client_batch_size": 4,
}


def limit(limits: Limits, name: str) -> int:
    value: int | None = getattr(limits, name)
    return _DEFAULTS[name] if value is None else value


def info(model: Model, backend: Backend, engine: Completions) -> dict[str, object]:
    limits, total = backend.limits, backend.limits.max_total_tokens
    return {
        "model_id": limits.model_id or model.name,
        "model_sha": None,
        "model_pipeline_tag": "text-generation" if model.task in (None, "generate") else None,
        "max_concurrent_requests": limit(limits, "max_concurrent_requests"),
        "max_best_of": limit(limits, "max_best_of") if "best_of" in engine.parameters else 1,
        "max_stop_sequences": limit(limits, "max_stop_sequences"),
        "max_input_tokens": limits.max_input_tokens or (total - 1 if total else None),
        "max_total_tokens": total,
        "validation_workers": 1,
        "max_client_batch_size": limit(limits, "max_client_batch_size"),
        "router": "roundhouse",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
