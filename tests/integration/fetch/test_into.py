"""`--into` a folder of the user's."""

import tarfile

from tests.support.specs.rendering import roundhouse


def pack(tmp_path, *names):
    for name in names:
        path = tmp_path / "packed" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("theirs")
    with tarfile.open(tmp_path / "model.tar", "w") as tar:
        tar.add(tmp_path / "packed", ".")


def test_a_failed_try_does_not_allow_overwriting(tmp_path):
    command = ("fetch", f"file://{tmp_path}/model.tar", "--into", tmp_path / "into")
    (tmp_path / "model.tar").write_text("damaged")
    assert roundhouse(*command).returncode == 1
    (tmp_path / "into" / "config.json").write_text("mine")

    pack(tmp_path, "config.json", "model.safetensors")
    assert roundhouse(*command).returncode == 2
    assert (tmp_path / "into" / "config.json").read_text() == "mine"


def test_junk_does_not_become_a_triton_model(tmp_path):
    pack(tmp_path, "a/config.pbtxt", "b/config.pbtxt", "__MACOSX/a/._config.pbtxt", ".git/HEAD")
    done = roundhouse("fetch", f"file://{tmp_path}/model.tar", "--want=files", "--into", tmp_path / "into")
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in (tmp_path / "into").iterdir()) == ["a", "b"]
