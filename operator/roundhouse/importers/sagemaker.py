"""A SageMaker environment: alone, or inside a request or a description, as JSON or as a Python dict."""

import ast
import re
import warnings
from collections.abc import Iterator
from typing import Any

from roundhouse.api.errors import InputError
from roundhouse.api.names import Object
from roundhouse.importers.data import expect, whole_number
from roundhouse.importers.expansion import COMPUTED, Scope, unknown, unknowns
from roundhouse.importers.workload import MAX_SERVERS, MODEL_VARIABLES, Workload, quotable

MAX_PYTHON_LENGTH = 2**18

_OTHER_SERVER = re.compile(r"OPTION_|SERVING_|SM_VLLM_")
_OTHER_IMAGE = re.compile(r"djl-inference|/tei\b|vllm")
_GPUS = {"12xlarge": 4, "24xlarge": 4, "48xlarge": 8}


def read_environments(data: Any, scope: Scope) -> list[Workload]:
    found = list(_mappings(data))
    fields = {str(key): value for each in found for key, value in each.items() if isinstance(value, str)}
    if _OTHER_IMAGE.search(fields.get("Image", "")):
        return []
    workloads: list[Workload] = []
    for environment in found:
        if environment.keys() & MODEL_VARIABLES and len(workloads) <= MAX_SERVERS:
            variables = {
                str(name): expect(value, str, quotable(str(name))) for name, value in environment.items()
            }
            is_new = all(variables != each.variables for each in workloads)
            if is_new and not any(_OTHER_SERVER.match(name) for name in variables):
                workloads.append(_workload(variables, fields, scope))
    return workloads


def _mappings(data: Any) -> Iterator[Object]:
    if isinstance(data, dict):
        yield data
    for value in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _mappings(value)


def _workload(variables: dict[str, str], fields: dict[str, str], scope: Scope) -> Workload:
    def field(*names: str) -> str:
        return next(
            (str(fields[name]) for name in names if name in fields and not unknowns(fields[name])), ""
        )

    workload = Workload(variables={**variables}, states_devices=False, secrets=scope.secrets())
    workload.image = field("Image", "image_uri")
    workload.names = [name] if (name := field("EndpointName", "endpoint_name", "ModelName")) else []
    workload.model_data = field("ModelDataUrl", "S3Uri", "model_data")
    if replicas := field("InitialInstanceCount", "initial_instance_count", "CopyCount"):
        workload.replicas = whole_number(replicas, "the number of instances")
    instance = field("InstanceType", "instance_type")
    if count := field("NumberOfAcceleratorDevicesRequired"):
        workload.devices = whole_number(count, "NumberOfAcceleratorDevicesRequired")
    else:
        workload.devices = _gpus_of(instance)
    if re.match(r"ml\.(inf|trn)", instance):
        workload.warn(f"{quotable(instance)} has AWS Neuron devices, for which there is no accelerator type")
    elif re.match(r"ml\.[gp][0-9]", instance) or "SM_NUM_GPUS" in variables:
        workload.family = "nvidia"
    return workload


def _gpus_of(instance: str) -> int | None:
    if known_series := re.fullmatch(r"ml\.(?:g4dn|g5|g6|g6e)\.(\w+)", instance):
        return _GPUS.get(known_series[1], 1)
    return 8 if re.fullmatch(r"ml\.(p4de?\.24|p5(e|en)?\.48)xlarge", instance) else None


def python_data(text: str, scope: Scope) -> list[Any]:
    """The dicts and keyword arguments that a Python file writes out. It is parsed, never run."""
    if len(text) > MAX_PYTHON_LENGTH:
        raise InputError(f"larger than the limit of {MAX_PYTHON_LENGTH // 2**10} KiB for Python")
    try:
        with warnings.catch_warnings(action="ignore"):  # they would quote the line
            tree = ast.parse(text)
    except SyntaxError as error:
        raise InputError(f"line {error.lineno}: not valid Python; give the environment as JSON") from None
    except (RecursionError, MemoryError):
        raise InputError("nested too deeply; give the environment as JSON") from None
    nodes = sorted(
        (node for node in ast.walk(tree) if isinstance(node, ast.Assign | ast.Dict | ast.Call)),
        key=lambda node: (node.lineno, node.col_offset),
    )
    data = []
    for node in nodes:
        if isinstance(node, ast.Dict):
            pairs = zip(node.keys, node.values, strict=True)
            data.append({_text(key, scope): _text(value, scope) for key, value in pairs if key})
        elif isinstance(node, ast.Call):
            data.append({each.arg: _text(each.value, scope) for each in node.keywords if each.arg})
        elif isinstance(target := node.targets[0], ast.Name):
            value = _text(node.value, scope)
            scope.values[target.id] = unknown(target.id) if COMPUTED in unknowns(value) else value
        elif isinstance(target, ast.Subscript):  # env["NAME"] = value
            for environment in [each for each in data if each.keys() & MODEL_VARIABLES][-1:]:
                if (name := _text(target.slice, scope)).isupper():
                    environment[name] = _text(node.value, scope)
    return data


def _text(node: ast.expr, scope: Scope) -> str:
    match node:
        case ast.Constant(value=None):
            return ""
        case ast.Constant(value=bool(value)):
            return str(value).lower()
        case ast.Constant(value=str(text)):
            return text
        case ast.Constant(value=int(number) | float(number)) if abs(number) < 2**64:
            return str(number)
        case ast.Name(id=name):
            return scope.value(name)
        case ast.Call(func=ast.Name(id="str") | ast.Attribute(attr="dumps"), args=[argument]):
            return _text(argument, scope)
    return unknown(COMPUTED)
