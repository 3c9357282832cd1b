"""Expected Fisher information, by the chain rule from each family's own.

A family states its information as a quadratic form: `_form(law, d, moving)` is E[(score · d)²] for
a change `d` of its parameters, held in a pytree like the law. `moving` says which of them change.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import polygamma

from ..distributions.custom import atoms, masses
from ..distributions.families.categorical import Categorical
from ..distributions.families.compound import DirichletMultinomial, Lomax
from ..distributions.families.counts import NegativeBinomial, Poisson, Trials
from ..distributions.families.gamma import Gamma, InverseGamma
from ..distributions.families.multivariate import Dirichlet, MultivariateNormal, Ordered
from ..distributions.families.positive import Exponential, Folded, LogNormal
from ..distributions.families.real import Cauchy, Normal, StudentT
from ..distributions.families.unit import Beta, Uniform
from ..distributions.mixture import Mixture
from ..distributions.univariate import Univariate
from ..tracing.inputs import Array

_trigamma = functools.partial(polygamma, 1)


class NotRegularError(ValueError):
    """The likelihood has no Fisher information."""


def _refuse_moving_bounds(law: Any, moving: Any) -> None:
    if getattr(moving, "lower", None) or getattr(moving, "upper", None):
        raise NotRegularError(
            f"The support of {type(law).__name__} depends on the parameters, so the likelihood is "
            "not regular and has no Fisher information."
        )


def _mean_square_score(law: Any, d: Any, points: Array, weights: Array) -> Array:
    _, scores = jax.jvp(lambda law: law._log_prob(points, False), (law,), (d,))
    return jnp.sum(weights * jnp.where(weights == 0, 0.0, scores) ** 2, 0)


@functools.singledispatch
def _form(law: Any, d: Any, moving: Any) -> Array:
    """By summation or quadrature, for a scalar family without a formula."""
    if not isinstance(law, Univariate):
        raise TypeError(f"{type(law).__name__} has no exact information: give a key to simulate.")
    _refuse_moving_bounds(law, moving)
    points, log_weights = atoms(law)
    return _mean_square_score(law, d, points, masses(law, points, log_weights))


@_form.register
def _(law: Mixture, d: Any, moving: Any) -> Array:
    _refuse_moving_bounds(law.components, moving.components)
    points, log_weights = atoms(law.components)
    weights = law.weights * masses(law.components, points, log_weights)
    pooled = (jnp.concatenate(jnp.moveaxis(x, -1, 0)) for x in (points, weights))
    return _mean_square_score(law, d, *pooled)


@_form.register
def _(law: Uniform, d: Any, moving: Any) -> Array:
    _refuse_moving_bounds(law, moving)
    return 0 * d.lower


@_form.register(LogNormal)
@_form.register(Normal)
def _(law: Any, d: Any, moving: Any) -> Array:
    return (d.loc**2 + 2 * d.scale**2) / law.scale**2


@_form.register
def _(law: Cauchy, d: Any, moving: Any) -> Array:
    return (d.loc**2 + d.scale**2) / (2 * law.scale**2)


@_form.register
def _(law: StudentT, d: Any, moving: Any) -> Array:
    n, stretch = law.df, d.scale / law.scale
    total = ((n + 1) * (d.loc / law.scale) ** 2 + 2 * n * stretch**2) / (n + 3)
    if not moving.df:
        return total
    few, inverse = jnp.minimum(n, 500.0), 1 / jnp.maximum(n, 500.0)
    direct = (_trigamma(few / 2) - _trigamma((few + 1) / 2)) / 4
    direct -= (few + 5) / (2 * few * (few + 1) * (few + 3))
    series = inverse**4 * (3.5 - inverse * (13 - 39.5 * inverse))  # where those terms cancel
    cross = 4 * stretch * d.df / ((n + 1) * (n + 3))
    return total - cross + jnp.where(n < 500, direct, series) * d.df**2


@_form.register
def _(law: Folded, d: Any, moving: Any) -> Array:
    whole, change = jax.jvp(lambda law: law._unfolded(), (law,), (d,))
    return _form(whole, change, moving)


@_form.register
def _(law: Exponential, d: Any, moving: Any) -> Array:
    return (d.rate / law.rate) ** 2


@_form.register(InverseGamma)
@_form.register(Gamma)
def _(law: Any, d: Any, moving: Any) -> Array:
    stretch = d.rate / law.rate if isinstance(law, Gamma) else d.scale / law.scale
    return _trigamma(law.shape) * d.shape**2 - 2 * d.shape * stretch + law.shape * stretch**2


@_form.register
def _(law: Lomax, d: Any, moving: Any) -> Array:
    a, stretch = law.shape, d.scale / law.scale
    return (d.shape / a) ** 2 - 2 * d.shape * stretch / (a + 1) + a / (a + 2) * stretch**2


def _dirichlet_form(a: Array, d: Array) -> Array:
    return jnp.sum(_trigamma(a) * d**2, -1) - _trigamma(a.sum(-1)) * d.sum(-1) ** 2


@_form.register
def _(law: Beta, d: Any, moving: Any) -> Array:
    return _dirichlet_form(jnp.stack([law.a, law.b], -1), jnp.stack([d.a, d.b], -1))


@_form.register
def _(law: Dirichlet, d: Any, moving: Any) -> Array:
    return _dirichlet_form(law.concentration, d.concentration)


@_form.register
def _(law: DirichletMultinomial, d: Any, moving: Any) -> Array:
    a, change, each = law.concentration, d.concentration, law.marginals()
    counts, log_weights = atoms(each)
    expected = jnp.sum(masses(each, counts, log_weights) * _trigamma(a + counts), 0)
    lost = (
        jnp.sum(expected * change**2, -1) - _trigamma(a.sum(-1) + law.trials) * change.sum(-1) ** 2
    )
    return _dirichlet_form(a, change) - lost


@_form.register
def _(law: Trials, d: Any, moving: Any) -> Array:
    p, q, _, _ = law._chance()
    each = d._probs**2 / (p * q) if law._logits is None else p * q * d._logits**2
    return getattr(law, "trials", 1.0) * each


@_form.register
def _(law: Poisson, d: Any, moving: Any) -> Array:
    # A rate of exactly 0 is a row without exposure.
    rate = jnp.where(law.rate == 0, 1.0, law.rate)
    return (d.rate / jnp.sqrt(rate)) ** 2


@_form.register
def _(law: NegativeBinomial, d: Any, moving: Any) -> Array:
    if moving.r:
        return _form.dispatch(object)(law, d, moving)
    return law.r * d.odds**2 / (law.odds * (1 + law.odds))


@_form.register
def _(law: Categorical, d: Any, moving: Any) -> Array:
    centred = d.logits - jnp.sum(law.probs * d.logits, -1, keepdims=True)
    return jnp.sum(law.probs * centred**2, -1)


@_form.register
def _(law: MultivariateNormal, d: Any, moving: Any) -> Array:
    solve = functools.partial(jax.scipy.linalg.solve_triangular, law.cholesky, lower=True)
    total = jnp.sum(solve(d.loc[..., None]) ** 2, (-2, -1))
    if not moving.cholesky:
        return total
    turn = solve(jnp.tril(d.cholesky))
    return total + jnp.sum((turn + turn.mT) ** 2, (-2, -1)) / 2


@_form.register
def _(law: Ordered, d: Any, moving: Any) -> Array:
    return law.size * _form(law.base, d.base, moving.base)


def expected_information(
    law_at: Callable[[Array], Any], x: Array, moving: Any, copies: Array
) -> Array:
    """The information about `x` in so many `copies` of each element of `law_at(x)`."""
    law, change = jax.linearize(law_at, x)

    def half_form(direction: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):
            return jnp.sum(copies * _form(law, change(direction), moving)) / 2

    # The gradient of half a quadratic form is the product with its matrix.
    return jax.vmap(jax.grad(half_form))(jnp.eye(len(x)))
