"""From everything that the user wrote to the engine's arguments, its variables, and a report on each."""

from dataclasses import dataclass, fields, replace
from typing import Any

from roundhouse.api.endpoint import Spec
from roundhouse.api.errors import SpecError
from roundhouse.api.names import Object
from roundhouse.api.sources import Hub
from roundhouse.api.status import Reason, Setting
from roundhouse.engines.engine import Engine
from roundhouse.settings.command import Command
from roundhouse.settings.environment import Variable, plain_values, substitute
from roundhouse.settings.flags import Flag, parse_flags
from roundhouse.settings.values import Request, Settings, Verdict, invalid, unsupported
from roundhouse.settings.weights import FormatError
from roundhouse.workloads.launch import gateway_limits as serving
from roundhouse.workloads.launch import parallelism
from roundhouse.workloads.launch import sources as read
from roundhouse.workloads.launch.report import report_on, winners_of
from roundhouse.workloads.multinode.topology import Layout, are_peers
from roundhouse.workloads.pod.accelerators import Hardware
from roundhouse.workloads.pod.devices import device_ids

_SETTING_KEYS = frozenset(field.name for field in fields(Settings))


@dataclass(frozen=True)
class Launch:
    model: str
    """As the user wrote it."""
    settings: Settings
    command: Command
    args: list[str]
    env: list[Object]
    report: list[Setting]
    warnings: list[str]
    flags: list[Flag]
    """The user's own."""


def configure(
    name: str, spec: Spec, variables: list[Variable], engine: Engine, hardware: Hardware, layout: Layout
) -> Launch:
    if spec.workers:
        engine = engine.with_workers()
    values = plain_values(variables)
    of_variables = read.from_variables(variables, values, engine, spec)
    # The kubelet cannot fill in a `$(NAME)` that does not reach the pod.
    withheld = {
        key: values[key] for key in values.keys() - {each.name for each in of_variables if _passes(each)}
    }
    flags = parse_flags([substitute(word, withheld) for word in spec.args], engine.syntax)
    of_spec, of_flags = read.from_spec(spec), read.from_flags(flags, values, engine)
    of_flags += _revision_of_model([*of_spec, *of_variables, *of_flags])

    requests = [*of_spec, *of_variables, *of_flags]
    winners = winners_of(requests)
    wanted = {key: request.value for key, request in winners.items() if request.value is not None}
    if "model" not in wanted:
        report_on(requests, {}, None)
        raise SpecError(Reason.INVALID_MODEL, "set model, or give MODEL_ID in env or envFrom")
    if name in dict(wanted.get("adapters", ())):
        raise SpecError(Reason.INVALID_SPEC, f"adapters: {name} is the endpoint's own name; choose another")

    settings = _settings(name, spec, wanted, engine, hardware, layout)
    command = Command(engine.syntax)
    try:
        engine.translate(settings, command)
        args = command.arguments(flags)
    except FormatError as error:
        report_on(requests, {error.key: invalid(str(error))}, None)
        raise SpecError(Reason.INVALID_MODEL, str(error)) from None

    of_variables = [_beside_ours(request, command, winners) for request in of_variables]
    peers = _peers(spec)
    misfits = parallelism.uneven_shards(settings, peers) if peers else parallelism.too_many_shards(settings)
    verdicts = command.verdicts | misfits | _revision(settings, command)
    verdicts |= serving.verdicts_beside(command.verdicts, settings)
    report = report_on([*of_spec, *of_variables, *of_flags], verdicts, f"{engine.title} has no such setting")
    env = own_variables(command)
    passing = [(each, how) for each, how in zip(variables, of_variables, strict=True) if _passes(how)]
    # The sort is stable. It lets a renamed variable yield to, or beat, one that has that name already.
    env += [
        _pod_variable(each, how, withheld)
        for each, how in sorted(passing, key=lambda pair: pair[1].precedence)
    ]
    warnings = [
        f"{each.name}: {each.note}" for each in report if each.outcome == "unsupported" or _is_near_miss(each)
    ]
    warnings += parallelism.idle_devices(settings)
    if values.get("SHARDED", "").strip().lower() in ("true", "1") and (settings.tensor_parallel or 1) == 1:
        warnings.append("SHARDED: it is true, but there is one shard; set NUM_SHARD or accelerator.count")
    return Launch(winners["model"].shown, settings, command, args, env, report, warnings, flags)


def own_variables(command: Command) -> list[Object]:
    return [{"name": key, "value": value} for key, (_, value) in command.variables.items()]


def _peers(spec: Spec) -> int:
    """The pods that the parallel sizes span, where that is more than one."""
    return 1 + sum(each.pods for each in spec.workers) if are_peers(spec) else 0


def _is_near_miss(setting: Setting) -> bool:
    return setting.outcome == "passed" and "did you mean" in setting.note


def _passes(request: Request) -> bool:
    return request.verdict is not None and (
        request.verdict.outcome == "passed" or request.verdict.by_reference
    )


def _settings(
    name: str, spec: Spec, wanted: dict[str, Any], engine: Engine, hardware: Hardware, layout: Layout
) -> Settings:
    if peers := _peers(spec):
        devices, sizes = parallelism.group_sizes(spec.accelerator, hardware, wanted, peers)
    else:
        devices = parallelism.device_count(spec.accelerator, hardware, wanted)
        sizes = parallelism.default_sizes(devices, wanted)
    given: dict[str, Any] = {"served_name": name, "port": engine.port} | sizes | wanted
    if isinstance(wanted["model"], Hub):
        given["model"] = replace(wanted["model"], revision=wanted.get("revision"))
    return Settings(
        family=hardware.family,
        devices=devices,
        device_ids=device_ids(spec.accelerator, hardware),
        sdk=hardware.sdk,
        workers=tuple(member.pods(devices) for member in layout.members),
        head_host=layout.head_host,
        **{key: value for key, value in given.items() if key in _SETTING_KEYS},
    )


def _revision_of_model(requests: list[Request]) -> list[Request]:
    """A revision in the model's name wins, and one that was written for another model does not carry over."""
    model = winners_of(requests).get("model")
    if model is None or not isinstance(model.value, Hub):
        return []
    written_for = {each.level for each in requests if each.key == "model" and each.value != model.value}
    is_stale = any(each.key == "revision" and each.level in written_for - {model.level} for each in requests)
    if not model.value.revision and not is_stale:
        return []
    revision = model.value.revision
    return [
        Request(f"{model.name}@revision", revision or "main", model.level, "revision", revision, precedence=2)
    ]


def _revision(settings: Settings, command: Command) -> dict[str, Verdict]:
    if not isinstance(settings.model, Hub):
        return {"revision": unsupported("only a model on the hub has revisions")}
    return {"revision": command.verdicts.get("revision") or Verdict("translated", note="that one is fetched")}


def _beside_ours(request: Request, command: Command, winners: dict[str, Request]) -> Request:
    """Settles a variable that the engine module sets too. At the same level, the engine's own name wins."""
    if not _passes(request) or request.name not in command.variables:
        return request
    key, _ = command.variables[request.name]
    if key is None or key == "model":
        return replace(request, verdict=Verdict("overridden", note="Roundhouse sets it"))
    if key in winners and winners[key].level > request.level:
        return replace(request, verdict=Verdict("overridden", note=f"{winners[key].name} wins"))
    command.verdicts[key] = Verdict("overridden", note=f"{request.name} wins")
    return request


def _pod_variable(variable: Variable, how: Request, withheld: dict[str, str]) -> Object:
    verdict = how.verdict or Verdict("passed")
    name = verdict.renamed or variable.name
    if variable.value_from:
        return {"name": name, "valueFrom": variable.value_from}
    return {"name": name, "value": verdict.respelled or substitute(variable.written, withheld)}
