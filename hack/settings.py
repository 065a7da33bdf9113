"""The settings that the kind cluster and the native cluster share."""

import os
from pathlib import Path

NAMESPACE = "roundhouse-system"
GATEWAY_SERVICE = "roundhouse-gateway"
GATEWAY_PORT = int(os.environ.get("ROUNDHOUSE_GATEWAY_PORT", "8080"))
NODE = "roundhouse-control-plane"

# The folder on the node that the device plugin of the pretend GPUs fills, and their runtime class.
PRETEND_FOLDER = Path("/var/lib/pretend-gpus")
PRETEND_RUNTIME = "pretend"
# A part of containerd's configuration. Its program is first needed by a pod that has the runtime class.
PRETEND_RUNTIME_CONFIG = f"""\
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{PRETEND_RUNTIME}]
runtime_type = "io.containerd.runc.v2"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{PRETEND_RUNTIME}.options]
BinaryName = "{PRETEND_FOLDER}/toolkit/runtime.sh"
"""

# Garbage collection, quotas, role aggregation and Pod Security are on by default. This plugin is not.
ADMISSION_PLUGINS = "OwnerReferencesPermissionEnforcement"

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]}],
}
