"""The update for a normal mean with known variance."""

from typing import Any

import jax
import jax.numpy as jnp

from ..distributions.families.real import Normal
from ..distributions.supports import Interval
from ..models.priors import Flat
from ..numerics.special import LOG_2PI
from ..tracing.inputs import COUNT, FINITE, POSITIVE, Array, ArrayLike, checked
from .update import Step, Update, either, observations, unpack, update


class NormalUpdate(Update):
    sd: Array

    def predictive(self, n: ArrayLike = 1, sd: ArrayLike = None) -> Any:
        """The mean of `n` further observations, which by default have the same `sd`."""
        sd = self.sd if sd is None else checked(sd, "sd", POSITIVE)

        def predict(mean: Normal, noise: Array) -> Normal:
            return Normal(mean.loc, (mean.scale**2 + noise) ** 0.5)

        return self._mix(predict, noise=jnp.asarray(sd**2 / checked(n, "n", POSITIVE)))


def _normal(prior: Normal | Flat, mean: Array, n: Array, sd: Array) -> Step:
    if isinstance(prior, Flat):
        return Step(Normal(mean, sd / jnp.sqrt(n)), jnp.zeros_like(mean), jnp.zeros_like(sd), n)
    size = (sd / prior.scale) ** 2
    posterior = Normal((size * prior.loc + n * mean) / (size + n), sd / jnp.sqrt(size + n))
    spread = jnp.hypot(prior.scale, sd / jnp.sqrt(jnp.maximum(n, 1)))
    return Step(posterior, Normal(prior.loc, spread)._log_prob(mean) * (n > 0), size, n)


@jax.jit
def _summarise(y: Array, sd: Array) -> tuple[Array, Array]:
    """The mean, and the log density of the observations given it."""
    n = y.shape[-1]
    mean = jnp.sum(y, -1) / max(n, 1)
    squares = jnp.sum((y - mean[..., None]) ** 2, -1) / sd**2
    return mean, -(squares + max(n - 1, 0) * (LOG_2PI + 2 * jnp.log(sd)) + jnp.log(max(n, 1))) / 2


def normal(
    prior: Any, y: ArrayLike = None, *, sd: ArrayLike, mean: ArrayLike = None, n: ArrayLike = None
) -> NormalUpdate:
    """Update a Normal or `Flat()` prior for a mean, from observations with a known `sd`.

    Precisions add, and the posterior mean is the average that they weight. Give the observations
    `y`, or their `mean` and number `n`. An array of sds has one for each data set of a batch.
    """
    law, raw, sd = unpack(prior, "normal", Normal, Flat), None, checked(sd, "sd", POSITIVE)
    is_flat, support = isinstance(law[0], Flat), law[0].support
    if not isinstance(support, Interval) or jax.tree.leaves(support):
        raise TypeError("A flat prior for conjugate.normal must cover the whole line: bj.Flat().")
    if either("normal", y, mean=mean, n=n):
        y = observations(y, FINITE)
        if y.ndim == 1 and sd.shape == y.shape and len(y) > 1:
            raise ValueError(
                "sd has one entry for each observation. For separate posteriors give mean=y, n=1; "
                "for one pooled posterior chain the updates."
            )
        (mean, given_mean), n = _summarise(y, sd), y.shape[-1]
        raw = y, given_mean
    n = checked(checked(n, "n", COUNT), "Under a flat prior, n", POSITIVE) if is_flat else n
    statistics = {"mean": checked(mean, "mean", FINITE), "n": checked(n, "n", COUNT), "sd": sd}
    return update(NormalUpdate, _normal, law, statistics, raw, more=(sd,), hashed=2)
