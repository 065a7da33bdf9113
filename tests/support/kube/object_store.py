"""The in-memory API server's objects, with their versions and the history that watches read."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import count

import msgspec

from roundhouse.api.names import digest
from roundhouse.controller import clock
from roundhouse.kube.client import ApiError
from tests.support.kube.defaults import with_defaults
from tests.support.kube.label_selectors import matches_labels
from tests.support.kube.patches import merge_patch
from tests.support.kube.virtual_time import rfc3339

_SERVER_METADATA = ("uid", "resourceVersion", "generation", "creationTimestamp", "deletionTimestamp")
_DELAYING_FINALIZER = "example.com/delay"


def copy_of(value):
    """Return a deep copy that holds only JSON's types, as if it had crossed the network."""
    return msgspec.json.decode(msgspec.json.encode(value))


def key_of(item):
    return item["metadata"].get("namespace", ""), item["metadata"]["name"]


@dataclass(frozen=True)
class Change:
    """One step of the history. `before` is None for a creation, and `after` for a removal."""

    version: int
    kind: str
    before: dict | None
    after: dict | None


class ObjectStore:
    """Tests and stand-in controllers call these methods directly, which no fault hinders.

    Kinds are named as in a manifest, and a cluster-scoped object has the namespace "". The objects that
    come back are snapshots shared with the history: read them, and change them only through the store.
    """

    def __init__(self):
        self.version = 1  # no object gets this version, which the operator relies on to create only
        self.history = []
        self.listeners = []
        """Functions that are called with each `Change`."""
        self._objects = defaultdict(dict)
        self._serial_numbers = count(1)

    def find(self, kind, name, namespace="default"):
        return self._objects[kind].get((namespace, name))

    def get(self, kind, name, namespace="default"):
        item = self.find(kind, name, namespace)
        if item is None:
            raise ApiError(404, f'{kind} "{name}" not found')
        return item

    def latest(self, item):
        """Return the present version of an object that was read earlier."""
        namespace, name = key_of(item)
        return self.get(item["kind"], name, namespace)

    def list(self, kind, namespace="", selector=""):
        """Return the objects that match the label selector, oldest first. "" stands for all namespaces."""
        return [
            item
            for (own_namespace, _), item in self._objects[kind].items()
            if namespace in ("", own_namespace) and matches_labels(item, selector)
        ]

    def everything(self):
        return [item for of_kind in self._objects.values() for item in of_kind.values()]

    def create(self, item):
        item = with_defaults(copy_of(item))
        uid = digest(f"uid {next(self._serial_numbers)}", 32)
        metadata = item["metadata"]
        metadata.setdefault("name", metadata.get("generateName", "") + uid[:5])
        if key_of(item) in self._objects[item["kind"]]:
            raise ApiError(409, f'{item["kind"]} "{metadata["name"]}" already exists')
        metadata |= {"uid": uid, "generation": 1, "creationTimestamp": rfc3339(clock.timestamp())}
        return self._commit(None, item)

    def replace(self, item):
        """Store a new version of the object. Its status stays, as that is a subresource."""
        live = self.latest(item)
        check_preconditions(live, item["metadata"])
        item = with_defaults(copy_of(item))
        item.pop("status", None)
        item |= {"status": live["status"]} if "status" in live else {}
        item["metadata"] |= {
            key: live["metadata"][key] for key in _SERVER_METADATA if key in live["metadata"]
        }
        if item.get("spec") != live.get("spec"):
            item["metadata"]["generation"] += 1
        return self._commit(live, item)

    def patch(self, item, changes):
        """Change the present version of the object with a JSON merge patch."""
        return self.replace(merge_patch(self.latest(item), changes))

    def set_status(self, item, status):
        live = self.latest(item)
        return self._commit(live, live | {"status": copy_of(status)})

    def delete(self, item, grace_seconds=None):
        """Remove the object, or only mark it if it has a finalizer or is a pod that a kubelet must stop."""
        live = self.latest(item)
        metadata = live["metadata"]
        grace_seconds = _grace_period(live, grace_seconds)
        if not grace_seconds and not metadata.get("finalizers"):
            self._commit(live, None)
        elif grace_seconds < metadata.get("deletionGracePeriodSeconds", grace_seconds + 1):
            deletion = {
                "deletionTimestamp": rfc3339(clock.timestamp() + grace_seconds),
                "deletionGracePeriodSeconds": grace_seconds,
            }
            self._commit(live, live | {"metadata": metadata | deletion})

    def record_event(self, item, reason, message):
        """Add a warning Event about the object, as one of Kubernetes' own components would."""
        namespace, name = key_of(item)
        about = {"kind": item["kind"], "name": name, "uid": item["metadata"]["uid"]}
        head = {"apiVersion": "v1", "kind": "Event"}
        head["metadata"] = {"generateName": f"{name}-", "namespace": namespace}
        details = {"type": "Warning", "reason": reason, "message": message}
        self.create(head | details | {"involvedObject": about, "lastTimestamp": rfc3339(clock.timestamp())})

    def delay_deletion(self, item):
        """Keep the object, once someone deletes it, until `finish_deletion`."""
        self.patch(item, {"metadata": {"finalizers": [_DELAYING_FINALIZER]}})

    def finish_deletion(self, item):
        """Remove the object at once, whatever finalizer or grace period holds it."""
        self._commit(self.latest(item), None)

    def _commit(self, before, after):
        """Record a change and tell the listeners. A write that changes nothing makes no new version."""
        if after == before:
            return before
        self.version += 1
        kind = (after or before)["kind"]
        if after is None:
            del self._objects[kind][key_of(before)]
        else:
            after = after | {"metadata": after["metadata"] | {"resourceVersion": str(self.version)}}
            self._objects[kind][key_of(after)] = after
        change = Change(self.version, kind, before, after)
        self.history.append(change)
        for listener in tuple(self.listeners):
            listener(change)
        return after


def check_preconditions(live, metadata):
    """Raise a conflict if `metadata` names another uid or resource version than the live object has."""
    for field in ("uid", "resourceVersion"):
        if metadata.get(field) not in (None, live["metadata"][field]):
            name = live["metadata"]["name"]
            raise ApiError(
                409, f'cannot change {live["kind"]} "{name}": its {field} is not {metadata[field]}'
            )


def _grace_period(item, requested):
    """Return the seconds that the object has to stop. Only a pod that runs on a node has any."""
    if item["kind"] != "Pod" or not item["spec"].get("nodeName"):
        return 0
    if item.get("status", {}).get("phase") in ("Failed", "Succeeded"):
        return 0
    return item["spec"].get("terminationGracePeriodSeconds", 30) if requested is None else requested
