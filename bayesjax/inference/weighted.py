"""A posterior held as independent points with weights."""

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..tracing.inputs import Array, on_host
from .posterior import Posterior


class WeightedPosterior(Posterior):
    """`points` of the parameters with `masses` that sum to 1, from which summaries are made."""

    points: Array
    masses: Array

    @property
    def weights(self) -> Array:
        """Those of `draws`, which are equal."""
        return np.full(self.masses.shape, 1 / self.masses.shape[-1])

    def _chains(self) -> Array:
        return on_host(self.points)[None]

    def _weights(self) -> Array:
        return self.masses

    def _marginal(self, name: str) -> Distribution:
        return self._from_draws(name)

    def _sample(self, key: Array, n: int) -> Array:
        return jax.random.choice(key, jnp.asarray(self.points), (n,), p=jnp.asarray(self.masses))

    def _statistics(self, levels: Array) -> tuple[Array, Array, Array, tuple[Array, ...]]:
        values, weights = np.asarray(self.points), np.asarray(self.masses)
        mean, used = weights @ values, weights != 0

        def quantiles(column: Array) -> Array:
            order = np.argsort(column)
            middles = np.cumsum(weights[used][order]) - weights[used][order] / 2
            return np.interp(middles[0] + levels * np.ptp(middles), middles, column[order])

        ends = np.reshape([quantiles(column) for column in values[used].T], (-1, len(levels)))
        return mean, np.sqrt(weights @ (values - mean) ** 2), ends.T, ()
