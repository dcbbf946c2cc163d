"""The batched primitives under the evaluator: Numba on a CPU, and Triton on a GPU."""
