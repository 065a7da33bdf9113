"""What became of each thing that the user wrote."""

from collections.abc import Mapping

from roundhouse.api.errors import SpecError
from roundhouse.api.redaction import shown
from roundhouse.api.status import Reason, Setting
from roundhouse.settings.values import WEIGHT_KEYS, Request, Verdict, unsupported

_MODEL_KEYS = ("model", "compiled_model", "adapters")


class SettingsError(SpecError):
    def __init__(self, reason: str, message: str, report: list[Setting]) -> None:
        super().__init__(reason, message)
        self.report = report


def winners_of(requests: list[Request]) -> dict[str, Request]:
    # The sort is stable, so of equals the later wins.
    return {request.key: request for request in sorted(requests, key=Request.rank) if request.key}


def report_on(
    requests: list[Request], verdicts: Mapping[str, Verdict], otherwise: str | None
) -> list[Setting]:
    """Raises if a request blocks the launch.

    `verdicts` are the engine's, by key. `otherwise` is the note for a key without one, or None where the
    engine did not get to the end, so that its silence means nothing.
    """
    winners = winners_of(requests)
    judged = [(request, _verdict(request, winners, verdicts, otherwise)) for request in requests]
    report = [
        Setting(
            name=request.name,
            value=request.shown,
            outcome=verdict.outcome,
            result=shown("", verdict.result),
            note=verdict.note,
        )
        for request, verdict in judged
    ]
    if blocking := [(request, verdict) for request, verdict in judged if verdict.blocks]:
        message = "; ".join(f"{request.name}: {verdict.note}" for request, verdict in blocking)
        raise SettingsError(_reason(*blocking[0]), message, report)
    return report


def _verdict(
    request: Request, winners: dict[str, Request], verdicts: Mapping[str, Verdict], otherwise: str | None
) -> Verdict:
    if request.key and winners[request.key] is not request:
        return Verdict("overridden", note=f"{winners[request.key].name} wins")
    of_engine = verdicts.get(request.key or "")
    if request.verdict and not (of_engine and of_engine.outcome == "invalid"):
        return request.verdict
    if of_engine:
        return of_engine
    if otherwise is None:
        return unsupported("not looked at, as the model cannot be used")
    return unsupported(otherwise, blocks=request.key in WEIGHT_KEYS)


def _reason(request: Request, verdict: Verdict) -> Reason:
    if verdict.outcome != "invalid":
        return Reason.UNSUPPORTED_SETTING
    return Reason.INVALID_MODEL if request.key in _MODEL_KEYS else Reason.INVALID_SETTING
