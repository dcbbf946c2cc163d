"""Bytes from another party are rejected by name before a kernel reads them."""

import struct

import msgpack
import numpy as np
import pyarrow
import pytest
import tenseal.sealapi as seal
from hypothesis import given, settings
from hypothesis import strategies as st

from fairveil.models.ckks.errors import MalformedDataError
from fairveil.models.ckks.key_holder import KeyHolder
from fairveil.models.ckks.layout import Layout
from fairveil.models.ckks.messages import Block, Reply
from fairveil.models.ckks.parameters import DEGREE, PRIMES, SLOT_COUNT
from fairveil.models.ckks.public_keys import EvaluationKeys, PublicKey
from fairveil.models.ckks.secret_key import generate_keys
from fairveil.models.ckks.serialization import (
    load_object,
    parse_ciphertext,
    save_object,
    serialize_ciphertext,
)
from fairveil.models.ckks.shards import BlockSource
from fairveil.models.ckks.worker import Worker
from tests.support.ckks import get_evaluator, make_random_rows, make_random_weights, record_requests


@pytest.fixture(scope="module")
def ciphertext(keys):
    return keys[1].create_encryptor()(np.arange(SLOT_COUNT) * 2.0**30)


@pytest.fixture(scope="module")
def pool_and_requests(keys):
    return record_requests(keys, make_random_rows(20, 2))


def decompress(ciphertext):
    return serialize_ciphertext(parse_ciphertext(ciphertext, 4, "ciphertext"))


def replace_body(ciphertext, body):
    return ciphertext[:8] + struct.pack("<Q", 16 + len(body)) + body


def create_other_key_generator(bits):
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(DEGREE)
    parameters.set_coeff_modulus(seal.CoeffModulus.Create(DEGREE, bits))
    context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
    return context, seal.KeyGenerator(context)


def encrypt_under_other_primes(_):
    context, generator = create_other_key_generator([45, 45, 45, 31, 49])
    plaintext, ciphertext = seal.Plaintext(), seal.Ciphertext()
    seal.CKKSEncoder(context).encode([1.0], 1.0, plaintext)
    seal.Encryptor(context, generator.secret_key()).encrypt_symmetric(plaintext, ciphertext)
    return save_object(ciphertext)


def test_round_trip_through_arrays_is_exact(ciphertext):
    assert save_object(load_object(decompress(ciphertext), seal.Ciphertext, "copy")) == ciphertext


@pytest.mark.parametrize(
    ("corrupt", "reason"),
    [
        (lambda data: b"", "truncated"),
        (lambda data: data[:-1], "truncated"),
        (lambda data: data + b"\0", "padded"),
        (lambda data: replace_body(data, data[16:-999]), "corrupt"),
        (lambda data: replace_body(data, pyarrow.compress(bytes(2**26), "zstd", True)), "corrupt"),
        (lambda data: b"\0" + data[1:], "format of SEAL"),
        (lambda data: data[:5] + b"\1" + data[6:], "compression mode"),
        (encrypt_under_other_primes, "parameters"),
        (lambda data: serialize_ciphertext(np.ones((2, 3, DEGREE))), "parameters"),
        (lambda data: serialize_ciphertext(np.ones((3, 4, DEGREE))), "parameters"),
        (lambda data: decompress(data)[:-8] + struct.pack("<Q", PRIMES[3]), "out of range"),
        (lambda data: decompress(data)[:-8] + b"\xff" * 8, "out of range"),
    ],
)
def test_malformed_ciphertext_is_rejected_by_name(ciphertext, corrupt, reason):
    with pytest.raises(MalformedDataError, match=f"^north.rows is invalid: .*{reason}"):
        parse_ciphertext(corrupt(ciphertext), 4, "north.rows")


@settings(max_examples=200)
@given(st.booleans(), st.integers(0, 150) | st.integers(0, 400_000), st.integers(1, 255))
def test_any_changed_byte_is_rejected_or_leaves_residues_in_range(
    ciphertext, is_compressed, index, mask
):
    data = bytearray(ciphertext if is_compressed else decompress(ciphertext))
    data[index] ^= mask
    try:
        residues = parse_ciphertext(bytes(data), 4, "ciphertext")
    except MalformedDataError:
        return
    assert residues.shape == (2, 4, DEGREE)
    assert (2 * np.abs(residues) < np.array(PRIMES[:4])[:, None]).all()


def test_malformed_keys_are_rejected_by_name(keys):
    _, public_key, evaluation_keys = keys
    relinearization, rotation = evaluation_keys.relinearization, evaluation_keys.rotation
    other = save_object(create_other_key_generator([45, 45, 45, 31, 49])[1].create_relin_keys())
    attempts = [
        PublicKey(public_key.key[:-9], "public.key").create_encryptor,
        EvaluationKeys(relinearization[:-9], rotation, "public.key").load_relinearization_key,
        EvaluationKeys(other, rotation, "public.key").load_relinearization_key,
        lambda: EvaluationKeys(b"", rotation[:999], "public.key").load_rotation_keys([1]),
        lambda: EvaluationKeys(b"", relinearization, "public.key").load_rotation_keys([1]),
    ]
    for attempt in attempts:
        with pytest.raises(MalformedDataError, match=r"^public\.key is invalid"):
            attempt()
    with pytest.raises(MalformedDataError, match="no key for rotation by 2"):
        generate_keys([1])[2].load_rotation_keys([2])


def test_block_of_another_shape_is_rejected_by_name(keys, ciphertext):
    block = Block(features=[ciphertext] * 2, indicators=[ciphertext]).to_bytes()
    for data, reason in [(block, r"\(2, 1\) features and groups"), (block[:-1], "truncated")]:
        source = BlockSource(0, "north.rows", lambda data=data: data)
        with pytest.raises(MalformedDataError, match=f"^north.rows is invalid: .*{reason}"):
            Worker(get_evaluator(keys[2]), Layout(3, 1, (1,)), [source])


@pytest.mark.parametrize(
    ("request_index", "changes"),
    [
        (0, {"weights": []}),
        (0, {"weights": [b"x"]}),
        (0, {"packing_factor": 4}),
        (0, {"packing_factor": 1}),
        (0, {"packing_factor": 3}),
        (0, {"first_feature": 1}),
        (0, {"task": "rows"}),
        (1, {"batch": 0}),
        (1, {"groups": [2]}),
        (1, {"groups": [-1]}),
        (1, {"first_feature": 3}),
    ],
)
def test_request_that_does_not_fit_the_layout_is_rejected(
    pool_and_requests, request_index, changes
):
    pool, requests = pool_and_requests
    request = msgpack.packb(msgpack.unpackb(requests[request_index]) | changes)
    with pytest.raises(MalformedDataError, match=r"^the key holder's request is invalid"):
        pool.execute_request(request)


def test_reply_at_another_level_is_rejected_before_decryption(keys, ciphertext):
    class Pool:
        def execute_request(self, _):
            return Reply(ciphertexts=[ciphertext]).to_bytes()

    key_holder = KeyHolder(keys[0], Layout(3, 2, (64,)), 0.5, Pool())
    with pytest.raises(MalformedDataError, match=r"^the workers' reply is invalid: .* level 2"):
        key_holder.aggregate_batch(make_random_weights(3), 0)
