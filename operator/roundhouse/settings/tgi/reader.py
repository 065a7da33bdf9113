"""One variable, read as TGI would read it."""

from dataclasses import replace

from roundhouse.settings import parsing
from roundhouse.settings.tgi.variables import NEUTRAL_KEYS, VARIABLES
from roundhouse.settings.values import WEIGHT_KEYS, Request, Verdict, invalid, unsupported


def is_tgi_name(name: str) -> bool:
    return name in VARIABLES


def interpret(request: Request, text: str | None, *, for_tgi: bool = False) -> Request:
    """Adds the meaning to a request with a TGI name. `text` is None where only the pod will know it."""
    row = VARIABLES[request.name]
    if text is not None and not text.strip():
        return replace(request, verdict=Verdict("translated", note="empty, so it counts as not set"))
    if for_tgi and (text is None or row.key not in NEUTRAL_KEYS):
        return replace(request, verdict=_for_tgi(request.name, text))
    if row.renamed:
        verdict = Verdict("translated", row.renamed, by_reference=True, renamed=row.renamed)
        return replace(request, precedence=row.precedence, verdict=verdict)
    if row.is_needless:
        return replace(request, verdict=Verdict("translated", note=f"not needed: {row.text}"))
    if row.key is None:
        return replace(request, verdict=unsupported(row.text, blocks=row.blocks))

    request = replace(request, key=row.key, precedence=row.precedence)
    if text is None:
        note = "not translated: Roundhouse reads no Secret or pod field; give it as a value or in a ConfigMap"
        return replace(request, verdict=Verdict("unsupported", "", note, row.key in WEIGHT_KEYS, True))
    try:
        value = row.parse(text.strip())
    except ValueError as error:
        return replace(request, verdict=invalid(str(error)))
    if value is None:
        return replace(request, verdict=Verdict("translated", note="the engine's default does the same"))
    return replace(request, value=value)


def _for_tgi(name: str, text: str | None) -> Verdict:
    if text is None or VARIABLES[name].flag_kind != "switch":
        return Verdict("passed")
    try:
        # The launcher stops at anything but these two spellings.
        return Verdict("passed", respelled=str(parsing.boolean(text.strip())).lower())
    except ValueError as error:
        return invalid(str(error))
