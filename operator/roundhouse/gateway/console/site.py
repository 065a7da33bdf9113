"""Serve the console from memory. A path is looked up, and never joined to a folder."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath

import jinja2
from aiohttp import web

from roundhouse import __version__
from roundhouse.gateway.auth.keys import Policy
from roundhouse.gateway.routes import CONSOLE

_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as markup, whatever a script does with a model's words.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # asked again each time, so an upgrade leaves no stale script
}


@dataclass(frozen=True, slots=True)
class _File:
    body: bytes
    content_type: str
    tag: str


class Console:
    def __init__(self, policy: Policy) -> None:
        package = files(__package__)
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        page = environment.from_string((package / "page.html").read_text(encoding="utf-8")).render(
            version=__version__,
            files=CONSOLE.path.lstrip("/"),  # relative, for a proxy that adds a prefix
            keys_required=policy.keys_required,
            has_open_models=bool(policy.open_models),
        )
        self._files = {"/": _file("page.html", page.encode())} | {
            f"{CONSOLE.path}/{each.name}": _file(each.name, each.read_bytes())
            for each in (package / "static").iterdir()
            if PurePath(each.name).suffix in _TYPES
        }

    def answer(self, request: web.BaseRequest) -> web.Response | None:
        """None if the request is not for the console."""
        if request.method not in ("GET", "HEAD") or not (file := self._files.get(request.rel_url.raw_path)):
            return None
        headers = _HEADERS | {"ETag": f'"{file.tag}"'}
        if any(each.value == file.tag for each in request.if_none_match or ()):
            return web.Response(status=304, headers=headers)
        return web.Response(body=file.body, content_type=file.content_type, charset="utf-8", headers=headers)


def _file(name: str, body: bytes) -> _File:
    return _File(body, _TYPES[PurePath(name).suffix], hashlib.sha256(body).hexdigest()[:16])
