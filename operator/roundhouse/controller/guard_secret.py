"""Creates and follows the Secret from which the guards' tokens are derived."""

import asyncio
import base64
import logging
import secrets
from collections.abc import Callable

from roundhouse.api import guard
from roundhouse.api.guard import GuardSecrets
from roundhouse.api.names import Object
from roundhouse.kube import kinds
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.informer import Informer

log = logging.getLogger(__name__)

_RETRY_SECONDS = 5


class GuardSecretKeeper:
    """Keeps `secrets` current, and calls `on_change` after each change of it.

    A deleted Secret is replaced by a new one, which keeps the deleted secret as the previous secret.
    """

    def __init__(self, client: Client, system_namespace: str, on_change: Callable[[], None]) -> None:
        self.secrets: GuardSecrets | None = None
        """None until a usable Secret has been seen. Afterwards, the contents of the last usable Secret."""
        self._client = client
        self._namespace = system_namespace
        self._on_change = on_change
        self._secret_changed = asyncio.Event()
        self._informer = Informer(
            client, kinds.SECRET, namespaces=[system_namespace], name=guard.SECRET, on_change=self._read
        )

    async def run(self) -> None:
        """Watch the Secret, and create it whenever it is missing, until cancelled."""
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._informer.run())
            await self._informer.synced.wait()
            while True:
                self._secret_changed.clear()
                if self._informer.get(self._namespace, guard.SECRET) or await self._create():
                    await self._secret_changed.wait()
                else:
                    await asyncio.sleep(_RETRY_SECONDS)

    def _read(self, before: Object | None, after: Object | None) -> None:
        """Take the secrets from the Secret as it is `after` a change, unless it is gone or unusable."""
        self._secret_changed.set()
        if after is None:
            return
        found = GuardSecrets.parse(after)
        if found is None:
            log.warning("Secret %s has no `%s`; delete it to get a new one", guard.SECRET, guard.SECRET_KEY)
        elif found != self.secrets:
            self.secrets = found
            self._on_change()

    async def _create(self) -> bool:
        """Create the Secret with a new random secret. Returns whether the Secret exists afterwards."""
        values = {guard.SECRET_KEY: secrets.token_urlsafe(32).encode()}
        if self.secrets:
            values[guard.PREVIOUS_SECRET_KEY] = self.secrets.current
        secret = {
            "metadata": {"name": guard.SECRET},
            "data": {key: base64.b64encode(value).decode() for key, value in values.items()},
        }
        try:
            self._informer.store_written(
                await self._client.call("POST", kinds.SECRET.path(self._namespace), secret)
            )
        except ApiError as error:
            if error.status != 409:  # with 409, another operator was first
                log.warning("cannot create Secret %s (HTTP %s); trying again", guard.SECRET, error.status)
            return False
        return True
