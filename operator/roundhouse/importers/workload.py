"""One TGI server, as every form is read into it."""

import re
from dataclasses import dataclass, field

from roundhouse.api.names import Object
from roundhouse.api.redaction import is_secret_name, redact, shortened
from roundhouse.importers.expansion import readable
from roundhouse.settings.tgi.reader import is_tgi_name

MAX_SERVERS = 64
LAUNCHER = "text-generation-launcher"
MODEL_VARIABLES = ("HF_MODEL_ID", "MODEL_ID")  # the first wins

_TGI_IMAGE = re.compile(r"text-generation-inference|tgi-(gaudi|inference)|(neuronx|optimum)-tgi")
# Some of these take --model-id and TGI's variables too.
_OTHER_IMAGE = re.compile(r"text-embeddings|\btei\b|lorax|vllm|sglang|djl|infinity|ollama|llama.cpp")


@dataclass(frozen=True)
class Note:
    text: str
    is_warning: bool = False
    """The endpoint will not run, or not as before, until the user acts."""


@dataclass(frozen=True)
class Mount:
    path: str
    """In the container."""
    volume: Object = field(default_factory=dict)
    """As in a Pod, without its name. Empty where a cluster has nothing like it."""
    origin: str = ""
    """What the file calls it."""
    sub_path: str = ""
    claim: Object | None = None
    """The spec of a claim that is made for each pod."""


@dataclass
class Workload:
    """Its texts may hold the marks of `expansion.unknown`."""

    names: list[str] = field(default_factory=list)
    """What it was called."""
    addresses: list[str] = field(default_factory=list)
    """The names of its Services, where it has any."""
    ports: list[str] = field(default_factory=list)
    """Those that clients connect to."""
    namespace: str | None = None
    labels: Object = field(default_factory=dict)
    image: str = ""
    command: list[str] = field(default_factory=list)
    """The container's arguments, after its entrypoint if the file gives one."""
    variables: dict[str, str | Object] = field(default_factory=dict)
    """Each a value, or a Pod's `valueFrom`."""
    env_from: list[Object] = field(default_factory=list)
    secrets: set[str] = field(default_factory=set)
    """Values of shell variables that are named like secrets."""
    states_devices: bool = True
    """Whether the form would name a GPU that was used."""
    family: str | None = None
    devices: int | None = None
    resources: dict[str, Object] = field(default_factory=dict)
    replicas: int = 1
    pod: Object = field(default_factory=dict)
    """The fields of a PodSpec that carry over."""
    mounts: list[Mount] = field(default_factory=list)
    model_data: str | None = None
    """What SageMaker put into /opt/ml/model."""
    notes: list[Note] = field(default_factory=list)

    def note(self, text: str) -> None:
        self.notes.append(Note(text))

    def warn(self, text: str) -> None:
        self.notes.append(Note(text, is_warning=True))

    def text(self, name: str) -> str:
        """A variable's value; empty for a reference."""
        value = self.variables.get(name)
        return value if isinstance(value, str) else ""

    def model_variable(self) -> str | None:
        return next((name for name in MODEL_VARIABLES if self.variables.get(name)), None)


def quotable(text: str) -> str:
    """The user's text, fit for one line of a message."""
    return shortened(redact(re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", readable(text[:1000]))), 120)


def servers_among(workloads: list[Workload]) -> list[Workload]:
    """Those that are plainly TGI, and those whose settings say so, as with a private image."""
    serving = [each for each in workloads if not {"--help", "--version"} & set(each.command)]
    if not any(map(_is_plainly_tgi, serving)):
        return [each for each in serving if _has_tgi_settings(each)]
    # Beside a plain one, shared variables prove nothing: its clients may be given the same.
    return [each for each in serving if _is_plainly_tgi(each) or _has_launcher_flags(each)]


def _is_plainly_tgi(workload: Workload) -> bool:
    return bool(_TGI_IMAGE.search(workload.image)) or LAUNCHER in " ".join(workload.command)


def _has_launcher_flags(workload: Workload) -> bool:
    # Nothing before the first flag: a downloader or a benchmark would name its own program there.
    is_launcher = bool(workload.command) and workload.command[0].startswith("-")
    return (
        is_launcher and _has_tgi_settings(workload) and any("--model-id" in word for word in workload.command)
    )


def _has_tgi_settings(workload: Workload) -> bool:
    if _OTHER_IMAGE.search(workload.image):
        return False
    if any(word.startswith("--model-id") for word in workload.command):
        return True
    telling = [
        name
        for name in workload.variables.keys() - {*MODEL_VARIABLES, "PORT", "HOSTNAME", "LOG_LEVEL"}
        if is_tgi_name(name) and not is_secret_name(name)
    ]
    has_model = workload.model_variable() or workload.env_from
    return bool(has_model and (telling or re.search(r"\btgi\b", workload.image)))
