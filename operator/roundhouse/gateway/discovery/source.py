"""Where the gateway learns of models and keys: a routes file, or the cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from roundhouse.gateway.auth.keys import Keyring
from roundhouse.gateway.discovery.table import Model, Table


class Directory(Protocol):
    @property
    def synced(self) -> bool:
        """Whether everything has been read once. It never turns false again."""

    @property
    def table(self) -> Table: ...

    @property
    def keys(self) -> Keyring: ...

    @property
    def token(self) -> str:
        """What the operator and other gateways prove themselves with. Empty while there is none."""

    def get(self, full_name: str) -> Model | None:
        """Unlike `table`, this rebuilds nothing."""

    def subscribe(self, listener: Callable[[str], None]) -> None:
        """`listener` gets the full name of each model that has changed or gone."""

    def routes_to(self, backend_id: str) -> bool: ...

    def vouch_for(self, backend_id: str) -> None:
        """A starting pod has passed its probe: route to it ahead of the kubelet's verdict."""

    def withdraw(self, backend_id: str, address: str) -> None:
        """Stop routing to this pod for a while, if it is the one at `address`."""


def latest(directory: Directory, model: Model) -> Model:
    """What has become of a model since a request named it."""
    if not (current := directory.get(model.full_name)):
        return model.deleted()
    current = current.through(model.adapter)
    return current.deleted() if model.adapter and model.adapter not in current.adapters else current


@dataclass(slots=True)
class StaticDirectory:
    """Nothing changes, and no backend is a pod."""

    table: Table
    keys: Keyring
    synced: bool = True
    token: str = ""

    def get(self, full_name: str) -> Model | None:
        return self.table.models.get(full_name)

    def subscribe(self, listener: Callable[[str], None]) -> None:
        pass

    def routes_to(self, backend_id: str) -> bool:
        return False

    def vouch_for(self, backend_id: str) -> None:
        pass

    def withdraw(self, backend_id: str, address: str) -> None:
        pass
