"""Reads the TGI servers that a shell script starts, with `docker run` or by running the launcher itself."""

import posixpath
import re
from collections import deque

from roundhouse.api.errors import InputError
from roundhouse.importers import launcher, shell
from roundhouse.importers.docker_options import set_option
from roundhouse.importers.envfile import FileReader, include_env_file
from roundhouse.importers.expansion import UNKNOWN_MARK, ShellScope, require_known
from roundhouse.importers.server import LAUNCHER, Server

_CLIENTS = ("docker", "podman", "nerdctl", "nvidia-docker", "docker.exe")
# The options of `docker run` that take no value.
_SWITCHES = frozenset(
    f"--{name}"
    for names in (
        "rm detach interactive tty privileged init read-only publish-all no-healthcheck oom-kill-disable",
        "sig-proxy quiet disable-content-trust use-api-socket replace env-host no-hosts http-proxy help",
    )
    for name in names.split()
)
_LONG_FLAGS = {"e": "--env", "v": "--volume", "p": "--publish", "m": "--memory"}
# These programs may have the launcher or a docker command as arguments, but do not run them.
_IGNORED_PROGRAMS = ("echo", "printf", "which", "pkill", "killall", "pgrep", "grep", "chmod", "cp", "ls")


def read_script(text: str, scope: ShellScope, read_file: FileReader) -> list[Server]:
    """Return a Server for each `docker run` and each run of TGI's launcher in a shell script.

    The containers need not be TGI, so the caller filters them. `scope` holds the script's variables, and
    `read_file` reads the files that --env-file names.
    """
    servers: list[Server] = []
    has_sourced_file = False
    for command in shell.commands(text, scope):
        words = command.words
        try:
            if servers and "run" not in words and re.match(r"--?[a-z][\w-]*(=|$)", words[0]):
                raise InputError("begins with a flag; end the line before it with a backslash")
            if words[0] in ("source", "."):
                has_sourced_file = True
            elif words[0] in _IGNORED_PROGRAMS:
                continue
            elif (options := _docker_run_arguments(words)) is not None:
                servers.append(_read_docker_run(options, command, scope, read_file))
                servers[-1].shell_secrets = scope.secret_values()
            elif any(posixpath.basename(word) == LAUNCHER for word in words):
                servers.append(_read_launcher_command(command, scope, has_sourced_file))
        except InputError as error:
            raise InputError(f"line {command.line}: {error}") from None
    return servers


def _read_launcher_command(command: shell.Command, scope: ShellScope, has_sourced_file: bool) -> Server:
    """Return the server for a command that runs TGI's launcher outside a container.

    `has_sourced_file` says that the script ran `source` earlier, so that some variables may be missing.
    """
    server = Server(command=command.words, shell_secrets=scope.secret_values(), format_names_gpus=False)
    server.variables |= launcher.exported_variables(command)
    if has_sourced_file:
        server.note("a file that the script sources is not read; add what that exports to env")
    return server


def _docker_run_arguments(words: list[str]) -> deque[str] | None:
    """Return the words after `docker run`, `podman run` or similar, or None for any other command."""
    if "run" not in words:
        return None
    position = words.index("run")
    before = words[:position]
    after = deque(words[position + 1 :])
    clients = [posixpath.basename(word) for word in before]
    if "compose" in before or not any(client in _CLIENTS for client in clients):
        return None
    if "nvidia-docker" in clients:
        after.appendleft("--runtime=nvidia")
    return after


def _read_docker_run(
    words: deque[str], command: shell.Command, scope: ShellScope, read_file: FileReader
) -> Server:
    """Return the server for the words after `docker run`: the options, the image and its arguments."""
    server = Server()
    options = _take_options(words)
    server.image = words.popleft() if words else ""
    if UNKNOWN_MARK.fullmatch(server.image) and words and not launcher.is_flag(words[0]):
        # Only launcher flags can follow the image. So this undefined variable is not the image, but holds
        # options that cannot be read. Raise an error that names the variable.
        require_known(server.image, "the command line")
    server.command = list(words)
    for path in (value for flag, value in options if flag == "--env-file"):
        include_env_file(path, server, scope, read_file)
    for flag, value in options:
        if flag == "--env":
            name, equals, text = value.partition("=")
            name = require_known(name, "a variable's name")
            server.variables[name] = text if equals else command.exported.get(name, scope.value_or_mark(name))
        else:
            set_option(server, flag.removeprefix("--"), value)
    return server


def _take_options(words: deque[str]) -> list[tuple[str, str]]:
    """Remove the options before the image from `words`, and return them as (long flag, value) pairs.

    The flag is "" for a short option that the import does not need.
    """
    options = []
    while words and words[0].startswith("-"):
        word = words.popleft()
        if word.startswith("--"):
            flag, equals, value = word.partition("=")
            needs_no_next_word = bool(equals) or flag in _SWITCHES or flag == "--"
        else:
            letters = word[1:].lstrip("ditPq")  # these short options take no value, and may be combined
            flag = _LONG_FLAGS.get(letters[:1], "")
            value = letters[1:].removeprefix("=")
            needs_no_next_word = len(letters) != 1
        options.append((flag, value if needs_no_next_word or not words else words.popleft()))
    return options
