"""A typed view of an InferenceEndpoint as the cluster stores it."""

from typing import Any

from roundhouse.api.names import FullName, Object
from roundhouse.api.objects import KubeObject, ObjectCondition


class StoredEndpoint(KubeObject, frozen=True, kw_only=True):
    """An InferenceEndpoint as it was read from the cluster.

    Unlike `api.endpoint.Endpoint`, it is not validated, because the operator may be of another version.
    """

    spec: Object
    status: Object
    phase: str

    @staticmethod
    def _own_fields(spec: Object, status: Object) -> dict[str, Any]:
        """Return the values of the fields that this class adds to KubeObject, for `parse` to fill in."""
        return {"spec": spec, "status": status, "phase": status.get("phase") or ""}

    @property
    def full_name(self) -> FullName:
        return FullName(self.name, self.namespace)

    @property
    def pool_name(self) -> str:
        """The name of the pool that the spec names, or "" if it names none."""
        return str(self.spec.get("pool", {}).get("name", ""))

    @property
    def is_status_current(self) -> bool:
        """Whether the operator has reported on the latest spec."""
        return self.status.get("observedGeneration") == self.generation


def describe_condition(condition: ObjectCondition) -> str:
    """Write a condition as "Reason: message", leaving out a part that is empty."""
    return ": ".join(filter(None, (condition.reason, condition.message)))
