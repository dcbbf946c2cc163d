"""A TLS identity: a self-signed certificate, which the other side pins, and its private key."""

from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from fairveil.core.errors import UserError
from fairveil.core.system.atomic import PRIVATE_MODE, write_atomic


@dataclass(frozen=True)
class TlsIdentity:
    certificate: bytes
    private_key: bytes = field(repr=False)


def generate_identity(name: str) -> TlsIdentity:
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    yesterday = datetime.now(UTC) - timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(yesterday)
        .not_valid_after(yesterday + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return TlsIdentity(
        certificate.public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def load_or_generate_identity(certificate: Path, name: str) -> TlsIdentity:
    """The identity at this path, generated on first use, with its private key beside it."""
    key_path = certificate.with_name(f"{certificate.name}.private")
    if not certificate.exists():
        identity = generate_identity(name)
        write_atomic(key_path, identity.private_key, mode=PRIVATE_MODE)
        write_atomic(certificate, identity.certificate)
    content = read_certificate(certificate)
    if not key_path.exists():
        raise UserError(
            f"{certificate} has no private key at {key_path}. Restore that file, or name a new "
            "file in --certificate and send it to the key holder."
        )
    return TlsIdentity(content, key_path.read_bytes())


def read_certificate(path: Path) -> bytes:
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise UserError(f"{path} is no certificate. Give the one of `fairveil serve`.") from None
    return certificate.public_bytes(serialization.Encoding.PEM)
