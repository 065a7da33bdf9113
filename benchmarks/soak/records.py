"""What a soak records. All times are seconds since the epoch, on the one clock of the node and its pods."""

from collections.abc import Mapping, Sequence
from enum import StrEnum

from msgspec import Struct

# The endpoints. The members take turns on one device.
SCRIPTED = "scripted"
REAL = "real"
MEMBERS = ("member-a", "member-b")


class Target(StrEnum):
    """A kind of process that the soak kills or freezes."""

    SCRIPTED_ENGINE = "scripted engine"
    REAL_ENGINE = "real engine"
    MEMBER = "pool member"
    GATEWAY = "gateway"
    OPERATOR = "operator"
    API_SERVER = "API server"


ENGINES = (Target.SCRIPTED_ENGINE, Target.REAL_ENGINE, Target.MEMBER)


class Tokens(Struct, frozen=True):
    prompt: int = 0
    completion: int = 0

    def __add__(self, other: "Tokens") -> "Tokens":
        return Tokens(self.prompt + other.prompt, self.completion + other.completion)

    def __str__(self) -> str:
        return f"{self.prompt:,} + {self.completion:,} tokens"


class Request(Struct, frozen=True, kw_only=True):
    """One request, as its client saw it."""

    id: str
    endpoint: str
    gateway: str
    """The address of the gateway that accepted the request's connection, or "" if none did."""
    sent_at: float
    ended_at: float
    problem: str | None = None
    """Why the answer was not whole."""


class LoggedRequest(Struct, frozen=True, kw_only=True):
    """One line of a gateway's access log."""

    id: str
    endpoint: str
    gateway_container: str
    engine: str
    """The address of the last replica that the request was sent to, or "" if there was none."""
    arrived_at: float
    begun_at: float | None
    """When the first byte of the engine's answer reached the gateway."""
    tokens: Tokens
    is_estimate: bool = False


class Generation(Struct, frozen=True, kw_only=True):
    """One finished answer, as its engine counted it."""

    endpoint: str
    tokens: Tokens
    request_id: str | None = None
    """None for llama.cpp, which logs no request's id."""


class Process(Struct, frozen=True, kw_only=True):
    """A container's processes, or the API server."""

    target: Target
    name: str
    pids: tuple[int, ...]
    address: str = ""


class Fault(Struct, frozen=True, kw_only=True):
    """One kill or freeze. The process ran until `began_at`, and was gone or frozen by `hit_at`."""

    process: Process
    began_at: float
    hit_at: float
    thawed_at: float | None = None
    """None for a kill."""

    @property
    def is_kill(self) -> bool:
        return self.thawed_at is None

    def __str__(self) -> str:
        if self.thawed_at is None:
            return f"kill of {self.process.name}"
        return f"freeze of {self.process.name} for {self.thawed_at - self.hit_at:.0f} s"


class MemorySample(Struct, frozen=True, kw_only=True):
    """The resident memory of a gateway or an operator at one time."""

    target: Target
    pid: int
    at: float
    megabytes: float


class Run(Struct, frozen=True, kw_only=True):
    """All that is known of one run."""

    sent_count: int = 0
    requests: Sequence[Request] = ()
    access_log: Sequence[LoggedRequest] = ()
    generations: Sequence[Generation] = ()
    token_metrics: Mapping[str, Tokens] = {}
    """The `tokens_total` of each gateway that ran at the end, by its container."""
    faults: Sequence[Fault] = ()
    memory: Sequence[MemorySample] = ()
    device_holders: Sequence[str] = ()
    """The pod of each booking of a member's share on the shared device, oldest first."""
    overbookings: Sequence[str] = ()
    """The pod of each booking that the device refused."""
