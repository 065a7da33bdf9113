"""Keeps what may be a secret out of status, Events and messages."""

import re

HIDDEN = "(hidden)"
_MAX_DISPLAY_LENGTH = 200

_SECRET_WORD = (
    r"(?:token|keys?|secrets?|password|passwd|pass|pwd|pat|credentials?|auth|authorization|signature|dsn)"
)
_SECRET_NAME = re.compile(rf"(?:token|key|secret|password)$|(?:^|[-_.]){_SECRET_WORD}(?:$|[-_.])", re.I)
# Each alternative matches one secret. A named group is the text before the secret, which is kept.
_SECRET_TEXT = re.compile(
    r"(?P<userinfo>://)[^/\s]+(?=@)"
    r"|(?P<bare_userinfo>(?<![\w/:.-])[\w.-]+:)[^/\s@]+(?=@[\w-]+[.:])"
    r"|(?P<query>https?://[^\s?]{1,2048}+\?)[^\s'\"]+"
    r"|(?P<bearer>\b(?:Bearer|Basic) )[\w.~+/=-]{8,}"
    rf"|(?P<assigned>(?<![a-z]){_SECRET_WORD}['\"]?\s?[=:]\s?\[?['\"]?)[^\s,'\"]{{6,}}"
    r"|\b(?:hf_[A-Za-z0-9]{20,}|(?:sk-|gh[pousr]_|github_pat_|rh-)[\w-]{20,}|(?:AKIA|ASIA)[A-Z0-9]{16})",
    re.I,
)


def is_secret_name(name: str) -> bool:
    """Return whether a variable or flag of this name is likely to hold a secret."""
    return bool(_SECRET_NAME.search(name))


def redact(text: str) -> str:
    """Return the text with "(hidden)" in place of anything that looks like a secret.

    That covers tokens of well-known shapes, values such as that in `password=...`, and the credentials and
    query of each URL.
    """

    def hide(found: re.Match[str]) -> str:
        # The text that is kept may hold another secret, as a URL holds a password before its query.
        return (redact(found[found.lastgroup]) if found.lastgroup else "") + HIDDEN

    return _SECRET_TEXT.sub(hide, text)


def display_value(value: str, name: str = "") -> str:
    """Return a setting's value in a form that is safe to show in a status: redacted and shortened.

    The whole value is hidden if the setting's `name` suggests a secret.
    """
    if value and is_secret_name(name):
        return HIDDEN
    return shorten(redact(value[: _MAX_DISPLAY_LENGTH * 10]), _MAX_DISPLAY_LENGTH)


def shorten(text: str, max_length: int) -> str:
    """Return the text cut to at most `max_length` characters, ending in an ellipsis if it was cut."""
    return text if len(text) <= max_length else f"{text[: max_length - 1]}…"
