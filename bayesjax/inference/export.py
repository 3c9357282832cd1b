"""Draws as ArviZ holds them."""

import importlib.util
from typing import Any

import jax
import numpy as np
lazy import arviz

from ..models.binding import Binding
from ..models.densities import log_likelihoods, log_priors
from ..tracing.inputs import Array, refuse_too_many
from ..tracing.rows import map_rows


def pointwise_groups(binding: Binding, chains: Array) -> dict[str, Any]:
    """The observations with their log likelihoods, and the log priors.

    ArviZ knows no weights, so a row with a whole weight is written out that many times.
    """
    rows, program = chains.reshape(-1, chains.shape[-1]), log_likelihoods(binding)
    y, weights = np.asarray(binding.data.observations), binding.model.weights
    is_whole = weights is not None and not np.any(np.asarray(weights) % 1)
    copies = np.mean(weights) if is_whole else 1
    refuse_too_many(len(rows), int(program.code.shapes.size * max(copies, 1)), "to_arviz")
    fits = map_rows(program, rows)
    if is_whole:
        fits, y = (np.repeat(x, np.asarray(weights, int), axis) for x, axis in [(fits, 1), (y, 0)])
    elif weights is not None:
        fits = fits * np.reshape(weights, (1, -1, *[1] * (fits.ndim - 2)))
    groups = {"log_likelihood": {"y": fits}, "log_prior": map_rows(log_priors(binding), rows)}
    groups = jax.tree.map(lambda x: x.reshape(*chains.shape[:2], *x.shape[1:]), groups)
    return groups | {"observed_data": {"y": y}}


def to_data_tree(groups: dict[str, Any], labels: dict[str, dict[str, list[Any]]]) -> Any:
    """`labels` has, for some parameters, the name and the labels of each axis.

    A variable's name cannot hold a slash. Numbers named like "I(1 / x)" become the entries of one
    variable, "coefficients", with their names as its coordinate; an array gets a division sign.
    """
    if importlib.util.find_spec("arviz") is None:
        raise ImportError("to_arviz needs ArviZ: pip install arviz")

    def legal(name: Any) -> str:
        return str(name).replace("/", "∕")

    dims = {legal(name): list(map(legal, axes)) for name, axes in labels.items()}
    coords = {legal(axis): x for axes in labels.values() for axis, x in axes.items()}
    for group, variables in groups.items():
        slashed = {name: x for name, x in variables.items() if "/" in str(name) and x.ndim == 2}
        groups[group] = {legal(name): x for name, x in variables.items() if name not in slashed}
        if slashed:
            name = "coefficients" + "_" * ("coefficients" in variables)
            groups[group][name] = np.stack(list(slashed.values()), -1)
            dims[name], coords["term"] = ["term"], list(slashed)
    return arviz.from_dict(groups, coords=coords, dims=dims)
