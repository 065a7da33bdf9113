"""Reads one of TGI's variables as TGI would read it."""

from dataclasses import replace

from roundhouse.settings import parsing
from roundhouse.settings.inputs import SettingInput, SettingOutcome, invalid, passed, translated, unsupported
from roundhouse.settings.tgi.variables import NEUTRAL_KEYS, VARIABLES, Row
from roundhouse.settings.values import WEIGHT_KEYS

_NOT_READ = "not translated: Roundhouse reads no Secret or pod field; give it as a value or in a ConfigMap"


def is_tgi_name(name: str) -> bool:
    """Return whether TGI, or SageMaker around TGI, has an environment variable of this name."""
    return name in VARIABLES


def read_tgi_variable(variable: SettingInput, text: str | None, *, engine_is_tgi: bool) -> SettingInput:
    """Work out what one of TGI's variables means for the endpoint's engine, and return the completed input.

    If the variable sets a field of `Settings`, the result has that field's key and the parsed value.
    Otherwise the result has its final outcome, such as passed, unsupported or invalid. `text` is the
    variable's value, or None if only the pod will know the value.
    """
    row = VARIABLES[variable.name]
    if text is not None and not text.strip():
        return replace(variable, outcome=translated(note="empty, so it counts as not set"))
    if engine_is_tgi and (text is None or row.key not in NEUTRAL_KEYS):
        return replace(variable, outcome=_pass_to_tgi(row, text))
    if row.renamed:
        outcome = SettingOutcome("translated", row.renamed, by_reference=True, name_in_pod=row.renamed)
        return replace(variable, precedence=row.precedence, outcome=outcome)
    if row.is_needless:
        return replace(variable, outcome=translated(note=f"not needed: {row.text}"))
    if row.key is None:
        return replace(variable, outcome=unsupported(row.text, blocks=row.blocks))

    variable = replace(variable, key=row.key, precedence=row.precedence)
    if text is None:
        not_read = unsupported(_NOT_READ, blocks=row.key in WEIGHT_KEYS)
        return replace(variable, outcome=replace(not_read, by_reference=True))
    try:
        value = row.parse(text.strip())
    except ValueError as error:
        return replace(variable, outcome=invalid(str(error)))
    if value is None:
        return replace(variable, outcome=translated(note="the engine's default does the same"))
    return replace(variable, value=value)


def _pass_to_tgi(row: Row, text: str | None) -> SettingOutcome:
    """Return the outcome of a variable that is passed on to TGI without translation.

    A switch is respelled as `true` or `false`, and is invalid if it means neither. `text` is the variable's
    value, or None if only the pod will know the value.
    """
    if text is None or row.flag_kind != "switch":
        return passed()
    try:
        is_on = parsing.boolean(text.strip())
    except ValueError as error:
        return invalid(str(error))
    # TGI's launcher stops at any spelling but these two.
    return SettingOutcome("passed", value_in_pod="true" if is_on else "false")
