"""Describes one TGI server, whichever format it was read from, and tells TGI from other containers."""

import re
from dataclasses import dataclass, field

from roundhouse.api.names import Object
from roundhouse.api.redaction import is_secret_name, redact, shorten
from roundhouse.importers.expansion import spell_marks
from roundhouse.settings.tgi.reader import is_tgi_name

MAX_SERVERS = 64
LAUNCHER = "text-generation-launcher"
MODEL_VARIABLES = ("HF_MODEL_ID", "MODEL_ID")  # if both are set, the first wins

_TGI_IMAGE = re.compile(r"text-generation-inference|tgi-(gaudi|inference)|(neuronx|optimum)-tgi")
# Images of other model servers, some of which also take --model-id and TGI's variables.
_OTHER_IMAGE = re.compile(r"text-embeddings|\btei\b|lorax|vllm|sglang|djl|infinity|ollama|llama.cpp")


@dataclass(frozen=True)
class Note:
    """A message to the user about one imported server."""

    text: str
    is_warning: bool = False
    """Whether the endpoint will not run, or not as before, until the user acts."""


@dataclass(frozen=True)
class Mount:
    """A volume that the old container had mounted."""

    path: str
    """The path in the container."""
    volume: Object = field(default_factory=dict)
    """The volume as a Pod has it, without its name. Empty if a cluster has no equivalent."""
    origin: str = ""
    """What the file calls the volume: a name or a host path."""
    sub_path: str = ""
    claim: Object | None = None
    """The claim's spec if Kubernetes made a claim for each pod, as for a StatefulSet. Otherwise None."""


@dataclass
class Server:
    """A container or process that a file starts, which is TGI or may be.

    Where the file uses a variable that it does not define, the strings hold the stand-in text from
    `expansion.mark_unknown`.
    """

    names: list[str] = field(default_factory=list)
    """The names of its Deployment, compose service, container or SageMaker endpoint."""
    service_names: list[str] = field(default_factory=list)
    """The names of the Kubernetes Services that select it."""
    ports: list[str] = field(default_factory=list)
    """The ports that clients connect to."""
    namespace: str | None = None
    labels: Object = field(default_factory=dict)
    """The labels of its pods. Only a server from Kubernetes has any."""
    image: str = ""
    command: list[str] = field(default_factory=list)
    """The container's arguments, after its entrypoint if the file gives one."""
    variables: dict[str, str | Object] = field(default_factory=dict)
    """The environment: for each name, a value or a Pod's `valueFrom`."""
    env_from: list[Object] = field(default_factory=list)
    shell_secrets: set[str] = field(default_factory=set)
    """The values of shell variables that are named like secrets."""
    format_names_gpus: bool = True
    """Whether this file format always states the GPUs in use. If so, a server without GPUs ran on the CPU."""
    accelerator_type: str | None = None
    device_count: int | None = None
    """None if the file does not say how many."""
    resources: dict[str, Object] = field(default_factory=dict)
    """As in a container: `requests` and `limits`."""
    replicas: int = 1
    pod_spec: Object = field(default_factory=dict)
    """The fields of a PodSpec that carry over."""
    mounts: list[Mount] = field(default_factory=list)
    model_data: str | None = None
    """The S3 address of what SageMaker put into /opt/ml/model."""
    notes: list[Note] = field(default_factory=list)

    def note(self, text: str) -> None:
        """Add a remark for the user about this server's import. Use `warn` if the user has to act."""
        self.notes.append(Note(text))

    def warn(self, text: str) -> None:
        """Add a warning that the endpoint will not run, or not as before, until the user acts."""
        self.notes.append(Note(text, is_warning=True))

    def variable_text(self, name: str) -> str:
        """Return a variable's value, or "" if it is unset or is a `valueFrom` reference."""
        value = self.variables.get(name)
        return value if isinstance(value, str) else ""

    def model_variable(self) -> str | None:
        """Return the name of the variable that gives the model, or None if there is none."""
        return next((name for name in MODEL_VARIABLES if self.variables.get(name)), None)


def for_message(text: str) -> str:
    """Return text from the user's file as one short line for a message, with secrets redacted."""
    return shorten(redact(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", spell_marks(text[:1000]))), 120)


def select_tgi_servers(candidates: list[Server]) -> list[Server]:
    """Return the candidates that are TGI servers.

    Usually the image or the command names TGI. If no candidate's does, as with a private image, the
    candidates are judged by their flags and variables.
    """
    serving = [each for each in candidates if not {"--help", "--version"} & set(each.command)]
    if not any(map(_is_obviously_tgi, serving)):
        return [each for each in serving if _has_tgi_settings(each)]
    # Beside an obvious TGI server, variables prove nothing: its clients may be given the same variables.
    return [each for each in serving if _is_obviously_tgi(each) or _has_launcher_flags(each)]


def _is_obviously_tgi(server: Server) -> bool:
    """Return whether the image or the command names TGI."""
    return bool(_TGI_IMAGE.search(server.image)) or LAUNCHER in " ".join(server.command)


def _has_launcher_flags(server: Server) -> bool:
    """Return whether the container's arguments are only flags, and look like those of TGI's launcher."""
    # A downloader or a benchmark may also take --model-id, but would name its own program first.
    is_launcher = bool(server.command) and server.command[0].startswith("-")
    return is_launcher and _has_tgi_settings(server) and any("--model-id" in word for word in server.command)


def _has_tgi_settings(server: Server) -> bool:
    """Return whether the flags or variables are TGI's, and the image is not that of another model server."""
    if _OTHER_IMAGE.search(server.image):
        return False
    if any(word.startswith("--model-id") for word in server.command):
        return True
    distinctive_variables = [
        name
        for name in server.variables.keys() - {*MODEL_VARIABLES, "PORT", "HOSTNAME", "LOG_LEVEL"}
        if is_tgi_name(name) and not is_secret_name(name)
    ]
    has_model = server.model_variable() or server.env_from
    return bool(has_model and (distinctive_variables or re.search(r"\btgi\b", server.image)))
