"""Families on a bounded interval."""

from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ...numerics.incomplete import Pearson, incomplete_beta
from ...numerics.special import (
    log_beta,
    log_binomial,
    logistic_with_logs,
    sigmoid,
    times_log,
    with_logs,
)
from ...tracing.inputs import FINITE, MASS, POSITIVE, Array, ArrayLike, checked, on_host, require
from ..elicit import match_quantiles
from ..host import Standard, StandardBeta
from ..supports import Interval
from ..univariate import Point, Symmetric, Univariate, normal_score

LARGE_SHAPE = 100.0


def log_gamma_draws(key: Array, concentration: Array, shape: tuple[int, ...]) -> Array:
    """Logarithms of Gamma draws, which do not underflow for tiny shapes."""
    return jax.random.loggamma(key, jnp.nan_to_num(concentration, nan=1.0), shape)


class Uniform(Symmetric):
    """The uniform distribution on [lower, upper]."""

    lower: Array
    upper: Array

    def __init__(self, lower: ArrayLike = 0.0, upper: ArrayLike = 1.0) -> None:
        self._set(lower=(lower, FINITE), upper=(upper, FINITE))
        is_ordered = on_host(self.lower) < on_host(self.upper)
        self.upper = require(is_ordered, self.upper, "Uniform's upper must be above its lower")

    @property
    def support(self) -> Interval:
        return Interval(self.lower, self.upper, shape=self.batch_shape)

    def _log_density(self, x: Array) -> Array:
        return 0 * x - jnp.log(self.upper - self.lower)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        width = self.upper - self.lower
        return jnp.log((x - self.lower) / width), jnp.log((self.upper - x) / width)

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        return self.lower * q + self.upper * p

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.lower + (self.upper - self.lower) * jax.random.uniform(key, shape)

    def _mean(self) -> Array:
        return (self.lower + self.upper) / 2

    def _var(self) -> Array:
        return (self.upper - self.lower) ** 2 / 12


class Beta(Univariate):
    """The distribution on [0, 1] with density proportional to x^(a - 1) (1 - x)^(b - 1).

    >>> print(bj.Beta(30, 11).hpd(0.95))
    [0.596431, 0.860687]
    >>> print(bj.Beta(0.5, 0.5).hpd(0.9))
    [0, 0.421783] ∪ [0.578217, 1]
    """

    a: Array
    b: Array
    _pieces: ClassVar[int] = 2

    def __init__(self, a: ArrayLike, b: ArrayLike) -> None:
        self._set(a=(a, POSITIVE), b=(b, POSITIVE))

    @classmethod
    def from_mean(cls, mean: ArrayLike, weight: ArrayLike) -> Beta:
        """The prior with this mean that is worth `weight` trials."""
        mean, weight = checked(mean, "mean", MASS), checked(weight, "weight", POSITIVE)
        return cls(mean * weight, (1 - mean) * weight)

    @staticmethod
    def from_quantiles(lower: ArrayLike, upper: ArrayLike, probs: Any = (0.025, 0.975)) -> Beta:
        """The Beta whose quantiles at `probs` are `lower` and `upper`."""
        return match_quantiles(_beta_at, MASS, lower, upper, probs)

    @property
    def support(self) -> Interval:
        return Interval(0.0, 1.0, shape=self.batch_shape)

    def _standard(self) -> Standard:
        return StandardBeta(self.a, self.b)

    def _log_density(self, x: Array) -> Array:
        a, b, (x, y, log_x, log_y) = self.a, self.b, with_logs(x)
        # The textbook form is exact at the edges, but its terms cancel for two large shapes.
        direct = times_log(a - 1, log_x) + times_log(b - 1, log_y) - log_beta(a, b)
        large = jnp.minimum(a, b) > LARGE_SHAPE
        k, m = jnp.where(large, a - 1, 1.0), jnp.where(large, b - 1, 1.0)
        saddle = jnp.log(k + m + 1) + log_binomial(k, m, x, y, log_x, log_y)
        return jnp.where(large, saddle, direct)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return incomplete_beta(self.a, self.b)(*with_logs(x))[1:]

    def _locator(self) -> Callable[[Array], Point]:
        tails = incomplete_beta(self.a, self.b)
        normaliser, large = log_beta(self.a, self.b), jnp.minimum(self.a, self.b) > LARGE_SHAPE

        def locate(free: Array) -> Point:
            x, y, log_x, log_y = logistic_with_logs(free)
            log_kernel, log_cdf, log_sf = tails(x, y, log_x, log_y)
            direct = (self.a - 1) * log_x + (self.b - 1) * log_y - normaliser
            log_density = jnp.where(large, log_kernel - log_x - log_y, direct)
            return Point(log_density, log_x + log_y, log_cdf, log_sf)

        return locate

    def _pearson(self, free: Array) -> Pearson:
        x, y = sigmoid(free), sigmoid(-free)
        return Pearson(x, y, (self.a - 1) * y - (self.b - 1) * x, (self.a + self.b - 2) * x * y)

    def _reciprocal_moments(self) -> tuple[Array, Array]:
        # 1 / X - 1 is Gamma(b) / Gamma(a).
        a, b = jnp.where(self.a > 1, self.a, 3.0), self.b
        variance = b * (a + b - 1) / (a - 1) ** 2 / jnp.where(a > 2, a - 2, 1.0)
        return jnp.where(self.a > 1, 1 + b / (a - 1), jnp.inf), jnp.where(
            self.a > 2, variance, jnp.inf
        )

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        # Cornish-Fisher for the logit, a difference of two log-gamma variables.
        a, b, z = self.a, self.b, normal_score(p, q)
        r, s = 1 / jnp.maximum(a - 0.5, a / 2), 1 / jnp.maximum(b - 0.5, b / 2)
        sd, skew = jnp.sqrt(r + s), s - r
        third = (r**3 + s**3) / (r + s) * (z * z - 3) / 12 - skew**2 * (2 * z * z - 5) / 36
        central = jnp.log(s / r) + sd * z * (1 + third / (r + s)) + skew * (z * z - 1) / 6
        # The tails are bounded by their exponential asymptotes, which are exact far out.
        normaliser = log_beta(a, b)
        least = (jnp.log(p * a) + normaliser) / a
        most = -(jnp.log(q * b) + normaliser) / b
        central = jnp.where(least < -jnp.log1p(b) - 2, least, central)
        central = jnp.where(most > jnp.log1p(a) + 2, most, central)
        return jnp.clip(central, least, most), jnp.minimum(sd, 1.0)

    def _turns(self) -> Array:
        ratio = (self.a - 1) / (self.b - 1)
        turns = (ratio > 0) & (ratio < jnp.inf)
        return jnp.where(turns, jnp.log(jnp.where(turns, ratio, 1.0)), 0.0)[None]

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        shapes = jnp.stack([self.a, self.b], -1)
        logs = log_gamma_draws(key, shapes, (*shape, 2))
        return sigmoid(logs[..., 0] - logs[..., 1])

    def _mean(self) -> Array:
        return self.a / (self.a + self.b)

    def _var(self) -> Array:
        total = self.a + self.b
        return (self.a / total) * (self.b / total) / (total + 1)

    def _mode(self) -> Array:
        a, b = self.a, self.b
        inner = (a > 1) & (b > 1)
        edge = jnp.where((a == 1) & (b == 1), 0.5, a > b)
        return jnp.where(inner, (a - 1) / jnp.where(inner, a + b - 2, 1.0), edge)


def _beta_at(logit_mean: Array, log_weight: Array) -> Beta:
    weight = jnp.exp(log_weight)
    return Beta(sigmoid(logit_mean) * weight, sigmoid(-logit_mean) * weight)
