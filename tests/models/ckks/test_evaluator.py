"""Every operation of the evaluator against SEAL's, bit for bit, on each backend.

Without a GPU, the Triton kernels run in Triton's interpreter.
"""

import os
import subprocess
import sys
from functools import cache, reduce

import numpy as np
import pyarrow
import pytest
import tenseal.sealapi as seal
from hypothesis import given, settings
from hypothesis import strategies as st

from fairveil.models.ckks import ring
from fairveil.models.ckks.backends.base import MAX_SHIFT, MAX_TERM_COUNT, TILE_COUNT
from fairveil.models.ckks.backends.cpu import CpuBackend
from fairveil.models.ckks.context import encode_slots, get_context, get_parameters_id
from fairveil.models.ckks.evaluator import NEGATION, Evaluator, mod_switch_to, split_tiles
from fairveil.models.ckks.parameters import (
    DEGREE,
    PRIMES,
    ROTATION_STEPS,
    SLOT_COUNT,
    get_galois_element,
)
from fairveil.models.ckks.serialization import (
    load_object,
    parse_ciphertexts,
    save_object,
    serialize_ciphertext,
)
from fairveil.models.ckks.worker import verify_evaluator
from tests.support.markers import HAS_GPU

SEAL = seal.Evaluator(get_context())
LEVELS, SEEDS = st.integers(2, 4), st.integers(0, 2**32)
# The extremes of the centered range maximize the kernels' products and sums. Rescaling and key
# switching round coefficients, so those get extremes too: -1 is the largest digit.
PATTERNS = ["uniform", "maximum", "minimum", "extremes", "extreme coefficients", "largest digits"]
CIPHERTEXTS = st.tuples(st.sampled_from(PATTERNS), SEEDS)
FEW_EXAMPLES = settings(max_examples=30 if HAS_GPU else 6)
# Without a GPU, the kernels run in Triton's interpreter.
TRITON = pytest.param("triton", marks=[] if HAS_GPU else [pytest.mark.slow])


@pytest.fixture(scope="module", params=["numba", TRITON])
def evaluator(request, keys):
    if request.param == "numba":
        return Evaluator(CpuBackend(thread_count=2, row_memory_bytes=0), keys[2], ROTATION_STEPS)
    pytest.importorskip("triton")
    from fairveil.models.ckks.backends.cuda import CudaBackend

    return Evaluator(CudaBackend("cuda" if HAS_GPU else "cpu"), keys[2], ROTATION_STEPS)


@pytest.fixture(autouse=True)
def use_large_tiles_in_interpreter(monkeypatch):
    """The interpreter's time grows with the number of programs."""
    if not HAS_GPU and (cuda := sys.modules.get("fairveil.models.ckks.backends.cuda")):
        monkeypatch.setitem(cuda.TILE_OPTIONS, "tile_count", TILE_COUNT // 2)


@cache
def load_seal_keys(evaluation_keys):
    return (
        load_object(evaluation_keys.relinearization, seal.RelinKeys, "relinearization"),
        load_object(evaluation_keys.rotation, seal.GaloisKeys, "rotation"),
    )


def make_residues(specification, shape):
    """`shape` ends in (polynomial, prime)."""
    pattern, seed = specification
    rng, full_shape = np.random.default_rng(seed), (*shape, DEGREE)
    half = np.array(PRIMES[: shape[-1]])[:, None] // 2
    extremes = rng.choice([-1, 1], full_shape) * (half - rng.integers(2, size=full_shape))
    values = {
        "uniform": lambda: rng.integers(-half, half + 1, full_shape),
        "maximum": lambda: np.broadcast_to(half, full_shape),
        "minimum": lambda: np.broadcast_to(-half, full_shape),
        "extremes": lambda: extremes,
        "extreme coefficients": lambda: transform_with_seal(extremes),
        "largest digits": lambda: transform_with_seal(np.where(np.arange(DEGREE), -1, extremes)),
    }
    return np.ascontiguousarray(values[pattern](), float)


def transform_with_seal(coefficients):
    results = []
    for residues in coefficients.reshape(-1, *coefficients.shape[-3:]):
        data = bytearray(serialize_ciphertext(residues))
        data[16 + 32] = False  # the NTT flag, after the header and the parameters' id
        ciphertext = load_object(bytes(data), seal.Ciphertext, "coefficients")
        SEAL.transform_to_ntt_inplace(ciphertext)
        results.append(read_seal_residues(ciphertext))
    return ring.center_residues(np.array(results, float).reshape(coefficients.shape))


def read_seal_residues(ciphertext):
    """Independent of the parser under test: the residues are the end of the body."""
    body = pyarrow.input_stream(pyarrow.py_buffer(save_object(ciphertext)[16:]), "zstd").read()
    shape = ciphertext.size(), ciphertext.coeff_modulus_size(), DEGREE
    return np.frombuffer(body[-8 * np.prod(shape) :], "<i8").reshape(shape)


def to_seal(residues):
    return load_object(serialize_ciphertext(residues), seal.Ciphertext, "residues")


def call_seal(operation, *operands):
    result = seal.Ciphertext()
    getattr(SEAL, operation)(*operands, result)
    return result


def add_with_seal(terms):
    return reduce(lambda total, term: call_seal("add", total, term), terms)


def assert_equal_to_seal(evaluator, actual, expected):
    actual = evaluator.backend.download(actual)
    moduli = np.array(PRIMES[: actual.shape[-2]])[:, None]
    assert (np.abs(actual) <= moduli // 2 + 1).all()
    assert (actual == np.rint(actual)).all()
    residues = actual.astype(np.int64).reshape(-1, *actual.shape[-3:]) % moduli
    np.testing.assert_array_equal(residues, list(map(read_seal_residues, expected)))


def test_primes_are_seals_and_give_128_bit_security():
    bit_lengths = [prime.bit_length() for prime in PRIMES]
    created = seal.CoeffModulus.Create(DEGREE, bit_lengths)
    assert tuple(prime.value() for prime in created) == PRIMES
    assert sum(bit_lengths) <= seal.CoeffModulus.MaxBitCount(DEGREE, seal.SEC_LEVEL_TYPE.TC128)


@FEW_EXAMPLES
@given(CIPHERTEXTS, SEEDS, LEVELS, st.integers(2, 3))
def test_add_and_subtract(evaluator, specification, seed, level, size):
    left = make_residues(specification, (size, level))
    right = make_residues(("extremes", seed), (size, level))
    for operation, exponents in [("add", (0, 0)), ("sub", (0, NEGATION))]:
        actual = evaluator.add(*map(evaluator.backend.upload, (left, right)), exponents)
        assert_equal_to_seal(
            evaluator, actual, [call_seal(operation, *map(to_seal, (left, right)))]
        )


@FEW_EXAMPLES
@given(CIPHERTEXTS, LEVELS, st.tuples(*[st.integers(-DEGREE, 2 * DEGREE)] * 2))
def test_add_with_monomials(evaluator, specification, level, exponents):
    terms = make_residues(specification, (2, 2, level))
    terms[1] = make_residues(("uniform", specification[1]), (2, level))
    elements = np.array([get_galois_element(slot) for slot in range(SLOT_COUNT)])
    monomials = (np.exp(1j * np.pi * (elements * e % (2 * DEGREE)) / DEGREE) for e in exponents)
    expected = add_with_seal(
        call_seal("multiply_plain", to_seal(term), encode_slots(monomial, level))
        for term, monomial in zip(terms, monomials, strict=True)
    )
    actual = evaluator.add(*evaluator.backend.upload(terms), exponents)
    assert_equal_to_seal(evaluator, actual, [expected])


@FEW_EXAMPLES
@given(CIPHERTEXTS, st.integers(1, 11))
def test_sum(evaluator, specification, term_count):
    terms = make_residues(specification, (term_count, 2, 2))
    actual = evaluator.sum(evaluator.backend.upload(terms))
    assert_equal_to_seal(evaluator, actual, [add_with_seal(map(to_seal, terms))])


def assert_matrix_product_equals_seals(evaluator, left, right):
    def compute_inner_product(row, column):
        pairs = zip(map(to_seal, row), map(to_seal, column), strict=True)
        return add_with_seal(call_seal("multiply", *pair) for pair in pairs)

    expected = [
        compute_inner_product(row, column)
        for rows, columns in zip(left, right, strict=True)
        for row in rows
        for column in columns
    ]
    operands = [evaluator.backend.upload(matrix) for matrix in (left, right)]
    total = evaluator.multiply_matrices(*operands)
    assert_equal_to_seal(evaluator, total, expected)
    doubled = [add_with_seal([entry, entry]) for entry in expected]
    assert_equal_to_seal(evaluator, evaluator.multiply_matrices(*operands, total), doubled)


@FEW_EXAMPLES
@given(CIPHERTEXTS, CIPHERTEXTS, LEVELS, st.tuples(*[st.integers(1, 3)] * 4))
def test_multiply_matrices(evaluator, left, right, level, shape):
    group_count, row_count, column_count, term_count = shape
    assert_matrix_product_equals_seals(
        evaluator,
        make_residues(left, (group_count, row_count, term_count, 2, level)),
        make_residues(right, (group_count, column_count, term_count, 2, level)),
    )


@pytest.mark.parametrize("term_count", [MAX_TERM_COUNT, 2 * MAX_TERM_COUNT + 1])
@pytest.mark.parametrize("pattern", ["maximum", "minimum", "uniform"])
def test_longest_sums(evaluator, pattern, term_count):
    """Equal terms round the same way each time, so both halves of the accumulator peak."""
    left, right = make_residues(("maximum", 0), (2, 4)), make_residues((pattern, 1), (2, 4))
    matrices = (np.tile(residues, (1, 1, term_count, 1, 1, 1)) for residues in (left, right))
    assert_matrix_product_equals_seals(evaluator, *matrices)


@pytest.mark.parametrize("pattern", PATTERNS)
@settings(max_examples=10 if HAS_GPU else 2)
@given(seed=SEEDS, level=LEVELS, step=st.sampled_from(ROTATION_STEPS))
def test_relinearize_rescale_and_rotate(evaluator, keys, pattern, seed, level, step):
    relinearization_keys, rotation_keys = load_seal_keys(keys[2])
    product = make_residues((pattern, seed), (3, level))
    uploaded = evaluator.backend.upload(product)
    expected = call_seal("relinearize", to_seal(product), relinearization_keys)
    assert_equal_to_seal(evaluator, evaluator.relinearize(uploaded), [expected])
    expected = call_seal("rescale_to_next", to_seal(product))
    assert_equal_to_seal(evaluator, evaluator.rescale(uploaded), [expected])
    expected = call_seal("rotate_vector", to_seal(product[:2]), step, rotation_keys)
    assert_equal_to_seal(evaluator, evaluator.rotate(uploaded[:2], step), [expected])


def test_batched_rotations_of_strided_views(evaluator, keys):
    rotation_keys, steps = load_seal_keys(keys[2])[1], [3, -15]
    residues = make_residues(("uniform", 0), (5, 2, 2, 4))
    views = mod_switch_to(evaluator.backend.upload(residues), 2).swapaxes(0, 1)
    expected = [
        call_seal(
            "rotate_vector",
            call_seal("mod_switch_to", to_seal(ciphertext), get_parameters_id(2)),
            step,
            rotation_keys,
        )
        for column, step in zip(residues.swapaxes(0, 1), steps, strict=True)
        for ciphertext in column
    ]
    assert_equal_to_seal(evaluator, evaluator.rotate_each(views, steps), expected)


def multiply_by_rotations(evaluator, rows, weights, steps):
    rows, weights = (
        evaluator.convert_to_orbits(evaluator.backend.upload(a)) for a in (rows, weights)
    )
    return evaluator.multiply_by_rotations(split_tiles(rows[..., :DEGREE]), weights, steps)


@pytest.mark.parametrize("steps", [range(0, 16, 5), range(2)])
def test_products_with_rotations_decrypt_to_the_sums_of_the_slots(evaluator, keys, steps):
    """SEAL has no such operation, so its decryption is the oracle."""
    rng, scale, encrypt = np.random.default_rng(0), 2.0**31, keys[0].create_encryptor()
    rows = rng.uniform(-1, 1, (2, 3, SLOT_COUNT))
    weights = rng.uniform(-1, 1, (3, SLOT_COUNT, 2)).view(complex)[..., 0]
    encrypted = [
        parse_ciphertexts(list(map(encrypt, scale * values.reshape(-1, SLOT_COUNT))), 4, "")
        for values in (rows, weights)
    ]
    products = multiply_by_rotations(
        evaluator, encrypted[0].reshape(2, 3, 2, 4, -1), encrypted[1], steps
    )
    for step, residues in zip(steps, evaluator.backend.download(products), strict=True):
        actual = (
            keys[0].decrypt(list(map(serialize_ciphertext, residues)), "") * PRIMES[3] / scale**2
        )
        expected = (rows * np.roll(weights, -step, axis=1)).sum(axis=1)
        np.testing.assert_allclose(actual, expected, atol=2e-5)


@pytest.mark.parametrize("pattern", ["maximum", "uniform"])
def test_unrotated_products_of_the_longest_sums_are_seals(evaluator, keys, pattern):
    row, weight = make_residues(("maximum", 0), (2, 4)), make_residues((pattern, 1), (2, 4))
    term_count = 2 * MAX_TERM_COUNT + 1
    total = add_with_seal([call_seal("multiply", to_seal(row), to_seal(weight))] * term_count)
    expected = call_seal(
        "rescale_to_next", call_seal("relinearize", total, load_seal_keys(keys[2])[0])
    )
    rows, weights = np.tile(row, (1, term_count, 1, 1, 1)), np.tile(weight, (term_count, 1, 1, 1))
    assert_equal_to_seal(
        evaluator, multiply_by_rotations(evaluator, rows, weights, range(1)), [expected]
    )


def test_rotate_and_sum(evaluator, keys):
    residues, rotation_keys = make_residues(("uniform", 0), (2, 2)), load_seal_keys(keys[2])[1]
    expected = to_seal(residues)
    for step in (1, 2):
        rotated = call_seal("rotate_vector", expected, step, rotation_keys)
        expected = add_with_seal([expected, rotated])
    actual = evaluator.rotate_and_sum(evaluator.backend.upload(residues), 4)
    assert_equal_to_seal(evaluator, actual, [expected])


def test_mismatched_shapes_are_rejected_before_a_kernel_runs(evaluator):
    matrix = evaluator.backend.allocate((1, 1, 2, 2, 3, DEGREE))
    with pytest.raises(ValueError, match="shapes"):
        evaluator.add(matrix, mod_switch_to(matrix, 2))
    with pytest.raises(ValueError, match="shapes"):
        evaluator.multiply_matrices(matrix, matrix[:, :, :1])
    weights = evaluator.backend.allocate((2, 2, 3, DEGREE + MAX_SHIFT))
    for operands in [
        (weights[:1], range(2)),
        (weights[..., :DEGREE], range(2)),
        (weights, range(18)),
    ]:
        with pytest.raises(ValueError, match="shapes"):
            evaluator.multiply_by_rotations(split_tiles(matrix[0]), *operands)


def test_start_up_check_detects_a_faulty_kernel(evaluator, keys, monkeypatch):
    reference = Evaluator(CpuBackend(1, 0), keys[2], [1])
    verify_evaluator(evaluator, reference)
    multiply = evaluator.backend.multiply_shifted
    monkeypatch.setattr(
        evaluator.backend,
        "multiply_shifted",
        lambda left, right, _, out: multiply(left, right, 0, out),
    )
    with pytest.raises(ArithmeticError):
        verify_evaluator(evaluator, reference)


def run_python(code, **environment):
    inherited = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", code]
    result = subprocess.run(command, env=inherited | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


COMPILE_FOR_SM_90 = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type
from fairveil.models.ckks.backends.cuda import CudaBackend

def compile_only(kernel, *arguments, grid, warmup, **options):
    values = dict(zip(kernel.arg_names, arguments)) | options
    constants = {p.name: values[p.name] for p in kernel.params if p.is_constexpr}
    types = {n: "constexpr" if n in constants else mangle_type(values[n]) for n in kernel.arg_names}
    options = {name: value for name, value in options.items() if name not in constants}
    source = ASTSource(kernel, types, constants)
    compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
    print(kernel.__name__, "sm_90" in compiled.asm["ptx"] and "fma.rn.f64" in compiled.asm["ptx"])

JITFunction.run = compile_only
backend = CudaBackend("cpu")
x, matrix = backend.allocate((2, 2, 2, 8192)), backend.allocate((2, 2, 2, 2, 2, 64, 128))
backend.inverse_ntt(x, 0, centered=False)
backend.multiply_key(x[0], x[0], x, x, 1)
backend.multiply_shifted(matrix[0], x, 2, x[None])
backend.divide_exactly(x, x, 4, x, x)
backend.multiply_matrices(matrix, matrix, matrix, accumulate=False)
backend.combine(x, x[0, 0], x, x[0, 0], x)
"""


def test_triton_kernels_compile_for_sm_90(tmp_path):
    pytest.importorskip("triton")
    lines = run_python(COMPILE_FOR_SM_90, TRITON_CACHE_DIR=str(tmp_path)).splitlines()
    assert [line.split()[1] for line in lines] == ["True"] * 7
