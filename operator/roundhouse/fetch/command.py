"""The work of `roundhouse fetch`: puts each source at the requested folder, or reports why it cannot."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from pydantic import TypeAdapter, ValidationError

from roundhouse.api.downloads import (
    COMPILE_CACHE_VARIABLE,
    FIRST_GGUF,
    REQUEST_VARIABLE,
    CompileCache,
    Download,
    Want,
)
from roundhouse.api.sources import (
    Remote,
    Source,
    format_source,
    is_gguf_model,
    parse_source,
)
from roundhouse.api.status import Reason
from roundhouse.fetch.archives import link_or_copy
from roundhouse.fetch.cache import replace_link
from roundhouse.fetch.compile_cache import link_compile_cache
from roundhouse.fetch.errors import FetchError, RequestError, disk_error
from roundhouse.fetch.fetcher import fetch

_SCRATCH_FOLDER = ".roundhouse-partial"
_CREDENTIAL_PREFIXES = ("AWS_", "GOOGLE_", "OCI_", "HF_", "HUGGING")


def fetch_requested(cache: Path) -> None:
    """Fetch each download that ROUNDHOUSE_DOWNLOADS lists, as a pod's init container does.

    The files are stored in `cache`, and each download's `folder` becomes a link to them. If
    ROUNDHOUSE_COMPILE_CACHE is set, the engine also gets a link to its folder for compiled code.
    """
    try:
        downloads = TypeAdapter(list[Download]).validate_json(os.environ[REQUEST_VARIABLE])
    except ValidationError as error:
        places = ", ".join(".".join(map(str, each["loc"])) or "its form" for each in error.errors())
        raise RequestError(
            f"{REQUEST_VARIABLE} must be a JSON list of {{source, want, folder}}; check {places}"
        ) from None
    sources = [_parse_source(download.source) for download in downloads]
    _prepare_process()
    for source, download in zip(sources, downloads, strict=True):
        _fetch_and_link(source, download.want, Path(download.folder), cache)
    if text := os.environ.get(COMPILE_CACHE_VARIABLE):
        compile_cache = CompileCache.model_validate_json(text)
        link_compile_cache(Path(compile_cache.folder), Path(compile_cache.link))


def fetch_one(text: str, folder: Path, want: str | None, cache: Path | None) -> None:
    """Fetch the source `text` that a user named on the command line, such as org/repo or an s3:// address.

    `want` is the value of --want, the kind of files to fetch, or None for the source's default. Without a
    `cache`, `folder` gets the files. With a `cache`, `folder` becomes a link into the cache.
    """
    source = _parse_source(text)
    parsed_want = _parse_want(want, source)
    _prepare_process()
    if cache:
        _fetch_and_link(source, parsed_want, folder, cache)
    else:
        _fetch_into(source, parsed_want, folder.absolute())


def _fetch_and_link(source: Source, want: Want, folder: Path, cache: Path) -> None:
    """Fetch a source into the cache, and make `folder` a link to the model's folder there."""
    with _translate_errors(source, cache):
        if not folder.is_symlink():
            _check_empty(folder)
        _replace_with_link(folder, fetch(source, want, cache.absolute()).resolve())


def _fetch_into(source: Source, want: Want, folder: Path) -> None:
    """Fetch a source without a cache, so that `folder` gets the files themselves.

    The temporary cache lies inside `folder`, because `folder` may be the root of a volume.
    """
    scratch = folder / _SCRATCH_FOLDER
    with _translate_errors(source, folder):
        # If this marker exists, the files in `folder` come from an interrupted run and may be overwritten.
        copying_marker = scratch / "copying"
        if not copying_marker.exists():
            _check_empty(folder)
        found = fetch(source, want, scratch).resolve()
        if not scratch.exists():  # the source is a local folder, which is never copied
            _replace_with_link(folder, found)
            return
        copying_marker.touch()
        _copy_tree(found, folder)
        shutil.rmtree(scratch)


def _replace_with_link(folder: Path, target: Path) -> None:
    """Make `folder` a symbolic link to `target`. `folder` may be absent, empty, or already a link."""
    if folder.is_dir() and not folder.is_symlink():
        folder.rmdir()
    replace_link(folder, target)


def _copy_tree(source: Path, destination: Path) -> None:
    """Hard-link or copy every file under `source` to the same place under `destination`.

    Symbolic links to files are replaced by the files, except for the link to a GGUF model's first part.
    """
    for parent, _, names in os.walk(source):
        (destination / Path(parent).relative_to(source)).mkdir(exist_ok=True)
        for name in names:
            path = Path(parent, name)
            target = destination / path.relative_to(source)
            if name == FIRST_GGUF and path.is_symlink():
                replace_link(target, path.readlink())
            elif path.is_file():
                target.unlink(missing_ok=True)
                link_or_copy(path, target)


def _check_empty(folder: Path) -> None:
    """Raise a RequestError unless `folder` is absent or empty.

    lost+found and the scratch folder of an earlier fetch do not count as content.
    """
    ignored = ("lost+found", _SCRATCH_FOLDER)
    if folder.exists() and (
        not folder.is_dir() or any(path.name not in ignored for path in folder.iterdir())
    ):
        raise RequestError(f"{folder} already holds something; name a new or empty folder")


def _parse_source(text: str) -> Source:
    """Parse a model's address, in any form that `spec.model` takes, or raise a RequestError."""
    try:
        return parse_source(text)
    except ValueError as error:
        raise RequestError(f"the source: {error}") from None


def _parse_want(text: str | None, source: Source) -> Want:
    """Return the value of --want, or if it was not given, the default for this source."""
    if text is None:
        return "gguf" if is_gguf_model(source) else "weights"
    wants: tuple[Want, ...] = get_args(Want)
    for want in wants:
        if want == text.lower():
            return want
    raise RequestError(f"--want must be one of {', '.join(wants)}")


def _prepare_process() -> None:
    """Set the umask and the signal handlers, and strip whitespace from the credentials in the environment."""
    os.umask(0o002)  # pods of different users share the cache through group 0
    # A container's first process ignores signals that it has no handler for. Exiting is safe at any time.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda received, _: os._exit(128 + received))
    # A Secret that was made from a file ends each value with a line break.
    for name, value in list(os.environ.items()):
        if name.startswith(_CREDENTIAL_PREFIXES):
            if value := value.strip("\ufeff \t\r\n"):
                os.environ[name] = value
            else:
                del os.environ[name]


@contextmanager
def _translate_errors(source: Source, cache: Path) -> Iterator[None]:
    """Turn any failure into a FetchError that names the source and shows no secret.

    `cache` is the folder that is being written, which the message of a disk error names.
    """
    display_name = source.url.partition("?")[0] if isinstance(source, Remote) else format_source(source)
    try:
        try:
            yield
        except OSError as error:
            raise disk_error(error, cache) from None
    except RequestError:
        raise
    except FetchError as error:
        raise FetchError(error.reason, f"{display_name}: {error.message}") from None
    except Exception as error:  # only its type is shown: its text or traceback may hold a secret
        message = f"{display_name}: unexpected {type(error).__name__}; check the proxy and CA settings in env"
        raise FetchError(Reason.DOWNLOAD_FAILED, message) from None
