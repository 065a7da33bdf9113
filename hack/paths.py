"""The paths of the checkout, the cluster's state and the cache."""

import os
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
REQUIREMENTS = ROOT / "requirements"
CHART = ROOT / "charts" / "roundhouse"
EXAMPLES = ROOT / "manifests" / "examples"

STATE = ROOT / ".cluster"
BIN = STATE / "bin"
LOGS = STATE / "logs"
KUBECONFIG = STATE / "kubeconfig"
AUDIT_LOG = STATE / "audit" / "writes.jsonl"

_USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
CACHE = Path(os.environ.get("ROUNDHOUSE_CACHE") or _USER_CACHE / "roundhouse").expanduser().resolve()

# Both kinds of cluster mount MODELS, read-only, at MODELS_ON_NODE.
MODELS = CACHE / "models"
MODELS_ON_NODE = Path("/var/lib/roundhouse-models")
