"""The gateway's certificate, read again when its files change."""

import asyncio
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path

from roundhouse.api.errors import InputError
from roundhouse.ops_server import Address

log = logging.getLogger(__name__)

_LOOK_SECONDS = 2


@dataclass(frozen=True)
class TlsOptions:
    listen: Address
    certificate: Path
    key: Path


class Certificate:
    def __init__(self, options: TlsOptions) -> None:
        self._files = options.certificate, options.key
        self._version = self._version_on_disk()
        self._current = self._load()
        self.context = self._load()
        # A failed load leaves a context unusable, so each handshake takes the last one that loaded.
        self.context.sni_callback = lambda connection, *_: setattr(connection, "context", self._current)

    async def follow(self) -> None:
        while True:
            await asyncio.sleep(_LOOK_SECONDS)
            if (version := self._version_on_disk()) != self._version:
                self._version = version
                try:
                    self._current = self._load()
                except InputError as error:
                    log.warning("Keeping the old certificate: %s", error)
                else:
                    log.info("Loaded a new certificate")

    def _version_on_disk(self) -> list[int]:
        return [path.stat().st_mtime_ns if path.exists() else 0 for path in self._files]

    def _load(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            context.load_cert_chain(*self._files, password="")  # or it would ask the terminal
        except OSError as error:
            certificate, key = self._files
            message = f"{certificate} and {key} must be a PEM certificate and its unencrypted key"
            raise InputError(f"{message}: {error.strerror}") from None
        return context
