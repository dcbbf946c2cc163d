"""CKKS evaluation on arrays of ciphertexts, written once over the primitives of a `Backend`.

An array of ciphertexts is [..., polynomial, prime, coefficient], in NTT form. Every operation that
SEAL's evaluator has gives its result bit for bit. Evaluation is public arithmetic on public data:
it uses no secret and no randomness.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from math import ceil

import numpy as np

from fairveil.models.ckks import ring
from fairveil.models.ckks.backends.base import (
    MAX_SHIFT,
    MAX_TERM_COUNT,
    TILE_COUNT,
    TILE_LENGTH,
    Array,
    Backend,
)
from fairveil.models.ckks.parameters import DEGREE, SPECIAL_PRIME_INDEX
from fairveil.models.ckks.public_keys import KeySource

NEGATION = DEGREE  # the exponent of the monomial that equals -1


def mod_switch_to(ciphertexts: Array, level: int) -> Array:
    """Drop primes without dividing. The result is a view."""
    return ciphertexts[..., :level, :]


def split_tiles(ciphertexts: Array) -> Array:
    """Return a view that has the coefficients as [tile, coefficient]."""
    return ciphertexts.reshape(*ciphertexts.shape[:-1], TILE_COUNT, TILE_LENGTH)


class Evaluator:
    """The operations on ciphertexts.

    Methods leave their operands unchanged. An `out` argument must reshape without a copy.
    """

    def __init__(self, backend: Backend, keys: KeySource, steps: Iterable[int]) -> None:
        """Load the keys for relinearization and for the rotations by `steps`."""
        self.backend = backend
        self._relinearization_key = backend.upload_key(keys.load_relinearization_key())
        self._rotations = {
            step: (backend.upload(ring.compute_rotation_indices(step)), backend.upload_key(key))
            for step, key in keys.load_rotation_keys(set(steps) - {0}).items()
        }
        orbit = ring.compute_orbit_indices()
        self._orbit_indices = backend.upload(np.append(orbit, orbit[:MAX_SHIFT]))
        self._ntt_indices = backend.upload(np.argsort(orbit).astype(np.int32))
        self._get_monomial = cache(lambda exponent: backend.upload(ring.compute_monomial(exponent)))

    def add(
        self, left: Array, right: Array, exponents: tuple[int, int] = (0, 0), out: Array = None
    ) -> Array:
        """Return X^exponents[0]·left + X^exponents[1]·right. Monomials cost no noise or level."""
        if left.shape != right.shape:
            raise ValueError(f"cannot add ciphertexts of shapes {left.shape} and {right.shape}")
        left_factor, right_factor = map(self._get_monomial, exponents)

        def combine(left: Array, right: Array, out: Array) -> None:
            self.backend.combine(left, left_factor, right, right_factor, out)

        return self._run(combine, left, right, self._allocate_like(left) if out is None else out)

    def sum(self, terms: Array) -> Array:
        """Add along the first axis."""
        while len(terms) > 1:
            half = len(terms) // 2
            sums = self.add(terms[:half], terms[half : 2 * half])
            if len(terms) % 2:
                self.add(sums[0], terms[-1], out=sums[0])
            terms = sums
        return terms[0]

    def multiply_matrices(self, left: Array, right: Array, total: Array = None) -> Array:
        """Return [g, i, j] = Σ left[g, i, k]·right[g, j, k] over k, without relinearization.

        If `total` is given, the product is added to it in place.
        """
        return self.multiply_tiled(split_tiles(left), split_tiles(right), total)

    def multiply_tiled(self, left: Array, right: Array, total: Array = None) -> Array:
        """Compute `multiply_matrices` for operands whose coefficients are split into tiles."""
        group_count, row_count, term_count, _, level, *_ = left.shape
        shape = group_count, row_count, right.shape[1], 3, level, DEGREE
        out = self.backend.allocate(shape) if total is None else total
        expected = group_count, term_count, 2, level, TILE_COUNT, TILE_LENGTH
        if out.shape != shape or any(m[:, 0].shape != expected for m in (left, right)):
            raise ValueError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
        for start in range(0, term_count, MAX_TERM_COUNT):
            terms = slice(start, start + MAX_TERM_COUNT)
            accumulate = start > 0 or total is not None
            self.backend.multiply_matrices(
                left[:, :, terms], right[:, :, terms], split_tiles(out), accumulate=accumulate
            )
        return out

    def convert_to_orbits(self, ciphertexts: Array, out: Array = None) -> Array:
        """Return `ciphertexts` in orbit order, followed by their first `MAX_SHIFT` coefficients."""

        def convert(ciphertexts: Array, out: Array) -> None:
            out[...] = self.backend.permute(ciphertexts, self._orbit_indices)

        shape = *ciphertexts.shape[:-1], DEGREE + MAX_SHIFT
        return self._run(convert, ciphertexts, self.backend.allocate(shape) if out is None else out)

    def multiply_by_rotations(self, rows: Array, weights: Array, steps: range) -> Array:
        """Return [step, i] = Σ rows[i, k]·(weights[k] rotated by step), relinearized and rescaled.

        A rotation σ only permutes the coefficients, after which a ciphertext decrypts under σ(s).
        So the sum is taken first, under 1, s, σ(s) and s·σ(s). Its keys are then switched three
        times, where rotating the weights would take one switch for each k.

        Args:
            rows: A result of `convert_to_orbits`, cut to `DEGREE` and split into tiles.
            weights: A result of `convert_to_orbits`.
            steps: Evenly spaced steps from 0 to under 16.
        """
        row_count, term_count, _, level, *_ = rows.shape
        is_valid = rows.shape[2:] == (2, level, TILE_COUNT, TILE_LENGTH)
        is_valid &= weights.shape == (term_count, 2, level, DEGREE + MAX_SHIFT)
        if not is_valid or steps.start or ring.ORBIT_SHIFT * steps[-1] > MAX_SHIFT:
            raise ValueError(f"cannot multiply shapes {rows.shape} and {weights.shape} at {steps}")
        products = self.backend.allocate((len(steps), row_count, 4, level, DEGREE))
        self.backend.multiply_shifted(rows, weights, ring.ORBIT_SHIFT * steps.step, products)
        out = self.backend.allocate((len(steps), row_count, 2, level - 1, DEGREE))
        return self._run_each(self._reduce_rotated_products, steps, products, out)

    def relinearize(self, products: Array) -> Array:
        """Reduce ciphertexts of three polynomials to two."""

        def relinearize(products: Array, out: Array) -> None:
            self._switch_key(products, self._relinearization_key, out)

        return self._run(relinearize, products, self._allocate_like(products[..., :2, :, :]))

    def rescale(self, ciphertexts: Array) -> Array:
        """Divide by the last prime, with rounding, and drop it."""
        out = self._allocate_like(mod_switch_to(ciphertexts, ciphertexts.shape[-2] - 1))
        return self._run(self._rescale, ciphertexts, out)

    def rotate(self, ciphertexts: Array, step: int) -> Array:
        """Move every slot `step` positions toward slot 0."""
        return self.rotate_each([ciphertexts], [step])[0]

    def rotate_each(
        self, arrays: Sequence[Array], steps: Sequence[int], out: Array = None
    ) -> Array:
        """Rotate each of the equally shaped `arrays` by its own step, and stack the results."""
        out = self.backend.allocate((len(steps), *arrays[0].shape)) if out is None else out
        return self._run_each(self._rotate, steps, arrays, out)

    def rotate_and_sum(self, ciphertexts: Array, length: int) -> Array:
        """Give each slot the sum of the `length` slots that start there, for a `length` of 2^k."""
        for power in range(length.bit_length() - 1):
            ciphertexts = self.add(ciphertexts, self.rotate(ciphertexts, 2**power))
        return ciphertexts

    def run_on_slices(self, operation: Callable[[slice], None], count: int, item_size: int) -> None:
        """Call `operation` in parallel on slices of `count` items of `item_size` ciphertexts.

        A chain of operations then stays in one core's cache, and the threads synchronize only once.
        """
        backend = self.backend
        size = max(1, min(backend.task_size // item_size, ceil(count / backend.thread_count)))
        slices = (slice(start, min(count, start + size)) for start in range(0, count, size))
        backend.run_tasks([partial(operation, items) for items in slices])

    def _rescale(self, ciphertexts: Array, out: Array) -> None:
        self._divide_and_round(ciphertexts, ciphertexts.shape[-2] - 1, ciphertexts[:, :0], out)

    def _rotate(self, step: int, ciphertexts: Array, out: Array) -> None:
        if step == 0:
            out[...] = ciphertexts
            return
        indices, key = self._rotations[step]
        self._switch_key(self.backend.permute(ciphertexts, indices), key, out)

    def _reduce_rotated_products(self, step: int, products: Array, out: Array) -> None:
        """Reduce polynomials under 1, s, σ(s) and s·σ(s) to two under 1 and s, and rescale them."""
        backend, level = self.backend, products.shape[-2]
        products = backend.permute(products, self._ntt_indices)
        # Under 1, s and s², and still multiplied by the special prime.
        switched = backend.allocate((len(products), 3, level + 1, DEGREE))
        if step:
            key = self._rotations[step][1]
            self._multiply_key(products[:, 2:3], key, switched[:, :2], 0)
            self._multiply_key(products[:, 3:], key, switched[:, 1:], 1)
            squared = switched[:, 2:]
            self._divide_and_round(squared, SPECIAL_PRIME_INDEX, squared[:, :0], products[:, 3:])
        else:
            one, linear = self._get_monomial(0), products[:, 1:2]
            backend.combine(linear, one, products[:, 2:3], one, linear)
        key = self._relinearization_key
        self._multiply_key(products[:, 3:], key, switched[:, :2], 2 if step else 0)
        sums = products[:, :2]
        self._divide_and_round(switched[:, :2], SPECIAL_PRIME_INDEX, sums, sums)
        self._rescale(sums, out)

    def _switch_key(self, ciphertexts: Array, key: Array, out: Array) -> None:
        """Replace the last polynomial by its product with `key`, added to the other polynomials.

        The key is scaled by the special prime, so dividing by that prime shrinks the noise.
        """
        count, _, level, _ = ciphertexts.shape
        products = self.backend.allocate((count, 2, level + 1, DEGREE))
        self._multiply_key(ciphertexts[:, -1:], key, products, 0)
        self._divide_and_round(products, SPECIAL_PRIME_INDEX, ciphertexts[:, :-1], out)

    def _multiply_key(self, polynomials: Array, key: Array, out: Array, addend_count: int) -> None:
        """Multiply `polynomials` [batch, 1] by `key`, taking each of their residues as a digit."""
        digits = self.backend.inverse_ntt(polynomials, 0, centered=False)
        self.backend.multiply_key(digits[:, 0], polynomials[:, 0], key, out, addend_count)

    def _divide_and_round(self, values: Array, prime: int, addend: Array, out: Array) -> None:
        """Divide by the last prime, which is exact once the centered remainder is subtracted."""
        remainders = self.backend.inverse_ntt(values[:, :, -1:], prime, centered=True)
        self.backend.divide_exactly(values[:, :, :-1], remainders, prime, addend, out)

    def _allocate_like(self, ciphertexts: Array) -> Array:
        return self.backend.allocate(ciphertexts.shape)

    def _run(self, operation: Callable[..., None], *arrays: Array) -> Array:
        """Apply `operation` to the operands and the output, which is last and is returned."""
        self.backend.run_tasks(list(self._split_tasks(operation, 1, *arrays)))
        return arrays[-1]

    def _run_each(
        self, operation: Callable[..., None], steps: Sequence[int], arrays: Array, out: Array
    ) -> Array:
        """Apply `operation` to each step, with its entry of `arrays` and of `out`."""
        self.backend.run_tasks(
            [
                task
                for step, *operands in zip(steps, arrays, out, strict=True)
                for task in self._split_tasks(partial(operation, step), len(steps), *operands)
            ]
        )
        return out

    def _split_tasks(
        self, operation: Callable[..., None], operation_count: int, *arrays: Array
    ) -> Iterator[Callable[[], None]]:
        """Split `arrays` so that `operation_count` such operations give every thread a task."""
        batches = [array.reshape(-1, *array.shape[-3:]) for array in arrays]
        count = len(batches[0])
        size = min(
            self.backend.task_size, ceil(operation_count * count / self.backend.thread_count)
        )
        for start in range(0, count, max(1, size)):
            yield partial(operation, *(batch[start : start + size] for batch in batches))
