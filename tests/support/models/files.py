"""Small stand-ins for a model's files."""

import hashlib
import io
import json
import random
import struct
import tarfile

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def gguf(seed=0, size=1_000_000, tensor_type=24):
    """Return a GGUF file of `size` bytes. Its one tensor, by default of type I8, depends on `seed`."""
    header = struct.pack("<4sIQQQ1sIQIQ7x", b"GGUF", 3, 1, 0, 1, b"t", 1, size - 64, tensor_type, 0)
    return header + random.Random(seed).randbytes(size - len(header))


def safetensors(size=4, dtype="U8", elements=None):
    """Return a safetensors file whose one tensor has `size` random bytes."""
    tensor = {"dtype": dtype, "shape": [elements or size], "data_offsets": [0, size]}
    header = json.dumps({"t": tensor}).encode()
    return struct.pack("<Q", len(header)) + header + random.Random(0).randbytes(size)


WEIGHTS = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": safetensors()}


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
