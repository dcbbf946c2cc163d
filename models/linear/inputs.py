"""Map a schema's features to rows of norm at most 1 that end in a constant."""

import numpy as np

from fairveil.models.preprocessing.schema import NumericColumn, Schema


def compute_norm_bound(schema: Schema) -> float:
    """Return the largest norm of a row's features with a 1 appended."""
    return float(np.sqrt(schema.max_squared_norm + 1))


def build_input_transform(schema: Schema) -> np.ndarray:
    """Return the matrix that maps features, with a 1 appended, to a row of norm at most 1.

    A number without knots is mapped to [−1, 1], and the row is divided by the norm bound.
    """
    is_number = np.array(
        [
            isinstance(c, NumericColumn) and not (c.knots or index)
            for c in schema.columns
            for index in range(len(c.feature_names))
        ]
    )
    matrix = np.diag(np.append(1.0 + is_number, 1))
    matrix[-1, :-1] = -1.0 * is_number
    return matrix / compute_norm_bound(schema)


def transform_inputs(features: np.ndarray, schema: Schema) -> np.ndarray:
    """Map `features` to rows of norm at most 1 that end in a constant."""
    matrix = build_input_transform(schema)
    scaled = features * matrix.diagonal()[:-1]
    return np.column_stack([scaled, np.zeros(len(features))]) + matrix[-1]


def compute_feature_means(moments: np.ndarray, schema: Schema) -> np.ndarray:
    """Return the features' means, from `moments` [stratum, width, width] of `transform_inputs`."""
    matrix, sums = build_input_transform(schema), moments[:, -1].sum(axis=0)
    mean_row = sums / sums[-1] * matrix[-1, -1]
    return ((mean_row - matrix[-1]) / matrix.diagonal())[:-1]
