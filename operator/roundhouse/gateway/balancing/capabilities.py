"""Which replicas can take a request, and what to say when the reason is a route that they lack."""

from roundhouse.engines.registry import ENGINES
from roundhouse.engines.traits import CHAT, COMPLETIONS, KSERVE, MESSAGES, RESPONSES, Traits
from roundhouse.gateway.discovery.table import Backend, Model
from roundhouse.gateway.errors import GatewayError, UnknownRouteError, listed
from roundhouse.gateway.protocols.dialects import TGI
from roundhouse.gateway.routes import FORWARDED, Encoding, Route

_TRAITS = {str(name): engine.traits for name, engine in ENGINES.items()}
# During an upgrade the operator may know an engine that this gateway does not.
_PRESUMED = Traits(routes=frozenset({KSERVE, *(route.path for route in FORWARDED)}))
_GENERATING = (CHAT, COMPLETIONS, RESPONSES, MESSAGES)


def traits_of(engine: str) -> Traits:
    return _TRAITS.get(engine, _PRESUMED)


def able_backends(model: Model, route: Route) -> list[Backend]:
    """Raises if waiting for more replicas would not help."""
    able = [backend for backend in model.backends if route.trait in traits_of(backend.engine).routes]
    if not able and route.trait not in traits_of(model.engine).routes:
        raise _engine_lacks(model, route)
    loaded = [backend for backend in able if not model.adapter or model.adapter in backend.selectors]
    selectable = [backend for backend in loaded if _can_select(backend, model.adapter, route)]
    if loaded and not selectable:
        raise _unsupported(
            f"The model {model.shown_name} runs on {loaded[0].engine}, "
            f"which cannot be told on {route.path} whether to use an adapter."
        )
    return selectable


def explained(refusal: GatewayError, model: Model, route: Route) -> GatewayError:
    """A replica's error. It may be about the route itself, although its kind of engine has that."""
    # Asked to chat, an embedding model fails with a 400 or a 500 that does not say why.
    cannot_generate = model.task not in (None, "generate") and refusal.status in (400, 500)
    if route.trait == KSERVE:
        # 501 is Triton's word on one model, such as a decoupled one.
        if not (isinstance(refusal, UnknownRouteError) and refusal.status == 404):
            return refusal
        needs = "a Triton model repository as `model`, whatever its `task`"
    elif isinstance(refusal, UnknownRouteError) or (cannot_generate and route.task == "generate"):
        needs = f"`task: {route.task}` and a model made for that"
    else:
        return refusal
    return _unsupported(
        f"The engine of {model.shown_name} was started without {route.path}, "
        f"which needs an endpoint with {needs}. It answered {refusal.status}: {refusal.message}"
    )


def _can_select(backend: Backend, adapter: str, route: Route) -> bool:
    if route.dialect is TGI:  # these become completions, which can always select
        return True
    # Unless it is told to use none, llama.cpp generates from what an adapter left in its cache.
    if not adapter and ("" not in backend.selectors or route.path not in _GENERATING):
        return True
    if route.encoding is Encoding.OPAQUE:
        return False
    if backend.selectors[adapter].keys() == {"model"}:
        return True
    return route.encoding is Encoding.JSON and route.trait in traits_of(backend.engine).selector_routes


def _engine_lacks(model: Model, route: Route) -> GatewayError:
    others = listed(name for name, traits in _TRAITS.items() if route.trait in traits.routes)
    task = "" if route.trait == KSERVE else f", with `task: {route.task}`"
    return _unsupported(
        f"The model {model.shown_name} runs on {model.engine}, which does not serve {route.path} "
        f"for any `task`. Engines that do{task}: {others}."
    )


def _unsupported(message: str) -> GatewayError:
    return GatewayError(400, "route_not_supported", message)
