"""A posterior held as independent points with weights."""

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..models.model import Params
from ..numerics.inputs import Array, on_host
from ..numerics.weights import resample
from .posterior import Posterior


class WeightedPosterior(Posterior):
    """`draws["beta"]` has the shape (draws, ...), and the `weights` of the draws sum to 1."""

    values: Array
    weights: Array

    @property
    def draws(self) -> Params:
        return self.layout.split(self.values)

    def _chains(self) -> Array:
        return on_host(self.values)[None]

    def _weights(self) -> Array:
        return self.weights

    def _equally_weighted(self) -> Array:
        count = len(self.weights)
        chosen = np.random.default_rng(0).permutation(resample(self.weights, count, 0.5))
        return np.asarray(self.values)[None, chosen]

    def _marginal(self, name: str) -> Distribution:
        return self._from_draws(name)

    def _sample(self, key: Array, n: int) -> Array:
        return jax.random.choice(key, jnp.asarray(self.values), (n,), p=jnp.asarray(self.weights))

    def _statistics(self, levels: Array) -> tuple[Array, Array, Array, tuple[Array, ...]]:
        values, weights = np.asarray(self.values), np.asarray(self.weights)
        mean, used = weights @ values, weights != 0

        def quantiles(column: Array) -> Array:
            order = np.argsort(column)
            middles = np.cumsum(weights[used][order]) - weights[used][order] / 2
            return np.interp(middles[0] + levels * np.ptp(middles), middles, column[order])

        ends = np.reshape([quantiles(column) for column in values[used].T], (-1, len(levels)))
        return mean, np.sqrt(weights @ (values - mean) ** 2), ends.T, ()
