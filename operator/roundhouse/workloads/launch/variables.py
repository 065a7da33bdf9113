"""The variables of the engine's container: those that the engine's module sets, and the user's own."""

from collections.abc import Mapping
from dataclasses import replace

from roundhouse.api.names import Object
from roundhouse.settings.command import Command
from roundhouse.settings.environment import Variable, substitute
from roundhouse.settings.inputs import SettingInput, SettingOutcome, overridden, passed


def generated_env(command: Command) -> list[Object]:
    """Return the variables that the engine's module sets, as entries of a container's `env`."""
    return [{"name": name, "value": variable.value} for name, variable in command.variables.items()]


def withheld_values(values: Mapping[str, str], inputs: list[SettingInput]) -> dict[str, str]:
    """Return the values of the user's variables that do not reach the pod, such as translated ones.

    The kubelet cannot expand a `$(NAME)` that refers to one of these, so Roundhouse has to.
    """
    in_pod = {each.name for each in inputs if each.reaches_pod}
    return {name: value for name, value in values.items() if name not in in_pod}


def resolve_name_clashes(
    inputs: list[SettingInput], command: Command, winners: Mapping[str, SettingInput]
) -> tuple[list[SettingInput], dict[str, SettingOutcome]]:
    """Decide between each of the user's variables and a generated variable of the same name.

    The user's variable wins, unless the generated variable names the model, is set for every pod, or serves a
    setting that was written at a higher level, such as `options`. `winners` holds the winning input for each
    key.

    Returns the inputs, with each losing variable marked as overridden, and by key the outcomes of the
    settings whose generated variable lost.
    """
    resolved = []
    outcomes = {}
    for each in inputs:
        if not each.reaches_pod or each.name not in command.variables:
            resolved.append(each)
            continue
        key = command.variables[each.name].key
        if key is None or key == "model":
            resolved.append(replace(each, outcome=overridden("Roundhouse sets it")))
        elif key in winners and winners[key].level > each.level:
            resolved.append(replace(each, outcome=overridden(f"{winners[key].name} wins")))
        else:
            resolved.append(each)
            outcomes[key] = overridden(f"{each.name} wins")
    return resolved, outcomes


def user_env(
    variables: list[Variable], inputs: list[SettingInput], withheld: Mapping[str, str]
) -> list[Object]:
    """Return the user's variables that reach the pod, as entries of a container's `env`.

    `inputs` has one input for each of `variables`, in the same order. `withheld` holds the values of the
    variables that do not reach the pod, and references to those are expanded here.
    """
    in_pod = [(variable, each) for variable, each in zip(variables, inputs, strict=True) if each.reaches_pod]
    # The last entry of a name wins. This stable sort puts a renamed variable before or after a variable that
    # has its new name already.
    in_pod.sort(key=lambda pair: pair[1].precedence)
    return [_env_entry(variable, each.outcome or passed(), withheld) for variable, each in in_pod]


def _env_entry(variable: Variable, outcome: SettingOutcome, withheld: Mapping[str, str]) -> Object:
    """Return the variable as an entry of `env`, under the name and value that `outcome` gives, if any.

    References to `withheld`, the variables that do not reach the pod, are expanded here.
    """
    name = outcome.name_in_pod or variable.name
    if variable.value_from:
        return {"name": name, "valueFrom": variable.value_from}
    return {"name": name, "value": outcome.value_in_pod or substitute(variable.written, withheld)}
