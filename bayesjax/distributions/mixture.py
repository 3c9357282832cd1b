"""Finite mixtures of one scalar family."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.special import log_weighted_sum, safe_log
from ..tracing.inputs import PROBABILITY, Array, ArrayLike, broadcast, checked
from .families.categorical import normalised, pick
from .pairs import complete_tails
from .supports import Interval
from .univariate import Point, Univariate


class Mixture(Univariate):
    """A draw from component k with probability `weights[..., k]`.

    Args:
        weights: Probabilities on the last axis.
        components: A scalar distribution whose last batch axis runs over the components.

    >>> print(bj.Mixture([0.5, 0.5], bj.Normal([0, 200], 1)).hpd(0.95))
    [-1.95996, 1.95996] ∪ [198.04, 201.96]
    """

    weights: Array
    components: Univariate

    def __init__(self, weights: ArrayLike, components: Univariate) -> None:
        if not isinstance(components, Univariate) or not components.batch_shape:
            raise TypeError(
                "Mixture's components must be one scalar distribution with the components on its "
                "last axis, such as bj.Normal([0, 5], 1)."
            )
        weights = checked(weights, "Mixture's weights", PROBABILITY)
        weights, batch = normalised(weights, "Mixture's weights"), components.batch_shape
        if weights.shape[-1] != batch[-1]:
            raise ValueError(f"Mixture has {weights.shape[-1]} weights for {batch[-1]} components.")
        self.weights, _ = broadcast(weights=weights, components=np.broadcast_to(0.0, batch))
        self.components = components._broadcast(self.weights.shape)

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return self.weights.shape[:-1]

    @property
    def is_discrete(self) -> bool:
        return self.components.is_discrete

    @property
    def _pieces(self) -> int:  # type: ignore[override]
        return self.weights.shape[-1] + self.components._pieces - 1

    @property
    def support(self) -> Interval:
        inner = self.components.support
        lower = inner.lower.min(-1) if np.ndim(inner.lower) else inner.lower
        upper = inner.upper.max(-1) if np.ndim(inner.upper) else inner.upper
        return Interval(lower, upper, shape=self.batch_shape)

    def _mix(self, log_values: Array) -> Array:
        """The log of the weighted sum."""
        return log_weighted_sum(self.weights, log_values)

    def _mix_tails(self, log_cdfs: Array, log_sfs: Array) -> tuple[Array, Array]:
        return complete_tails(self._mix(log_cdfs), self._mix(log_sfs))

    def _log_prob(self, x: Array, whole: bool = True) -> Array:
        return self._mix(self.components._log_prob(x[..., None], whole))

    def _log_density(self, x: Array) -> Array:
        return self._log_prob(x)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return self._mix_tails(*self.components._log_tails(x[..., None]))

    def _shares_coordinate(self) -> bool:
        """Whether all components have the mixture's support, and so its free coordinate."""
        inner = self.components.support
        return self.is_discrete or not (np.ndim(inner.lower) or np.ndim(inner.upper))

    def _locator(self) -> Callable[[Array], Point]:
        if not self._shares_coordinate():
            return super()._locator()
        inner = self.components._locator()

        def locate(free: Array) -> Point:
            each = inner(free[..., None])
            tails = self._mix_tails(each.log_cdf, each.log_sf)
            return Point(self._mix(each.log_density), each.log_slope[..., 0], *tails)

        return locate

    def _own_coordinate(self, free: Array) -> Array:
        """Free coordinates of the components, on the last axis, as those of the mixture."""
        if self._shares_coordinate():
            return free
        values = jnp.moveaxis(self.components._from_free(free), -1, 0)
        return jnp.moveaxis(self.support.unconstrain(values), 0, -1)

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        guesses, scales = self.components._guess(p[..., None], q[..., None])
        guess = jnp.sum(self.weights * self._own_coordinate(guesses), -1)
        return guess, jnp.min(jnp.broadcast_to(scales, guesses.shape), -1)

    def _landmarks(self, tails: Array) -> Array:
        each = self._own_coordinate(self.components._landmarks(tails))
        return jnp.moveaxis(each, -1, 0).reshape(-1, *self.batch_shape)

    def _free_range(self) -> tuple[Array, Array]:
        shape, limits = self.weights.shape, super()._free_range()
        ends = (jnp.broadcast_to(end, shape) for end in self.components._free_range())
        lowest, highest = (jnp.clip(self._own_coordinate(end), *limits) for end in ends)
        return lowest.min(-1), highest.max(-1)

    def _turns(self) -> Array:
        return self._find_turns()

    def _mode(self) -> Array:
        return self._find_mode()

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        label_key, key = jax.random.split(key)
        labels = jax.random.categorical(label_key, safe_log(self.weights), shape=shape)
        return pick(self.components._sample(key, (*shape, self.weights.shape[-1])), labels)

    def _average(self, values: Array) -> Array:
        is_void = (self.weights == 0) & ~jnp.isfinite(values)
        return jnp.sum(self.weights * jnp.where(is_void, 0.0, values), -1)

    def _reciprocal_moments(self) -> tuple[Array, Array]:
        return self._pool(*self.components._reciprocal_moments())

    def _mean(self) -> Array:
        return self._average(self.components._mean())

    def _pool(self, means: Array, variances: Array) -> tuple[Array, Array]:
        mean = self._average(means)
        variance = self._average(variances + (means - mean[..., None]) ** 2)
        return mean, jnp.where(jnp.isinf(mean), jnp.inf, variance)

    def _var(self) -> Array:
        return self._pool(self.components._mean(), self.components._var())[1]
