"""Finds the cause of a failure in a log, and quotes the evidence without secrets.

Times, process ids and addresses are left out, so the same failure gives the same message at every crash.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from itertools import pairwise
from typing import NamedTuple

from roundhouse.api.names import Object
from roundhouse.api.redaction import HIDDEN, is_secret_name, redact, shorten
from roundhouse.diagnosis.findings import Finding, sanitize_message
from roundhouse.diagnosis.known_failures import FAILURES, FOLLOW_UP_ERRORS, HARMLESS_ERRORS
from roundhouse.engines.log_patterns import LogPattern, Rank

_COLOUR = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
# What logging puts before a message: processes, ports, times, levels and source lines, in any order.
_PREFIX = re.compile(
    r"(?:(?:\([\w ]+ pid=\d+\)|\[rank\d+\]:|[\d.]{8,} [DIWE]\b|[IWEF]\d{4} [\d:.]+ +\d+ \S+\]|time=\S+"
    r"|\[?(?:\d{4}-)?\d\d-\d\d[ T][\d:.,]+Z?\]?|(?:DEBUG|INFO|WARN|WARNING|ERROR|CRITICAL)\b:?"
    r"|\[[\w.]+:\d+\]|\[ *\d{1,5}\]) ?)*"
)
# What differs between two runs of the same failure: addresses, process ids and request ids.
_VARYING = re.compile(r"(?<=0x)[0-9a-f]{6,}|(?<=pid=)\d+|(?<=Process )\d+|(?<=Root=)[-\w;]+")
# A long run of digits and letters may be a key of a shape that we do not know.
_OPAQUE = re.compile(r"\b(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{24,}\b")
_JSON_WEB_TOKEN = re.compile(r"(?<![\w-])eyJ[\w-]++\.[\w-]++\.[\w-]*")
_PRIVATE_KEY = re.compile(r"(-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----)(?s:.*?)(?=-----END |\Z)")
# What follows a name that is given a value, in a shell, in JSON or in Python. The group is before the value.
_ASSIGNMENT = r"""(['"]? ?[=:] ?['"]?)(?:(?<=')[^'\n]+|(?<=")[^"\n]+|[^\s'"]+)"""
_CAMEL_CASE_SECRET = re.compile(rf"\b([a-z][A-Za-z]{{0,40}}(?:Token|Key|Secret|Password)){_ASSIGNMENT}")
_FLAG = re.compile(r"(--[-\w]{1,60})(?:[ =](?!--)\S+)+")
# The parts of a Python traceback other than the error itself, and empty lines.
_TRACEBACK = re.compile(
    r"\s(?!\s*Value error)|Traceback |[-+|=^~]{3}|\||During handling|The above exception|$"
)
# A traceback's source lines can name errors that were not raised.
_SOURCE_LINE = re.compile(r"""(?:^|[)\]]) {4,}(?:raise \w+\(|f?["'])""")
_MAX_LINE_LENGTH = 2000
_MIN_SECRET_LENGTH = 4
_SUMMARY_LINES = 4
_KEPT_LOG_BYTES = 16 * 1024
_DETAIL_LINES = 3
"""The matching line and those after it, in which a pattern's `detail` is searched for."""
_SURVIVABLE_LINES = 15
"""An error that engines can survive (`Rank.SURVIVABLE`) counts only within this many lines of a log's end."""


class _Match(NamedTuple):
    """A pattern, and the log line that it matched."""

    pattern: LogPattern
    line: str
    detail_text: str
    """The line and those just after it, which may hold numbers for a more precise fix."""


def diagnose_log(log: str, pod: Object, patterns: tuple[LogPattern, ...] = FAILURES) -> Finding | None:
    """Return the reason, the log line and the fix for the best match of `patterns` in `log`, or None.

    `pod` is the pod that wrote the log. Secrets in its arguments and variables are hidden in the message.
    """
    match = _best_match(log, patterns)
    if match is None:
        return None
    fix = match.pattern.fix
    detail = match.pattern.detail
    if detail and (numbers := re.search(detail.regex, match.detail_text)):
        fix = detail.fix.format(*numbers.groups())
    evidence = _quote_line(match.line, pod, 400)
    return Finding(match.pattern.reason, f"{evidence}. {fix}", evidence=evidence)


def summarize_log_end(log: str, pod: Object) -> str:
    """Return the last few informative lines of `log` as one line, for a failure that no pattern matches.

    Stack frames are skipped, and so are lines that only say that something before them failed.
    """
    lines = _COLOUR.sub("", log).splitlines()[-200:]
    informative = [line for line in lines if not _is_noise(line)] or [line for line in lines if line.strip()]
    quotes = [_quote_line(line, pod, 200) for line in informative[-_SUMMARY_LINES:]]
    return " | ".join(dict.fromkeys(quotes)) or "it logged nothing"


def redact_log_end(log: str, pod: Object) -> str:
    """Return as many of the log's last lines as a status may hold, without secrets or terminal codes.

    `pod` is the pod that wrote the log.
    """
    # Secrets are hidden before anything is cut, because a part of a secret would not be recognised.
    without_keys = _PRIVATE_KEY.sub(rf"\1{HIDDEN}", _COLOUR.sub("", log))
    lines = _hide_secrets_of(pod, without_keys).rstrip().split("\n")
    kept = []
    free_bytes = _KEPT_LOG_BYTES
    for raw_line in reversed(lines):
        last_state = raw_line.rstrip("\r").rpartition("\r")[2]  # A progress bar overwrites its line.
        printable = "".join(
            each if each.isprintable() else " " for each in last_state[: 2 * _MAX_LINE_LENGTH]
        )
        line = shorten(redact(_hide_secret_shapes(_without_input(printable))), _MAX_LINE_LENGTH)
        free_bytes -= len(line.encode()) + 1
        if free_bytes < 0:
            break
        kept.append(line)
    return "\n".join(reversed(kept))


@lru_cache(maxsize=32)  # a crashing pod is reconciled many times with the same log
def _best_match(log: str, patterns: tuple[LogPattern, ...]) -> _Match | None:
    """Return the best match of `patterns` in `log`, or None if no pattern matches.

    The most specific pattern, which has the lowest rank, wins. Ties go to the earliest line, and then to the
    pattern that comes first in `patterns`.
    """
    lines = [line[:_MAX_LINE_LENGTH] for line in _COLOUR.sub("", log).splitlines() if not _is_harmless(line)]
    text = "\n".join(lines)
    last_lines_start = len(text) - len("\n".join(lines[-_SURVIVABLE_LINES:]))
    candidates = []
    for position, pattern in enumerate(patterns):
        start = last_lines_start if pattern.rank is Rank.SURVIVABLE else 0
        if found := _regex_for(pattern.fragments).search(text, start):
            candidates.append((pattern.rank, text.count("\n", 0, found.start()), position))
    if not candidates:
        return None
    _, number, position = min(candidates)
    return _Match(patterns[position], lines[number], " ".join(lines[number : number + _DETAIL_LINES]))


def _is_harmless(line: str) -> bool:
    """Return whether a healthy start logs this line too, or the line is source code in a traceback."""
    return any(text in line for text in HARMLESS_ERRORS) or bool(_SOURCE_LINE.search(line[:200]))


def _is_noise(line: str) -> bool:
    """Return whether a line is part of a traceback, or only says that something before it failed."""
    if _TRACEBACK.match(line) or _TRACEBACK.match(_without_prefix(line)):
        return True
    return any(text in line for text in FOLLOW_UP_ERRORS)


@cache
def _regex_for(fragments: Sequence[str]) -> re.Pattern[str]:
    """Return a regex that finds any of `fragments`, in which `…` stands for any text."""
    return re.compile("|".join(re.escape(each).replace("…", ".{0,200}?") for each in fragments))


def _without_prefix(line: str) -> str:
    """Return a line's message, without the process, time, level and source line that logging adds."""
    prefix = _PREFIX.match(line, 0, 200)
    return line[prefix.end() :] if prefix else line


def _quote_line(line: str, pod: Object, max_length: int) -> str:
    """Return a log line as the status may show it: without secrets, and without what varies between runs."""
    line = _without_input(_without_prefix(line)[:_MAX_LINE_LENGTH])
    line = _VARYING.sub("…", _hide_secrets_of(pod, line))
    return sanitize_message(_hide_secret_shapes(line), max_length)


def _without_input(line: str) -> str:
    """Return the line without the end of a pydantic error, which quotes a part of the input."""
    return line.partition(" [type=value_error")[0]


def _hide_secrets_of(pod: Object, text: str) -> str:
    """Return the text without the secrets that stand in the pod's variables and flags.

    A value that is printed after the name of a variable from a Secret is hidden too.
    """
    for secret in sorted(_secrets_of(pod), key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, HIDDEN)
    for name in _variables_from_secrets(pod):
        text = re.sub(rf"\b({re.escape(name)}){_ASSIGNMENT}", rf"\1\2{HIDDEN}", text)
    return text


def _hide_secret_shapes(line: str) -> str:
    """Return the line without values whose names suggest a secret, and without tokens and opaque words."""
    line = _FLAG.sub(lambda found: f"{found[1]} {HIDDEN}" if is_secret_name(found[1]) else found[0], line)
    line = _CAMEL_CASE_SECRET.sub(rf"\1\2{HIDDEN}", line)
    return _OPAQUE.sub(HIDDEN, _JSON_WEB_TOKEN.sub(HIDDEN, line))


def _containers_of(pod: Object) -> list[Object]:
    return [*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]]


def _variables_from_secrets(pod: Object) -> set[str]:
    """Return the names of the pod's variables that take their values from a Secret's key."""
    variables = (each for container in _containers_of(pod) for each in container.get("env", ()))
    return {each["name"] for each in variables if "secretKeyRef" in each.get("valueFrom", {})}


def _secrets_of(pod: Object) -> Iterator[str]:
    """Yield the values of the pod's variables and flags whose names suggest a secret.

    Values that come from a Secret are not included, because the operator reads no Secrets. Such values
    can be recognised only by what they look like.
    """
    for container in _containers_of(pod):
        yield from (
            each.get("value", "") for each in container.get("env", ()) if is_secret_name(each["name"])
        )
        command = (*container.get("command", ()), *container.get("args", ()))
        words = [part for word in command for part in word.split("=", 1)]
        yield from (value for flag, value in pairwise(words) if flag.startswith("-") and is_secret_name(flag))
