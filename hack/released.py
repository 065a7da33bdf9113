"""The released version of Roundhouse, taken from git, for testing upgrades."""

from pathlib import Path

from hack import cluster
from hack.cache import cached
from hack.images import Image
from hack.paths import CACHE, ROOT
from hack.process import run

RELEASED_COMMIT = "178df14"


def source() -> Path:
    """Return a folder with the files of the released commit."""

    def export(folder: Path) -> None:
        archive = folder / "source.tar"
        run("git", "archive", f"--output={archive}", RELEASED_COMMIT, cwd=ROOT)
        run("tar", "--extract", f"--file={archive}", cwd=folder)
        archive.unlink()

    return cached(CACHE / "released" / RELEASED_COMMIT, export)


def chart() -> Path:
    return source() / "charts" / "roundhouse"


def load_image() -> str:
    """Build the released image unless the node has it, and return its reference."""
    image = Image("roundhouse-released", source() / "Dockerfile", (RELEASED_COMMIT,), context=source())
    return cluster.load_missing([image])[image.name]
