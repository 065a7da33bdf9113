"""Serves the console's files from memory. A request's path is only a dict key, never a path on disk."""

import hashlib
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath

import jinja2
from aiohttp import web

from roundhouse import __version__
from roundhouse.gateway.auth.keys import AccessPolicy
from roundhouse.gateway.routes import CONSOLE

_CONTENT_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # The browser then refuses to parse any string as markup, whatever a script does with model output.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_CONTENT_SECURITY_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # revalidated on each load, so an upgrade leaves no stale script
}


@dataclass(frozen=True, slots=True)
class _StaticFile:
    body: bytes
    content_type: str
    etag: str


class Console:
    """The console's files by URL path. The page is rendered once, for the gateway's access policy."""

    def __init__(self, policy: AccessPolicy) -> None:
        """Render the page, and read the static files into memory."""
        package = files(__package__)
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        page = environment.from_string((package / "page.html").read_text(encoding="utf-8")).render(
            version=__version__,
            files=CONSOLE.path.lstrip("/"),  # relative, for a proxy that adds a prefix
            keys_required=policy.keys_required,
            has_open_models=bool(policy.open_models),
        )
        self._files = {"/": _static_file("page.html", page.encode())}
        for path in (package / "static").iterdir():
            if PurePath(path.name).suffix in _CONTENT_TYPES:
                self._files[f"{CONSOLE.path}/{path.name}"] = _static_file(path.name, path.read_bytes())

    def serve(self, request: web.BaseRequest) -> web.Response | None:
        """Return the file that the request asks for, or None if the request is not for the console."""
        file = self._files.get(request.rel_url.raw_path)
        if file is None or request.method not in ("GET", "HEAD"):
            return None
        headers = _HEADERS | {"ETag": f'"{file.etag}"'}
        if any(cached.value == file.etag for cached in request.if_none_match or ()):
            return web.Response(status=304, headers=headers)
        return web.Response(body=file.body, content_type=file.content_type, charset="utf-8", headers=headers)


def _static_file(name: str, body: bytes) -> _StaticFile:
    """Return a file to serve, with a content type from its name's suffix and an ETag from its content."""
    return _StaticFile(
        body, _CONTENT_TYPES[PurePath(name).suffix], etag=hashlib.sha256(body).hexdigest()[:16]
    )
