"""From what a user calls a model to what its metadata says."""

import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import TypeVar
from urllib.parse import unquote

from roundhouse.api.documents import MAX_BYTES, display_name, read_text
from roundhouse.api.errors import InputError, RoundhouseError
from roundhouse.api.sources import (
    Hub,
    InImage,
    OnHost,
    Remote,
    Source,
    format_source,
    is_archive,
    last_name,
    parse_source,
)
from roundhouse.api.status import Reason
from roundhouse.fetch.errors import FetchError, one_line
from roundhouse.fetch.gguf import choose_gguf, is_gguf
from roundhouse.fetch.selection import choose, is_litter
from roundhouse.sizing.from_checkpoint import model_of_checkpoint
from roundhouse.sizing.from_gguf import model_of_gguf
from roundhouse.sizing.model import Model, Tensor
from roundhouse.sizing.readers.headers import MAX_TENSORS, Readable, parse_json, read_gguf, read_safetensors
from roundhouse.sizing.readers.ranges import on_disk, on_hub, on_web

MAX_PARTS = 1024
MAX_ALL_HEADERS = 128 * 2**20

_THREADS = 8
_PATH_LIKE = re.compile(r"[./~].*|.*\.(gguf|json|safetensors)", re.I)
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q[1-8](?:_[A-Z0-9]{1,3}){1,2}|B?F16|F32|MXFP4)(?![A-Z0-9_])"
)
_HUB_PAGE = re.compile(
    r"https://(?:huggingface|hf)\.co/(?P<repo>[^/?#]+/[^/?#]+)"
    r"(?:/(?:tree|blob|resolve)/(?P<revision>[^/?#]+)(?P<file>/[^?#]+)?)?/?(?:[?#].*)?"
)
_SHARD = re.compile(r"-[0-9]+-of-([0-9]+)\.safetensors$")
_IN_A_SECRET = "put HF_TOKEN in a Secret and name that in credentials.secretName"
_READABLE = "name it on the hub, at an https:// address or on this machine, or name its config.json"

T = TypeVar("T")


@dataclass(frozen=True)
class Found:
    model: Model
    shown: str
    source: Source | None
    """What an endpoint would name. A config.json alone has none."""
    is_picked: bool = False
    """The quantization that was asked for is the one that was read."""


def read_model(text: str, wants_gguf: bool | None, quantization: str | None) -> Found:
    """`wants_gguf` is None where either format will do."""
    place = _place(text)
    shown = display_name(text) if isinstance(place, Path) else format_source(place).partition("?")[0]
    if isinstance(place, Path) and not (place.is_dir() or place.is_file()):  # a pipe
        content = read_text(place)
        with _explained(shown):
            return Found(model_of_checkpoint(parse_json(content)), shown, None)
    with _explained(shown):
        source = OnHost(str(place.absolute())) if isinstance(place, Path) else place
        is_one_file = not place.is_dir() if isinstance(place, Path) else _is_one_file(place)
        files = {file.name: file for file in _files(place) if not is_litter(file.name)}
        if is_one_file:
            return _named(list(files.values()), shown, source)
        named = source.quant if isinstance(source, Hub) else None
        has_config = any(PurePosixPath(name).name == "config.json" for name in files)
        has_weights = any(name.endswith((".safetensors", ".bin")) for name in files)
        if named or (any(map(is_gguf, files)) and (wants_gguf or not (has_config and has_weights))):
            return _chosen_gguf(files, shown, source, named, quantization)
        return _checkpoint(files, shown, source)


def _place(text: str) -> Path | Hub | Remote:
    text = text.strip()
    if text == "-":
        return Path(text)
    if page := _HUB_PAGE.fullmatch(text):  # as a browser shows it
        revision = "" if page["revision"] in (None, "main") else f"@{page['revision']}"
        text = f"hf://{page['repo']}{revision}{unquote(page['file'] or '')}"
    if "://" not in text and text:
        with _explained(text):
            if Path(text).exists():
                return Path(text)
            if _PATH_LIKE.fullmatch(text):
                raise InputError("there is no such file or folder; a file on the hub is hf://org/repo/FILE")
    try:
        source = parse_source(text)
    except ValueError as error:
        raise InputError(f"MODEL is no file here, and as a source it {error}") from None
    match source:
        case _ if is_archive(source):
            raise InputError(f"a tarball cannot be read in part; {_READABLE}")
        case Hub() | Remote("http" | "https"):
            return source
        case InImage(path) | OnHost(path) if Path(path).exists():
            return Path(path)
    scheme = format_source(source).partition(":")[0]
    raise InputError(f"plan cannot read this {scheme}:// source; {_READABLE}, and give this one as --source")


def _is_one_file(source: Hub | Remote) -> bool:
    return isinstance(source, Remote) or last_name(source).lower().endswith(
        (".gguf", ".json", ".safetensors")
    )


def _files(place: Path | Hub | Remote) -> list[Readable]:
    match place:
        case Path():
            return on_disk(place)
        case Hub():
            return on_hub(place, "gguf")
        case Remote():
            return on_web(place, "gguf")


def _named(files: list[Readable], shown: str, source: Source) -> Found:
    if not files:
        raise InputError("it is not a model's file")
    first = min(files, key=lambda file: file.name)
    if first.name.lower().endswith(".safetensors"):
        raise InputError("weights alone do not tell the architecture; name their folder, or its config.json")
    if is_gguf(first.name) or (first.size >= 4 and not first.name.endswith(".json") and _is_gguf(first)):
        return Found(_gguf(sorted(files, key=lambda file: file.name)), shown, source)
    return Found(model_of_checkpoint(_config(first)), shown, None)


def _is_gguf(file: Readable) -> bool:
    return file.read(0, 4) == b"GGUF"


def _chosen_gguf(
    files: dict[str, Readable], shown: str, source: Source, named: str | None, asked: str | None
) -> Found:
    quants = {found for name in files if is_gguf(name) for found in _QUANT.findall(name.upper())}
    sizes = {}
    for quant in sorted(quants)[:64]:
        try:
            sizes[quant] = sum(files[name].size for name in choose_gguf(files, quant))
        except FetchError:  # a projector's, one with a part missing, or one that several models share
            continue
    picked = asked.upper() if asked and asked.upper() in sizes else None
    parts = choose(files, "gguf", picked or named).names
    model = _gguf([files[name] for name in parts])
    if isinstance(source, Hub):
        source = replace(source, quant=None, file=parts[0])
    elif isinstance(source, OnHost):
        source = OnHost(f"{source.path}/{parts[0]}")
    shown = format_source(source) if isinstance(source, Hub) else str(Path(shown, parts[0]))
    return Found(replace(model, other_files=sizes), shown, source, is_picked=bool(picked))


def _gguf(parts: Sequence[Readable]) -> Model:
    spend = _budget()

    def header(file: Readable) -> tuple[dict[str, object], list[Tensor]]:
        def read(offset: int, length: int) -> bytes:
            spend(length)
            return file.read(offset, length)

        return read_gguf(replace(file, read=read))

    headers = _each(header, parts)
    metadata = headers[0][0]
    if (count := metadata.get("split.count") or 1) != len(parts):
        raise InputError(
            f"its header counts {count} parts, but {len(parts)} were found; "
            "keep their names, which end as in -00001-of-00003.gguf"
        )
    tensors = [tensor for _, each in headers for tensor in each]
    if len(tensors) > MAX_TENSORS or metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise InputError("its parts do not belong together: the number of tensors is not the header's")
    return model_of_gguf(metadata, tensors)


def _checkpoint(files: dict[str, Readable], shown: str, source: Source) -> Found:
    folder = choose(files, "metadata").folder
    if (config := files.get(str(folder / "config.json"))) is None:
        raise InputError("it has no config.json; for an adapter, name the model that it adapts")
    values = _config(config)
    try:
        names = [name for name in choose(files, "weights").names if PurePosixPath(name).parent == folder]
    except FetchError:
        return Found(model_of_checkpoint(values), shown, None)
    shards = [files[name] for name in names if name.endswith(".safetensors")]
    counts = [int(found[1]) for file in shards if (found := _SHARD.search(file.name))]
    if counts and len(counts) < min(counts):
        raise InputError(f"it has {len(counts)} of its {min(counts)} safetensors files; download the rest")
    spend = _budget()
    headers = _each(lambda file: read_safetensors(file, spend), shards)
    return Found(model_of_checkpoint(values, [tensor for each in headers for tensor in each]), shown, source)


def _config(file: Readable) -> object:
    if file.size > MAX_BYTES:
        raise InputError(
            f"it is not GGUF, and is over the limit of {MAX_BYTES // 2**20} MiB for a config.json"
        )
    content = file.read(0, file.size) if file.size else b""
    if content.lstrip()[:1] == b"<":
        raise InputError("it is a web page; name a model on the hub as org/repo, or a file's own address")
    with _within(file):
        return parse_json(content)


def _each(read: Callable[[Readable], T], files: Sequence[Readable]) -> list[T]:
    def named(file: Readable) -> T:
        with _within(file):
            return read(file)

    if len(files) > MAX_PARTS:
        raise InputError(f"it has more than the limit of {MAX_PARTS:,} parts")
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(named, files))


def _budget() -> Callable[[int], None]:
    lock, spent = threading.Lock(), 0

    def spend(length: int) -> None:
        nonlocal spent
        with lock:
            spent += length
            if spent > MAX_ALL_HEADERS:
                raise InputError(f"the headers are over the limit of {MAX_ALL_HEADERS // 2**20} MiB together")

    return spend


class _InFileError(InputError):
    def __init__(self, name: str, problem: str) -> None:
        super().__init__(problem)
        self.name = name


@contextmanager
def _within(file: Readable) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise _InFileError(file.name, str(error)) from None


@contextmanager
def _explained(shown: str) -> Iterator[None]:
    try:
        yield
    except FetchError as error:
        # The fetcher words its advice for an endpoint.
        message = error.message.replace(_IN_A_SECRET, "set HF_TOKEN").replace(
            "correct the Secret", "correct it"
        )
        is_input = error.reason in (Reason.MODEL_NOT_FOUND, Reason.WRONG_FORMAT)
        raise (InputError if is_input else RoundhouseError)(one_line(f"{shown}: {message}")) from None
    except InputError as error:
        file = f"{error.name}: " if isinstance(error, _InFileError) and not shown.endswith(error.name) else ""
        raise InputError(one_line(f"{shown}: {file}{error}")) from None
    except OSError as error:
        raise InputError(one_line(f"{error.filename or shown}: {error.strerror}")) from None
