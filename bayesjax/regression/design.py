"""From the terms of a formula to a design matrix, for the rows of a fit and for new ones.

Each expression is evaluated and checked here. formulaic then codes the factors and multiplies.
"""

import dataclasses
import math
import re
import warnings
from collections.abc import Container, Iterable
from typing import Any

import numpy as np
lazy import formulaic
lazy import pandas

from ..tracing.inputs import Array, first_offender
from .columns import Column, read_column
from .expressions import Expression, as_matrix
from .formula import expand_dot, rename_odd
from .frames import Table
from .functions import MAX_COLUMNS, check_size
from .labels import check_spelling, near_duplicates, refuse_numbers, two_spellings


def require_finite(matrix: Array, names: Iterable[str]) -> None:
    if np.isfinite(matrix.sum()):
        return
    for name, column in zip(names, matrix.T, strict=True):
        if not (finite := np.isfinite(column)).all():
            raise ValueError(f"{name} must be finite, but is {first_offender(column, finite)}.")


def _indicators(values: Any, reduced_rank: bool, **_: Any) -> Any:
    """A boolean is a factor, as in R, whose single contrast keeps the plain name."""
    true = np.asarray(values, float)
    return true if reduced_rank else {False: 1 - true, True: true}


def as_labels(expression: Expression, value: Any, table: Table) -> pandas.Categorical | None:
    """The labels, if the value is a factor. Text that may not be meant as one is refused."""
    kind = getattr(value, "__formulaic_metadata__", None)
    if kind is not None and kind.kind.value == "categorical":
        return read_column(value.__wrapped__, expression.text).labels()
    if kind is not None or np.ndim(value) != 1 or value.dtype.kind in "biuf":
        return None
    labels = read_column(value, expression.text)
    if labels.kind == "number":
        return None
    sources = [name for name in expression.names if table[name].kind == "text"]
    if labels.kind == "text" or sources:
        name = sources[0] if len(sources) == 1 else expression.text
        labels_seen = labels.values.remove_unused_categories()
        refuse_numbers(labels_seen, name, table.rows)
        check_spelling(labels_seen, name)
    return labels.values


class Design:
    """The terms of a formula with what they learnt from the data, such as levels and centres.

    Attributes:
        text: The terms, with any dot written out.
        names: Of the columns of the matrix.
        columns: The names of the frame's columns that it uses.
    """

    def __init__(self, text: str, table: Table, exclude: Container[str] = ()) -> None:
        """A dot leaves out `exclude`."""
        self.text = expand_dot(text, (name for name in table.columns if name not in exclude))
        self._aliases = {name: f"_column{i}_" for i, name in enumerate(table.columns)}
        source = rename_odd(self.text, table.columns, self._aliases.__getitem__)
        try:
            self._spec: Any = formulaic.Formula(source)
        except (formulaic.errors.FormulaicError, SyntaxError) as error:
            reason = re.sub(r"\x1b\[[\d;]*m", "", str(error))
            raise ValueError(f"The formula is malformed at {text}: {reason}") from None
        self._expressions: dict[str, Expression] = {}
        self._terms = [[factor.expr for factor in term.factors] for term in self._spec]
        for factor in (factor for term in self._spec for factor in term.factors):
            if factor.eval_method.value != "literal" and factor.expr not in self._expressions:
                is_name = factor.eval_method.value == "lookup"
                expression = Expression(self._plain(factor.expr), table.columns, is_name)
                self._expressions[factor.expr] = expression
            if factor.eval_method.value == "python":
                factor.eval_method = "lookup"  # of the value that is computed here
        self.columns = {name for each in self._expressions.values() for name in each.names}
        self._types = {name: table[name].values.dtype for name in self.columns}
        self._levels: dict[str, list[Any]] = {}
        self._pooled: list[str] = []  # the expressions whose rows depend on each other
        self.names: tuple[str, ...] = ()

    def _plain(self, text: str) -> str:
        """With the columns named as the user has them."""
        for name, alias in self._aliases.items() if "_column" in text else ():
            text = text.replace(alias, name)
        return text

    def fit(self, table: Table, most: int = MAX_COLUMNS) -> tuple[Array, Array]:
        """The matrix, of at `most` so many columns, and the sum of the offsets."""
        values, widths = {}, {}
        for key, expression in self._expressions.items():
            value = expression.evaluate(table)
            if expression.depends_on_other_rows(table, value):
                self._pooled.append(expression.text)
            if (labels := as_labels(expression, value, table)) is not None:
                labels = labels.remove_unused_categories()
                self._levels[key] = labels.categories.tolist()
                if len(labels.categories) < 2:
                    raise ValueError(f"The factor {expression.text!r} has 1 level, and needs 2.")
            values[key] = self._for_formulaic(expression, value, labels)
            widths[key] = as_matrix(value).shape[1] if labels is None else len(labels.categories)
        self._check_size(widths, len(table), most)
        matrix = _materialise(self._spec, values, len(table), output="numpy", na_action="ignore")
        self._spec = matrix.model_spec
        self._all_names = tuple(map(self._plain, self._spec.column_names))
        self.names = tuple(name for name in self._all_names if not name.startswith("offset("))
        return self._separate(matrix)

    def _check_size(self, widths: dict[str, int], rows: int, most: int) -> None:
        """A term spans the product of its widths, but adds less where its margins are there too."""
        total = 0
        for term in self._terms:
            total += math.prod(widths.get(x, 1) - (x in self._levels) for x in term)
            spanned = math.prod(widths.get(x, 1) for x in term)
            check_size(self._plain(":".join(term)), max(total, spanned), rows, most)

    @staticmethod
    def _for_formulaic(expression: Expression, value: Any, labels: Any) -> Any:
        is_marked = isinstance(value, formulaic.FactorValues)
        if labels is not None:
            if (gaps := labels.codes < 0).any():
                raise ValueError(f"{expression.text} has no label in row {gaps.argmax()}.")
            metadata = {"metadata": value.__formulaic_metadata__} if is_marked else {}
            return formulaic.FactorValues(pandas.Series(labels), **metadata)
        if is_marked or np.ndim(value) != 1:
            return value
        if value.dtype.kind == "b":
            marks = {"kind": "categorical", "spans_intercept": True, "encoder": _indicators}
            return formulaic.FactorValues(np.asarray(value), **marks)
        return np.asarray(value, float)

    def apply(self, table: Table) -> tuple[Array, Array]:
        """The matrix and offset of new rows."""
        columns = {name: _as_fitted(table[name], name, x) for name, x in self._types.items()}
        table, values = dataclasses.replace(table, columns=columns), {}
        check_size(self.text, len(self.names), len(table))
        for key, expression in self._expressions.items():
            is_pooled = expression.text in self._pooled
            value = None if is_pooled else expression.evaluate(table)
            if is_pooled or expression.depends_on_other_rows(table, value):
                raise ValueError(
                    f"The value of {expression.text} in a row depends on the other rows, so it has "
                    "none at new ones. Compute it as a column of the frame, and fit that."
                )
            labels = None
            if key in self._levels:
                labels = read_column(getattr(value, "__wrapped__", value), key).labels()
                labels = _among(self._levels[key], labels, expression)
            values[key] = self._for_formulaic(expression, value, labels)
        return self._separate(_materialise(self._spec, values, len(table)))

    def _separate(self, matrix: Any) -> tuple[Array, Array]:
        matrix = np.asarray(matrix, float)
        require_finite(matrix, self._all_names)
        is_offset = np.array([name.startswith("offset(") for name in self._all_names], bool)
        return matrix[:, ~is_offset] if is_offset.any() else matrix, matrix[:, is_offset].sum(1)


def _as_fitted(column: Column, name: str, fitted: Any) -> Column:
    """A column of new rows, as numbers, booleans or labels if it was that in the fit."""
    if isinstance(fitted, pandas.CategoricalDtype):
        labels = column.labels()
        unseen = [x for x in labels.unique() if x not in fitted.categories]
        labels = labels.set_categories([*fitted.categories, *unseen], ordered=bool(fitted.ordered))
        return Column(labels, column.missing, "category")
    if column.kind != "number":
        raise TypeError(f"The column {name!r} held numbers in the fit, but now labels.")
    if (column.values.dtype == bool) == (fitted.kind == "b"):
        return column
    if not np.isin(column.values, [0, 1]).all():
        raise ValueError(f"The column {name!r} held booleans in the fit, so it must be 0 or 1.")
    return column._replace(values=column.values.astype(fitted))


def _among(levels: list[Any], labels: pandas.Categorical, expression: Expression) -> Any:
    """New labels, coded by the levels of the fit."""
    known = set(levels)
    for label in (x for x in labels.dropna().unique().tolist() if x not in known):
        for pair in near_duplicates([*levels, label]):
            if pair[1] is label and type(pair[0]) is type(label):
                raise two_spellings(expression.text, *pair)
        raise ValueError(
            f"The fitted data had no level {label!r} of {expression.text}, so it has no effect."
        )
    return labels.set_categories(levels)


def _materialise(spec: Any, values: dict[str, Any], rows: int, **options: Any) -> Any:
    """Call formulaic, and put its complaints in the user's terms."""
    nothing = pandas.DataFrame(index=pandas.RangeIndex(rows))
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("error", formulaic.errors.DataMismatchWarning)
            return formulaic.model_matrix(spec, nothing, context=values, **options)
    except formulaic.errors.DataMismatchWarning as warning:
        levels = str(warning).partition("{")[2].rpartition("}")[0]
        raise ValueError(f"The data have the level {levels}, which levels= leaves out.") from None
    except formulaic.errors.FormulaicError as error:
        raise ValueError(f"The formula cannot be evaluated. {error}") from None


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
