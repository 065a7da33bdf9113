"""The soak's two sizes: their load, their faults, and what they must reach."""

from dataclasses import dataclass

from benchmarks.soak.records import Target

_SCRIPTED, _REAL, _MEMBER = Target.SCRIPTED_ENGINE, Target.REAL_ENGINE, Target.MEMBER
_GATEWAY, _OPERATOR, _API_SERVER = Target.GATEWAY, Target.OPERATOR, Target.API_SERVER


@dataclass(frozen=True)
class Step:
    """Faults that happen together. The next step waits until their processes are back."""

    kill: tuple[Target, ...] = ()
    freeze: tuple[Target, ...] = ()
    seconds: float = 0
    """How long the freeze lasts."""
    in_mid_swap: bool = False
    """Whether the faults happen while a member suspends. The swap must then end without a pod's loss."""


@dataclass(frozen=True)
class Size:
    steps: tuple[Step, ...]
    calm_seconds: float
    """The pause before each step."""
    scripted_per_second: float
    min_requests: int
    """The load goes on after the last step until this many requests have been sent."""
    min_resumes: int
    """How often a member must come back from standby."""
    memory_of: tuple[Target, ...]
    """The kinds of process of which one must live long enough to show a trend in its memory."""


# The operator is killed only early, and one gateway never, so that both live long enough to show a trend.
FULL = Size(
    steps=(
        Step(kill=(_OPERATOR,), in_mid_swap=True),
        Step(kill=(_SCRIPTED,)),
        Step(kill=(_GATEWAY, _OPERATOR)),
        Step(kill=(_REAL,)),
        Step(kill=(_API_SERVER,)),
        # Longer than the 45 s after which a gateway cuts the streams of a silent engine.
        Step(freeze=(_SCRIPTED, _REAL), seconds=50),
        # Each of these outlasts the operator's Lease of 15 s.
        Step(freeze=(_OPERATOR,), seconds=20),
        Step(freeze=(_API_SERVER,), seconds=20),
        Step(freeze=(_GATEWAY,), seconds=15),
        Step(kill=(_MEMBER,)),
        Step(kill=(_SCRIPTED, _REAL, _API_SERVER)),
        Step(kill=(_GATEWAY,)),
        Step(freeze=(_SCRIPTED, _MEMBER), seconds=12),
    ),
    calm_seconds=8,
    scripted_per_second=55,
    min_requests=20_000,
    min_resumes=20,
    memory_of=(_GATEWAY, _OPERATOR),
)

SMALL = Size(
    steps=(
        Step(kill=(_OPERATOR, _SCRIPTED, _REAL), in_mid_swap=True),
        Step(freeze=(_GATEWAY, _OPERATOR, _API_SERVER), seconds=1),
        # Longer than the 9 s after which a gateway moves requests off a silent engine.
        Step(kill=(_GATEWAY, _API_SERVER), freeze=(_SCRIPTED,), seconds=11),
    ),
    calm_seconds=0.5,
    scripted_per_second=30,
    min_requests=500,
    min_resumes=2,
    memory_of=(),
)
