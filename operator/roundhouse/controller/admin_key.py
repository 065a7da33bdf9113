"""Creates the first API key, with which an administrator can use a new installation."""

import asyncio
import logging
import secrets

from roundhouse.api.names import ADMIN_KEY_SECRET, API_KEY_LABEL
from roundhouse.kube.client import ApiError, Client
from roundhouse.kube.kinds import SECRET

log = logging.getLogger(__name__)


async def ensure_admin_key(client: Client, namespace: str) -> None:
    """Create the Secret with the admin key unless it exists. Retry after any other failure.

    The operator has no right to read the Secret, so it learns that the Secret exists only from a conflict.
    """
    secret = {
        "metadata": {"name": ADMIN_KEY_SECRET, "labels": {API_KEY_LABEL: "true"}},
        "stringData": {"key": f"rh-{secrets.token_urlsafe(32)}", "admin": "true", "namespaces": "*"},
    }
    while True:
        try:
            await client.call("POST", SECRET.path(namespace), secret)
        except ApiError as error:
            if error.status == 409:  # it exists already
                return
            log.warning("cannot create Secret %s (HTTP %s); trying again", ADMIN_KEY_SECRET, error.status)
            await asyncio.sleep(5)
        else:
            log.info("created the admin key in Secret %s", ADMIN_KEY_SECRET)
            return
