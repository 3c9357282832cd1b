"""A normal variable carried into an interval: the marginal of a Laplace approximation."""

from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np

from ..tracing.inputs import Array, broadcast
from .families.real import Normal
from .supports import Interval, is_whole_line
from .univariate import Point, Univariate

# The trapezoid rule, unlike Gauss-Hermite, stays accurate when a wide normal meets the logistic.
_NODES = np.linspace(-9, 9, 721)
_WEIGHTS = np.exp(-(_NODES**2) / 2) / np.exp(-(_NODES**2) / 2).sum()


class ConstrainedNormal(Univariate):
    """A logit-normal law between two bounds, or a log-normal one beyond a single bound."""

    free: Normal
    lower: Array
    upper: Array
    _pieces: ClassVar[int] = 2

    def __init__(self, free: Normal, support: Interval) -> None:
        self.free = free
        self.lower, self.upper = (
            None if bound is None else broadcast(bound=jnp.asarray(bound), loc=free.loc)[0]
            for bound in (support.lower, support.upper)
        )

    @property
    def support(self) -> Interval:
        return Interval(self.lower, self.upper, shape=self.batch_shape)

    def _locator(self) -> Callable[[Array], Point]:
        def locate(free: Array) -> Point:
            log_slope = self.support.log_slope(free)
            log_density = self.free._log_density(free) - log_slope
            return Point(log_density, log_slope, *self.free._inner_tails(free))

        return locate

    def _log_density(self, x: Array) -> Array:
        free = self.support.unconstrain(x)
        inner = self._locator()(jnp.where(jnp.isinf(free), 0.0, free)).log_density
        return jnp.where(jnp.isinf(free), -jnp.inf, inner)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return self.free._inner_tails(self.support.unconstrain(x))

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        return self.free._inner_quantile(p, q), self.free.scale

    def _free_quantile(self, p: Array, q: Array, start: Array = None) -> Array:
        return self.free._inner_quantile(p, q)

    def _grid(self) -> Array:
        # Every turning point lies within one variance of the centre.
        steps = np.linspace(-1.01, 1.01, 40).reshape(-1, *[1] * len(self.batch_shape))
        return self.free.loc + self.free.scale**2 * steps

    def _turns(self) -> Array:
        return self._find_turns()

    def _mode(self) -> Array:
        return self._find_mode()

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.support.constrain(self.free._sample(key, shape))

    def _moments(self) -> tuple[Array, Array]:
        if self.lower is None or self.upper is None:
            sign, bound = (-1, self.upper) if self.lower is None else (1, self.lower)
            distance = jnp.exp(sign * self.free.loc + self.free.scale**2 / 2)
            return bound + sign * distance, jnp.expm1(self.free.scale**2) * distance**2
        nodes = _NODES.reshape(-1, *[1] * len(self.batch_shape))
        values = self.support.constrain(self.free.loc + self.free.scale * nodes)
        mean = jnp.tensordot(_WEIGHTS, values, 1)
        return mean, jnp.tensordot(_WEIGHTS, (values - mean) ** 2, 1)

    def _mean(self) -> Array:
        return self._moments()[0]

    def _var(self) -> Array:
        return self._moments()[1]


def constrained_normal(free: Normal, support: Interval) -> Univariate:
    """The law of `support.constrain` of a normal variable."""
    return free if is_whole_line(support) else ConstrainedNormal(free, support)
