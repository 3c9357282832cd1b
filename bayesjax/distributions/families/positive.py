"""Families on the positive half-line."""

import abc
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.special import erf, erfinv

from ...numerics.special import (
    LOG_2,
    log1mexp,
    log_gamma_ratio,
)
from ...tracing.inputs import FINITE, POSITIVE, Array, ArrayLike
from ..region import Region, single
from ..supports import Interval
from ..univariate import Point, Univariate, normal_score
from .real import Cauchy, LocationScale, Normal, StudentT, normal_tails


class Positive(Univariate):
    @property
    def support(self) -> Interval:
        return Interval(0.0, None, shape=self.batch_shape)


class Decreasing(Positive):
    """A family whose density falls from 0 onward."""

    def _mode(self) -> Array:
        return jnp.zeros(self.batch_shape)

    def _reciprocal_moments(self) -> tuple[Array, Array]:
        return jnp.full(self.batch_shape, jnp.inf), jnp.full(self.batch_shape, jnp.inf)

    def _hpd(self, mass: Array) -> Region:
        upper = self._inner_quantile(mass, 1 - mass)
        return single(0.0, upper, jnp.exp(self._log_density(upper)))


class Exponential(Decreasing):
    """The distribution with density rate exp(-rate x)."""

    rate: Array

    def __init__(self, rate: ArrayLike = 1.0) -> None:
        self._set(rate=(rate, POSITIVE))

    def _log_density(self, x: Array) -> Array:
        return jnp.log(self.rate) - self.rate * x

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return log1mexp(-self.rate * x), -self.rate * x

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        return -jnp.where(p < q, jnp.log1p(-jnp.minimum(p, 0.6)), jnp.log(q)) / self.rate

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.exponential(key, shape) / self.rate

    def _mean(self) -> Array:
        return 1 / self.rate

    def _var(self) -> Array:
        return 1 / self.rate**2


class Folded(Decreasing):
    """The absolute value of a symmetric variable centred at 0."""

    scale: Array

    @abc.abstractmethod
    def _unfolded(self) -> LocationScale: ...

    def _log_density(self, x: Array) -> Array:
        return LOG_2 + self._unfolded()._log_density(x)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.abs(self._unfolded()._sample(key, shape))


class HalfNormal(Folded):
    """The absolute value of Normal(0, scale)."""

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self._set(scale=(scale, POSITIVE))

    def _unfolded(self) -> LocationScale:
        return Normal(0.0, self.scale)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        z = x / self.scale
        within, log_sf = erf(jnp.minimum(z, 2.0) / 2**0.5), LOG_2 + normal_tails(z)[1]
        log_cdf = jnp.where(z < 1, jnp.log(within), log1mexp(jnp.minimum(log_sf, -0.1)))
        return log_cdf, jnp.where(z < 1, jnp.log1p(-within), log_sf)

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        near = 2**0.5 * erfinv(jnp.minimum(p, 0.6))
        return self.scale * jnp.where(p < q, near, normal_score(1 - q / 2, q / 2))

    def _mean(self) -> Array:
        return self.scale * (2 / jnp.pi) ** 0.5

    def _var(self) -> Array:
        return self.scale**2 * (1 - 2 / jnp.pi)


class HalfCauchy(Folded):
    """The absolute value of Cauchy(0, scale). Its median is `scale`, and its mean infinite."""

    def __init__(self, scale: ArrayLike = 1.0) -> None:
        self._set(scale=(scale, POSITIVE))

    def _unfolded(self) -> LocationScale:
        return Cauchy(0.0, self.scale)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        is_low = x < self.scale
        angle = jnp.where(is_low, jnp.arctan2(x, self.scale), jnp.arctan2(self.scale, x))
        small = jnp.log(angle * 2 / jnp.pi)
        return jnp.where(is_low, small, log1mexp(small)), jnp.where(is_low, log1mexp(small), small)

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        return self.scale * jnp.sin(jnp.pi / 2 * p) / jnp.sin(jnp.pi / 2 * q)

    def _mean(self) -> Array:
        return jnp.full(self.batch_shape, jnp.inf)

    def _var(self) -> Array:
        return jnp.full(self.batch_shape, jnp.inf)


class HalfStudentT(Folded):
    """The absolute value of StudentT(df, 0, scale)."""

    df: Array

    def __init__(self, df: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self._set(df=(df, POSITIVE), scale=(scale, POSITIVE))

    def _unfolded(self) -> StudentT:
        return StudentT(self.df, 0.0, self.scale)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        log_sf, log_cdf = self._unfolded()._log_beyond(x / (self.scale * jnp.sqrt(self.df)))
        return log_cdf, log_sf

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        return self.scale * jnp.sqrt(self.df) * self._unfolded()._radius(q, p)

    def _mean(self) -> Array:
        df = jnp.where(self.df > 1, self.df, 2.0)
        ratio = jnp.exp(log_gamma_ratio(df / 2, jnp.array(0.5)))
        mean = 2 * self.scale * jnp.sqrt(df / jnp.pi) * ratio / (df - 1)
        return jnp.where(self.df > 1, mean, jnp.inf)

    def _var(self) -> Array:
        return jnp.where(self.df > 2, self._unfolded()._var() - self._mean() ** 2, jnp.inf)


class LogNormal(Positive):
    """The exponential of Normal(loc, scale)."""

    loc: Array
    scale: Array

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._set(loc=(loc, FINITE), scale=(scale, POSITIVE))

    def _log_density(self, x: Array) -> Array:
        log_x = jnp.log(jnp.where(x == 0, 1.0, x))
        return jnp.where(x == 0, -jnp.inf, Normal(self.loc, self.scale)._log_density(log_x) - log_x)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return normal_tails((jnp.log(x) - self.loc) / self.scale)

    def _locator(self) -> Callable[[Array], Point]:
        log = Normal(self.loc, self.scale)
        return lambda free: Point(log._log_density(free) - free, free, *log._inner_tails(free))

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        return self.loc + self.scale * normal_score(p, q), self.scale

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        return jnp.exp(self._guess(p, q)[0])

    def _reciprocal_moments(self) -> tuple[Array, Array]:
        reciprocal = LogNormal(-self.loc, self.scale)
        return reciprocal._mean(), reciprocal._var()

    def _turns(self) -> Array:
        return (self.loc - self.scale**2)[None]

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.exp(self.loc + self.scale * jax.random.normal(key, shape))

    def _mean(self) -> Array:
        return jnp.exp(self.loc + self.scale**2 / 2)

    def _var(self) -> Array:
        return jnp.expm1(self.scale**2) * self._mean() ** 2

    def _mode(self) -> Array:
        return jnp.exp(self._turns()[0])
