"""Loads the scripts that run in pods from the files beside their modules."""

import re
from importlib.resources import files

_LINT_DIRECTIVE = re.compile(r"^[ \t]*# shellcheck .*\n", re.MULTILINE)


def load_script(package: str | None, name: str) -> str:
    """Return the text of the file `name` in `package`, without its `# shellcheck` lines.

    Pass `__package__` for a file beside the caller. The text becomes part of pod templates, and leaving those
    lines out keeps a change to a linter directive from changing the templates.
    """
    assert package
    return _LINT_DIRECTIVE.sub("", files(package).joinpath(name).read_text(encoding="utf-8"))
