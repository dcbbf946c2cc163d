"""SEAL's context and encoder for the parameters."""

from functools import cache

import numpy as np
import tenseal.sealapi as seal

from fairveil.models.ckks.parameters import DEGREE, FRESH_LEVEL, PRIMES


@cache
def get_context() -> seal.SEALContext:
    """Return the context, which SEAL has checked for 128-bit security."""
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus([seal.Modulus(prime) for prime in PRIMES])
    context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
    if not context.parameters_set():
        raise ValueError(f"SEAL rejects the parameters: {context.parameters_error_message()}")
    return context


@cache
def get_parameters_id(level: int) -> list[int]:
    """Return SEAL's hash of the parameters that have the first `level` primes."""
    data = get_context().key_context_data()
    for _ in range(len(PRIMES) - level):
        data = data.next_context_data()
    return data.parms_id()


@cache
def get_encoder() -> seal.CKKSEncoder:
    return seal.CKKSEncoder(get_context())


def encode_slots(slots: np.ndarray, level: int = FRESH_LEVEL) -> seal.Plaintext:
    """Encode values that are already multiplied by their scale."""
    plaintext = seal.Plaintext()
    get_encoder().encode(slots.tolist(), get_parameters_id(level), 1.0, plaintext)
    return plaintext
