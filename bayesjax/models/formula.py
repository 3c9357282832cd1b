"""From a formula and a data frame to arrays, without a dropped row or a mistaken level."""

import re
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
lazy import narwhals
lazy import pandas
lazy from formulaic import errors, model_matrix
lazy from formulaic.transforms import TRANSFORMS

from ..numerics.inputs import Array, UnknownNameError, as_float, first_offender, suggest

MAX_CELLS = 2**28
_QUOTED = r"`[^`]*`|'[^']*'|\"[^\"]*\""
_NAMES = re.compile(rf"{_QUOTED}|(?<![\w.])[^\W\d][\w.]*(?![\w.]|\s*[(=][^=])|(?<!\w)\.(?!\w)")


def _context() -> dict[str, Any]:
    """What R's formulas know and formulaic's do not."""
    simple = {name: getattr(np, name) for name in ["sqrt", "sin", "cos", "log1p", "pi"]}
    extras = {"factor": TRANSFORMS["C"], "offset": lambda x: x}
    return simple | extras | {"cbind": lambda *columns: np.column_stack(columns)}


def read_names(text: str) -> set[str]:
    """The words of a formula that may be names of columns."""
    return {token.strip("`'\"") for token in _NAMES.findall(text)}


def mask_quoted(text: str) -> str:
    """The text with its quoted parts blanked, so that operators in them do not count."""
    return re.sub(_QUOTED, lambda found: "_" * len(found[0]), text)


def _as_series(column: Any, name: str) -> Any:
    """A column of any kind in pandas, with numbers as floats unless they are whole."""
    if narwhals.dependencies.is_polars_series(column):
        wrapped = narwhals.from_native(column, series_only=True)
        levels = wrapped.dtype.categories if isinstance(wrapped.dtype, narwhals.Enum) else None
        column = (
            column.to_numpy() if levels is None else pandas.Categorical(column.to_numpy(), levels)
        )
    if np.ndim(column) != 1:
        raise ValueError(f"The column {name!r} must be one-dimensional, and its name not repeated.")
    if isinstance(dtype := getattr(column, "dtype", None), np.dtype) and dtype.kind in "biuf":
        return np.asarray(column, np.int64 if dtype.kind in "iu" else np.float64)
    series = pandas.Series(getattr(column, "array", column), copy=False).infer_objects()
    if isinstance(series.dtype, pandas.CategoricalDtype):
        return series
    if series.dtype.kind in "biuf":
        is_whole = series.dtype.kind in "iu" and not series.hasnans
        return series.astype(np.int64 if is_whole else np.float64)
    if series.dtype.kind in "mM":
        raise TypeError(f"The column {name!r} holds times. Convert it to numbers, such as days.")
    if pandas.api.types.infer_dtype(series) == "boolean":
        return series.astype(np.float64)
    return series.astype("category")


def as_rows(frame: Any) -> Any:
    """New rows, in which a single value stands for a whole column."""
    if not isinstance(frame, Mapping):
        return frame
    count = max((len(x) for x in frame.values() if np.ndim(x)), default=1)
    return {name: x if np.ndim(x) else [x] * count for name, x in frame.items()}


def read_columns(frame: Any, texts: Iterable[str], missing: str, extra: Any = None) -> Any:
    """The columns that some formulas name, and `extra` ones, as a pandas frame with no gaps."""
    if missing not in ("error", "drop"):
        raise ValueError(f"missing must be 'error' or 'drop', but is {missing!r}.")
    if not isinstance(frame, Mapping) and not hasattr(frame, "columns"):
        raise TypeError(f"Expected a data frame or a dict of columns, not {type(frame).__name__}.")
    known = {str(name): name for name in getattr(frame, "columns", frame)}
    tokens = {token for text in texts for token in read_names(text)}
    tokens |= {token.split(".")[0] for token in tokens - set(known)}
    chosen = {x: frame[name] for x, name in known.items() if x in tokens or "." in tokens}
    columns = {x: _as_series(column, x) for x, column in (chosen | (extra or {})).items()}
    if len(lengths := {len(column) for column in columns.values()}) > 1:
        raise ValueError(f"The columns {list(columns)} have different lengths, {sorted(lengths)}.")
    count = lengths.pop() if lengths else len(frame[next(iter(known.values()))]) if known else 0
    table = pandas.DataFrame(columns, index=pandas.RangeIndex(count), copy=False)
    gaps = {
        x: gap for x, column in columns.items() if (gap := np.asarray(pandas.isna(column))).any()
    }
    for name, gap in gaps.items() if missing == "error" else ():
        raise ValueError(
            f"The column {name.removeprefix('|')!r} has {gap.sum()} missing values, first in row "
            f"{gap.argmax()}. Fill them in, or leave those rows out of the fit with missing='drop'."
        )
    if gaps:
        table = table[~np.any(list(gaps.values()), 0)].reset_index(drop=True)
    if not len(table):
        raise ValueError("The data frame has no complete row.")
    table.attrs["available"] = list(known)
    return table


def split_formula(formula: str) -> tuple[str, str]:
    """The response and the right-hand side, with R's power written as Python's."""
    if not isinstance(formula, str):
        raise TypeError(f"The formula must be text, such as 'y ~ x', but is {formula!r}.")
    text = re.sub(rf"({_QUOTED})|\^", lambda found: found[1] or "**", formula)
    sides = mask_quoted(text).split("~")
    if len(sides) != 2 or not all(side.strip() for side in sides):
        raise ValueError(f"The formula must have the form 'response ~ terms', but is {formula!r}.")
    return text[: len(sides[0])].strip(), text[len(sides[0]) + 1 :].strip()


def _materialise(source: Any, table: Any, **options: Any) -> Any:
    """Call formulaic, and put its complaints in the user's terms."""
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", errors.DataMismatchWarning)
            warnings.filterwarnings("ignore", "Constructing a Categorical")
            return model_matrix(source, table, context=_context(), **options)
    except errors.DataMismatchWarning as warning:
        levels = str(warning).partition("{")[2].rpartition("}")[0]
        raise ValueError(f"The fitted data had no level {levels}, so it has no effect.") from None
    except errors.FactorEvaluationError as error:
        if absent := re.search(r"NameError: (?:name )?[`'](.*?)[`'] is not", str(error)):
            hint = suggest(absent[1], table.attrs["available"])
            raise UnknownNameError(f"There is no column {absent[1]!r}.{hint}") from None
        raise ValueError(f"The formula cannot be evaluated. {error}") from None
    except (errors.FormulaicError, SyntaxError) as error:
        reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))
        raise ValueError(f"The formula is malformed at {source!s}: {reason}") from None


def _require_finite(matrix: Array, names: Iterable[str]) -> None:
    for name, column in zip(names, matrix.T, strict=True) if not np.isfinite(matrix.sum()) else ():
        if not (finite := np.isfinite(column)).all():
            raise ValueError(f"{name} must be finite, but is {first_offender(column, finite)}.")


def response(text: str, table: Any) -> Array:
    """The left-hand side, as one column or two. Of two labels, the second counts as 1."""
    name = text.strip("`")
    if name in table and isinstance(table[name].dtype, pandas.CategoricalDtype):
        labels = table[name].cat
        if len(labels.categories) != 2:
            raise TypeError(f"The response {name!r} must hold numbers or two labels.")
        return labels.codes.to_numpy(float)[:, None]
    source = (
        table[name].to_numpy()[:, None]
        if name in table
        else _materialise(f"0 + I({text})", table, na_action="ignore")
    )
    _require_finite(found := np.array(source, float), [text] * source.shape[1])
    return found


class Design(NamedTuple):
    """The terms of a formula with what they learnt from the data, such as levels and centres."""

    text: str
    spec: Any
    names: tuple[str, ...]
    labelled: frozenset[str]  # the columns that held labels

    @classmethod
    def fit(cls, text: str, table: Any, exclude: Iterable[str] = ()) -> tuple[Design, Array, Array]:
        """The design, its matrix, and the sum of its offsets. A dot leaves out `exclude`."""
        rest = " + ".join(f"`{name}`" for name in table if name not in exclude) or "1"
        text = _NAMES.sub(lambda found: f"({rest})" if found[0] == "." else found[0], text)
        labelled = frozenset(
            x for x in read_names(text) & set(table) if table[x].dtype == "category"
        )
        if labelled:
            table = table.assign(**{x: table[x].cat.remove_unused_categories() for x in labelled})
        for name in labelled:
            if (levels := len(table[name].cat.categories)) < 2 or levels * len(table) > MAX_CELLS:
                raise ValueError(
                    f"The factor {name!r} has {levels:,} level{'s' * (levels > 1)}. It needs at "
                    f"least 2, and at most {MAX_CELLS:,} over the number of rows."
                )
        matrix = _materialise(text, table, output="numpy", na_action="ignore")
        spec = matrix.model_spec
        names = tuple(name for name in spec.column_names if not name.startswith("offset("))
        design = cls(text, spec, names, labelled)
        return design, *design._separate(matrix)

    def apply(self, table: Any) -> tuple[Array, Array]:
        """The matrix and offset of new rows."""
        for name in read_names(self.text) & set(table):
            if name in self.labelled:
                labels = table[name].astype("category").cat.remove_unused_categories()
                table = table.assign(**{name: labels})
            elif table[name].dtype == "category":
                raise TypeError(f"The column {name!r} held numbers in the fit, but now labels.")
        return self._separate(_materialise(self.spec, table))

    def _separate(self, matrix: Any) -> tuple[Array, Array]:
        matrix, columns = np.asarray(matrix, float), self.spec.column_names
        _require_finite(matrix, columns)
        is_offset = np.array([name not in self.names for name in columns], bool)
        return matrix[:, ~is_offset] if is_offset.any() else matrix, matrix[:, is_offset].sum(1)


def named_columns(frame: Any, **given: Any) -> dict[str, Any]:
    """Arguments that are each a column's name, a number, an array or None, as columns."""
    known, found = list(getattr(frame, "columns", frame)), {}
    for argument, value in given.items():
        if isinstance(value, str) and value not in known:
            raise UnknownNameError(f"There is no column {value!r}.{suggest(value, known)}")
        if isinstance(value, str):
            found[f"{argument}={value}"] = frame[value]
        elif value is not None:
            value = as_float(value, argument)
            found[f"{argument}="] = value if value.ndim else np.full(len(frame[known[0]]), value)
    return found


def new_arguments(frame: Any, fitted: Mapping[str, Any]) -> dict[str, Any]:
    """Those arguments of a fit that carry over to a new frame. An offset has to."""
    known, offset = list(getattr(frame, "columns", frame)), fitted.get("offset")
    if offset is not None and np.ndim(offset):
        raise ValueError("To predict, give the offset as a column's name or offset().")
    kept = {
        k: x for k, x in fitted.items() if (x in known if isinstance(x, str) else not np.ndim(x))
    }
    return kept | {"offset": offset}


def argument_column(table: Any, argument: str, default: Any) -> Array:
    """The column that `named_columns` made of an argument."""
    name = next((name for name in table if name.startswith(f"{argument}=")), None)
    return default if name is None else as_float(table[name], name)


def independent_root(matrix: Array, names: tuple[str, ...]) -> Array:
    """R of the matrix's QR factorisation, or an error that names the collinear columns."""
    count, size = matrix.shape
    root: Array = np.linalg.qr(matrix, mode="r")
    lengths = np.sqrt((root**2).sum(0))
    pivots = np.pad(np.abs(np.diagonal(root)), (0, max(size - count, 0)))
    for j in np.flatnonzero(pivots <= 1e-11 * lengths)[:1]:
        parts = np.linalg.solve(root[:j, :j], root[:j, j]) * lengths[:j] if j else []
        others = [x for x, part in zip(names, parts, strict=False) if abs(part) > 1e-6 * lengths[j]]
        cause = f"is a linear combination of {others}" if others else "is zero in every row"
        rows = f" There are only {count} rows for {size} columns." * (count < size)
        raise ValueError(f"The design is collinear: {names[j]!r} {cause}.{rows} Drop a term.")
    return root
