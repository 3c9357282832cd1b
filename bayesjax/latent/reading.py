"""Making a mixed model, from a formula and a data frame or from arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np

from ..models.formula import (
    Design,
    argument_column,
    named_columns,
    read_columns,
    read_names,
    split_formula,
)
from ..models.glm import Family
from ..numerics.inputs import FINITE, POSITIVE, Array, ArrayLike, checked
from .design import MixedDesign, order_in_time
from .factors import Grouped, as_labels, encode_groups, label_columns
from .mixed import MixedModel
from .recipe import Recipe, read_arrays
from .syntax import read_grouping, split_terms

FamilyName = Literal["gaussian", "binomial", "poisson"]


def _assemble(
    recipe: Recipe,
    family: Family,
    left: str,
    table: Any,
    fixed: tuple[Array, tuple[str, ...], Array],
    groups: Sequence[Grouped],
    series: Sequence[Any],
) -> MixedModel:
    (x, names, offset), (y, trials) = fixed, family.observations(left, table)
    weights, times = (argument_column(table, name, None) for name in ["weights", "time"])
    if family.name != "gaussian" and (weights is not None or series):
        raise ValueError(
            "weights and ar1 describe Gaussian residuals. For proportions, give the successes as "
            "the response, with trials=."
        )
    if times is not None and not series:
        raise ValueError(
            "time orders AR(1) residuals, so it needs ar1=, the groups that have them."
        )
    for name, value, domain in [("weights", weights, POSITIVE), ("time", times, FINITE)]:
        checked(1.0 if value is None else value, name, domain)
    offset = checked(offset + argument_column(table, "offset", 0.0), "The offset", FINITE)
    serial = order_in_time(encode_groups(series)[0], times) if series else None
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
        weights: A column's name or an array. A residual's variance is σ² over its weight.
        ar1: The groups, such as "g" or "a:b", within which the residuals are AR(1).
        time: A column's name or an array, for AR(1) residuals; by default the order of the rows.

    >>> frame = {"y": [5, 7, 9, 8, 9, 13, 2, 6, 7, 10, 11, 16], "g": list("aaabbbcccddd")}
    >>> print(f"{bj.mixed_model('y ~ 1 + (1 | g)', frame).fit().covariances['g'][0, 0]:.6f}")
    8.111111
    """
    kind, (left, right) = Family.of(family, link), split_formula(formula)
    (fixed, terms), series = split_terms(right), () if ar1 is None else read_grouping(ar1)
    arguments = {"weights": weights, "offset": offset, "trials": trials}
    groupings = [*dict.fromkeys([*(name for term in terms for name in term.grouping), *series])]
    texts = [left, fixed, *(term.text for term in terms)]
    extra = named_columns(frame, time=time, **arguments) | label_columns(frame, groupings)
    table = read_columns(frame, texts, missing, extra)
    named = (x for x in [time, *arguments.values()] if isinstance(x, str))
    design, x, shift = Design.fit(fixed, table, [*read_names(left), *extra, *groupings, *named])
    recipe, labels = (
        Recipe(formula, design, arguments),
        [table[f"|{name}"].array for name in series],
    )
    return _assemble(
        recipe, kind, left, table, (x, design.names, shift), recipe.add(terms, table), labels
    )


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
    """`mixed_model` for plain arrays. `predict` then takes the new rows as a pair `(x, groups)`.

    Args:
        x: The design of the fixed effects, (n, p), with its own intercept. They are named "x0", ….
        groups: For each factor its labels, for an intercept; or `(labels, columns)`, for correlated
            effects of (n, q) columns.
        ar1: The labels of the groups within which the residuals are AR(1).
    """
    frame, recipe = {"y": y}, Recipe("", None, {})
    extra = named_columns(frame, trials=trials, weights=weights, offset=offset, time=time)
    table, rows = read_columns(frame, ["y"], "error", extra), read_arrays(x, groups)
    series = [] if ar1 is None else [as_labels(ar1, "ar1")]
    if any(len(part) != len(table) for part in [rows.x, *series]) or any(
        x.isna().any() for x in series
    ):
        raise ValueError(
            f"y has {len(table)} values, so x needs as many rows, and ar1 as many labels."
        )
    fixed = rows.x, tuple(f"x{j}" for j in range(rows.x.shape[1])), np.zeros(len(table))
    return _assemble(recipe, Family.of(family, link), "y", table, fixed, rows.groups, series)
