"""Write a node's credentials for Ray's mutual TLS. cluster.yaml runs this before `ray start`.

`ray up` sends Ray's token to every node by SSH. Each node derives the same certificate authority
(CA) from that token, and signs a certificate for a new key of its own. So no private key crosses
the network, and only a holder of the token, who controls the cluster already, can get a
certificate. The CA's private key is never stored.
"""

import socket
import sys
from datetime import UTC, datetime
from ipaddress import ip_address
from pathlib import Path

import psutil
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.kdf.scrypt import Scrypt
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from fairveil.core.system.atomic import PRIVATE_MODE, write_atomic

# Both are relative to the home directory. cluster.yaml names the files in `CREDENTIALS_DIRECTORY`.
TOKEN_PATH, CREDENTIALS_DIRECTORY = ".ray/auth_token", ".fairveil-tls"
_CA_NAME = x509.Name.from_rfc4514_string("CN=fairveil cluster CA")
_NODE_NAME = x509.Name.from_rfc4514_string("CN=fairveil node")


def write_credentials(token: bytes, directory: Path) -> None:
    """Write `ca.crt`, and a new `node.key` and `node.crt` for all of this machine's addresses."""
    ca_key, node_key = _derive_ca_key(token), ec.generate_private_key(ec.SECP256R1())
    ca_constraints = x509.BasicConstraints(ca=True, path_length=0)
    node_names = x509.SubjectAlternativeName([x509.DNSName("localhost"), *_list_addresses()])
    files = {
        "ca.crt": _sign_certificate(ca_key, _CA_NAME, ca_key.public_key(), ca_constraints),
        "node.crt": _sign_certificate(ca_key, _NODE_NAME, node_key.public_key(), node_names),
        "node.key": node_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    }
    directory.mkdir(mode=0o700, exist_ok=True)
    for name, content in files.items():
        write_atomic(directory / name, content, mode=PRIVATE_MODE)


def _derive_ca_key(token: bytes) -> ec.EllipticCurvePrivateKey:
    # A user can choose the token, and a certificate can confirm a guess of it: scrypt slows that.
    seed = Scrypt(b"fairveil cluster CA 1", length=48, n=2**15, r=8, p=1).derive(token)
    curve = ec.SECP256R1()
    # The seed has 128 more bits than the group's order, so the remainder has a negligible bias.
    return ec.derive_private_key(int.from_bytes(seed) % (curve.group_order - 1) + 1, curve)


def _list_addresses() -> list[x509.IPAddress]:
    return [
        x509.IPAddress(ip_address(address.address.partition("%")[0]))
        for addresses in psutil.net_if_addrs().values()
        for address in addresses
        if address.family in (socket.AF_INET, socket.AF_INET6)
    ]


def _sign_certificate(
    ca_key: ec.EllipticCurvePrivateKey,
    subject: x509.Name,
    public_key: ec.EllipticCurvePublicKey,
    extension: x509.ExtensionType,
) -> bytes:
    """Return a PEM certificate that is valid until the token changes, regardless of clock skew."""
    return (
        x509.CertificateBuilder(_CA_NAME, subject, public_key, x509.random_serial_number())
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(extension, critical=isinstance(extension, x509.BasicConstraints))
        .sign(ca_key, hashes.SHA256())
        .public_bytes(Encoding.PEM)
    )


def main() -> None:
    """Write the credentials in the home directory. Exits with code 2 if there is no token."""
    token_path = Path.home() / TOKEN_PATH
    if not (token := token_path.read_bytes().strip() if token_path.exists() else b""):
        print(
            f"fairveil: {token_path} holds no token to derive the TLS credentials from. Remove "
            "auth_mode from cluster.yaml if it is set, and run: ray up cluster.yaml",
            file=sys.stderr,
        )
        sys.exit(2)
    write_credentials(token, Path.home() / CREDENTIALS_DIRECTORY)


if __name__ == "__main__":
    main()
