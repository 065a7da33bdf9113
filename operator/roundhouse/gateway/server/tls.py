"""Loads the gateway's TLS certificate, and reloads it when its files change."""

import asyncio
import logging
import ssl
from dataclasses import dataclass
from pathlib import Path

from roundhouse.api.errors import InputError
from roundhouse.ops_server import Address

log = logging.getLogger(__name__)

_POLL_SECONDS = 2


@dataclass(frozen=True)
class TlsOptions:
    listen: Address
    certificate: Path
    key: Path


class ReloadingCertificate:
    """A certificate and its key from two files. The constructor raises InputError if they cannot be used."""

    def __init__(self, options: TlsOptions) -> None:
        self._files = options.certificate, options.key
        self._loaded_times = self._modification_times()
        self._latest_context = self._load_context()
        # The context to listen with.
        self.context = self._load_context()
        self.context.sni_callback = self._use_latest_context

    async def watch_files(self) -> None:
        """Reload the certificate and key whenever their files change, until cancelled.

        If the new files are invalid, the old certificate stays in use.
        """
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (times := self._modification_times()) != self._loaded_times:
                self._loaded_times = times
                try:
                    self._latest_context = self._load_context()
                except InputError as error:
                    log.warning("Keeping the old certificate: %s", error)
                else:
                    log.info("Loaded a new certificate")

    def _use_latest_context(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        """Make a new connection use the newest valid certificate. OpenSSL calls this in each handshake.

        The listening context is not reloaded in place, because a failed load leaves a context unusable.
        """
        connection.context = self._latest_context

    def _modification_times(self) -> list[int]:
        """Return the modification times of the certificate and key files, with 0 for a missing file."""
        return [_modification_time(path) for path in self._files]

    def _load_context(self) -> ssl.SSLContext:
        """Return a new context with the certificate that is on disk. Raises InputError if that is bad."""
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        try:
            # Without a password, OpenSSL would ask for one on the terminal if the key is encrypted.
            context.load_cert_chain(*self._files, password="")
        except OSError as error:
            certificate, key = self._files
            message = f"{certificate} and {key} must be a PEM certificate and its unencrypted key"
            raise InputError(f"{message}: {error.strerror}") from None
        return context


def _modification_time(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # The file may vanish for a moment while it is replaced.
        return 0
