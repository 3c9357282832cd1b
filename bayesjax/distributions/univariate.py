"""What all scalar families share: edges of the support, quantiles and turning points."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from ..numerics.incomplete import Pearson, series_step
from ..numerics.roots import find_root
from ..tracing.inputs import Array
from ..tracing.loops import select
from .base import Distribution
from .hpd import highest_density, turning_points
from .region import Region, single
from .supports import Interval


class Point(NamedTuple):
    """A distribution at one value of its free coordinate."""

    log_density: Array  # of the value itself, not of the coordinate
    log_slope: Array  # of the value in the coordinate
    log_cdf: Array
    log_sf: Array


def normal_score(p: Array, q: Array) -> Array:
    """The standard normal quantile with mass p below and q above."""
    return jnp.where(p < q, 1.0, -1.0) * ndtri(jnp.where(p < q, p, q))


class Univariate(Distribution):
    """A scalar family, which needs only a density, its tails, moments and a sampler.

    Searches run in a free coordinate: the unconstrained one of the support, which resolves values
    that are closer to a bound than a float can be, or for counts the count itself.
    """

    # The most pieces that a highest-density region can have.
    _pieces: ClassVar[int] = 1
    _block: ClassVar[int] = 4096

    @property
    @abc.abstractmethod
    def support(self) -> Interval: ...

    @abc.abstractmethod
    def _log_density(self, x: Array) -> Array:
        """`log_prob` for finite x in the support, its ends included."""

    @abc.abstractmethod
    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        """log cdf and log sf, where neither is trivially 0."""

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        """`_quantile` for p and q above 0."""
        return self._from_free(self._free_quantile(p, q))

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        """A rough quantile in the free coordinate, and a length over which the density changes."""
        if self.is_discrete:
            return self._mean() + self._sd() * normal_score(p, q), jnp.ones(())
        return self.support.unconstrain(self._inner_quantile(p, q)), self._free_scale()

    def _free_scale(self) -> Array:
        lower, upper = (self._inner_quantile(jnp.array(p), jnp.array(1 - p)) for p in (0.3, 0.7))
        return self.support.unconstrain(upper) - self.support.unconstrain(lower)

    def _turns(self) -> Array:
        """Free coordinates, on a new first axis, between which the density is monotone."""
        mode = self._mode()
        return (mode if self.is_discrete else self.support.unconstrain(mode))[None]

    def _landmarks(self, tails: Array) -> Array:
        """Rough free coordinates, on a new first axis, of the median and these tails."""
        p = np.concatenate([tails, [0.5], 1 - tails[::-1]]).reshape(
            -1, *[1] * len(self.batch_shape)
        )
        return self._guess(jnp.asarray(p), jnp.asarray(1 - p))[0]

    def _find_turns(self) -> Array:
        """`_turns` for a family that has no formula for them."""
        return turning_points(self, jnp.sort(self._grid(), 0), 2 * self._pieces + 1)

    def _grid(self) -> Array:
        """Free coordinates, on a new first axis, close enough to show every turning point."""
        return self._landmarks(np.array([1e-9, 1e-5, 1e-3, 0.01, 0.03, 0.07, 0.12, 0.2, 0.3, 0.4]))

    def _find_mode(self) -> Array:
        """`_mode` for a family that has no formula for it."""
        ends = [jnp.broadcast_to(end, (1, *self.batch_shape)) for end in self._free_range()]
        candidates = jnp.concatenate([self._turns(), *ends])
        best = jnp.argmax(self._locator()(candidates).log_density, 0, keepdims=True)
        return self._from_free(jnp.take_along_axis(candidates, best, 0)[0])

    def _reciprocal_moments(self) -> tuple[Array, Array]:
        """The mean and variance of 1 / X, for a positive X."""
        raise NotImplementedError(f"The moments of 1 / {type(self).__name__} are not available.")

    def _pearson(self, free: Array) -> Pearson | None:
        """The density near a point, for the families that `series_step` covers."""
        return None

    def _free_range(self) -> tuple[Array, Array]:
        """Finite stand-ins for the ends of the support."""
        support = self.support
        if self.is_discrete:
            return jnp.zeros(()), jnp.minimum(support.bounds[1], 1e300)
        far = 1e150 if support.lower is None and support.upper is None else 1e7
        return jnp.array(-far), jnp.array(far)

    def _from_free(self, free: Array) -> Array:
        return free if self.is_discrete else self.support.constrain(free)

    def _locator(self) -> Callable[[Array], Point]:
        """A function of the free coordinate, with the work that does not depend on it done."""

        def locate(free: Array) -> Point:
            x = self._from_free(free)
            log_slope = jnp.zeros_like(x) if self.is_discrete else self.support.log_slope(free)
            return Point(self._log_prob(x, whole=False), log_slope, *self._log_tails(x))

        return locate

    def _placeholder(self) -> Array:
        """A harmless point for the branch of a `where` that is not taken."""
        return lax.stop_gradient(self._from_free(jnp.zeros(())))

    def _log_prob(self, x: Array, whole: bool = True) -> Array:
        lower, upper = self.support.bounds
        outside = (x < lower) | (x > upper) | jnp.isinf(x)
        if self.is_discrete and whole:
            outside |= x > jnp.floor(x)
        inside = self._log_density(jnp.where(outside, self._placeholder(), x))
        # A NaN parameter shows even outside the support.
        return jnp.where(outside & (inside == inside), -jnp.inf, inside)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        lower, upper = self.support.bounds
        x = lax.stop_gradient(jnp.floor(x)) if self.is_discrete else x
        below, above = x < lower if self.is_discrete else x <= lower, x >= upper
        tails = self._inner_tails(jnp.where(below | above, self._placeholder(), x))
        return select(below, (-jnp.inf, 0.0), select(above, (0.0, -jnp.inf), tuple(tails)))

    def _quantile(self, p: Array, q: Array) -> Array:
        lower, upper = self.support.bounds
        inner = self._inner_quantile(*select((p == 0) | (q == 0), (0.5, 0.5), (p, q)))
        return jnp.where(p == 0, lower, jnp.where(q == 0, upper, inner))

    def _free_quantile(self, p: Array, q: Array, start: Array = None) -> Array:
        """Solve for the logarithm of the smaller tail, which is close to linear far out."""
        locate, is_lower, discrete = self._locator(), p < q, self.is_discrete
        sign, target = jnp.where(is_lower, 1.0, -1.0), jnp.log(jnp.where(is_lower, p, q))
        if discrete:  # so that rounding cannot make quantile(cdf(k)) the next count
            noise = (2e-14 + 1e-15 * jnp.minimum(self._sd(), 1e6)) * (1 - target)
            target = jnp.where(is_lower, target, jnp.log(q + 1.2e-16)) - sign * noise

        def excess(free: Array) -> tuple[Array, ...]:
            point = locate(free)
            log_tail = jnp.where(is_lower, point.log_cdf, point.log_sf)
            value = sign * (log_tail - target)
            slope = jnp.exp(point.log_density + point.log_slope - log_tail)
            if (pearson := self._pearson(free)) is None:
                return value, slope
            step, is_exact = series_step(
                pearson, sign * jnp.expm1(-sign * value) / slope, -value / slope
            )
            return value, jnp.where(is_exact & (step != 0), -value / step, slope), is_exact

        guess, scale = lax.stop_gradient(self)._guess(*lax.stop_gradient((p, q)))
        guess = guess if start is None else jnp.where(jnp.isnan(start), guess, start)
        guess = jnp.broadcast_to(guess, np.broadcast_shapes(p.shape, self.batch_shape))
        if discrete:
            return find_root(excess, guess, -1.0, self.support.bounds[1], whole=True)
        return find_root(excess, guess, scale=scale)

    def _hpd(self, mass: Array) -> Region:
        return highest_density(self, mass)


class Symmetric(Univariate):
    """A family that falls away evenly from its median, so that equal tails are also shortest."""

    def _mode(self) -> Array:
        return self._inner_quantile(jnp.array(0.5), jnp.array(0.5))

    def _hpd(self, mass: Array) -> Region:
        lower, upper = jnp.moveaxis(self._interval(mass).pieces[..., 0, :], -1, 0)
        return single(lower, upper, jnp.exp(self._log_prob(upper)))
