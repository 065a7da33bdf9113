"""Small stand-ins for a model's files."""

import hashlib
import io
import random
import tarfile

WEIGHTS = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": b"weights"}


def gguf(seed=0, size=1_000_000):
    """Return `size` bytes that begin like a GGUF file. The rest is random, and depends on `seed`."""
    return b"GGUF" + random.Random(seed).randbytes(size - 4)


def sha256(content):
    return hashlib.sha256(content).hexdigest()


def under(folder, files):
    """Return `files`, a dict of contents by name, with every name moved into `folder`."""
    return {f"{folder}/{name}": content for name, content in files.items()}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def read(folder):
    """Return the contents of all files under `folder`, by relative path."""
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def tarball(members, compression="gz"):
    """Return a tarball of `members`, a dict by name or a list of (name, content) pairs.

    A content is a file's bytes, or a (tarfile type, link target) pair.
    """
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
