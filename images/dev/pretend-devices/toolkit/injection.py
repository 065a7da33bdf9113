"""What a container gets with its pretend GPUs. The device plugin and runtime.sh both use this.

`injection.py CONFIG LOG` edits a container's OCI configuration, as NVIDIA's container runtime does. It writes
an error to LOG, which is runc's log, so that containerd reports it as the reason for the failed start.
"""

import json
import sys
from pathlib import Path

ON_NODE = Path("/var/lib/pretend-gpus")
TOOLKIT = ON_NODE / "toolkit"
LEDGERS = ON_NODE / "ledgers"

VLLM_PLUGIN_FOLDER = "/opt/pretend-gpu/python"


def mounts(uuids: list[str]) -> list[tuple[Path, str, bool]]:
    """Return the mounts for these GPUs: the path on the node, the path in the container, and if read-only."""
    return [
        (TOOLKIT, "/opt/pretend-gpu", True),
        (TOOLKIT / "nvidia-smi", "/usr/bin/nvidia-smi", True),
        (TOOLKIT / "ld.so.preload", "/etc/ld.so.preload", True),
        *((LEDGERS / uuid, f"/dev/pretend-gpus/{uuid}", False) for uuid in uuids),
    ]


def select_gpus(visible: str, uuids: list[str]) -> list[str]:
    """Return those of the node's `uuids` that a value of NVIDIA_VISIBLE_DEVICES names, by UUID or by index.

    Raises ValueError if the node has no such GPU.
    """
    if visible in ("all", "none"):
        return uuids if visible == "all" else []
    known = {uuid: uuid for uuid in uuids} | {str(index): uuid for index, uuid in enumerate(uuids)}
    try:
        return [known[name] for name in visible.split(",")]
    except KeyError as error:
        raise ValueError(f"device error: {error.args[0]}: unknown device") from None


def inject(config: dict) -> None:
    """Add the mounts and variables of the GPUs that an OCI configuration's environment asks for."""
    env = dict(entry.split("=", 1) for entry in config["process"].get("env", ()))
    visible = env.get("NVIDIA_VISIBLE_DEVICES", "")
    if visible in ("", "void"):
        return
    uuids = select_gpus(visible, sorted(ledger.name for ledger in LEDGERS.iterdir()))
    from_device_plugin = {mount["destination"] for mount in config["mounts"]}
    for source, destination, is_read_only in mounts(uuids):
        if destination not in from_device_plugin:
            options = ["bind", "ro" if is_read_only else "rw"]
            config["mounts"].append(
                {"type": "bind", "source": str(source), "destination": destination, "options": options}
            )
    pod = (config["annotations"][f"io.kubernetes.cri.sandbox-{part}"] for part in ("namespace", "name"))
    env["PRETEND_GPU_OWNER"] = "/".join(pod)
    env["PYTHONPATH"] = ":".join(filter(None, (env.get("PYTHONPATH"), VLLM_PLUGIN_FOLDER)))
    config["process"]["env"] = [f"{name}={value}" for name, value in env.items()]


def main(config_file: Path, log: Path) -> None:
    config = json.loads(config_file.read_bytes())
    try:
        inject(config)
    except ValueError as error:
        log.write_text(json.dumps({"level": "error", "msg": str(error)}))
        sys.exit(1)
    config_file.write_text(json.dumps(config))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
