"""What a pool with sharing records in its status about each of its nodes."""

from typing import Literal

from pydantic import ConfigDict

from roundhouse.api.base import ApiModel
from roundhouse.api.status import Timestamp


class NodeCheck(ApiModel):
    # Unknown fields are ignored, so that an operator that was downgraded can still read the status.
    model_config = ConfigDict(validate_by_name=True, extra="ignore")

    node: str
    """The node's name."""
    result: Literal["Passed", "Failed"]
    """Whether a pod that requests no device saw exactly the device that it was given. No member starts on
    a node that has failed."""
    device_memory: int | None = None
    """The bytes of the smallest device that was seen on the node. Absent if its devices do not say."""
    message: str = ""
    """Why the node has failed, and the fix. On a node that has passed: why a placeholder did not start."""
    retry_at: Timestamp | None = None
    """When the check or the placeholder is tried again."""
    checked_with: str = ""
    """A hash of the settings that the check used. The node is checked again when they change."""
    pool_generation: int | None = None
    """The generation of the pool's spec at the failure. Another one is tried without waiting."""
