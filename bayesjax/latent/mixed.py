"""Mixed models, from a formula and a data frame or from arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import numpy as np

from ..models.data import fingerprint
from ..models.formula import (
    Design,
    argument_column,
    named_columns,
    read_columns,
    read_names,
    split_formula,
)
from ..models.glm import Family
from ..numerics.inputs import FINITE, POSITIVE, Array, ArrayLike, checked, on_host
from .design import MixedDesign, order_in_time
from .estimation import estimate, likelihood
from .fit import Description, MixedFit
from .terms import Recipe, as_labels, encode_groups, from_arrays, label_columns, read_grouping, split_terms


class MixedModel(eqx.Module):
    """y = Xβ + Zb + ε with normal group effects b, and the response that it was made with."""

    design: MixedDesign
    y: Array
    trials: Array
    family: Family = eqx.field(static=True)
    recipe: Recipe | None = eqx.field(static=True)

    def _response(self, y: ArrayLike) -> Array:
        y = self.y if y is None else on_host(checked(y, "y", FINITE))
        if y.shape != (self.design.rows,):
            raise ValueError(
                f"y has shape {y.shape}, but the model has {self.design.rows} rows. For many "
                "responses use jax.vmap(model.fit)."
            )
        return y

    def fit(self, y: ArrayLike = None, *, method: Literal["reml", "ml"] = "reml") -> MixedFit:
        if method not in ("reml", "ml"):
            raise ValueError(f"method must be 'reml' or 'ml', but is {method!r}.")
        design, y = self.design, self._response(y)
        found = estimate(*likelihood(design, y, method == "reml"), design.x_back, design.z_back)
        formula = self.recipe.formula if self.recipe else ""
        about = Description(formula, method, self.family, design.rows, design.names, design.factors)
        return MixedFit.of(jax.tree.map(on_host, found), np.float64(0), fingerprint(y), about)._warn()


def mixed_model(formula, frame, family="gaussian", *, link=None, weights=None, offset=None, trials=None, ar1=None, time=None, missing="error"):
    kind, (left, right) = Family.of(family, link), split_formula(formula)
    fixed, terms = split_terms(right)
    series = () if ar1 is None else read_grouping(ar1)
    arguments = {"weights": weights, "offset": offset, "trials": trials, "time": time}
    groupings = [name for term in terms for name in term.grouping] + list(series)
    extra = named_columns(frame, **arguments) | label_columns(frame, groupings)
    table = read_columns(frame, [left, fixed, *(term.text for term in terms)], missing, extra)
    y, counts = kind.observations(left, table)
    taken = [*read_names(left), *extra, *groupings, *(x for x in arguments.values() if isinstance(x, str))]
    design, x, shift = Design.fit(fixed, table, taken)
    recipe = Recipe(formula, design, arguments)
    serial = order_in_time(encode_groups([table[f"|{x}"].array for x in series])[0], argument_column(table, "time", None)) if series else None
    shift = shift + argument_column(table, "offset", 0.0)
    return MixedModel(MixedDesign(x, design.names, recipe.add(terms, table), shift if shift.any() else None, argument_column(table, "weights", None), serial, True), y, counts, kind, recipe)
