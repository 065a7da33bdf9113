"""Tells from its text which form a file has, and reads the TGI servers in it."""

import re
from typing import Any

from roundhouse.api.errors import InputError
from roundhouse.importers import data
from roundhouse.importers.compose import read_compose
from roundhouse.importers.docker import read_script
from roundhouse.importers.envfile import ReadBeside, read_env_file
from roundhouse.importers.expansion import Scope
from roundhouse.importers.kubernetes import read_objects
from roundhouse.importers.sagemaker import python_data, read_environments
from roundhouse.importers.workload import LAUNCHER, MAX_SERVERS, Workload, servers_among

_FORMS = (
    "import reads a Deployment or StatefulSet, a compose file, a docker run or launcher line, "
    "a .env file with MODEL_ID, or a SageMaker environment"
)
_HELM = "render the chart first: helm template RELEASE CHART --values FILE | roundhouse import -"
_HELM_KEYS = {"image", "replicaCount", "resources", "model", "models", "modelId", "global", "extraEnv"}

_STRUCTURED = re.compile(r"""[{\[]\s*(?:["'{\[\]}]|\w+:|$)|---|%YAML|- |["']?[\w.-]+["']? *:(?:\s|$)""")
_SCRIPT = re.compile(rf"(?:docker|podman|nerdctl)(?:\.exe)?(?:[ \t\xa0]+\S+){{0,3}}?[\s\\]+run\b|{LAUNCHER}")
_PYTHON = re.compile(r"""["'](?:HF_)?MODEL_ID["']\s*:""")


def read_servers(text: str, file: str, scope: Scope, read_beside: ReadBeside) -> list[Workload]:
    """`file` is its name in messages."""
    if "\0" in text:
        raise InputError(f"{file}: not UTF-8 text; save it as UTF-8")
    # Without Markdown's fences, and the comments that editors allow in JSON.
    text = re.sub(r"(?m)^(```\w*|[ \t]*// .*)$", "", re.sub(r"\r\n?", "\n", text))
    content = "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#")).strip()
    documents = _documents(text, file) if _STRUCTURED.match(content) else None
    try:
        if not content or documents == []:
            raise InputError(f"empty; {_FORMS}")
        if documents:
            servers = _in_documents(documents, scope, read_beside)
        elif _SCRIPT.search(content):
            servers = servers_among(read_script(text, scope, read_beside))
        elif _PYTHON.search(content):
            servers = read_environments(python_data(text, scope), scope)
        elif "MODEL_ID" in content:
            servers = [each for each in [read_env_file(text, scope)] if each.model_variable()]
        else:
            servers = []
        if not servers:
            raise InputError(f"holds no TGI server; {_FORMS}")
        if len(servers) > MAX_SERVERS:
            raise InputError(f"holds more than the limit of {MAX_SERVERS} TGI servers")
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return servers


def _documents(text: str, file: str) -> list[Any]:
    try:
        return data.load(text, file)
    except InputError:
        if re.search(r"\{\{-? *(\.Values|\.Release|include|if|range)\b", text):
            raise InputError(f"{file}: this is a Helm template; {_HELM}") from None
        raise


def _in_documents(documents: list[Any], scope: Scope, read_beside: ReadBeside) -> list[Workload]:
    tops = [top for each in documents for top in (each if isinstance(each, list) else [each])]
    tops = [top for top in tops if isinstance(top, dict)]
    if any("kind" in top and "apiVersion" in top for top in tops):
        if servers := read_objects(documents, scope):
            return servers
        if any(top.get("kind") == "InferenceEndpoint" for top in tops):
            raise InputError("holds an InferenceEndpoint already; `roundhouse explain` shows its settings")
        return []
    if files := [top for top in tops if isinstance(top.get("services"), dict)]:
        return [server for file in files for server in read_compose(file, scope, read_beside)]
    if any(_HELM_KEYS & top.keys() for top in tops):
        raise InputError(f"holds no TGI server. If these are Helm values, {_HELM}")
    return read_environments(documents, scope)
