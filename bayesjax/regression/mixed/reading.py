"""Making a mixed model, from a formula and a data frame or from arrays."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

import numpy as np
lazy import pandas

from ...tracing.inputs import FINITE, NONNEGATIVE, Array, ArrayLike, checked
from ..columns import Column, read_column
from ..design import Design
from ..formula import read_names, split_formula
from ..frames import Frame, Table, read_table
from ..glm import Family
from ..response import Response, RowArguments
from ..series.times import as_times
from .design import MixedDesign, order_in_time
from .factors import Factor, Grouped, Levels, encode_groups, group_labels
from .model import MixedModel
from .recipe import Recipe, read_entry, read_matrix
from .syntax import declared_groups, read_grouping, split_terms

type FamilyName = Literal["gaussian", "binomial", "poisson"]


def _read_rows(
    frame: Frame,
    names: Iterable[str],
    arguments: dict[str, Any],
    series: Sequence[Column],
    time: Any,
    missing: str,
) -> Table:
    """The rows that count. One that is left out keeps its place in the time of its `series`."""
    if time is not None and not series:
        raise ValueError(
            "time orders AR(1) residuals, so it needs ar1=, the groups that have them."
        )
    if time is None and series:
        if missing == "drop" and any(column.missing.any() for column in series):
            raise ValueError(
                "Some rows have no ar1 group, so the order of the others does not tell their "
                "times. Give time=."
            )
        codes = [pandas.Series(column.labels().codes) for column in series]
        time = codes[0].groupby(codes).cumcount()
    elif time is not None and np.ndim(time) + isinstance(time, str):
        column = frame[time] if isinstance(time, str) else read_column(time, "time")
        if column.kind == "time":
            days = as_times(column.values.categories)[0]
            time = np.where(column.missing, np.nan, days[column.values.codes])
    table = read_table(frame, names, arguments | {"time": time}, missing)
    weights = checked(table.arguments.get("weights", 1.0), "weights", NONNEGATIVE)
    if not weights.any():
        raise ValueError("weights must not all be 0.")
    return table if weights.all() else table.take(np.flatnonzero(weights))


def _assemble(
    recipe: Recipe,
    family: Family,
    response: Response,
    table: Table,
    fixed: tuple[Array, tuple[str, ...], Array],
    groups: Sequence[Grouped],
    series: Sequence[Any],
) -> MixedModel:
    (x, names, offset), (y, trials) = fixed, family.observations(response, table)
    weights = table.arguments.get("weights")
    if family.name != "gaussian" and (weights is not None or series):
        raise ValueError(
            "weights and ar1 describe Gaussian residuals. For proportions, give the successes as "
            "the response, with trials=."
        )
    offset = checked(offset + table.arguments.get("offset", 0.0), "The offset", FINITE)
    serial = None
    if series:
        times = checked(table.arguments["time"], "time", FINITE)
        serial = order_in_time(encode_groups(series)[0], times)
    rest = offset if offset.any() else None, weights, serial, family.name == "gaussian"
    return MixedModel(MixedDesign(x, names, groups, *rest), y, trials, family, recipe)


def mixed_model(
    formula: str,
    frame: Any,
    family: FamilyName = "gaussian",
    *,
    link: str | None = None,
    trials: Any = None,
    weights: Any = None,
    offset: Any = None,
    ar1: str | None = None,
    time: Any = None,
    missing: Literal["error", "drop"] = "error",
) -> MixedModel:
    """A mixed model in lme4's syntax. The arguments that `bj.glm` has mean the same here.

    Args:
        formula: With group terms such as `(1 | g)`, `(x | g)`, `(x || g)`, `(0 + f | g)`,
            `(1 | a/b)` and `(1 | a:b)`. The values of a grouping column are labels.
        weights: A column's name or an array. A residual's variance is σ² over its weight, and a
            row of weight 0 is left out.
        ar1: The groups, such as "g" or "a:b", within which the residuals are AR(1).
        time: A column's name or an array, for AR(1) residuals; by default the order of the rows,
            counting those that are left out. Dates count in days.

    >>> frame = {"y": [5, 7, 9, 8, 9, 13, 2, 6, 7, 10, 11, 16], "g": list("aaabbbcccddd")}
    >>> print(f"{bj.mixed_model('y ~ 1 + (1 | g)', frame).fit().covariances['g'][0, 0]:.6f}")
    8.111111
    """
    kind, (left, right) = Family.of(family, link), split_formula(formula)
    (fixed, terms), series = split_terms(right), () if ar1 is None else read_grouping(ar1)
    frame, arguments = Frame(frame), {"weights": weights, "offset": offset, "trials": trials}
    groupings = {*series, *(name for term in terms for name in term.grouping)}
    names = read_names([left, fixed, *(term.text for term in terms)], frame.names) | groupings
    table = _read_rows(frame, names, arguments, [frame[x] for x in series], time, missing)
    response, named = (
        Response(left, table),
        [x for x in [time, *arguments.values()] if isinstance(x, str)],
    )
    design = Design(fixed, table, exclude=[*response.expression.names, *groupings, *named])
    x, shift = design.fit(table)
    recipe = Recipe(formula, design, RowArguments(arguments, table, response), response.coding)
    declared = recipe.declared | declared_groups(ar1 or "")
    labels = [group_labels(table[name], name, declared) for name in series]
    groups = recipe.add(terms, table)
    return _assemble(recipe, kind, response, table, (x, design.names, shift), groups, labels)


def mixed_arrays(
    y: ArrayLike,
    x: ArrayLike,
    groups: Mapping[str, Any],
    family: FamilyName = "gaussian",
    *,
    link: str | None = None,
    trials: ArrayLike = None,
    weights: ArrayLike = None,
    offset: ArrayLike = None,
    ar1: Any = None,
    time: ArrayLike = None,
) -> MixedModel:
    """`mixed_model` for plain arrays.

    `predict` then takes the new rows as `(x, groups)`, or as `(x, groups, {"trials": ...})` with
    their trials, offset or weights.

    Args:
        x: The design of the fixed effects, (n, p), with its own intercept. They are named "x0", ….
        groups: For each factor its labels, for an intercept; or `(labels, columns)`, for correlated
            effects of (n, q) columns.
        ar1: The labels of the groups within which the residuals are AR(1).
    """
    if not isinstance(groups, Mapping):
        raise TypeError("groups must be a dict such as {'g': labels} or {'g': (labels, columns)}.")
    frame, arguments = Frame({"y": y}), {"weights": weights, "offset": offset, "trials": trials}
    x, series = read_matrix(x), [] if ar1 is None else [read_column(ar1, "ar1")]
    entries = {str(name): read_entry(name, entry) for name, entry in groups.items()}
    columns = [*series, *(entry[0] for entry in entries.values())]
    if any(len(part) != len(frame) for part in [x, *(column.missing for column in columns)]):
        raise ValueError(
            f"y has {len(frame)} values, so x needs as many rows, and the groups as many labels."
        )
    table = _read_rows(frame, ["y"], arguments, series, time, "error")
    kept, grouped = table.rows if len(table) < len(x) else slice(None), []
    for name, (column, z, terms) in entries.items():
        codes, parts = encode_groups([group_labels(column, name)[kept]])
        grouped.append(Grouped(Factor(name, terms, (len(z),), Levels(parts)), codes, z[:, kept]))
    response = Response("y", table)
    recipe = Recipe("", None, RowArguments(arguments, table, response), response.coding)
    fixed = x[kept], tuple(f"x{j}" for j in range(x.shape[1])), np.zeros(len(table))
    labels = [group_labels(column, "ar1")[kept] for column in series]
    return _assemble(recipe, Family.of(family, link), response, table, fixed, grouped, labels)
