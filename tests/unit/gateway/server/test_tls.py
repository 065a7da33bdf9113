"""Following a certificate's files."""

import asyncio
import logging

from roundhouse.gateway.server.tls import ReloadingCertificate, TlsOptions
from tests.support.gateway.certificates import certificate
from tests.support.gateway.process import until


async def test_files_that_vanish_for_a_moment_do_not_end_the_watch(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("roundhouse.gateway.server.tls._POLL_SECONDS", 0.01)
    caplog.set_level(logging.INFO)
    folder = certificate(tmp_path / "live")
    options = TlsOptions(listen=None, certificate=folder / "cert", key=folder / "key")
    watch = asyncio.create_task(ReloadingCertificate(options).watch_files())

    folder.rename(tmp_path / "away")
    await until(lambda: "Keeping the old certificate" in caplog.text)
    (tmp_path / "away").rename(folder)
    await until(lambda: "Loaded a new certificate" in caplog.text)
    watch.cancel()
