"""Borrowing strength across many items: a shared prior from their data, and shrunken ratings."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.families.gamma import Gamma
from ..distributions.families.real import Normal
from ..distributions.families.unit import Beta
from ..distributions.supports import real
from ..inference.modes import find_mode
from ..inference.result import Result
from ..inference.search import Search
from ..models.model import LogDensity
from ..models.problem import Problem
from ..numerics.special import sigmoid
from ..tracing.inputs import (
    FINITE,
    NONNEGATIVE,
    Array,
    ArrayLike,
    as_float,
    broadcast,
    checked,
    namespace,
    on_host,
    require,
)
from .counts import binomial, exponential, poisson
from .normal import normal

# The least relative variance of a fitted prior, which stands for "the items do not differ".
# Any smaller, and rounding would swamp the Hessian there.
_FLOOR = 1e-8


def weighted_rating(
    rating: ArrayLike, votes: ArrayLike, prior_mean: ArrayLike, prior_votes: ArrayLike
) -> Array:
    """(R v + C m) / (v + m): a mean rating R from v votes, shrunk to C with the weight of m votes.

    An item without votes gets C, even if its rating is NaN.

    >>> print(bj.conjugate.weighted_rating([9.5, 8.5], votes=[2, 198], prior_mean=7, prior_votes=2))
    [8.25  8.485]
    """
    rating, votes, mean, weight = map(
        on_host,
        broadcast(
            rating=as_float(rating, "rating"),
            votes=checked(votes, "votes", NONNEGATIVE),
            prior_mean=checked(prior_mean, "prior_mean", FINITE),
            prior_votes=checked(prior_votes, "prior_votes", NONNEGATIVE),
        ),
    )
    rating = checked(namespace(rating, votes).where(votes == 0, 0.0, rating), "rating", FINITE)
    total = require(votes + weight > 0, votes + weight, "votes + prior_votes must be positive")
    return (rating * votes + mean * weight) / total


class PriorFit(Result):
    """A prior estimated by marginal likelihood.

    Attributes:
        prior: The estimate.
        log_evidence: The total over the items, at the estimate.
        singular: Whether the items differ by no more than chance. The prior is then as good as a
            point, and pools them completely.
    """

    prior: Any
    log_evidence: Array
    singular: Array
    diagnostics: Search

    def _problems(self) -> list[str]:
        return [
            "The marginal likelihood has no maximum, as when every item is all successes or all "
            "failures, or there are no events. Choose the prior by other means."
        ]

    def __repr__(self) -> str:
        return f"PriorFit({self.prior!r}; {self._status()})"


@jax.jit(static_argnums=0)
def _build(family: Callable[..., Any], x: Array, centre: Array, unit: Array) -> Any:
    # As a square, a spread of zero is an ordinary maximum and not a limit.
    location, variance = centre + unit * x[0], x[1] ** 2 + _FLOOR
    if family is binomial:
        return Beta(sigmoid(location) / variance, sigmoid(-location) / variance)
    if family is normal:
        return Normal(location, unit * jnp.sqrt(variance))
    return Gamma(1 / variance, jnp.exp(-location) / variance)


def fit_prior(family: Callable[..., Any], **statistics: ArrayLike) -> PriorFit:
    """The prior that many items share, by maximum marginal likelihood (empirical Bayes).

    Args:
        family: `binomial`, `poisson`, `exponential` or `normal`, from this module.
        statistics: That function's sufficient statistics, with one entry for each item.

    >>> data = {"successes": [1, 9, 4, 15, 2], "trials": 20}
    >>> prior = bj.conjugate.fit_prior(bj.conjugate.binomial, **data).prior
    >>> bj.conjugate.binomial(prior, **data).posterior.batch_shape
    (5,)
    """
    if family not in (binomial, poisson, exponential, normal):
        raise TypeError("family must be conjugate.binomial, poisson, exponential or normal.")
    data = {name: on_host(as_float(value, name)) for name, value in statistics.items()}
    # An update from a harmless prior checks the data, and gives a rough estimate for each item.
    vague = {binomial: Beta(0.5, 0.5), normal: Normal(0, 1e100)}.get(family, Gamma(0.5, 1e-100))
    rough = family(vague, **data).posterior
    if np.prod(rough.batch_shape) < 2:
        raise ValueError("fit_prior needs sufficient statistics for at least two items.")
    # The search is relative to a typical item, so that units do not matter.
    centre = jnp.median(rough.support.unconstrain(rough.mean()))
    unit = jnp.median(rough.sd()) if family is normal else 1.0

    def log_evidence(params: Any) -> Array:
        return jnp.sum(family(_build(family, params["x"], centre, unit), **data).log_evidence)

    problem = Problem(LogDensity(log_evidence, {"x": real(2)}), None, {"x": [0.0, 0.5]})
    mode = find_mode(problem.target, problem.start)
    prior = _build(family, mode.values, centre, unit)
    singular = mode.values[1] ** 2 < _FLOOR
    return PriorFit(mode.ok, prior, mode.log_density, singular, mode.diagnostics)._warn()
