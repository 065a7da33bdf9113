"""Detects a file's format from its text, and hands the file to the reader for that format."""

import re
from typing import Any

from roundhouse.api.errors import InputError
from roundhouse.importers import data
from roundhouse.importers.compose import read_compose
from roundhouse.importers.docker import read_script
from roundhouse.importers.envfile import FileReader, read_env_file
from roundhouse.importers.expansion import ShellScope
from roundhouse.importers.kubernetes import read_objects
from roundhouse.importers.sagemaker import dicts_in_python, read_environments
from roundhouse.importers.server import LAUNCHER, MAX_SERVERS, Server, select_tgi_servers

_SUPPORTED_FORMATS = (
    "import reads a Deployment or StatefulSet, a compose file, a docker run or launcher line, "
    "a .env file with MODEL_ID, or a SageMaker environment"
)
_HELM_ADVICE = "render the chart first: helm template RELEASE CHART --values FILE | roundhouse import -"
# Top-level keys that are typical of a chart's values.
_HELM_KEYS = {"image", "replicaCount", "resources", "model", "models", "modelId", "global", "extraEnv"}

# How YAML or JSON begins.
_STRUCTURED = re.compile(r"""[{\[]\s*(?:["'{\[\]}]|\w+:|$)|---|%YAML|- |["']?[\w.-]+["']? *:(?:\s|$)""")
_SCRIPT = re.compile(rf"(?:docker|podman|nerdctl)(?:\.exe)?(?:[ \t\xa0]+\S+){{0,3}}?[\s\\]+run\b|{LAUNCHER}")
_PYTHON = re.compile(r"""["'](?:HF_)?MODEL_ID["']\s*:""")


def read_servers(text: str, file: str, scope: ShellScope, read_file: FileReader) -> list[Server]:
    """Detect the format of a file's text, and return the TGI servers in it.

    `file` is the file's name in messages, `scope` holds the values for its variables, and `read_file` reads
    the env files that it names. Raises an InputError if the file is malformed or holds no TGI server.
    """
    if "\0" in text:  # this also reserves NUL for `mark_unknown`, which delimits undefined values with it
        raise InputError(f"{file}: not UTF-8 text; save it as UTF-8")
    # Remove Markdown's code fences, and the // comments that editors allow in JSON.
    text = re.sub(r"(?m)^(```\w*|[ \t]*// .*)$", "", re.sub(r"\r\n?", "\n", text))
    content = "\n".join(line for line in text.split("\n") if not line.lstrip().startswith("#")).strip()
    documents = _load_structured(text, file) if _STRUCTURED.match(content) else None
    try:
        if not content or documents == []:
            raise InputError(f"empty; {_SUPPORTED_FORMATS}")
        if documents:
            servers = _read_documents(documents, scope, read_file)
        elif _SCRIPT.search(content):
            servers = select_tgi_servers(read_script(text, scope, read_file))
        elif _PYTHON.search(content):
            servers = read_environments(dicts_in_python(text, scope), scope)
        elif "MODEL_ID" in content:
            servers = [each for each in [read_env_file(text, scope)] if each.model_variable()]
        else:
            servers = []
        if not servers:
            raise InputError(f"holds no TGI server; {_SUPPORTED_FORMATS}")
        if len(servers) > MAX_SERVERS:
            raise InputError(f"holds more than the limit of {MAX_SERVERS} TGI servers")
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    return servers


def _load_structured(text: str, file: str) -> list[Any]:
    """Load YAML or JSON. If that fails because the text is a Helm template, the error says so."""
    try:
        return data.load_documents(text, file)
    except InputError:
        if re.search(r"\{\{-? *(\.Values|\.Release|include|if|range)\b", text):
            raise InputError(f"{file}: this is a Helm template; {_HELM_ADVICE}") from None
        raise


def _read_documents(documents: list[Any], scope: ShellScope, read_file: FileReader) -> list[Server]:
    """Return the TGI servers in YAML or JSON: Kubernetes objects, compose files or SageMaker environments."""
    roots = [root for each in documents for root in (each if isinstance(each, list) else [each])]
    roots = [root for root in roots if isinstance(root, dict)]
    if any("kind" in root and "apiVersion" in root for root in roots):
        if servers := read_objects(documents, scope):
            return servers
        if any(root.get("kind") == "InferenceEndpoint" for root in roots):
            raise InputError("holds an InferenceEndpoint already; `roundhouse explain` shows its settings")
        return []
    if files := [root for root in roots if isinstance(root.get("services"), dict)]:
        return [server for file in files for server in read_compose(file, scope, read_file)]
    if any(_HELM_KEYS & root.keys() for root in roots):
        raise InputError(f"holds no TGI server. If these are Helm values, {_HELM_ADVICE}")
    return read_environments(documents, scope)
