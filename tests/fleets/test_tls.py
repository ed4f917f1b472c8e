"""Which certificates a client of the router's accepts."""

import asyncio
import ssl

import pytest
import trustme

from kvrouter.tls import trusting
from tests.support.certificates import Certificates, make_strict_the_default, old_authority


async def shake_hands(files, client_context):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(files.cert, files.key)
    server = await asyncio.start_server(lambda reader, writer: writer.close(), "127.0.0.1", 0, ssl=context)
    try:
        _, writer = await asyncio.open_connection(*server.sockets[0].getsockname(), ssl=client_context)
        writer.close()
    finally:
        server.close()


async def test_an_authority_that_fails_the_strict_check_is_accepted(tmp_path, monkeypatch):
    make_strict_the_default(monkeypatch)
    files = Certificates(tmp_path, old_authority())
    with pytest.raises(ssl.SSLCertVerificationError, match="key usage"):
        await shake_hands(files, ssl.create_default_context(cafile=files.ca))
    await shake_hands(files, trusting(files.ca))


async def test_an_intermediate_authority_is_accepted_without_its_root(tmp_path):
    files = Certificates(tmp_path, trustme.CA().create_child_ca())
    await shake_hands(files, trusting(files.ca))


async def test_a_certificate_for_another_host_is_refused(tmp_path):
    files = Certificates(tmp_path, old_authority(), host="other.test")
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        await shake_hands(files, trusting(files.ca))


async def test_a_certificate_from_another_authority_is_refused(tmp_path):
    files = Certificates(tmp_path, old_authority())
    old_authority().cert_pem.write_to_path(files.ca)
    for named in (files.ca, None):
        with pytest.raises(ssl.SSLCertVerificationError, match="issuer"):
            await shake_hands(files, trusting(named))
