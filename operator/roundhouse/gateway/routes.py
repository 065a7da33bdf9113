"""The allow-list of paths. An engine is sent a path from this file or its traits, never a client's."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from urllib.parse import unquote

from roundhouse.engines import traits
from roundhouse.gateway.protocols.dialects import ANTHROPIC, OPENAI, OPENAI_RESPONSES, TGI, TRITON, Dialect


class Encoding(Enum):
    JSON = auto()
    FORM = auto()
    OPAQUE = auto()


@dataclass(frozen=True, slots=True)
class Route:
    method: str
    path: str
    dialect: Dialect
    # The `spec.task` that makes an engine serve it.
    task: str = "generate"
    encoding: Encoding = Encoding.JSON

    @property
    def trait(self) -> str:
        """Its name in an engine's traits."""
        if self.dialect is TGI:
            return traits.COMPLETIONS
        return traits.KSERVE if self.dialect is TRITON else self.path

    @property
    def makes_work(self) -> bool:
        """Health and metadata do not: they neither wake a model nor keep it awake."""
        return self.method == "POST"

    @property
    def counts_tokens(self) -> bool:
        """Whether a body's size says something of its tokens."""
        is_text = self.encoding is Encoding.JSON or "/generate" in self.path
        return is_text and self.path != traits.COUNT_TOKENS


MODELS = Route("GET", "/v1/models", OPENAI)
FORWARDED = (
    Route("POST", traits.CHAT, OPENAI),
    Route("POST", traits.COMPLETIONS, OPENAI),
    Route("POST", traits.EMBEDDINGS, OPENAI, "embed"),
    Route("POST", traits.RESPONSES, OPENAI_RESPONSES),
    Route("POST", traits.MESSAGES, ANTHROPIC),
    Route("POST", traits.COUNT_TOKENS, ANTHROPIC),
    Route("POST", traits.RERANK, OPENAI, "rerank"),
    Route("POST", traits.TRANSCRIPTIONS, OPENAI, "transcribe", Encoding.FORM),
)
ROUTES = {route.path: route for route in (MODELS, *FORWARDED)}

OVERVIEW = Route("GET", "/roundhouse/v1/models", OPENAI)
LOAD = Route("POST", OVERVIEW.path + "/{name}/load", OPENAI)
UNLOAD = Route("POST", OVERVIEW.path + "/{name}/unload", OPENAI)
MANAGEMENT_ROUTES = (OVERVIEW, LOAD, UNLOAD)
# The folder of its files. In metrics and the log it also stands for its page, GET /.
CONSOLE = Route("GET", "/roundhouse/console", OPENAI, encoding=Encoding.OPAQUE)

_TRITON_MODEL = "/v2/models/{model}"
# These exist only under a base URL, as nothing else in them names an endpoint.
TRITON_ROUTES = {
    path: Route(method, path, TRITON, encoding=Encoding.OPAQUE)
    for method, path in (
        ("GET", "/v2"),
        ("GET", "/v2/health/live"),
        ("GET", "/v2/health/ready"),
        ("GET", _TRITON_MODEL),
        ("GET", f"{_TRITON_MODEL}/ready"),
        ("GET", f"{_TRITON_MODEL}/config"),
        ("POST", f"{_TRITON_MODEL}/infer"),
        ("POST", f"{_TRITON_MODEL}/generate"),
        ("POST", f"{_TRITON_MODEL}/generate_stream"),
    )
}

TGI_EITHER = Route("POST", "/", TGI)
TGI_STREAM = Route("POST", "/generate_stream", TGI)
TGI_INFO = Route("GET", "/info", TGI, encoding=Encoding.OPAQUE)
TGI_HEALTH = Route("GET", "/health", TGI, encoding=Encoding.OPAQUE)
# Without a base URL, the Host header names their model.
TGI_ROUTES = {
    route.path: route
    for route in (Route("POST", "/generate", TGI), TGI_STREAM, TGI_EITHER, TGI_INFO, TGI_HEALTH)
}
HEALTH_ROUTES = (TGI_HEALTH, TRITON_ROUTES["/v2/health/live"], TRITON_ROUTES["/v2/health/ready"])


@dataclass(frozen=True, slots=True)
class Target:
    route: Route
    # The name in a base URL, /models/{name}/...; it outranks any other that the request gives.
    base: str | None = None
    # The name in /v1/models/{name}, or in a load or unload.
    item: str | None = None
    # One of the models in a Triton repository, with any /versions/N.
    triton_model: str | None = None

    @property
    def path(self) -> str:
        return self.route.path.format(model=self.triton_model) if self.triton_model else self.route.path


_PLAIN = {path: Target(route) for path, route in ROUTES.items()}
_NAMED = re.compile(
    f"(?:/models/(?P<base>.+?))?(?:(?P<path>{'|'.join(map(re.escape, ROUTES))})|{MODELS.path}/(?P<item>.+))"
)
# A model's name is the only text of a client's to reach an engine's path, so it has no character
# that means anything there. /v2/models/stats is not a model.
_TRITON = re.compile(
    r"/models/(?P<base>.+?)/v2(?:/models/(?!stats$)(?P<model>\w[\w.+@-]*(?:/versions/\d+)?))?(?P<tail>/.+)?",
    re.ASCII,
)
_TGI = re.compile(r"(?:/models/(?P<base>.+))?(?P<path>/(?:generate|generate_stream|info|health|ping))")
_MANAGEMENT = re.compile(f"{OVERVIEW.path}(?:/(?P<item>.+)/(?P<verb>load|unload))?")


def parse_path(raw_path: str, method: str = "GET") -> Target | None:
    """Decode once, drop the query and empty segments, and match what is left in full."""
    if target := _PLAIN.get(raw_path):
        return target
    path = _normalized(raw_path)
    if match := _NAMED.fullmatch(path):
        return Target(ROUTES[match["path"] or MODELS.path], match["base"], match["item"])
    if match := _TRITON.fullmatch(path):
        route = TRITON_ROUTES.get((_TRITON_MODEL if match["model"] else "/v2") + (match["tail"] or ""))
        if route and bool(match["model"]) == route.path.startswith(_TRITON_MODEL):
            return Target(route, match["base"], triton_model=match["model"])
        return None
    if match := _TGI.fullmatch(path):
        return Target(TGI_ROUTES.get(match["path"], TGI_HEALTH), match["base"])
    if match := _MANAGEMENT.fullmatch(path):
        return Target({"load": LOAD, "unload": UNLOAD}.get(match["verb"], OVERVIEW), item=match["item"])
    if path == "/":
        return Target(TGI_EITHER) if method == "POST" else None  # GET is the console
    return base_url_itself(raw_path, method) if path.count("/") == 2 else None


def base_url_itself(raw_path: str, method: str) -> Target | None:
    """TGI's `/`. As a name may have slashes, only the table can tell a longer one from an unlisted path."""
    before, _, name = _normalized(raw_path).partition("/models/")
    return Target(TGI_HEALTH if method == "GET" else TGI_EITHER, name) if name and not before else None


def _normalized(raw_path: str) -> str:
    return "/" + "/".join(filter(None, unquote(raw_path.partition("?")[0]).split("/")))


def dialect_of_unlisted(path: str) -> Dialect:
    """So that a client can read why it was refused."""
    return TRITON if "/v2/" in path else ANTHROPIC if f"{traits.MESSAGES}/" in path else OPENAI
