"""How a pool with sharing gets hold of devices. The pool's reconciler knows nothing else of placeholders."""

from collections.abc import Collection, Sequence
from typing import Protocol

from roundhouse.api.errors import RoundhouseError
from roundhouse.api.pool import Pool
from roundhouse.scheduler.inputs import Node

Refusals = dict[str, str]
"""A message for each write that the API server refused, by what was being written."""


class DeviceError(RoundhouseError):
    """A device could not be read. The message says why, for an Event or a condition."""


class DeviceHolder(Protocol):
    """Reserves devices for pools. It queues a pool whenever the result of `observe` may have changed."""

    def observe(self, pool: Pool, nodes: Sequence[Node]) -> list[Node]:
        """Return the pool's nodes, each with the result of its check and the state of its slots."""

    async def hold(
        self,
        pool: Pool,
        nodes: Sequence[Node],
        slots: Collection[tuple[str, int]],
        member_nodes: Collection[str],
    ) -> Refusals:
        """Hold these slots, give up the others once their pods have exited, and run the checks that are due.

        It waits for no pod to start. `nodes` are those that `observe` returned, and their checks must be
        stored in the pool's status first. A slot is a node's name and a number. `member_nodes` are the nodes
        that some member may use, which are checked even if they have taints.
        """

    async def release(self, pool_name: str) -> Refusals:
        """Give up the devices of a pool that was deleted or is invalid, each once its pods have exited."""

    async def release_lost(self, pool_name: str) -> Refusals:
        """Give up only the devices that are being taken from the pool, as by a node drain.

        This stands in for `hold` while the pool's status cannot be written.
        """

    async def free_memory(self, node: str, uuid: str) -> int | None:
        """Return a held device's free bytes, or None if the device does not say. Raises a DeviceError."""
