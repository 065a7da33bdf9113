"""The settings that the kind cluster and the native cluster share."""

import os

NAMESPACE = "roundhouse-system"
GATEWAY_SERVICE = "roundhouse-gateway"
GATEWAY_PORT = int(os.environ.get("ROUNDHOUSE_GATEWAY_PORT", "8080"))
NODE = "roundhouse-control-plane"

# Garbage collection, quotas, role aggregation and Pod Security are on by default. This plugin is not.
ADMISSION_PLUGINS = "OwnerReferencesPermissionEnforcement"

AUDIT_POLICY = {
    "apiVersion": "audit.k8s.io/v1",
    "kind": "Policy",
    "omitStages": ["RequestReceived"],
    "rules": [{"level": "Metadata", "verbs": ["create", "update", "patch", "delete", "deletecollection"]}],
}
