"""Grouping factors: from columns of labels to codes, and back."""

import contextlib
from collections.abc import Container, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
lazy import pandas

from ...tracing.inputs import Array
from ..columns import Column
from ..labels import check_spelling, near_duplicates, two_spellings
from .variances import mask


def group_labels(column: Column, name: str, declared: Container[str] = ()) -> Any:
    """A column of anything as a pandas Categorical. Numbers and dates are labels too."""
    if column.missing.any():
        raise ValueError(
            f"The groups {name!r} have a missing label in row {column.missing.argmax()}."
        )
    if column.kind == "text" and name not in declared:
        check_spelling(column.values, name)
    return column.labels()


def _meaning(label: Any) -> Any:
    """What labels of different types share if they are written alike, as 308 and "308" are."""
    label = str(label) if isinstance(label, bool) else label
    with contextlib.suppress(TypeError, ValueError):
        return float(label)
    with contextlib.suppress(TypeError, ValueError):
        return pandas.Timestamp(label).tz_localize(None)
    return str(label)


def _check_unseen(known: list[Any], column: Column, name: str, is_declared: bool) -> None:
    """Refuse a new label that may be a known one, in another spelling or of another type."""
    unseen = set(column.labels().unique().tolist()) - set(known)
    if unseen and column.kind == "text" and not is_declared:
        for pair in near_duplicates([*known, *unseen]):
            if pair[1] in unseen and type(pair[0]) is type(pair[1]):
                raise two_spellings(name, *pair)
    for kind in set(map(type, unseen)):
        others = {_meaning(x): x for x in known if type(x) is not kind}
        for label in (x for x in unseen if type(x) is kind and _meaning(x) in others):
            raise TypeError(
                f"The groups {name!r} had the label {others[_meaning(label)]!r} in the fit, so "
                f"{label!r} would count as a new group. Convert it."
            )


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

    def find(self, columns: Mapping[str, Column], declared: Container[str] = ()) -> Array:
        """The group of each new row, or -1."""
        known, given = [], []
        for part, (name, column) in zip(self.parts, columns.items(), strict=True):
            codes, levels = pandas.factorize(part)
            levels, labels = pandas.Index(levels).tolist(), group_labels(column, name, declared)
            _check_unseen(levels, column, name, name in declared)
            position = {label: i for i, label in enumerate(levels)}
            known.append(codes)
            given.append(np.array([position.get(x, -1) for x in labels.categories])[labels.codes])
        return pandas.MultiIndex.from_arrays(known).get_indexer(
            pandas.MultiIndex.from_arrays(given)
        )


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
