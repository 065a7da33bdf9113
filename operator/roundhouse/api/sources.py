"""Where a model is: the forms of `spec.model`."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal
from urllib.parse import quote, unquote, urlsplit

from roundhouse.api.base import DNS_NAME

_WORD = r"\w[\w.-]*"
_REVISION = r"refs/(?:pr|convert|heads|tags)/[\w.-]+|\w[\w.+%-]*"
_HUB_ID = re.compile(
    rf"(?P<repo>{_WORD}(?:/{_WORD})?)(?::(?P<quant>{_WORD}))?(?:@(?P<revision>\w[\w./+-]*))?", re.ASCII
)
_HUB_URL = re.compile(
    rf"(?P<repo>{_WORD}/{_WORD})(?::(?P<quant>{_WORD}))?(?:@(?P<revision>{_REVISION}))?(?:/(?P<file>.*))?",
    re.ASCII,
)
_OLLAMA_NAME = re.compile(rf"{_WORD}(?::[0-9]+)?(?:/{_WORD}){{0,3}}(?::{_WORD})?", re.ASCII)
_FORMS = "org/repo[@revision], or a URL: hf, ollama, pvc, s3, gs, https, oci, host or file"
ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


@dataclass(frozen=True)
class Hub:
    """A repository on the Hugging Face hub, or one file or folder in it."""

    repo: str
    revision: str | None = None
    file: str | None = None
    quant: str | None = None
    """Picks one GGUF file of the repository, as in `org/repo:Q4_K_M`."""


@dataclass(frozen=True)
class OnClaim:
    """A path on a PersistentVolumeClaim: `pvc://`."""

    claim: str
    path: str
    """Relative to the volume's root; empty for the root itself."""


@dataclass(frozen=True)
class InImage:
    """A path inside the container: `file://`."""

    path: str


@dataclass(frozen=True)
class OnHost:
    """A path on the node: `host://`."""

    path: str


@dataclass(frozen=True)
class OllamaName:
    """A model in an Ollama registry: `ollama://`."""

    name: str


@dataclass(frozen=True)
class Remote:
    """A file or archive on the web or in a bucket, a folder in a bucket, or an artifact in a registry."""

    scheme: Literal["http", "https", "s3", "gs", "oci"]
    url: str
    """The address without its #fragment. It may be signed, so messages never show it whole."""
    sha256: str | None = None


Source = Hub | OnClaim | InImage | OnHost | OllamaName | Remote


def source_basename(source: Source) -> str:
    """Return the name of the source's file or folder. It is empty for a whole repository or artifact."""
    match source:
        case Hub(file=file):
            return PurePosixPath(file or "").name
        case Remote("http" | "https", url):
            return PurePosixPath(unquote(urlsplit(url).path)).name
        case Remote("s3" | "gs", url):
            key = url.rstrip("/").split("/")[3:]  # after the scheme, an empty part and the bucket
            return key[-1] if key else ""
        case OnClaim(path=path) | InImage(path) | OnHost(path):
            return PurePosixPath(path).name
    return ""


def is_archive(source: Source) -> bool:
    """Return whether the source names a tarball, judging by the file's suffix."""
    return source_basename(source).lower().endswith(ARCHIVE_SUFFIXES)


def is_gguf_file(source: Source) -> bool:
    return source_basename(source).lower().endswith(".gguf")


def is_gguf_model(source: Source) -> bool:
    """Return whether the source names a GGUF model.

    That is a .gguf file, or a hub repository that has a `:QUANT` or whose name ends in "gguf".
    """
    is_gguf_repo = isinstance(source, Hub) and (source.quant or source.repo.lower().endswith("gguf"))
    return bool(is_gguf_repo) or is_gguf_file(source)


def format_source(source: Source) -> str:
    """Return the source as text that `parse_source` reads back."""
    match source:
        case Hub(repo, revision, file, quant):
            name = repo + (f":{quant}" if quant else "")
            if file:  # a revision's own slashes must not be taken for the file's
                return f"hf://{name}{'@' + quote(revision, safe='') if revision else ''}/{file}"
            return f"{name}@{revision}" if revision else name
        case OnClaim(claim, path):
            return f"pvc://{claim}/{path}"
        case InImage(path):
            return f"file://{path}"
        case OnHost(path):
            return f"host://{path}"
        case OllamaName(name):
            return f"ollama://{name}"
        case Remote(_, url, sha256):
            return f"{url}#sha256={sha256}" if sha256 else url


def parse_source(text: str) -> Source:
    """Parse any form of `spec.model`.

    Raises a ValueError that gives the fix. It never quotes `text`, which may hold a token.
    """
    text = text.strip()
    if not text.isprintable():
        raise ValueError("must be one line of text")
    scheme, separator, rest = text.partition("://")
    if not separator:
        return _parse_without_scheme(text)
    match scheme.lower():
        case "hf":
            return _parse_hub_url(rest)
        case "pvc":
            return _parse_claim(rest)
        case "file":
            return InImage(_parse_absolute_path("file", rest))
        case "host":
            return OnHost(_parse_absolute_path("host", rest))
        case "ollama":
            return _parse_ollama_name(rest)
        case "http" | "https" | "s3" | "gs" | "oci" as remote:
            return _parse_remote(remote, rest)
    raise ValueError(f"must be {_FORMS}")


def _parse_without_scheme(text: str) -> InImage | Hub:
    """Parse an absolute path in the container, or a hub id."""
    if text.startswith("/"):
        return InImage(f"/{_relative(text)}")
    if match := _HUB_ID.fullmatch(text):
        return Hub(**match.groupdict())
    raise ValueError(f"must be {_FORMS}")


def _parse_hub_url(rest: str) -> Hub:
    """Parse the text after `hf://`, which is `org/repo[:quant][@revision][/file]`."""
    if not (match := _HUB_URL.fullmatch(rest)):
        raise ValueError("must be hf://org/repo[@revision][/file]")
    file = _relative(match["file"] or "")
    if file.startswith("-"):
        raise ValueError("the file's name cannot start with -")
    revision = match["revision"] and unquote(match["revision"])
    return Hub(match["repo"], revision=revision, file=file or None, quant=match["quant"])


def _parse_claim(rest: str) -> OnClaim:
    """Parse the text after `pvc://`, which is `claim[/path]`."""
    claim, _, path = rest.partition("/")
    if not re.fullmatch(DNS_NAME, claim):
        raise ValueError("must be pvc://claim/path, with the name of a claim in this namespace")
    return OnClaim(claim, _relative(path))


def _parse_absolute_path(scheme: str, rest: str) -> str:
    """Return `rest`, the text after `file://` or `host://`, as an absolute path other than `/`."""
    if not (path := _relative(rest)):
        raise ValueError(f"must be {scheme}:///path")
    return f"/{path}"


def _parse_ollama_name(rest: str) -> OllamaName:
    """Parse the text after `ollama://`, which is `name[:tag]`."""
    if not _OLLAMA_NAME.fullmatch(rest):
        raise ValueError("must be ollama://name[:tag]")
    return OllamaName(rest)


def parse_revision(text: str) -> str:
    """Return the text if it can be a hub repository's branch, tag or commit, else raise a ValueError."""
    if not re.fullmatch(r"\w[\w./+-]*", text, re.ASCII):
        raise ValueError("must be a branch, tag or commit")
    return text


def _parse_remote(scheme: Literal["http", "https", "s3", "gs", "oci"], rest: str) -> Remote:
    """Parse what follows the `://` of a remote source, which may end in `#sha256=`."""
    address, _, fragment = rest.partition("#")
    checksum = re.fullmatch(r"sha256=([0-9a-f]{64})", fragment.lower())
    if fragment and (not checksum or scheme == "oci"):
        raise ValueError("after # must come sha256= and 64 hexadecimal digits; pin oci:// with @sha256:")
    host = re.split(r"[/?]", address, maxsplit=1)[0]
    if "@" in host:
        raise ValueError("cannot hold a password; put it in a Secret and name that in credentials")
    if not re.fullmatch(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?", host):
        raise ValueError(f"must be {scheme}://{'bucket' if scheme in ('s3', 'gs') else 'host'}/path")
    source = Remote(scheme, f"{scheme}://{address}", checksum[1] if checksum else None)
    if source_basename(source) == "..":
        raise ValueError("the path cannot contain ..")
    return source


def _relative(path: str) -> str:
    """Return the path without leading, trailing or repeated slashes. Raises a ValueError if it has `..`."""
    parts = PurePosixPath(path.strip("/")).parts
    if ".." in parts:
        raise ValueError("the path cannot contain ..")
    return "/".join(parts)
