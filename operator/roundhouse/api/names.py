"""Labels, annotations and the names of an endpoint's children."""

import hashlib
import re
from dataclasses import dataclass
from typing import Any, Self

Object = dict[str, Any]
"""A Kubernetes object, or a part of one, as the API server's JSON has it."""

GROUP = "roundhouse.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
ENDPOINT_KIND = "InferenceEndpoint"
POOL_KIND = "AcceleratorPool"

ENDPOINT_LABEL = f"{GROUP}/endpoint"
ROLE_LABEL = f"{GROUP}/role"
ENGINE_LABEL = f"{GROUP}/engine"
REVISION_LABEL = f"{GROUP}/revision"
API_KEY_LABEL = f"{GROUP}/api-key"
DEVICE_LABEL_PREFIX = f"device.{GROUP}/"
HEAD_ROLE = "head"
FETCH_ROLE = "fetch"
WORKER_ROLE = "worker"
GROUP_LABEL = f"{GROUP}/group"
WORKER_SET_LABEL = f"{GROUP}/worker-set"
MOST_GROUPS = 1000
# On a Deployment, so that they are written together with its replicas.
ASLEEP_LABEL = f"{GROUP}/asleep"
POOL_UID_LABEL = f"{GROUP}/pool-uid"
RETRY_LABEL = f"{GROUP}/retry"
GROUPS_LABEL = f"{GROUP}/groups"
TURN_LABEL = f"{GROUP}/turn"
MEMBERS_LABEL = f"{GROUP}/members"
STAMP_LABEL = f"{GROUP}/stamp"
ROLLED_BACK_LABEL = f"{GROUP}/rolled-back"
POOL_GATE = f"{GROUP}/pool"
RELEASED_TO_ANNOTATION = f"{GROUP}/released-to"

SERVED_MODEL_ANNOTATION = f"{GROUP}/served-model"
# JSON: for each name that the pod serves, the fields that select it in a request's body.
# The empty name stands for the endpoint's own model.
ADAPTERS_ANNOTATION = f"{GROUP}/adapters"
FILE_ANNOTATION_PREFIX = f"file.{GROUP}/"
RESTARTED_AT_ANNOTATION = f"{GROUP}/restartedAt"
APPLIED_ANNOTATION = f"{GROUP}/applied"
CA_BUNDLE_ANNOTATION = f"{GROUP}/ca-bundle"

ENGINE_CONTAINER = "engine"
FETCH_CONTAINER = "fetch"
HTTP_PORT_NAME = "http"

SYSTEM_NAMESPACE = "roundhouse-system"
GATEWAY_SERVICE = "roundhouse-gateway"
ADMIN_KEY_SECRET = "roundhouse-admin-key"

_LONGEST_NAME = 63
_LONGEST_SET_NAME = 52  # its pods get a label with the name and a hash
_GROUP_ROOM = len(f"-g{MOST_GROUPS - 1}")
_SERVICE_NAME = re.compile(r"[a-z]([-a-z0-9]*[a-z0-9])?")


@dataclass(frozen=True, slots=True)
class FullName:
    """An endpoint's name with its namespace, which `str()` writes as `name@namespace`.

    The namespace is empty where a user gave a bare name, and `str()` then gives the bare name back.
    """

    name: str
    namespace: str = ""

    @classmethod
    def parse(cls, text: str) -> Self:
        """Split `name@namespace` or `name` at the first `@`. Neither part is validated."""
        name, _, namespace = text.partition("@")
        return cls(name, namespace)

    @classmethod
    def of(cls, item: Object) -> Self:
        """Return the full name of a namespaced Kubernetes object."""
        return cls(item["metadata"]["name"], item["metadata"]["namespace"])

    def __str__(self) -> str:
        return f"{self.name}@{self.namespace}" if self.namespace else self.name


def digest(text: str, length: int = 8) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def component_selector(component: str) -> str:
    """For the chart's pods of the "operator" or the "gateway"."""
    return f"app.kubernetes.io/name=roundhouse,app.kubernetes.io/component={component}"


def label_value(name: str) -> str:
    """An object's name as a label value, which is shorter than a name may be."""
    return name if len(name) <= _LONGEST_NAME else _shortened(name, name, _LONGEST_NAME)


def child_name(name: str, suffix: str = "") -> str:
    """A name that every kind accepts. It carries a hash whenever it differs from the endpoint's own."""
    tail = f"-{suffix}" if suffix else ""
    return _fitted(name, _LONGEST_NAME - len(tail)) + tail


def workers_service(endpoint: str) -> str:
    """The headless Service that gives each head and worker its address."""
    return child_name(endpoint, "workers")


def worker_set_name(endpoint: str, worker: str, group: str) -> str:
    """`group` is a number, or a `$(NAME)` that the kubelet replaces with one."""
    # The dot brings a hash, which tells the workers b-c of a from the workers c of a-b.
    joint = "." if "-" in worker or "." in endpoint else "-"
    return f"{_fitted(endpoint + joint + worker, _LONGEST_SET_NAME - _GROUP_ROOM)}-g{group}"


def head_host(endpoint: str, group: str) -> str:
    """The `hostname` of a group's head."""
    return f"{_fitted(endpoint, _LONGEST_NAME - _GROUP_ROOM)}-g{group}"


def _fitted(name: str, room: int) -> str:
    if len(name) <= room and _SERVICE_NAME.fullmatch(name):
        return name
    readable = name.replace(".", "-")
    return _shortened(readable if readable[0].isalpha() else f"ie-{readable}", name, room)


def _shortened(readable: str, original: str, room: int) -> str:
    mark = digest(original)
    return f"{readable[: room - len(mark) - 1].rstrip('-.')}-{mark}"
