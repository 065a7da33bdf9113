"""Runs the start command of a vLLM member as the kubelet would, with a `vllm` that prints its arguments."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass

from roundhouse.api.names import ENGINE_STATE_LABEL
from roundhouse.api.quantities import GIB
from roundhouse.settings.command import FILES_PATH
from roundhouse.settings.environment import expand
from roundhouse.workloads.pod.binding import Binding, binding_annotations

STANDBY = {"deviceMemory": "80Gi", "standbyMemory": "200Gi"}
"""The `sharing` of a pool that offers standby."""


@dataclass(frozen=True)
class Start:
    """How a start ended."""

    exit_code: int
    log: str
    words: list[str] | None
    """The arguments of `vllm serve`, or None if vLLM was not started."""

    def flag(self, name):
        """Return the word after a flag that appears exactly once."""
        (index,) = (index for index, word in enumerate(self.words) if word == name)
        return self.words[index + 1]


def container_env(container, metadata):
    """Return a container's variables as the kubelet would fill them in from the pod's `metadata`."""
    env = {}
    for entry in container["env"]:
        path = entry.get("valueFrom", {}).get("fieldRef", {}).get("fieldPath", "")
        if field := re.fullmatch(r"metadata\.(labels|annotations)\['(.+)'\]", path):
            env[entry["name"]] = metadata[field[1]].get(field[2], "")
        else:
            env[entry["name"]] = expand(entry.get("value", ""), env)
    return env


def start_vllm(built, folder, *, share=None, state="awake"):
    """Start the engine's container on an 80Gi device, and return how that ended.

    `share` is the bytes that the pool grants: by default the revision's share, and 0 for an unbound pod.
    """
    share = built.revision.share if share is None else share
    annotations = built.revision.pod["metadata"]["annotations"]
    if share:
        annotations = annotations | binding_annotations(Binding(("GPU-1",), 80 * GIB, share))
    env = container_env(built.container, {"annotations": annotations, "labels": {ENGINE_STATE_LABEL: state}})

    (files,) = (each["downwardAPI"]["items"] for each in built.pod["volumes"] if each["name"] == "files")
    for item in files:
        (folder / item["path"]).write_text(annotations[item["fieldRef"]["fieldPath"].split("'")[1]])
    (folder / "python3").symlink_to(sys.executable)
    (folder / "vllm").write_text('#!/bin/sh\nprintf "%s\\n" "$@" > "$0.arguments"\n')
    (folder / "vllm").chmod(0o755)

    words = (*built.container["command"], *built.args)
    command = [expand(word, env).replace(FILES_PATH, str(folder)) for word in words]
    env["PATH"] = f"{folder}:{os.defpath}"
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    arguments = folder / "vllm.arguments"
    words = arguments.read_text().splitlines()[1:] if arguments.exists() else None
    return Start(done.returncode, done.stdout + done.stderr, words)
