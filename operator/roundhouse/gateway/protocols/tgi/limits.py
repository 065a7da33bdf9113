"""Fills in TGI's defaults for a backend's request limits, and builds the response to GET /info."""

from roundhouse import __version__
from roundhouse.api.limits import Limits
from roundhouse.engines.traits import CompletionsSupport
from roundhouse.gateway.discovery.table import Backend, EndpointView

_TGI_DEFAULTS = {
    "max_concurrent_requests": 128,
    "max_best_of": 2,
    "max_stop_sequences": 4,
    "max_top_n_tokens": 5,
    "max_client_batch_size": 4,
}


def limit_or_default(limits: Limits, name: str) -> int:
    """Return the limit of this name, or TGI's default if the backend does not set it."""
    value: int | None = getattr(limits, name)
    return _TGI_DEFAULTS[name] if value is None else value


def info_response(endpoint: EndpointView, backend: Backend, support: CompletionsSupport) -> dict[str, object]:
    """Return the body of TGI's GET /info for a backend whose engine is not TGI."""
    limits = backend.limits
    max_total_tokens = limits.max_total_tokens
    return {
        "model_id": limits.model_id or endpoint.name,
        "model_sha": None,
        "model_pipeline_tag": "text-generation" if endpoint.task in (None, "generate") else None,
        "max_concurrent_requests": limit_or_default(limits, "max_concurrent_requests"),
        "max_best_of": limit_or_default(limits, "max_best_of") if "best_of" in support.parameters else 1,
        "max_stop_sequences": limit_or_default(limits, "max_stop_sequences"),
        "max_input_tokens": limits.max_input_tokens or (max_total_tokens - 1 if max_total_tokens else None),
        "max_total_tokens": max_total_tokens,
        "validation_workers": 1,
        "max_client_batch_size": limit_or_default(limits, "max_client_batch_size"),
        "router": "roundhouse",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
