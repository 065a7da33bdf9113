"""The native cluster's files and addresses."""

from pathlib import Path

from hack.paths import CACHE, STATE

NODE_STATE = STATE / "node"
PKI = NODE_STATE / "pki"
CONFIG = NODE_STATE / "config"
ADMIN_KUBECONFIG = CONFIG / "super-admin.conf"
READY = NODE_STATE / "ready"

# Holds the supervisor's process id, and is locked for as long as that process lives.
SUPERVISOR_LOCK = STATE / "supervisor.lock"
NAMESPACES_PID = NODE_STATE / "unshare.pid"

# Kept between clusters, so that an image is loaded once. Only one containerd can use it at a time.
CONTAINERD_ROOT = CACHE / "containerd"
CONTAINERD_BLOBS = CONTAINERD_ROOT / "io.containerd.content.v1.content" / "blobs"
CONTAINERD_LOCK = CACHE / ".containerd.lock"
CGROUP_RECORD = CACHE / "cgroups.json"

# The cluster mounts its own empty folders over these, and so cannot see the host's files in them.
PRIVATE_FOLDERS = (Path("/run"), Path("/var/lib"), Path("/var/log"))

# These addresses exist only inside the network namespace, which has no route out.
NODE_IP = "10.244.0.1"
POD_RANGE = "10.244.0.0/16"
SERVICE_RANGE = "10.96.0.0/16"
API_PORT = 6443
