"""A mixed model's linear predictor at new rows, with its uncertainty."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.base import Distribution
from ...distributions.draws import unchecked_draws
from ...distributions.families.real import Normal
from ...distributions.predictive import Predictive
from ...models.binding import Layout
from ...numerics.linalg.blocks import invert
from ...tracing.inputs import Array, is_traced, namespace, on_host, refuse_too_many
from ..field import Observed
from ..glm import Family
from .design import MixedDesign
from .elimination import Roots
from .factors import NewRows, free_name
from .fit import MixedFit
from .gaussian import Serial, cross
from .structure import Structure, arrange, build

# Nodes and weights for a normal linear predictor behind a link.
_SCORES = np.linspace(-6, 6, 481)
_MASSES = np.exp(-(_SCORES**2) / 2) / np.exp(-(_SCORES**2) / 2).sum()


def known_part(rows: NewRows, coef: Array, effects: Sequence[Array]) -> Array:
    """Xβ + Zb with b = 0 for new groups. `coef` and `effects` may have leading axes of draws."""
    if rows.x.shape[1] != coef.shape[-1]:
        raise ValueError(f"x has {rows.x.shape[1]} columns, but the fit {coef.shape[-1]}.")
    total = on_host(coef) @ rows.x.T
    for (_, codes, values), b in zip(rows.groups, map(on_host, effects), strict=True):
        total = total + namespace(b).einsum(
            "...nq,qn->...n", b[..., codes, :], values * (codes >= 0)
        )
    return total + namespace(total).broadcast_to(rows.offset, total.shape)


def new_group_variance(rows: NewRows, covariances: Sequence[Array]) -> Array:
    parts = [
        (values * (codes < 0), on_host(x))
        for (_, codes, values), x in zip(rows.groups, covariances, strict=True)
    ]
    return sum(namespace(x).einsum("an,...ab,bn->...n", z, x, z) for z, x in parts)


@jax.jit
def _leverages(
    z: Structure, serial: Serial, x: Array, weights: Array, roots: Roots, phi: Array
) -> Array:
    """The predictor's variance at a row is the slope of the log determinant in its weight."""
    if serial is not None:
        z, x, _ = serial.whiten(serial.from_unit(phi), z, x)

    def log_det(weights: Array) -> Array:
        matrix, found = cross(z, x, weights).eliminate(roots)
        return found + invert(matrix)[1]

    return jax.grad(log_det)(weights)


def known_variance(design: MixedDesign, rows: NewRows, fit: MixedFit, weights: Array) -> Array:
    """Var(Xβ + Zb | y) over known groups, by adding the new rows to the fit with no weight."""
    count, serial, values, codes = len(rows.x), design.serial, [], []
    for old, back, known, new in zip(
        design.values, design.z_back, design.codes, rows.groups, strict=True
    ):
        values.append(np.concatenate([old, back.T @ new.values * (new.codes >= 0)], 1))
        codes.append(np.concatenate([known, new.codes]))
    if serial is not None:
        previous = np.concatenate([serial.previous, design.rows + np.arange(count)])
        serial = dataclasses.replace(
            serial, previous=previous, gaps=np.pad(serial.gaps, (0, count))
        )
    counts = [len(factor.levels) for factor in design.factors]
    # New rows can pair groups in new ways, so that factors no longer nest.
    order, depth = arrange(
        codes, [*zip(map(len, values), counts, strict=True)], serial and serial.previous
    )
    roots = design.relative(fit.roots, fit.residual_sd)
    values, codes = [values[k] for k in order], [codes[k] for k in order]
    counts, roots = [counts[k] for k in order], [roots[k] for k in order]
    z = build(values, codes, counts, depth, serial and serial.previous)
    x = np.concatenate([design.x, design.x_back.T @ rows.x.T], 1)
    found = _leverages(z, serial, x, namespace(weights).pad(weights, (0, count)), roots, fit.phi)
    return on_host(found)[design.rows :] * (1.0 if fit.residual_sd is None else fit.residual_sd**2)


def through_link(
    family: Family, eta: Array, weights: Array, trials: Array, sigma: Array, mean: bool
) -> Distribution:
    """The law of an observation or of its mean, from (draws, rows) of the linear predictor."""
    refuse_too_many(len(eta), eta.shape[1], "predict")
    law: Any = family.law(
        eta.T,
        None if trials is None else np.reshape(trials, (-1, 1)),
        None if sigma is None else sigma.T,
    )
    return unchecked_draws(on_host(law.mean()).T, weights) if mean else Predictive(weights, law)


def normal_through_link(
    family: Family, centre: Array, sd: Array, trials: Array, mean: bool
) -> Distribution:
    refuse_too_many(len(_SCORES), len(centre), "predict")
    return through_link(
        family, centre[None] + _SCORES[:, None] * sd[None], _MASSES, trials, None, mean
    )


def from_fit(
    design: MixedDesign, trials: Array, rows: NewRows, fit: MixedFit, mean: bool
) -> Distribution:
    family, effects, weights = fit.about.family, [x.mean for x in fit.groups], np.ones(design.rows)
    if family.name != "gaussian":
        eta = known_part(design.own_rows(trials), fit.coef, effects)
        weights = Observed(family.law(eta, trials).mean(), trials, family).slopes(jnp.asarray(eta))[
            1
        ]
    centre = known_part(rows, fit.coef, effects)
    variance = known_variance(design, rows, fit, weights) + new_group_variance(
        rows, [*fit.covariances.values()]
    )
    if family.name != "gaussian":
        return normal_through_link(family, centre, variance**0.5, rows.trials, mean)
    # A row of zeros has a mean that is known exactly.
    return Normal(
        centre, (variance + (1e-300 if mean else fit.residual_sd**2 / rows.weights)) ** 0.5
    )


def has_precise_scales(fit: MixedFit) -> bool:
    """Whether every sd is known to about 5%, so that integrating over them would change nothing.

    The information about a log sd is twice the sum of the squares of its groups' reliabilities.
    """
    if is_traced(fit):
        return False
    with np.errstate(all="ignore"):
        pairs = zip(fit.groups, fit.sds.values(), strict=True)
        reliabilities = [1 - (np.asarray(x.sd) / np.asarray(sd)) ** 2 for x, sd in pairs]
    spare_rows = fit.about.rows - sum(x.sum() for x in reliabilities) - len(fit.names)
    return all(((x**2).sum(0) > 200).all() for x in reliabilities) and spare_rows > 200


def from_draws(
    design: MixedDesign,
    family: Family,
    rows: NewRows,
    joint: tuple[Layout, Array, Array],
    mean: bool,
) -> Distribution:
    """From draws of all the parameters and effects, with their layout and their weights."""
    layout, values, weights = joint
    refuse_too_many(len(values), len(rows.x), "predict")
    xp, draws, covariances, effects = namespace(values), layout.split(values), [], []
    for factor in design.factors:
        if (name := free_name(factor.name, design.names)) not in draws:
            raise ValueError("predict needs this model's posterior, with its group effects.")
        sds, size = xp.stack([draws[x] for x in factor.sd_names], 1), len(factor.terms)
        lower = (
            sum(
                draws[x][:, None, None] * np.outer(*np.eye(size)[[*at]])
                for at, x in factor.cor_names.items()
            )
            + np.eye(size)[None] / 2
        )
        covariances.append(sds[:, :, None] * (lower + lower.mT) * sds[:, None])
        effects.append(draws[name])
    eta = known_part(rows, values[:, : len(design.names)], effects)
    # One score for each draw gives every row its own marginal.
    scores = np.random.default_rng(0).standard_normal((len(values), 1))
    eta = eta + scores * new_group_variance(rows, covariances) ** 0.5
    sigma = draws.get(free_name("sigma", design.names))
    sigma = None if sigma is None else sigma[:, None] / np.reshape(rows.weights, (1, -1)) ** 0.5
    return through_link(family, eta, weights, rows.trials, sigma, mean)
