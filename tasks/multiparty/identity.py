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
    """Generate a key, and a certificate for the DNS name `name` that is valid for ten years."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    start = datetime.now(UTC) - timedelta(days=1)  # the other side's clock may be behind
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number())
        .not_valid_before(start)
        .not_valid_after(start + timedelta(days=3650))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    return TlsIdentity(
        certificate.public_bytes(pem),
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
    )


def load_or_generate_identity(certificate: Path, name: str) -> TlsIdentity:
    """Load the identity whose certificate is at `certificate`, or generate it on first use.

    The private key is in the same directory, with the suffix `.private`.

    Raises:
        UserError: If the file is not a certificate, or its private key is missing.
    """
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
    """Return the PEM certificate at `path`, or raise `UserError` if there is none."""
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise UserError(
            f"{path} is not a certificate. Give the one that `fairveil serve` wrote."
        ) from None
    return certificate.public_bytes(serialization.Encoding.PEM)
