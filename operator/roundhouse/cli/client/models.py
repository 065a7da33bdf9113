"""The gateway's account of its models, and how it is shown."""

from collections.abc import Sequence
from typing import TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.names import Object
from roundhouse.cli.output import duration, table

ROUTE = "/roundhouse/v1/models"
_SELF_EVIDENT = (None, "", "Serving", "Sleeping", "Stopped")


class _Answer(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)  # a newer gateway's extra fields are ignored


A = TypeVar("A", bound=_Answer)


class PodState(_Answer):
    node: str | None
    stopping: bool


class ModelState(_Answer):
    name: str
    namespace: str
    engine: str
    state: str
    reason: str | None
    message: str | None
    pool: str | None
    accelerator: str | None
    ready_replicas: int
    pods: list[PodState]
    in_flight: int
    waiting: int
    idle_seconds: float | None

    @property
    def full_name(self) -> str:
        return f"{self.name}@{self.namespace}"

    @property
    def nodes(self) -> list[str]:
        return sorted({pod.node for pod in self.pods if pod.node})

    @property
    def step(self) -> str:
        return ": ".join(filter(None, (self.reason or self.state, self.message)))


class Listing(_Answer):
    complete: bool
    data: list[ModelState]


class Resolved(_Answer):
    endpoint: str


def parsed(shape: type[A], answer: Object) -> A:
    try:
        return shape.model_validate(answer)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, fault["loc"]))
        raise RoundhouseError(f"the answer is not a gateway's: {place}: {fault['msg']}") from None


def table_of(models: Sequence[ModelState], *, with_namespace: bool) -> str:
    headings = ["NAMESPACE", "NAME", "ENGINE", "STATE", "READY", "ACCELERATOR", "POOL", "NODES"]
    headings += ["IN-FLIGHT", "WAITING", "IDLE", "REASON"]
    rows = [headings, *map(_row, sorted(models, key=lambda model: (model.namespace, model.name)))]
    return table(rows if with_namespace else [row[1:] for row in rows])


def _row(model: ModelState) -> list[str]:
    cells = (
        model.namespace,
        model.name,
        model.engine,
        model.state,
        f"{model.ready_replicas}/{max(len(model.pods), model.ready_replicas)}",
        model.accelerator,
        model.pool,
        ",".join(model.nodes),
        str(model.in_flight),
        str(model.waiting),
        None if model.idle_seconds is None else duration(model.idle_seconds),
        None if model.reason in _SELF_EVIDENT else model.reason,
    )
    return [cell or "-" for cell in cells]
