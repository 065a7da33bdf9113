"""What a pool with sharing means for an engine's settings: its share of a device, and standby."""

from roundhouse.api.endpoint import Spec
from roundhouse.api.pool import Sharing


def wants_standby(spec: Spec, sharing: Sharing) -> bool:
    """Return whether the pool has host memory for standby, and the member has not opted out of standby."""
    return sharing.standby_memory is not None and spec.pool is not None and spec.pool.standby
