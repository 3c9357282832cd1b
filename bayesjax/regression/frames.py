"""The columns of a frame that a model uses, cast once and without gaps."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
lazy import narwhals
lazy import pandas

from ..tracing.inputs import Array, UnknownNameError, suggest
from .columns import Column, read_column


class Frame:
    """A user's data frame or dict of columns. A column is cast when it is first asked for."""

    def __init__(self, source: Any) -> None:
        if not isinstance(source, Mapping | pandas.DataFrame):
            if not narwhals.dependencies.is_into_dataframe(source):
                raise TypeError(
                    f"Expected a data frame or a dict of columns, not {type(source).__name__}."
                )
            columns = narwhals.from_native(source, eager_only=True).iter_columns()
            source = {column.name: column.to_native() for column in columns}
        self._source, self._keys = source, {str(key): key for key in source}
        self._cast: dict[str, Column] = {}
        self.names = tuple(self._keys)

    @classmethod
    def of_new_rows(cls, source: Any) -> Frame:
        """A frame in which a single value stands for a whole column."""
        if not isinstance(source, Mapping):
            return cls(source)
        count = max((len(x) for x in source.values() if np.ndim(x)), default=1)
        return cls({name: x if np.ndim(x) else [x] * count for name, x in source.items()})

    def __contains__(self, name: str) -> bool:
        return name in self._keys

    def __len__(self) -> int:
        return len(self._source[self._keys[self.names[0]]]) if self.names else 0

    def __getitem__(self, name: str) -> Column:
        if name not in self:
            raise no_column(name, self.names)
        if name not in self._cast:
            self._cast[name] = read_column(self._source[self._keys[name]], name)
        return self._cast[name]


def no_column(name: str, known: Iterable[str]) -> UnknownNameError:
    return UnknownNameError(f"There is no column {name!r}.{suggest(name, known)}")


@dataclasses.dataclass(frozen=True)
class Table:
    """Attributes:
    columns: Those that the formula names.
    arguments: Trials, offsets and the like, as floats.
    rows: The position of each row in the frame.
    available: The names of all the frame's columns.
    """

    columns: dict[str, Column]
    arguments: dict[str, Array]
    rows: np.ndarray
    available: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> Column:
        if name not in self.columns:
            raise no_column(name, self.available)
        return self.columns[name]

    def take(self, rows: np.ndarray) -> Table:
        columns = {name: column.take(rows) for name, column in self.columns.items()}
        arguments = {name: values[rows] for name, values in self.arguments.items()}
        return Table(columns, arguments, self.rows[rows], self.available)


def _argument(frame: Frame, argument: str, value: Any) -> Column:
    """An argument that is a column's name, a number, or a column itself."""
    if isinstance(value, str):
        column = frame[value]
    elif np.ndim(value):
        column = read_column(value, argument)
    else:
        column = read_column([np.asarray(value).item()], argument).take(np.zeros(len(frame), int))
    if column.kind == "number":
        return column._replace(values=column.values.astype(np.float64))
    levels = np.asarray(column.values.categories)
    if levels.dtype.kind not in "biuf":
        held = "times" if column.kind == "time" else "text"
        source = f"the column {value!r}" if isinstance(value, str) else "it"
        raise TypeError(f"{argument} must hold numbers, but {source} holds {held}.")
    return Column(levels.astype(np.float64)[column.values.codes], column.missing, "number")


def read_table(
    frame: Frame, names: Iterable[str], arguments: Mapping[str, Any], missing: str = "error"
) -> Table:
    """Those of the named columns that the frame has, and the arguments that are not None."""
    if missing not in ("error", "drop"):
        raise ValueError(f"missing must be 'error' or 'drop', but is {missing!r}.")
    names = set(names)
    columns = {name: frame[name] for name in frame.names if name in names}
    given = {name: _argument(frame, name, x) for name, x in arguments.items() if x is not None}
    every = columns | {
        arguments[name] if isinstance(arguments[name], str) else f"{name}=": column
        for name, column in given.items()
    }
    if len(lengths := {len(column.missing) for column in every.values()}) > 1:
        raise ValueError(f"The columns {list(every)} have different lengths, {sorted(lengths)}.")
    rows = np.arange(lengths.pop() if lengths else len(frame))
    table = Table(columns, {name: x.values for name, x in given.items()}, rows, frame.names)
    gaps = {name: column.missing for name, column in every.items() if column.missing.any()}
    if gaps and missing == "error":
        name, gap = next(iter(gaps.items()))
        raise ValueError(
            f"The column {name!r} has {gap.sum()} missing values, first in row {gap.argmax()}. "
            "Fill them in, or leave those rows out of the fit with missing='drop'."
        )
    if gaps:
        table = table.take(np.flatnonzero(~np.any(list(gaps.values()), 0)))
    if not len(table):
        raise ValueError("The data frame has no complete row.")
    return table
