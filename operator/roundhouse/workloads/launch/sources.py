"""The spokes that lead into the hub: `model`, `options`, variables and `args`, each read as requests."""

from collections.abc import Mapping
from dataclasses import replace

from pydantic.alias_generators import to_camel

from roundhouse.api.base import did_you_mean
from roundhouse.api.endpoint import Adapter, Spec
from roundhouse.api.redaction import shown
from roundhouse.api.sources import parse_source
from roundhouse.engines.engine import Engine
from roundhouse.settings.environment import Variable, expand
from roundhouse.settings.flags import Flag, Syntax, compact_json
from roundhouse.settings.tgi.reader import interpret, is_tgi_name
from roundhouse.settings.tgi.variables import VARIABLES
from roundhouse.settings.values import Level, Request, Verdict, invalid, unsupported
from roundhouse.settings.weights import HUB_CACHE_VARIABLES

_CHOOSE_DEVICES = frozenset(
    f"{vendor}_VISIBLE_DEVICES" for vendor in ("CUDA", "NVIDIA", "HIP", "ROCR", "HABANA", "QAIC")
)


def from_spec(spec: Spec) -> list[Request]:
    requests = [] if spec.model is None else [_source("model", "model", spec.model)]
    if spec.task not in (None, "generate"):
        requests.append(Request("task", spec.task, Level.OPTIONS, "task", spec.task))
    for key, value in spec.options:
        name = f"options.{to_camel(key)}"
        if key == "compiled_model" and value:
            requests.append(_source(name, key, value))
        elif value is not None:
            text = value if isinstance(value, str) else compact_json(value)
            requests.append(Request(name, shown("", text), Level.OPTIONS, key, value))
    if spec.adapters:
        requests.append(_adapters(spec.adapters))
    note = "its keys reach the engine as they are; TGI names among them are not translated"
    requests += [
        Request(
            f"envFrom[{index}]", f"Secret {secret.name}", Level.ENV_FROM, verdict=Verdict("passed", note=note)
        )
        for index, source in enumerate(spec.env_from)
        if (secret := source.secret_ref)
    ]
    return requests


def _source(name: str, key: str, text: str) -> Request:
    request = Request(name, shown("", text), Level.OPTIONS, key)
    try:
        return replace(request, value=parse_source(text))
    except ValueError as error:
        return replace(request, verdict=invalid(str(error)))


def _adapters(adapters: list[Adapter]) -> Request:
    request = Request(
        "adapters", shown("", ", ".join(each.name for each in adapters)), Level.OPTIONS, "adapters"
    )
    sources = [(each.name, _source(each.name, "adapters", each.model)) for each in adapters]
    for name, source in sources:
        if source.verdict:
            return replace(request, verdict=invalid(f"the model of {name} {source.verdict.note}"))
    return replace(request, value=tuple((name, source.value) for name, source in sources))


def from_variables(
    variables: list[Variable], values: Mapping[str, str], engine: Engine, spec: Spec
) -> list[Request]:
    """One request for each variable, in order. `values` holds those that are known before the pod starts."""
    last = {variable.name: variable for variable in variables}
    requests = []
    for variable in variables:
        name = variable.name
        text = "(from a reference)" if variable.value_from else shown(name, expand(variable.written, {}))
        request = Request(name, text, variable.level)
        if last[name] is not variable:
            place = "in env" if last[name].level > variable.level else "set later"
            request = replace(request, verdict=Verdict("overridden", note=f"{name} {place} wins"))
        elif name in engine.refused_variables:
            request = replace(request, verdict=unsupported(engine.refused_variables[name]))
        elif name in _CHOOSE_DEVICES:
            request = replace(request, verdict=unsupported("Kubernetes chooses the devices; set accelerator"))
        elif name in HUB_CACHE_VARIABLES:
            is_mounted = spec.image or "volumes" in spec.pod_template.spec
            verdict = (
                Verdict("passed")
                if is_mounted
                else unsupported("no volume is mounted there; set cache instead")
            )
            request = replace(request, verdict=verdict)
        elif is_tgi_name(name):
            is_empty = not variable.value_from and not variable.written.strip()  # known even of a token
            request = interpret(
                request, "" if is_empty else values.get(name), for_tgi=engine.reads_tgi_variables
            )
        else:
            near_miss = did_you_mean(name, list(VARIABLES), cutoff=0.88)
            request = replace(
                request, verdict=Verdict("passed", note=near_miss and f"not a TGI name{near_miss}")
            )
        requests.append(request)
    return requests


def _refused_key(flag: Flag, syntax: Syntax, values: Mapping[str, str]) -> str | None:
    if syntax.canonical(flag.name) not in syntax.maps | syntax.pair_maps:
        return None
    text = expand(str(flag), values).replace("-", "_")
    return next((f"{key}: {advice}" for key, advice in syntax.refused_keys.items() if key in text), None)


def from_flags(flags: list[Flag], values: Mapping[str, str], engine: Engine) -> list[Request]:
    requests = []
    for flag in flags:
        name = engine.syntax.canonical(flag.name)
        text = shown(name, " ".join(flag.values))
        request = Request(flag.name, text, Level.ARGS, verdict=Verdict("passed"))
        if name in engine.syntax.refused:
            request = replace(request, verdict=invalid(engine.syntax.refused[name]))
        elif advice := _refused_key(flag, engine.syntax, values):
            request = replace(request, verdict=invalid(advice))
        elif name in engine.syntax.settings:
            key, parse = engine.syntax.settings[name]
            try:
                if not flag.values:
                    raise ValueError("needs a value")
                request = replace(request, key=key, value=parse(expand(flag.values[0], values)))
            except ValueError as error:
                request = replace(request, verdict=invalid(str(error)))
        requests.append(request)
    return requests
