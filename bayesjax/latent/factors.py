"""Grouping factors: from columns of labels to codes, and back."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals
lazy import pandas

from ..numerics.inputs import Array, UnknownNameError, suggest
from .variances import mask


def as_labels(column: Any, name: str) -> Any:
    """A column of anything as a pandas Categorical. Numbers and dates are labels too."""
    if narwhals.dependencies.is_polars_series(column):
        column = column.to_numpy()
    if np.ndim(column) != 1:
        raise ValueError(f"The groups {name!r} must be one column of labels.")
    series = pandas.Series(getattr(column, "array", column), copy=False)
    if isinstance(series.dtype, pandas.CategoricalDtype):
        return series.array
    codes, levels = pandas.factorize(series, sort=True)
    return pandas.Categorical.from_codes(codes, levels, validate=False)


def label_columns(frame: Any, names: Sequence[str]) -> dict[str, Any]:
    """The grouping columns, under names that no formula can use."""
    known = {str(name): name for name in getattr(frame, "columns", frame)}
    for name in set(names) - set(known):
        raise UnknownNameError(f"There is no column {name!r}.{suggest(name, known)}")
    return {f"|{name}": as_labels(frame[known[name]], name) for name in names}


def _used(codes: Array, count: int) -> tuple[Array, Array]:
    """The codes renumbered over the levels that occur, and those levels."""
    if count > 4 * len(codes):
        return np.unique(codes, return_inverse=True)[::-1]
    present = np.bincount(codes, minlength=count) > 0
    return codes if present.all() else (np.cumsum(present) - 1)[codes], np.flatnonzero(present)


def encode_groups(columns: Sequence[Any]) -> tuple[Array, tuple[Array, ...]]:
    """Each row's group among the combinations of some Categoricals; and their labels, by column."""
    codes, count = 0, 1
    parts: list[Array] = []
    for column in columns:
        size = len(column.categories)
        codes, kept = _used(codes * size + column.codes.astype(np.int64), count * size)
        parts = [part[kept // size] for part in parts] + [
            np.asarray(column.categories)[kept % size]
        ]
        count = len(kept)
    return codes, tuple(parts)


class Levels:
    """The labels of a factor's groups, as a static value. For `a:b` they read "label:label"."""

    def __init__(self, parts: tuple[Array, ...]) -> None:
        self.parts = parts

    def __len__(self) -> int:
        return len(self.parts[0])

    def __hash__(self) -> int:
        return len(self)

    def __eq__(self, other: object) -> bool:
        theirs = getattr(other, "parts", ())
        return len(theirs) == len(self.parts) and all(
            map(np.array_equal, self.parts, theirs, strict=True)
        )

    def labels(self) -> list[Any]:
        columns = [list(x) if x.dtype.kind in "mM" else x.tolist() for x in self.parts]
        return (
            columns[0]
            if len(columns) == 1
            else [":".join(map(str, x)) for x in zip(*columns, strict=True)]
        )

    def find(self, columns: Sequence[Any], name: str) -> Array:
        """The group of each new row, or -1."""
        for part, column in zip(self.parts, columns, strict=True):
            kinds = [
                pandas.Index(x).inferred_type == "string"
                for x in (part, np.asarray(column.categories))
            ]
            if kinds[0] != kinds[1]:
                raise TypeError(
                    f"The groups {name!r} were {'text' if kinds[0] else 'not text'} in the fit, as "
                    f"{part[0]!r} is, so {column[0]!r} would count as a new group. Convert it."
                )
        known, given = (
            pandas.MultiIndex.from_arrays([*map(np.asarray, x)]) for x in (self.parts, columns)
        )
        return known.get_indexer(given)


class Factor(NamedTuple):
    """What names a factor's effects."""

    name: str
    terms: tuple[str, ...]  # of its columns
    blocks: tuple[int, ...]  # how many of them each term has
    levels: Levels

    @property
    def sd_names(self) -> list[str]:
        return [f"sd({term}|{self.name})" for term in self.terms]

    @property
    def cor_names(self) -> dict[tuple[int, int], str]:
        """By their row and column, in the order of the rows."""
        pairs = np.argwhere(np.tril(mask(self.blocks), -1)).tolist()
        return {(i, j): f"cor({self.terms[j]},{self.terms[i]}|{self.name})" for i, j in pairs}


def free_name(name: str, taken: Container[str]) -> str:
    """The name, with an underscore after it if a coefficient has it."""
    return name + "_" * (name in taken)


class Grouped(NamedTuple):
    """A factor with its rows."""

    factor: Factor
    codes: Array
    values: Array  # (columns, n)


class NewRows(NamedTuple):
    x: Array  # (n, columns), as the user coded them
    groups: Sequence[Grouped]  # with a code of -1 for a new group
    offset: Array = 0.0
    weights: Array = 1.0
    trials: Array = None
