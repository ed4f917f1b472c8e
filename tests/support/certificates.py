"""A certificate for 127.0.0.1, and its authority, as files."""

import ssl

import trustme
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization


class Certificates:
    def __init__(self, folder, authority=None, host="127.0.0.1"):
        authority = authority or trustme.CA()
        issued = authority.issue_cert(host)
        self.ca, self.cert, self.key = (str(folder / f"{name}.pem") for name in ("ca", "cert", "key"))
        authority.cert_pem.write_to_path(self.ca)
        issued.cert_chain_pems[0].write_to_path(self.cert)
        issued.private_key_pem.write_to_path(self.key)


def old_authority():
    """One with no key usage extension, as `openssl req -x509` makes it. VERIFY_X509_STRICT refuses it."""
    modern = trustme.CA()
    key = serialization.load_pem_private_key(modern.private_key_pem.bytes(), None)
    model = x509.load_pem_x509_certificate(modern.cert_pem.bytes())
    builder = x509.CertificateBuilder(
        issuer_name=model.issuer,
        subject_name=model.subject,
        public_key=key.public_key(),
        serial_number=model.serial_number,
        not_valid_before=model.not_valid_before_utc,
        not_valid_after=model.not_valid_after_utc,
        extensions=[each for each in model.extensions if each.oid != x509.KeyUsage.oid],
    )
    certificate = builder.sign(key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
    return trustme.CA.from_pem(certificate, modern.private_key_pem.bytes())


def make_strict_the_default(monkeypatch):
    """As it is from Python 3.13 on."""
    create = ssl.create_default_context

    def create_strict(*args, **options):
        context = create(*args, **options)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)
