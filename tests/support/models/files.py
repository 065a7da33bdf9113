"""Small stand-ins for a model's files."""

import hashlib
import io
import random
import tarfile

WEIGHTS = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": b"weights"}


def gguf(seed=0, size=1_000_000):
    return b"GGUF" + random.Random(seed).randbytes(size - 4)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def under(folder, files):
    return {f"{folder}/{name}": content for name, content in files.items()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tarball(members, compression="gz"):
    """By name, or as pairs: a file's bytes, or a (tarfile type, link target)."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode=f"w:{compression}") as tar:
        for name, content in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name)
            if isinstance(content, bytes):
                info.size = len(content)
                tar.addfile(info, io.BytesIO(content))
            else:
                info.type, info.linkname = content
                tar.addfile(info)
    return packed.getvalue()
