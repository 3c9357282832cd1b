"""Tests of hypotheses about a parameter, and Bayes factors between models."""

from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..conjugate import Update
from ..distributions.draws import Draws
from ..distributions.gridded import Gridded
from ..distributions.transformed import ConstrainedNormal
from ..models.priors import Flat, as_distribution
from ..numerics.estimate import show
from ..numerics.special import log1mexp, log_sum_exp
from ..tracing.inputs import MASS, NUMBER, Array, ArrayLike, checked, namespace, on_host, require
from ..tracing.loops import select
from .comparison import IMPROPER, evidences
from .expectation import scalar


class HypothesisTest(eqx.Module):
    """Odds and the Bayes factor, all in favour of the null. The logarithms never overflow."""

    log_prior_odds: Array
    log_bayes_factor: Array

    @property
    def log_posterior_odds(self) -> Array:
        return self.log_prior_odds + self.log_bayes_factor

    @property
    def prior_odds(self) -> Array:
        return jnp.exp(self.log_prior_odds)

    @property
    def posterior_odds(self) -> Array:
        return jnp.exp(self.log_posterior_odds)

    @property
    def bayes_factor(self) -> Array:
        return jnp.exp(self.log_bayes_factor)

    @property
    def log_prob_null(self) -> Array:
        return jax.nn.log_sigmoid(self.log_posterior_odds)

    @property
    def prob_null(self) -> Array:
        """P(H0 | y)."""
        return jax.nn.sigmoid(self.log_posterior_odds)

    def __repr__(self) -> str:
        return show(self, log_bayes_factor=self.log_bayes_factor, prob_null=self.prob_null)


@jax.jit
def _log_odds(law: Any, lower: Array, upper: Array) -> Array:
    """Of [lower, upper] against the rest, from whichever tails keep their digits."""
    lower = jnp.ceil(lower) - 1 if law.is_discrete else lower
    shape = np.broadcast_shapes(lower.shape, upper.shape, law.batch_shape)
    ends = jnp.stack([jnp.broadcast_to(end, shape) for end in (lower, upper)])
    (below, to_upper), (from_lower, above) = law._log_tails(ends)
    whole, part = select(below < above, (to_upper, below), (from_lower, above))
    inside = whole + log1mexp(jnp.minimum(part - jnp.maximum(whole, -1e300), 0.0))
    odds = inside - log_sum_exp(jnp.stack([below, above], -1))
    return odds * jnp.where(law._is_undefined() | jnp.isnan(ends).any(0), jnp.nan, 1.0)


def test(prior: Any, posterior: Any, null: Any, *, prior_prob: ArrayLike = None) -> HypothesisTest:
    """Test a hypothesis about a parameter against its complement.

    Args:
        prior: The parameter's prior, which must be proper.
        posterior: Its posterior, or the exact update that holds it.
        null: An interval `(lower, upper)`, where None is infinite; or a point. A point is compared
            with the whole prior by their evidences, whose ratio is exactly the posterior density
            over the prior density. That needs an exact posterior.
        prior_prob: P(H0). By default the prior's own mass on an interval, and ½ for a point.

    >>> print(f"{bj.test(bj.Beta(1, 1), bj.Beta(1901, 101), null=(0.5, 1)).log_bayes_factor:.6f}")
    993.048491
    """
    if (
        isinstance(prior := as_distribution(prior), Flat)
        or getattr(posterior, "proper", True) is False
    ):
        raise ValueError(IMPROPER)
    posterior = posterior.posterior if isinstance(posterior, Update) else posterior
    prior, posterior = scalar(prior, "prior"), scalar(posterior, "posterior")
    if isinstance(null, tuple | list):
        if len(null) != 2:
            raise ValueError(f"null must be (lower, upper) or a point, but is {null!r}.")
        lower = checked(-np.inf if null[0] is None else null[0], "null", NUMBER)
        upper = checked(np.inf if null[1] is None else null[1], "null", NUMBER)
        upper = require(
            on_host(lower) <= on_host(upper), upper, "null must not end below its start"
        )
        odds = on_host(_log_odds(prior, lower, upper))
        message = "The prior must have mass both inside and outside null, for finite log odds"
        odds = require(abs(odds) < np.inf, odds, message)
        factor = _log_odds(posterior, lower, upper) - odds
        if isinstance(getattr(posterior, "components", posterior), Draws | Gridded):
            message = "An estimated posterior is blind so far into its tail: fit both hypotheses "
            message += "and use bj.bayes_factor. Its log odds must be within ±18"
            factor = require(abs(on_host(factor) + odds) < 18, factor + odds, message) - odds
    else:
        laws = (getattr(law, "components", law) for law in (prior, posterior))
        if any(isinstance(law, Draws | ConstrainedNormal | Gridded) for law in laws):
            raise ValueError(
                "A point null needs exact densities: an estimate of one can be off by many orders "
                "of magnitude in a tail. Fit both models and use bj.bayes_factor: the null may be "
                "a Model with no parameter."
            )
        height, odds = on_host(prior.log_prob(null)), np.zeros(())
        height = require(
            abs(height) < np.inf, height, "The log prior density at null must be finite"
        )
        factor = posterior.log_prob(null) - height
    if prior_prob is not None:
        odds = jax.scipy.special.logit(checked(prior_prob, "prior_prob", MASS))
    return HypothesisTest(*jnp.broadcast_arrays(odds, factor))


test.__test__ = False  # type: ignore[attr-defined]  # or pytest collects it wherever it is imported


class BayesFactor(eqx.Module):
    """The evidence of one model over another's: its `log`, that number's `error`, its `value`."""

    log: Array
    error: Array

    @property
    def value(self) -> Array:
        return jnp.exp(self.log)

    def __repr__(self) -> str:
        return show(self, log=self.log, error=self.error)


def bayes_factor(a: Any, b: Any, *, shared: Iterable[str] = ()) -> BayesFactor:
    """The Bayes factor in favour of `a`, for two posteriors or exact updates, by any routes.

    Refuses improper priors, fits that are not `ok`, and fits to different observations (NaN under
    a transformation). For a `LogDensity`, the function itself has to include every constant.

    Args:
        shared: Nuisance parameters with the same meaning and improper prior in both models, such
            as the residual scale of a t-test, so that its arbitrary constant cancels.
    """
    (first, second), errors = evidences({"a": a, "b": b}, shared)
    return BayesFactor(first - second, namespace(errors).hypot(*errors))
