"""CKKS evaluation on arrays of ciphertexts, written once over the primitives of a `Backend`.

An array of ciphertexts is [..., polynomial, prime, coefficient], in NTT form. Every result equals
that of SEAL's evaluator bit for bit. Evaluation is public arithmetic on public data: it uses no
secret and no randomness.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial

from fairveil.models.ckks import ring
from fairveil.models.ckks.backends.base import MAX_TERM_COUNT, Array, Backend
from fairveil.models.ckks.parameters import DEGREE, SPECIAL_PRIME_INDEX
from fairveil.models.ckks.public_keys import EvaluationKeys

NEGATION = DEGREE  # the exponent of the monomial that equals -1


def mod_switch_to(ciphertexts: Array, level: int) -> Array:
    """Drop primes without dividing. The result is a view."""
    return ciphertexts[..., :level, :]


class Evaluator:
    """Methods leave their operands unchanged. An `out` argument must reshape without a copy."""

    def __init__(self, backend: Backend, keys: EvaluationKeys, steps: Iterable[int]) -> None:
        """Load the keys for relinearization and for the rotations by `steps`."""
        self.backend = backend
        self._relinearization_key = backend.upload(keys.load_relinearization_key())
        self._rotations = {
            step: (backend.upload(ring.compute_rotation_indices(step)), backend.upload(key))
            for step, key in keys.load_rotation_keys(set(steps) - {0}).items()
        }
        self._get_monomial = cache(lambda exponent: backend.upload(ring.compute_monomial(exponent)))

    def add(
        self, left: Array, right: Array, exponents: tuple[int, int] = (0, 0), out: Array = None
    ) -> Array:
        """X^exponents[0]·left + X^exponents[1]·right. Monomials cost no noise and no level."""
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
        """[g, i, j] = Σ left[g, i, k]·right[g, j, k] over k, without relinearization.

        If `total` is given, the product is added to it in place.
        """
        group_count, row_count, term_count, _, level, _ = left.shape
        shape = group_count, row_count, right.shape[1], 3, level, DEGREE
        out = self.backend.allocate(shape) if total is None else total
        expected = group_count, term_count, 2, level, DEGREE
        if out.shape != shape or any(m[:, 0].shape != expected for m in (left, right)):
            raise ValueError(f"cannot multiply matrices of shapes {left.shape} and {right.shape}")
        for start in range(0, term_count, MAX_TERM_COUNT):
            terms = slice(start, start + MAX_TERM_COUNT)
            accumulate = start > 0 or total is not None
            self.backend.multiply_matrices(
                left[:, :, terms], right[:, :, terms], out, accumulate=accumulate
            )
        return out

    def relinearize(self, products: Array) -> Array:
        """Reduce ciphertexts of three polynomials to two."""

        def relinearize(products: Array, out: Array) -> None:
            self._switch_key(products, self._relinearization_key, out)

        return self._run(relinearize, products, self._allocate_like(products[..., :2, :, :]))

    def rescale(self, ciphertexts: Array) -> Array:
        """Divide by the last prime, with rounding, and drop it."""
        last_prime = ciphertexts.shape[-2] - 1

        def rescale(ciphertexts: Array, out: Array) -> None:
            self._divide_and_round(ciphertexts, last_prime, ciphertexts[:, :0], out)

        out = self._allocate_like(mod_switch_to(ciphertexts, last_prime))
        return self._run(rescale, ciphertexts, out)

    def rotate(self, ciphertexts: Array, step: int) -> Array:
        """Move every slot `step` positions toward slot 0."""
        return self.rotate_each([ciphertexts], [step])[0]

    def rotate_each(self, arrays: Sequence[Array], steps: Sequence[int]) -> Array:
        """Rotate each of the equally shaped `arrays` by its own step, and stack the results."""
        out = self.backend.allocate((len(steps), *arrays[0].shape))
        self.backend.run_tasks(
            [
                task
                for ciphertexts, step, rotated in zip(arrays, steps, out, strict=True)
                for task in self._split_tasks(partial(self._rotate, step), ciphertexts, rotated)
            ]
        )
        return out

    def rotate_and_sum(self, ciphertexts: Array, length: int) -> Array:
        """In each slot, the sum of the `length` slots that start there. `length` is 2^k."""
        for power in range(length.bit_length() - 1):
            ciphertexts = self.add(ciphertexts, self.rotate(ciphertexts, 2**power))
        return ciphertexts

    def _rotate(self, step: int, ciphertexts: Array, out: Array) -> None:
        if step == 0:
            out[...] = ciphertexts
            return
        indices, key = self._rotations[step]
        self._switch_key(self.backend.permute(ciphertexts, indices), key, out)

    def _switch_key(self, ciphertexts: Array, key: Array, out: Array) -> None:
        """Replace the last polynomial by its product with `key`, added to the other polynomials.

        Each residue of that polynomial is a digit. The key is scaled by the special prime, so
        dividing by it shrinks the noise.
        """
        digits = self.backend.inverse_ntt(ciphertexts[:, -1:], 0, centered=False)
        products = self.backend.multiply_key(digits[:, 0], ciphertexts[:, -1], key)
        self._divide_and_round(products, SPECIAL_PRIME_INDEX, ciphertexts[:, :-1], out)

    def _divide_and_round(self, values: Array, prime: int, addend: Array, out: Array) -> None:
        """Subtracting the centered remainder makes the division by the last prime exact."""
        remainders = self.backend.inverse_ntt(values[:, :, -1:], prime, centered=True)
        self.backend.divide_exactly(values[:, :, :-1], remainders, prime, addend, out)

    def _allocate_like(self, ciphertexts: Array) -> Array:
        return self.backend.allocate(ciphertexts.shape)

    def _run(self, operation: Callable[..., None], *arrays: Array) -> Array:
        """Apply `operation` to the operands and the output, which is last and is returned."""
        self.backend.run_tasks(list(self._split_tasks(operation, *arrays)))
        return arrays[-1]

    def _split_tasks(
        self, operation: Callable[..., None], *arrays: Array
    ) -> Iterator[Callable[[], None]]:
        batches = [array.reshape(-1, *array.shape[-3:]) for array in arrays]
        size = self.backend.task_size
        for start in range(0, len(batches[0]), size):
            yield partial(operation, *(batch[start : start + size] for batch in batches))
