"""What the operator and a placeholder's program agree on. It imports nothing, to keep the program small.

A report is a JSON object with the `podUid` of the pod that made it, and nvidia-smi's `exitCode` and `output`.
"""

PORT = 8080

REPORT_PATH = "/report"
"""GET runs nvidia-smi, and responds with a report."""
RELEASE_PATH = "/release"
"""POST, with the pod's bearer token, lets the program exit once it has been told to stop."""

POD_IP_VARIABLE = "POD_IP"
POD_UID_VARIABLE = "POD_UID"
TOKEN_HASH_VARIABLE = "TOKEN_SHA256"
RECORDED_DEVICE_VARIABLE = "RECORDED_DEVICE"
"""The device that the operator had recorded when the container started. It is set only after a restart."""

SMI_FIELDS = ("uuid", "memory.used", "memory.free", "mig.mode.current")
"""The columns of nvidia-smi's output, which has one line for each device. Memory is in MiB."""
SMI_TIMEOUT_SECONDS = 10
"""How long nvidia-smi may run. Without persistence mode, it takes seconds on an idle device."""
