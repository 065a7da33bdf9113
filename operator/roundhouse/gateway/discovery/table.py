"""Which models exist, and which one a name means to a caller."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from roundhouse.api.keys import Scope
from roundhouse.api.limits import Limits
from roundhouse.gateway.errors import GatewayError, listed, quoted


@dataclass(frozen=True, slots=True)
class Backend:
    """One replica. `id` is a pod's UID, since addresses are reused, or a static backend's URL."""

    id: str
    url: str
    engine: str
    served_model: str
    # For each adapter that it has, the body fields that select it, as JSON. Under "", those for none.
    selectors: Mapping[str, Mapping[str, bytes]] = field(default_factory=dict, hash=False)
    limits: Limits = field(default_factory=Limits)
    # Its readiness probe, if the gateway can stand in for the kubelet.
    probe_url: str = ""
    # Its endpoint's `routing.maxConcurrency`, or 0.
    max_concurrency: int = 0

    @property
    def capacity(self) -> int:
        """The requests that this gateway may have there at once; 0 for any number."""
        own, of_pod = self.max_concurrency, self.limits.max_concurrent_requests or 0
        return min(own, of_pod) if own and of_pod else own or of_pod


@dataclass(frozen=True, slots=True)
class Pod:
    """One that has not ended."""

    uid: str
    name: str
    node: str | None
    ready: bool
    stopping: bool


@dataclass(frozen=True, slots=True)
class Summary:
    """What is only shown."""

    model: str | None = None
    reason: str = ""
    message: str = ""
    pool: str | None = None
    accelerator: str | None = None
    degraded: bool = False


@dataclass(frozen=True, slots=True)
class Model:
    name: str
    namespace: str
    engine: str
    state: str
    aliases: tuple[str, ...] = ()
    backends: tuple[Backend, ...] = ()
    created: int = 0
    # What to tell a client when there is no backend.
    diagnosis: str = ""
    # Waiting will not bring a backend: someone has to act.
    stuck: bool = False
    # Its `spec.task`, if it has one.
    task: str | None = None
    adapters: tuple[str, ...] = ()
    # Which of them a request asked for; empty for the endpoint's own model.
    adapter: str = ""
    # How long a request may be held; 0 where nothing would start a replica.
    wake_seconds: float = 0
    # A request would be served, after a wake if need be.
    available: bool = False
    # Stuck, and not even a `load` makes the operator try.
    stopped: bool = False
    # Differs from one failed start to the next; empty if none is on record.
    failed_start: str = ""
    # Would be backends, once their probes pass.
    starting: tuple[Backend, ...] = ()
    pods: tuple[Pod, ...] = ()
    summary: Summary = Summary()
    weight: int | None = None
    fallback: str | None = None
    # Requests wait for a full replica, and are not refused.
    queues: bool = False

    @property
    def live_pods(self) -> set[str]:
        return {pod.uid for pod in self.pods if not pod.stopping}

    @property
    def ready_replicas(self) -> int:
        return sum(pod.ready for pod in self.pods) if self.wake_seconds else len(self.backends)

    @property
    def full_name(self) -> str:
        return f"{self.name}@{self.namespace}"

    @property
    def shown_name(self) -> str:
        """The full name, for a message."""
        return f"{self.adapter} (an adapter of {self.full_name})" if self.adapter else self.full_name

    def through(self, adapter: str) -> Self:
        return self if adapter == self.adapter else replace(self, adapter=adapter)

    def adapter_named(self, name: str | None) -> Self | None:
        """For a base URL, which may not pass off the endpoint's own model as one of its adapters."""
        bare = (name or "").removesuffix(f"@{self.namespace}")
        return self.through(bare) if bare in self.adapters and not self.adapter else None

    def deleted(self) -> Self:
        return replace(
            self, backends=(), starting=(), pods=(), diagnosis="It was deleted.", stuck=True, stopped=True
        )


Share = tuple[Model, float]


class Table:
    """An immutable snapshot; a change builds a new one.

    Lookups take a caller's scopes in order of preference, and the first that knows a name decides.
    Models outside them do not exist: they are not listed, and cause no ambiguity.
    """

    def __init__(self, models: Iterable[Model] = ()) -> None:
        self.models = {model.full_name: model for model in models}
        holders: defaultdict[tuple[str, str], list[Model]] = defaultdict(list)
        for model in self.models.values():
            others = dict.fromkeys(model.aliases, model) | {
                each: model.through(each) for each in model.adapters
            }
            for name, meant in (others | {model.name: model}).items():
                holders[name, model.namespace].append(meant)
        named: defaultdict[str, list[Model]] = defaultdict(list)
        self._shares: dict[tuple[str, str], list[Share]] = {}
        for (name, namespace), meant_by in holders.items():
            # An endpoint's own name beats another's alias or adapter, whichever of them a caller may use.
            owners = [model for model in meant_by if model.name == name and not model.adapter]
            if len(shares := _shares(owners, meant_by)) > 1:
                self._shares[name, namespace] = shares
                owners = [model for model, _ in shares]
            named[name] += owners or meant_by
            named[f"{name}@{namespace}"] += owners or meant_by
        self._named = dict(named)
        self.has_shares = bool(self._shares)

    def shares(self, name: str, model: Model, scopes: Sequence[Scope]) -> list[Share]:
        """Those that the caller may use of the endpoints that share `name`, which `find` gave `model` for."""
        shares = self._shares.get((name.partition("@")[0], model.namespace), ())
        return [
            each for each in shares if any(scope.allows(each[0].name, model.namespace) for scope in scopes)
        ]

    def find(self, name: str, scopes: Sequence[Scope]) -> Model | None:
        candidates = self._candidates(name, scopes)
        if len(candidates) > 1:
            choices = listed(map(_how_to_choose, candidates))
            message = f"The name {quoted(name)} is ambiguous. Use one of: {choices}."
            raise GatewayError(400, "model_ambiguous", message, param="model")
        return candidates[0] if candidates else None

    def names(self, scopes: Sequence[Scope]) -> dict[str, Model]:
        """Each name, alias and adapter that works for this caller, bare wherever that is enough."""
        usable = {
            name: candidates[0]
            for name in sorted(self._named)
            if len(candidates := self._candidates(name, scopes)) == 1
        }
        return {
            name: model
            for name, model in usable.items()
            if "@" not in name or usable.get(name.partition("@")[0]) is not model
        }

    def _candidates(self, name: str, scopes: Sequence[Scope]) -> list[Model]:
        named = self._named.get(name, ())
        for scope in scopes:
            if allowed := [model for model in named if scope.allows(model.name, model.namespace)]:
                return self._one_for_each_split(name, allowed) if len(allowed) > 1 else allowed
        return []

    def _one_for_each_split(self, name: str, models: list[Model]) -> list[Model]:
        bare, firsts = name.partition("@")[0], dict[str, Model]()
        return [
            model
            for model in models
            if (bare, model.namespace) not in self._shares
            or firsts.setdefault(model.namespace, model) is model
        ]


def _shares(owners: list[Model], holders: list[Model]) -> list[Share]:
    """Empty unless a weight is set. The name's owner comes first, or else the largest share."""
    holders = sorted((model for model in holders if not model.adapter), key=lambda model: model.name)
    shares = [(model, float(model.weight)) for model in holders if model.weight is not None]
    if not shares:
        return []
    unweighted = [model for model in holders if model.weight is None]
    takers = [model for model in owners if model.weight is None] or unweighted
    rest = max(0, 100 - sum(weight for _, weight in shares))
    shares += [(model, rest / len(takers)) for model in takers]
    return sorted(shares, key=lambda share: (share[0] not in owners, -share[1]))


def _how_to_choose(model: Model) -> str:
    return f"{model.adapter} under /models/{model.full_name}" if model.adapter else model.full_name


def senseless_limits(limits: Limits) -> list[str]:
    may_be_zero = ("max_stop_sequences", "max_top_n_tokens")
    numbers = {name: value for name, value in limits if type(value) is int}
    return [name for name, value in numbers.items() if not (0 if name in may_be_zero else 1) <= value < 2**63]
