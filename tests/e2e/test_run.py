"""`run` and `logs`, from a kubeconfig alone."""

import subprocess
import sys

from hack import models
from hack.paths import KUBECONFIG
from hack.process import wait_until
from tests.support.cluster.namespace import SMOL
from tests.support.gateway.process import environment

COMMAND = [sys.executable, "-m", "roundhouse"]


def test_run_and_logs(space, tmp_path):
    options = {"env": environment(KUBECONFIG=str(KUBECONFIG)), "stdin": subprocess.DEVNULL, "text": True}

    def roundhouse(*arguments):
        command = [*COMMAND, *arguments, "-n", space.name]
        return subprocess.run(command, capture_output=True, timeout=120, **options)

    question = ["What is the capital of France?", "--temperature=0", "--max-tokens=16"]
    first = roundhouse(
        "run", f"pvc://models/{models.GGUF_F32}", *question, "--name=smol", "--max-model-len=512"
    )
    assert "Paris" in first.stdout, first.stderr
    assert f"Created smol@{space.name}: llamacpp on cpu" in first.stderr
    assert "which exists" in roundhouse("run", SMOL["model"], "--name=smol").stderr
    assert roundhouse("run", "pvc://models/other.gguf", "--name=smol").returncode == 2

    tail = roundhouse("logs", "smol", "--tail=3")
    assert (tail.returncode, tail.stdout.count("\n")) == (0, 3), tail.stderr
    assert tail.stdout in space.kubectl("logs", "deployment/smol")

    broken = roundhouse("run", "pvc://models/absent.gguf")
    assert broken.returncode == 1
    assert f"absent@{space.name} does not serve" in broken.stderr
    crash = roundhouse("logs", "absent")
    assert "absent.gguf" in crash.stdout, crash.stderr
    assert "exited with code 1" in crash.stderr

    followed, command = tmp_path / "log", [*COMMAND, "logs", f"smol@{space.name}", "--follow"]
    with (
        followed.open("w") as file,
        subprocess.Popen(command, stdout=file, stderr=file, **options) as process,
    ):
        try:
            wait_until(lambda: "listening" in followed.read_text(), "the first pod's log", 60)
            space.kubectl("delete", "pod", space.pods("smol")[0]["metadata"]["name"], "--wait=false")
            wait_until(lambda: followed.read_text().count("==> pod") == 2, "the second pod's log", 60)
            space.kubectl("delete", "ie", "smol")
            assert process.wait(90) == 0, followed.read_text()
        finally:
            process.kill()
