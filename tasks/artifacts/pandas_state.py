"""Replace the pandas objects inside an estimator with arrays, as skops cannot store them."""

import io
import pickle
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import cloudpickle
import pandas as pd

_CONSTRUCTORS: dict[str, Callable[..., Any]] = {
    "MultiIndex": lambda levels, names: pd.MultiIndex.from_arrays(levels, names=names),
    "Index": lambda values, dtype, name: pd.Index(values, dtype, name=name),
    "Categorical": pd.Categorical.from_codes,
    "Series": pd.Series,
    "DataFrame": lambda series, index, columns: pd.DataFrame(
        dict(enumerate(series)), index
    ).set_axis(columns, axis=1),
}


@dataclass
class PandasState:
    """A description of a pandas object. `copy.deepcopy` turns it back into that object."""

    kind: str
    arguments: list[Any]

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return _CONSTRUCTORS[self.kind](*deepcopy(self.arguments, memo))


def replace_pandas_objects(value: object) -> object:
    """Return a copy of `value` in which each pandas object is replaced by a `PandasState`.

    `copy.deepcopy` of the result restores the pandas objects.
    """
    buffer = io.BytesIO()
    _StatePickler(buffer).dump(value)
    return pickle.loads(buffer.getbuffer())


class _StatePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        match value:
            case pd.MultiIndex():
                levels = [value.get_level_values(level) for level in range(value.nlevels)]
                return PandasState, ("MultiIndex", [levels, list(value.names)])
            case pd.Categorical():
                return PandasState, ("Categorical", [value.codes, value.categories, value.ordered])
            case pd.Index():
                return PandasState, ("Index", [_get_array(value), str(value.dtype), value.name])
            case pd.Series():
                arguments = [_get_array(value), value.index, str(value.dtype), value.name]
                return PandasState, ("Series", arguments)
            case pd.DataFrame():
                series = [column for _, column in value.items()]
                return PandasState, ("DataFrame", [series, value.index, value.columns])
        return super().reducer_override(value)


def _get_array(values: pd.Index | pd.Series) -> object:
    """Return `values` as a NumPy array, or as a `Categorical`, which keeps its category order."""
    return values.array if isinstance(values.dtype, pd.CategoricalDtype) else values.to_numpy()
