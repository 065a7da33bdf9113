"""Each kind of source has its own HTTP client. All must check certificates, and take a CA bundle."""

import os
import re
import ssl

import huggingface_hub
import pytest

from hack.process import run
from tests.support.models.faulty_server import FaultyServer, Settings


@pytest.mark.parametrize(
    ("source", "variable"),
    [
        (source, "SSL_CERT_FILE")
        for source in ("https://{host}/m.gguf", "org/repo", "s3://b/m.gguf", "oci://{host}/m")
    ]
    + [("s3://b/m.gguf", "AWS_CA_BUNDLE")],
)
def test_a_private_authority_is_trusted_only_when_given(fetch, served, tmp_path, source, variable):
    authority, key, certificate = tmp_path / "ca.pem", tmp_path / "key.pem", tmp_path / "server.pem"
    run("openssl", "genpkey", "-algorithm", "EC", "-pkeyopt", "ec_paramgen_curve:P-256", "-out", key)
    issue = ("openssl", "req", "-x509", "-key", key)
    run(*issue, "-subj", "/CN=authority", "-addext", "keyUsage=keyCertSign", "-out", authority)
    run(
        *(*issue, "-subj", "/CN=server", "-CA", authority, "-CAkey", key, "-out", certificate),
        *("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE"),
    )
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    server = FaultyServer(Settings(folder=str(served)))
    server.socket = context.wrap_socket(server.socket, server_side=True)
    os.environ.update(dict.fromkeys(["HF_ENDPOINT", "AWS_ENDPOINT_URL"], f"https://{server.host}"))
    source = source.format(host=server.host)

    with server:
        assert re.match("DownloadFailed: .*not trusted.*caBundle", fetch.failure(source))
        assert server.requests == []
        bundle = tmp_path / "bundle.pem"
        bundle.write_text(run(*issue, "-subj", "/CN=another") + authority.read_text())
        os.environ[variable] = str(bundle)
        huggingface_hub.close_session()
        try:
            assert fetch.failure(source).startswith("ModelNotFound")
        finally:
            huggingface_hub.close_session()
