"""The first layer on unscaled features, of which a row has one or two for each column of its table.

The scaling is affine, so it moves from the rows into the weights, and its transpose into the sums.
"""

import numpy as np

from fairveil.models.laftr.cpu_kernels import multiply_coordinates


class ScalingFold:
    """A converter between the two forms of the first layer, each a `LAYER` record.

    `dense` reads scaled features, and `sparse` reads unscaled ones.
    """

    def __init__(
        self, transform: np.ndarray, workspace: np.ndarray, dense: np.void, sparse: np.void
    ) -> None:
        self._rows, self._columns = np.array(transform.nonzero(), np.int32)
        self._values = transform[self._rows, self._columns]
        height, stride = len(transform), dense["outputs"]["stride"]
        self._dense_weights, self._dense_sums, self._sparse_weights, self._sparse_sums = (
            workspace[layer[name] :][: height * stride].reshape(height, stride)
            for layer in (dense, sparse)
            for name in ("weights", "sums")
        )

    def fold_weights(self) -> None:
        multiply_coordinates(
            self._sparse_weights, self._rows, self._columns, self._values, self._dense_weights
        )

    def unfold_sums(self) -> None:
        """Overwrite the dense layer's sums with the converted sparse ones, and zero those."""
        multiply_coordinates(
            self._dense_sums, self._columns, self._rows, self._values, self._sparse_sums
        )
        self._sparse_sums.fill(0)


def list_entries(features: np.ndarray, stride: int) -> np.ndarray:
    """Return the nonzeros of [1, `features`] as the entries that `gather_rows` reads.

    `stride` is the row stride of the matrix that the entries' offsets index.
    """
    rows, columns = np.divmod(np.flatnonzero(features != 0), features.shape[1])
    counts = np.bincount(rows, minlength=len(features))
    slots = 1 + np.arange(len(rows)) - (counts.cumsum() - counts)[rows]
    entries = np.zeros(
        (len(features), 1 + counts.max(initial=0)), [("value", "f4"), ("offset", "i4")]
    )
    # Padding has the value 0, at distinct offsets so that its additions do not wait for each other.
    entries["offset"], entries["value"][:, 0] = stride * np.arange(entries.shape[1]), 1
    entries["offset"][rows, slots] = stride * (1 + columns)
    entries["value"][rows, slots] = features[rows, columns]
    return entries.view(np.float32)
