"""`docker run` lines and bare launcher lines, and the options that compose files share with them."""

import posixpath
import re
from collections import deque

from roundhouse.api.errors import InputError
from roundhouse.importers import launcher, shell
from roundhouse.importers.data import whole_number
from roundhouse.importers.envfile import ReadBeside, include
from roundhouse.importers.expansion import MARK, Scope, known, unknowns
from roundhouse.importers.workload import LAUNCHER, Mount, Workload

_CLIENTS = ("docker", "podman", "nerdctl", "nvidia-docker", "docker.exe")
_SWITCHES = frozenset(
    f"--{name}"
    for names in (
        "rm detach interactive tty privileged init read-only publish-all no-healthcheck oom-kill-disable",
        "sig-proxy quiet disable-content-trust use-api-socket replace env-host no-hosts http-proxy help",
    )
    for name in names.split()
)
_SHORT = {"e": "--env", "v": "--volume", "p": "--publish", "m": "--memory"}
_NOT_COMMANDS = ("echo", "printf", "which", "pkill", "killall", "pgrep", "grep", "chmod", "cp", "ls")
_RUNTIMES = {"nvidia": "nvidia", "habana": "gaudi", "amd": "amd"}
_UNITS = {"": "", "k": "Ki", "m": "Mi", "g": "Gi", "t": "Ti"}


def read_script(text: str, scope: Scope, read_beside: ReadBeside) -> list[Workload]:
    workloads: list[Workload] = []
    sources = False
    for command in shell.commands(text, scope):
        words = command.words
        try:
            if workloads and "run" not in words and re.match(r"--?[a-z][\w-]*(=|$)", words[0]):
                raise InputError("begins with a flag; end the line before it with a backslash")
            if words[0] in ("source", "."):
                sources = True
            elif words[0] in _NOT_COMMANDS:
                continue
            elif (options := _after_run(words)) is not None:
                workloads.append(_container(options, command, scope, read_beside))
                workloads[-1].secrets = scope.secrets()
            elif any(posixpath.basename(word) == LAUNCHER for word in words):
                workloads.append(_bare(command, scope, sources))
        except InputError as error:
            raise InputError(f"line {command.line}: {error}") from None
    return workloads


def _bare(command: shell.Command, scope: Scope, sources: bool) -> Workload:
    workload = Workload(command=command.words, secrets=scope.secrets(), states_devices=False)
    workload.variables |= launcher.handed_over(command)
    if sources:
        workload.note("a file that the script sources is not read; add what that exports to env")
    return workload


def _after_run(words: list[str]) -> deque[str] | None:
    if "run" not in words:
        return None
    before, after = words[: words.index("run")], deque(words[words.index("run") + 1 :])
    clients = [posixpath.basename(word) for word in before]
    if "compose" in before or not any(client in _CLIENTS for client in clients):
        return None
    if "nvidia-docker" in clients:
        after.appendleft("--runtime=nvidia")
    return after


def _container(words: deque[str], command: shell.Command, scope: Scope, read_beside: ReadBeside) -> Workload:
    workload = Workload()
    options = _options(words)
    workload.image = words.popleft() if words else ""
    if MARK.fullmatch(workload.image) and words and not launcher.is_flag(words[0]):
        known(workload.image, "the command line")  # it stands for options, and not for the image
    workload.command = list(words)
    for path in (value for flag, value in options if flag == "--env-file"):
        include(path, workload, scope, read_beside)
    for flag, value in options:
        if flag == "--env":
            name, equals, text = value.partition("=")
            name = known(name, "a variable's name")
            workload.variables[name] = text if equals else command.exported.get(name, scope.value(name))
        else:
            set_option(workload, flag.removeprefix("--"), value)
    return workload


def _options(words: deque[str]) -> list[tuple[str, str]]:
    """Takes what stands before the image."""
    options = []
    while words and words[0].startswith("-"):
        word = words.popleft()
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            is_complete = bool(equals) or flag in _SWITCHES or flag == "--"
        else:
            letters = word[1:].lstrip("ditPq")
            flag, value = _SHORT.get(letters[:1], ""), letters[1:].removeprefix("=")
            is_complete = len(letters) != 1
        options.append((flag, value if is_complete or not words else words.popleft()))
    return options


def set_option(workload: Workload, name: str, value: str) -> None:
    """`name` is that of an option of `docker run`. Most say nothing about the model."""
    match name:
        case "name" if not unknowns(value):
            workload.names.append(value)
        case "entrypoint":
            workload.command.insert(0, value)
        case "publish" if port := re.search(r"\b([0-9]{1,5}):[0-9]{1,5}(/tcp)?$", value):
            workload.ports.append(port[1])
        case "volume" if bind := re.fullmatch(r"(.+?):(/[^:]*)(:[\w,]*)?", value):
            add_mount(workload, bind[1], bind[2])
        case "mount":
            fields = dict(field.partition("=")[::2] for field in value.split(","))
            target = fields.get("target") or fields.get("dst") or fields.get("destination", "")
            add_mount(workload, fields.get("source") or fields.get("src", ""), target)
        case "gpus":
            _gpus(workload, known(value, "--gpus").replace('"', "").replace("'", ""))
        case "runtime" if value in _RUNTIMES:
            workload.family = _RUNTIMES[value]
        case "device":
            _device(workload, value)
        case "cpus" | "memory":
            set_resource(workload, "limits", name, value)
        case "memory-reservation":
            set_resource(workload, "requests", "memory", value)


def add_mount(workload: Workload, origin: str, path: str) -> None:
    if origin and path:
        is_on_host = origin.startswith("/") and not unknowns(origin)
        volume = {"hostPath": {"path": posixpath.normpath(origin)}} if is_on_host else {}
        workload.mounts.append(Mount(posixpath.normpath(path), volume, origin))


def set_resource(workload: Workload, kind: str, name: str, amount: str) -> None:
    size = re.fullmatch(r"([0-9]*\.?[0-9]+) ?([kmgt]?)i?b?", known(amount, name).lower())
    if not size or (name == "cpus" and size[2]):
        raise InputError(f"{name} must be {'a number' if name == 'cpus' else 'a size such as 16g'}")
    if float(size[1]):  # 0 is no limit
        workload.resources.setdefault(kind, {})[name.removesuffix("s")] = size[1] + _UNITS[size[2]]


def _gpus(workload: Workload, request: str) -> None:
    workload.family = workload.family or "nvidia"
    if listed := re.search(r"device=((?:[^,=]+(?:,|$))+)", request):
        workload.devices = None if listed[1] == "all" else len(listed[1].strip(",").split(","))
    elif not re.search(r"\ball\b|-1", request):
        count = re.search(r"(?:^|count=)([^,=]*)(?:,|$)", request)
        workload.devices = whole_number(count[1], "--gpus") if count else None


def _device(workload: Workload, device: str) -> None:
    if device.startswith("/dev/kfd"):
        workload.family = "amd"
    elif named := re.match(r"(nvidia|amd)\.com/gpu=(.*)", device):
        workload.family = named[1]
        if known(named[2], "--device") != "all":
            workload.devices = (workload.devices or 0) + 1
    elif re.match(r"/dev/dri/renderD|/dev/nvidia[0-9]", device):
        workload.family = "nvidia" if "nvidia" in device else workload.family
        workload.devices = (workload.devices or 0) + 1
