"""One column of a frame, cast from whatever holds it."""

import datetime
import numbers
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import numpy as np
lazy import narwhals
lazy import pandas

from .labels import as_categorical, merge_equal


class Column(NamedTuple):
    """Attributes:
    values: For numbers an array of float64, 64-bit integers or booleans; else a Categorical.
    missing: Which rows have no value.
    kind: A "category" is one that the user declared; "text" is only taken for one.
    """

    values: Any
    missing: np.ndarray
    kind: Literal["number", "text", "category", "time"]

    def take(self, rows: np.ndarray) -> Column:
        values = self.values[rows]
        if self.kind in ("text", "time"):
            values = values.remove_unused_categories()
        return Column(values, self.missing[rows], self.kind)

    def labels(self) -> pandas.Categorical:
        """The values as labels, as those of groups are even if they are numbers."""
        return as_categorical(self.values)


def _from_polars_or_arrow(series: Any) -> pandas.Series:
    dtype = series.dtype
    if dtype.is_integer() and series.null_count():  # NumPy would round large ones to floats
        gaps = series.is_null().to_numpy()
        return pandas.Series(pandas.arrays.IntegerArray(series.fill_null(0).to_numpy(), gaps))
    if dtype == narwhals.Enum:
        return pandas.Series(pandas.Categorical(series.to_numpy(), dtype.categories))
    if dtype == narwhals.Categorical:
        return pandas.Series(series.cast(narwhals.String).to_numpy(), dtype="category")
    return pandas.Series(series.to_numpy(), copy=False)


def _as_series(column: Any, name: str) -> pandas.Series:
    is_ours = isinstance(column, pandas.Series | pandas.api.extensions.ExtensionArray)
    if not is_ours and narwhals.dependencies.is_into_series(column):
        return _from_polars_or_arrow(narwhals.from_native(column, series_only=True))
    if not is_ours and np.ndim(column) != 1:
        raise ValueError(f"The column {name!r} must be one-dimensional, and its name not repeated.")
    if isinstance(column, np.ma.MaskedArray):
        return pandas.Series(column.tolist(), dtype=object)  # with None where it is masked
    if isinstance(column, list | tuple):
        return pandas.Series(column, dtype=object)
    series = pandas.Series(column if is_ours else np.asarray(column), copy=False)
    is_arrow = isinstance(series.dtype, pandas.ArrowDtype)
    if is_arrow and narwhals.from_native(series, series_only=True).dtype == narwhals.Categorical:
        levels = series.array.__arrow_array__().combine_chunks().dictionary.to_pylist()
        return pandas.Series(pandas.Categorical(series.astype(object), levels))
    return series


def _from_objects(series: pandas.Series, missing: np.ndarray) -> pandas.Series:
    """Python's own booleans, integers, floats, fractions and decimals, in NumPy's types."""
    known = series[~missing].tolist()
    types = set(map(type, known))
    if not all(issubclass(x, numbers.Real | Decimal | np.bool) for x in types):
        return series
    values = np.array(known)
    if values.dtype == object:
        floats = values.astype(np.float64)
        is_whole = (abs(floats) < 2**63).all() and all(x == int(x) for x in known)
        values = values.astype(np.int64) if is_whole else floats
    filled = np.zeros(len(series), values.dtype)
    filled[~missing] = values
    return pandas.Series(filled, copy=False)


def read_column(column: Any, name: str) -> Column:
    """Cast a list or a NumPy, JAX, pandas, Polars or Arrow column."""
    series = _as_series(column, name)
    missing = series.isna().to_numpy()
    if isinstance(series.dtype, pandas.CategoricalDtype):
        return Column(merge_equal(series.array, sort=False), missing, "category")
    if series.dtype.kind == "O" and not isinstance(series.dtype, pandas.StringDtype):
        series = _from_objects(series, missing)
    if (kind := series.dtype.kind) in "biuf":
        wide = {"b": np.bool, "i": np.int64, "u": np.uint64, "f": np.float64}[kind]
        values = series.to_numpy(wide, na_value=wide(0)) if missing.any() else series.to_numpy(wide)
        # Arrow and the nullable floats tell NaN from a missing value.
        return Column(values, missing | np.isnan(values) if kind == "f" else missing, "number")
    labels = as_categorical(series)
    first = labels.categories[0] if len(labels.categories) else None
    if isinstance(first, numbers.Complex) and not isinstance(first, numbers.Real):
        raise TypeError(f"The column {name!r} holds complex numbers.")
    times = datetime.date | datetime.time | datetime.timedelta | pandas.Period
    if isinstance(first, times | np.datetime64 | np.timedelta64):
        return Column(labels, missing, "time")
    return Column(merge_equal(labels, sort=True), missing, "text")
