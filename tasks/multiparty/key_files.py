"""The key holder's two key files. The secret one has the public one's parts, and two more."""

import os
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from pathlib import Path

import numpy as np
import pandas as pd
from pydantic_core import to_json

from fairveil.core.errors import UserError
from fairveil.models.ckks.noise import NoiseAdder
from fairveil.models.ckks.public_keys import EvaluationKeys, PublicKey
from fairveil.models.ckks.secret_key import SecretKey, generate_keys
from fairveil.tasks.artifacts.saved_model import ImageEncoder
from fairveil.tasks.io.container import (
    Kind,
    Part,
    create_corruption_error,
    read_container,
    write_container,
)
from fairveil.tasks.multiparty.identity import TlsIdentity, generate_identity
from fairveil.tasks.multiparty.public_schema import PublicSchema

SECRET_KEY_FILE, PUBLIC_KEY_FILE = "secret.key", "public.key"


@dataclass(frozen=True)
class PublicKeyBundle:
    """The contents of a public key file, for owners and a cluster.

    `certificate` is the key holder's, by which a server authenticates it.
    """

    path: Path
    schema: PublicSchema
    schema_digest: str  # of the header as it is stored, so a new field does not change it
    public_key: PublicKey
    evaluation_keys: EvaluationKeys
    certificate: bytes
    encoder_weights: bytes

    @property
    def image_encoder(self) -> ImageEncoder | None:
        spec = self.schema.encoder
        return spec.build_encoder(self.encoder_weights) if spec else None

    @cached_property
    def noise_adder(self) -> NoiseAdder:
        return NoiseAdder(self.public_key, self.evaluation_keys)

    def encode_inputs(self, table: pd.DataFrame, source: str) -> np.ndarray:
        return (self.image_encoder or self.schema.inputs).encode(table, source)

    @property
    def key_id(self) -> str:
        return sha256(self.public_key.key).hexdigest()


@dataclass(frozen=True)
class SecretKeyBundle:
    """The contents of a secret key file. `identity` authenticates the key holder to a server."""

    public_bundle: PublicKeyBundle
    secret_key: SecretKey
    identity: TlsIdentity


def write_key_files(schema: PublicSchema, encoder_weights: bytes, directory: Path) -> None:
    """Generate keys, and write both key files to `directory`.

    Raises:
        UserError: If either file exists.
    """
    if existing := [
        directory / name
        for name in (SECRET_KEY_FILE, PUBLIC_KEY_FILE)
        if os.path.lexists(directory / name)
    ]:
        raise UserError(
            f"{existing[0]} exists, and a key is never overwritten: rows encrypted under it would "
            "be lost. Choose another --out."
        )
    secret, public, evaluation = generate_keys()
    identity = generate_identity("fairveil-key-holder")
    header = schema.model_dump(mode="json")
    parts = [
        public.key,
        evaluation.relinearization,
        evaluation.rotation,
        identity.certificate,
        encoder_weights,
    ]
    directory.mkdir(parents=True, exist_ok=True)
    secret_parts = [secret.key, identity.private_key]
    write_container(directory / SECRET_KEY_FILE, "secret-key", header, parts + secret_parts)
    write_container(directory / PUBLIC_KEY_FILE, "public-key", header, parts)


def compute_key_fingerprint(path: Path) -> str:
    """Return a digest of the key file at `path`, for the parties to compare by another route."""
    return sha256(path.read_bytes()).hexdigest()[:32]


def read_public_bundle(path: Path) -> PublicKeyBundle:
    return _read_bundle(path, "public-key")[0]


def read_secret_bundle(path: Path) -> SecretKeyBundle:
    public_bundle, (secret, private_key) = _read_bundle(path, "secret-key")
    if os.name == "posix" and path.stat().st_mode & 0o077:
        raise UserError(f"other users can open the secret key {path}. Run: chmod 600 {path}")
    return SecretKeyBundle(
        public_bundle,
        SecretKey(secret, str(path)),
        TlsIdentity(public_bundle.certificate, private_key),
    )


def _read_bundle(path: Path, kind: Kind) -> tuple[PublicKeyBundle, list[bytes]]:
    """Return the public bundle of the key file at `path`, and its secret parts, if any."""
    container = read_container(path, kind, verify=False)
    try:
        public, relinearization, rotation, certificate, weights, *secret_parts = map(
            Part.read, container.parts
        )
        schema = PublicSchema.model_validate(container.header)
    except ValueError:
        raise create_corruption_error(path) from None
    evaluation = EvaluationKeys(relinearization, rotation, str(path))
    digest = sha256(to_json(container.header)).hexdigest()
    public_key = PublicKey(public, str(path))
    bundle = PublicKeyBundle(path, schema, digest, public_key, evaluation, certificate, weights)
    return bundle, secret_parts
