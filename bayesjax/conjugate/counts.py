"""Updates for chances and rates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from ..distributions.families.compound import (
    BetaBinomial,
    DirichletMultinomial,
    Lomax,
    log_multinomial,
)
from ..distributions.families.counts import NegativeBinomial
from ..distributions.families.gamma import Gamma
from ..distributions.families.multivariate import Dirichlet
from ..distributions.families.unit import Beta
from ..numerics.special import log_beta, log_binomial, log_poisson, safe_log, with_logs
from ..tracing.inputs import (
    BINARY,
    COUNT,
    NONNEGATIVE,
    Array,
    ArrayLike,
    broadcast,
    checked,
    namespace,
    on_host,
    require,
)
from .update import Step, Update, either, evidence, observations, total_of, unpack, update


class BinomialUpdate(Update):
    is_discrete = True

    def predictive(self, trials: ArrayLike = 1) -> Any:
        """The successes in further trials: a `BetaBinomial`."""
        trials = checked(trials, "trials", COUNT)
        return self._mix(lambda p, trials: BetaBinomial(trials, p.a, p.b), trials=trials)


def _binomial(prior: Beta, successes: Array, trials: Array) -> Step:
    failures = trials - successes
    posterior = Beta(prior.a + successes, prior.b + failures)
    log_evidence = evidence(
        prior, posterior, lambda p: log_binomial(successes, failures, *with_logs(p))
    )
    return Step(
        posterior, jnp.where(trials == 0, 0 * log_evidence, log_evidence), prior.a + prior.b, trials
    )


def binomial(
    prior: Any, successes: ArrayLike = None, trials: ArrayLike = None, *, y: ArrayLike = None
) -> BinomialUpdate:
    """Update a Beta prior for a chance: Beta(a + successes, b + trials - successes).

    Give counts, or the outcomes `y` as 0 and 1.

    >>> bj.conjugate.binomial(bj.Beta(7, 4), successes=23, trials=30).posterior
    Beta(a=30, b=11)
    """
    law, raw = unpack(prior, "binomial", Beta), None
    if either("binomial", y, successes=successes, trials=trials):
        y = observations(y, BINARY)
        successes, trials = total_of(y), y.shape[-1]
        raw = y, _log_one_order(successes, float(trials))
    successes, trials = checked(successes, "successes", COUNT), checked(trials, "trials", COUNT)
    successes, trials = broadcast(successes=successes, trials=trials)
    is_possible = on_host(successes) <= on_host(trials)
    successes = require(is_possible, successes, "successes must be at most trials")
    return update(BinomialUpdate, _binomial, law, {"successes": successes, "trials": trials}, raw)


@jax.jit
def _log_one_order(successes: Array, trials: Array) -> Array:
    return log_beta(successes + 1, trials - successes + 1) + jnp.log1p(trials)


class PoissonUpdate(Update):
    is_discrete = True

    def predictive(self, exposure: ArrayLike = 1.0) -> Any:
        """The count in a further exposure: a `NegativeBinomial`."""

        def predict(rate: Gamma, exposure: Array) -> NegativeBinomial:
            return NegativeBinomial(rate.shape, mean=rate.shape * (exposure / rate.rate))

        return self._mix(predict, exposure=checked(exposure, "exposure", NONNEGATIVE))


def _log_count(count: Array, mean: Array) -> Array:
    return log_poisson(count, mean, safe_log(mean))


def _poisson(prior: Gamma, total: Array, exposure: Array) -> Step:
    posterior = Gamma(prior.shape + total, prior.rate + exposure)
    log_evidence = evidence(prior, posterior, lambda rate: _log_count(total, rate * exposure))
    return Step(posterior, log_evidence, prior.rate, exposure)


def poisson(
    prior: Any, y: ArrayLike = None, exposure: ArrayLike = 1.0, *, total: ArrayLike = None
) -> PoissonUpdate:
    """Update a Gamma prior for a rate: Gamma(shape + total, rate + exposure).

    Give the counts `y` with the exposure of each, or their `total` with the total exposure.
    """
    law, is_raw = unpack(prior, "poisson", Gamma), either("poisson", y, total=total)
    counts = {"y": observations(y, COUNT)} if is_raw else {"total": checked(total, "total", COUNT)}
    exposure = checked(exposure, "exposure", NONNEGATIVE)
    if is_raw and exposure.shape[-1:] not in [(), (1,), counts["y"].shape[-1:]]:
        raise ValueError(f"exposure has shape {exposure.shape}, but y has {counts['y'].shape}.")
    total, exposure = broadcast(**counts, exposure=exposure)
    is_possible = (on_host(exposure) > 0) | (on_host(total) == 0)
    exposure, raw = require(is_possible, exposure, "exposure must be positive for a count"), None
    if is_raw:
        raw, total, exposure = (
            (total, _log_split(total, exposure)),
            total_of(total),
            total_of(exposure),
        )
    return update(PoissonUpdate, _poisson, law, {"total": total, "exposure": exposure}, raw)


@jax.jit
def _log_split(counts: Array, exposure: Array) -> Array:
    whole = jnp.sum(exposure, -1, keepdims=True)
    return log_multinomial(counts, exposure / jnp.where(whole > 0, whole, 1.0))


class ExponentialUpdate(Update):
    def predictive(self) -> Any:
        """A further waiting time: a `Lomax`."""
        return self._mix(lambda rate: Lomax(rate.shape, rate.rate))


def _exponential(prior: Gamma, n: Array, total: Array) -> Step:
    posterior = Gamma(prior.shape + n, prior.rate + total)
    log_evidence = evidence(prior, posterior, lambda rate: n * jnp.log(rate) - rate * total)
    return Step(posterior, log_evidence, prior.shape, n)


def exponential(
    prior: Any, y: ArrayLike = None, *, n: ArrayLike = None, total: ArrayLike = None
) -> ExponentialUpdate:
    """Update a Gamma prior for the rate of waiting times: Gamma(shape + n, rate + total).

    Give the times `y`, or the number of events `n` and the `total` time, censored spells included.
    Both give the evidence of the times themselves. `shrinkage` applies to the reciprocal mean.
    """
    law, raw = unpack(prior, "exponential", Gamma), None
    if either("exponential", y, n=n, total=total):
        y = observations(y, NONNEGATIVE)
        n, total, raw = y.shape[-1], total_of(y), (y, 0.0)
    statistics = {"n": checked(n, "n", COUNT), "total": checked(total, "total", NONNEGATIVE)}
    return update(ExponentialUpdate, _exponential, law, statistics, raw)


class MultinomialUpdate(Update):
    is_discrete = True

    def predictive(self, trials: ArrayLike = 1) -> DirichletMultinomial:
        """The counts by category in further trials."""
        return DirichletMultinomial(trials, self.posterior.concentration)


def _multinomial(prior: Dirichlet, counts: Array) -> Step:
    trials, a = jnp.sum(counts, -1), prior.concentration
    log_evidence = DirichletMultinomial(trials, a)._log_prob(counts)
    return Step(Dirichlet(a + counts), log_evidence, jnp.sum(a, -1), trials)


def multinomial(prior: Any, counts: ArrayLike = None, *, y: ArrayLike = None) -> MultinomialUpdate:
    """Update a Dirichlet prior for the chances of k categories: Dirichlet(concentration + counts).

    Give the `counts` on the last axis, or the labels `y` from 0 to k - 1.
    """
    law, raw = unpack(prior, "multinomial", Dirichlet), None
    (size,) = law[0].event_shape
    if either("multinomial", y, counts=counts):
        y = on_host(observations(y, COUNT))
        y = require(y < size, y, f"y must be a label below {size}")
        xp = namespace(y)
        counts = xp.stack([total_of((y == label) + 0 * y) for label in range(size)], -1)
        raw = y, xp.sum(gammaln(counts + 1), -1) - gammaln(y.shape[-1] + 1.0)
    counts = checked(counts, "counts", COUNT)
    if counts.shape[-1:] != (size,):
        raise ValueError(f"counts has shape {counts.shape}, but the prior has {size} categories.")
    return update(MultinomialUpdate, _multinomial, law, {"counts": counts}, raw)
