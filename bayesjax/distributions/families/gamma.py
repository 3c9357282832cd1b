"""The Gamma family and its reciprocal."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ...numerics.incomplete import Pearson, incomplete_gamma
from ...numerics.special import log_gamma, log_poisson, safe_log, times_log
from ...tracing.inputs import POSITIVE, Array, ArrayLike, checked
from ..elicit import match_quantiles
from ..host import Standard, StandardGamma
from ..univariate import Point, normal_score
from .positive import Positive
from .unit import LARGE_SHAPE, log_gamma_draws


def log_gamma_density(a: Array, z: Array, log_z: Array) -> Array:
    """Of Gamma(a, 1). The textbook form is exact at 0, but its terms cancel for a large shape."""
    large = a > LARGE_SHAPE
    direct = times_log(a - 1, log_z) - z - log_gamma(a)
    return jnp.where(large, log_poisson(jnp.where(large, a - 1, 1.0), z, log_z), direct)


def _log_gamma_guess(a: Array, p: Array, q: Array) -> tuple[Array, Array]:
    """A rough log quantile of Gamma(a, 1): Wilson and Hilferty's, or the bound from z^a."""
    cube_root = 1 - 1 / (9 * a) + normal_score(p, q) / (3 * jnp.sqrt(a))
    central = jnp.log(a) + 3 * safe_log(jnp.maximum(cube_root, 0.0))
    least = (jnp.log(p) + log_gamma(a) + jnp.log(a)) / a
    return jnp.maximum(central, least), jnp.minimum(1 / jnp.sqrt(a), 1.0)


class Gamma(Positive):
    """The distribution with density proportional to x^(shape - 1) exp(-rate x)."""

    shape: Array
    rate: Array

    def __init__(self, shape: ArrayLike, rate: ArrayLike = 1.0) -> None:
        self._set(shape=(shape, POSITIVE), rate=(rate, POSITIVE))

    @classmethod
    def from_mean(cls, mean: ArrayLike, weight: ArrayLike) -> Gamma:
        """The prior for a Poisson rate with this mean that is worth an exposure of `weight`."""
        mean, weight = checked(mean, "mean", POSITIVE), checked(weight, "weight", POSITIVE)
        return cls(mean * weight, weight)

    @staticmethod
    def from_quantiles(lower: ArrayLike, upper: ArrayLike, probs: Any = (0.025, 0.975)) -> Gamma:
        """The Gamma whose quantiles at `probs` are `lower` and `upper`."""
        return match_quantiles(_gamma_at, POSITIVE, lower, upper, probs)

    def _standard(self) -> Standard:
        return StandardGamma(self.shape, scale=1 / np.asarray(self.rate))

    def _log_density(self, x: Array) -> Array:
        log_rate = jnp.log(self.rate)
        return log_rate + log_gamma_density(self.shape, self.rate * x, log_rate + safe_log(x))

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        z = jnp.minimum(self.rate * x, 1e300)
        return incomplete_gamma(self.shape)(z, jnp.log(self.rate) + jnp.log(x))[1:]

    def _locator(self) -> Callable[[Array], Point]:
        a, tails, log_rate = self.shape, incomplete_gamma(self.shape), jnp.log(self.rate)
        constant = log_rate - log_gamma(a)

        def locate(free: Array) -> Point:
            log_z = jnp.minimum(free + log_rate, 690.0)
            z = jnp.exp(log_z)
            log_kernel, log_cdf, log_sf = tails(z, log_z)
            direct = constant + (a - 1) * log_z - z
            return Point(
                jnp.where(a > LARGE_SHAPE, log_kernel - free, direct), free, log_cdf, log_sf
            )

        return locate

    def _pearson(self, free: Array) -> Pearson:
        z = jnp.exp(jnp.minimum(free + jnp.log(self.rate), 690.0))
        return Pearson(0.0, 1.0, self.shape - 1 - z, z)

    def _reciprocal_moments(self) -> tuple[Array, Array]:
        reciprocal = InverseGamma(self.shape, self.rate)
        return reciprocal._mean(), reciprocal._var()

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        log_z, scale = _log_gamma_guess(self.shape, p, q)
        return log_z - jnp.log(self.rate), scale

    def _turns(self) -> Array:
        return jnp.log(jnp.where(self.shape > 1, self.shape - 1, 1.0) / self.rate)[None]

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.exp(log_gamma_draws(key, self.shape, shape)) / self.rate

    def _mean(self) -> Array:
        return self.shape / self.rate

    def _var(self) -> Array:
        return self.shape / self.rate**2

    def _mode(self) -> Array:
        return jnp.maximum(self.shape - 1, 0.0) / self.rate


def _gamma_at(log_mean: Array, log_shape: Array) -> Gamma:
    return Gamma(jnp.exp(log_shape), jnp.exp(log_shape - log_mean))


class InverseGamma(Positive):
    """The distribution with density proportional to x^(-shape - 1) exp(-scale / x).

    The mean is infinite for shape <= 1, and the variance for shape <= 2.
    """

    shape: Array
    scale: Array

    def __init__(self, shape: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self._set(shape=(shape, POSITIVE), scale=(scale, POSITIVE))

    def _reciprocal(self) -> Gamma:
        return Gamma(self.shape, self.scale)

    def _log_density(self, x: Array) -> Array:
        a, safe = self.shape, jnp.where(x == 0, 1.0, x)
        log_z = jnp.log(self.scale) - jnp.log(safe)
        inner = log_poisson(a, self.scale / safe, log_z) + jnp.log(a) - jnp.log(safe)
        return jnp.where(x == 0, -jnp.inf, inner)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        z = jnp.minimum(self.scale / x, 1e300)
        _, lower, upper = incomplete_gamma(self.shape)(z, jnp.log(self.scale) - jnp.log(x))
        return upper, lower

    def _locator(self) -> Callable[[Array], Point]:
        reciprocal = self._reciprocal()._locator()

        def locate(free: Array) -> Point:
            point = reciprocal(-free)
            return Point(point.log_density - 2 * free, free, point.log_sf, point.log_cdf)

        return locate

    def _free_quantile(self, p: Array, q: Array, start: Array = None) -> Array:
        return -self._reciprocal()._free_quantile(q, p)

    def _reciprocal_moments(self) -> tuple[Array, Array]:
        return self._reciprocal()._mean(), self._reciprocal()._var()

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        log_z, scale = _log_gamma_guess(self.shape, q, p)
        return jnp.log(self.scale) - log_z, scale

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.scale * jnp.exp(-log_gamma_draws(key, self.shape, shape))

    def _mean(self) -> Array:
        exists = self.shape > 1
        return jnp.where(exists, self.scale / jnp.where(exists, self.shape - 1, 1.0), jnp.inf)

    def _var(self) -> Array:
        a = jnp.where(self.shape > 2, self.shape, 3.0)
        return jnp.where(self.shape > 2, (self.scale / (a - 1)) ** 2 / (a - 2), jnp.inf)

    def _mode(self) -> Array:
        return self.scale / (self.shape + 1)
