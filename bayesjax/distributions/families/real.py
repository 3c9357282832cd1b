"""Families on the whole real line."""

import jax
import jax.numpy as jnp
from jax.scipy.special import erfc, log_ndtr

from ...numerics.incomplete import incomplete_beta
from ...numerics.special import LOG_2, LOG_2PI, log1mexp, log_gamma_ratio, logistic_with_logs
from ...tracing.inputs import FINITE, POSITIVE, Array, ArrayLike
from ...tracing.loops import select
from ..host import Standard, StandardNormal, StandardT
from ..supports import Interval
from ..univariate import Symmetric, normal_score
from .unit import Beta


class LocationScale(Symmetric):
    """loc + scale * Z, for a symmetric Z."""

    loc: Array
    scale: Array

    @property
    def support(self) -> Interval:
        return Interval(None, None, shape=self.batch_shape)

    def _mode(self) -> Array:
        return self.loc

    def _free_scale(self) -> Array:
        return self.scale


def normal_tails(z: Array) -> tuple[Array, Array]:
    """Both log tails of the standard normal."""
    distance = jnp.where(z < 0, -z, z)
    # JAX's asymptotic series needs more terms than its default to reach float64 accuracy.
    far = log_ndtr(-jnp.maximum(distance, 20.0), series_order=9)
    outer = jnp.where(distance > 20, far, jnp.log(erfc(jnp.minimum(distance, 21.0) / 2**0.5) / 2))
    return select(z < 0, (outer, log1mexp(outer)), (log1mexp(outer), outer))


class Normal(LocationScale):
    """The normal distribution with mean `loc` and standard deviation `scale`.

    >>> print(bj.Normal(1, 2).interval(0.95))
    [-2.91993, 4.91993]
    """

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._set(loc=(loc, FINITE), scale=(scale, POSITIVE))

    def _standard(self) -> Standard:
        return StandardNormal(loc=self.loc, scale=self.scale)

    def _log_prob(self, x: Array, whole: bool = True) -> Array:
        return self._log_density(x)  # there is no edge to mask

    def _log_density(self, x: Array) -> Array:
        z = (x - self.loc) * (1 / self.scale)
        return -0.5 * z * z - (jnp.log(self.scale) + LOG_2PI / 2)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return normal_tails((x - self.loc) / self.scale)

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        return self.loc + self.scale * normal_score(p, q)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * jax.random.normal(key, shape)

    def _mean(self) -> Array:
        return self.loc

    def _var(self) -> Array:
        return self.scale**2

    def _sd(self) -> Array:
        return self.scale


def log1p_square(r: Array) -> Array:
    """log(1 + r²), also where r² overflows."""
    huge = jnp.abs(r) > 1e100
    far = 2 * jnp.log(jnp.where(huge, jnp.abs(r), 1.0))
    return jnp.where(huge, far, jnp.log1p(jnp.where(huge, 0.0, r) ** 2))


class Cauchy(LocationScale):
    """The Cauchy distribution with median `loc` and quartiles `loc ± scale`. It has no mean."""

    def __init__(self, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._set(loc=(loc, FINITE), scale=(scale, POSITIVE))

    def _log_density(self, x: Array) -> Array:
        return -log1p_square((x - self.loc) / self.scale) - jnp.log(jnp.pi * self.scale)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        z = x - self.loc
        outer = jnp.log(jnp.arctan2(self.scale, jnp.where(z < 0, -z, z)) / jnp.pi)
        return select(z < 0, (outer, log1mexp(outer)), (log1mexp(outer), outer))

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        tail = jnp.where(p < q, p, q)
        outer = jnp.where(p < q, -1.0, 1.0) / jnp.tan(jnp.pi * tail)
        return self.loc + self.scale * jnp.where(tail < 0.25, outer, jnp.tan(jnp.pi * (p - q) / 2))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * jax.random.cauchy(key, shape)

    def _mean(self) -> Array:
        return jnp.full(self.batch_shape, jnp.nan)

    def _var(self) -> Array:
        return jnp.full(self.batch_shape, jnp.nan)


class StudentT(LocationScale):
    """Student's t with `df` degrees of freedom, shifted by `loc` and stretched by `scale`.

    The mean is NaN for df <= 1, and the variance infinite for 1 < df <= 2.
    """

    df: Array

    def __init__(self, df: ArrayLike, loc: ArrayLike = 0.0, scale: ArrayLike = 1.0) -> None:
        self._set(df=(df, POSITIVE), loc=(loc, FINITE), scale=(scale, POSITIVE))

    def _standard(self) -> Standard:
        return StandardT(self.df, loc=self.loc, scale=self.scale)

    def _log_peak(self) -> Array:
        """The log density at 0 of (x - loc) / (scale √df)."""
        return log_gamma_ratio(self.df / 2, jnp.array(0.5)) - jnp.log(jnp.pi) / 2

    def _is_at_limit(self) -> Array:
        return jnp.all(self.df > 1e7)  # a normal

    def _log_density(self, x: Array) -> Array:
        unit = self.scale * jnp.sqrt(self.df)
        constant = self._log_peak() - jnp.log(unit)
        return constant - (self.df + 1) / 2 * log1p_square((x - self.loc) / unit)

    def _log_beyond(self, r: Array) -> tuple[Array, Array]:
        """log P(|R| > r) and its complement, through 1 / (1 + R²) ~ Beta(df / 2, 1 / 2)."""
        tails = incomplete_beta(self.df / 2, jnp.full_like(self.df, 0.5))
        return tails(*logistic_with_logs(-2 * jnp.log(r)))[1:]

    def _radius(self, beyond: Array, within: Array) -> Array:
        """The inverse of `_log_beyond`, from the two probabilities."""
        # Hill's normalising transformation gives a start, except for the heaviest tails.
        df, z = jnp.maximum(self.df, 1.0) - 0.5, normal_score(beyond / 2, 1 - beyond / 2)
        exponent = (z * (1 + (z * z + 3) / (48 * df * df))) ** 2 / df
        usable = (self.df > 2) & (exponent < 4) & (within > 1e-10)
        start = jax.lax.stop_gradient(jnp.where(usable, -jnp.log(jnp.expm1(exponent)), jnp.nan))
        return jnp.exp(-Beta(self.df / 2, 0.5)._free_quantile(beyond, within, start) / 2)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        r = (x - self.loc) / (self.scale * jnp.sqrt(self.df))
        distance = jnp.where(r < 0, -r, r)
        # At the centre the change of variable is singular, and the cdf linear.
        central = distance * jnp.sqrt(self.df + 1) < 1e-6
        linear = jnp.log1p(-2 * jnp.exp(self._log_peak()) * jnp.where(central, distance, 0.0))
        beyond = self._log_beyond(jnp.where(central, 1.0, distance))[0]
        outer = jnp.where(central, linear, beyond) - LOG_2
        return select(r < 0, (outer, log1mexp(outer)), (log1mexp(outer), outer))

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        tail = jnp.where(p < q, p, q)
        linear = (0.5 - tail) * jnp.exp(-self._log_peak())
        central = linear * jnp.sqrt(self.df + 1) < 1e-6
        tail = jnp.where(central, 0.25, tail)
        r = jnp.where(central, linear, self._radius(2 * tail, 1 - 2 * tail))
        return self.loc + self.scale * jnp.sqrt(self.df) * jnp.where(p < q, -r, r)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.loc + self.scale * jax.random.t(key, jnp.nan_to_num(self.df, nan=1.0), shape)

    def _mean(self) -> Array:
        return jnp.where(self.df > 1, self.loc, jnp.nan)

    def _var(self) -> Array:
        finite = self.scale**2 * self.df / jnp.where(self.df > 2, self.df - 2, 1.0)
        return jnp.where(self.df > 2, finite, jnp.where(self.df > 1, jnp.inf, jnp.nan))
