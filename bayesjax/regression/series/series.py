"""Priors for a series: a stationary autoregression, and random walks of a flat level or slope."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.base import Distribution
from ...distributions.families.multivariate import Multivariate
from ...distributions.families.real import Normal
from ...distributions.supports import Interval, Support
from ...models.priors import Flat
from ...numerics.special import LOG_2PI
from ...tracing.inputs import (
    FINITE,
    NONNEGATIVE,
    Array,
    ArrayLike,
    Domain,
    as_size,
    namespace,
    on_host,
)

_STATIONARY = Domain("strictly between -1 and 1 (for 1, use bj.RandomWalk)", lambda a: abs(a) < 1)


def is_given(value: Any) -> bool:
    """Whether a scale is a number, and not None to be estimated or a prior."""
    return not (value is None or isinstance(value, Distribution | Flat))


class Series(Multivariate):
    """The law of `size` values whose precision is banded: Dᵀ D / sd², with D of few diagonals."""

    sd: Any = eqx.field()  # of an innovation; the values' own is `marginals().sd()`
    size: int | None = eqx.field(static=True)

    def _set_scales(self, size: int | None, least: int, **scales: tuple[Any, Domain]) -> None:
        self.size = None if size is None else as_size(size, "size", least)
        for name, (value, _) in scales.items():
            setattr(self, name, value)
        self._set(**{name: pair for name, pair in scales.items() if is_given(pair[0])})

    @property
    def draw_shape(self) -> tuple[int, ...]:
        if self.size is None or not all(is_given(x) for x in vars(self).values()):
            raise ValueError(
                f"As a distribution, {type(self).__name__} needs numbers for its parameters, and "
                "size=. Only bj.smooth can do without."
            )
        return *self.sd.shape, self.size

    @property
    def support(self) -> Support:
        return Interval(None, None, shape=self.draw_shape)

    @property
    def rank(self) -> int:
        """Of the precision."""
        return self.draw_shape[-1] - self.null_space.shape[1]

    @property
    @abc.abstractmethod
    def null_space(self) -> np.ndarray:
        """Columns that span the directions in which the density is constant."""

    @abc.abstractmethod
    def _innovations(self, x: Array) -> Array:
        """D x."""

    def precision_bands(self) -> Array:
        """The precision's diagonal and those below it, as rows: SciPy's `lower` form."""
        size, width = self.draw_shape[-1], 1 + getattr(self, "order", 1)
        # Columns this far apart do not overlap, so one product gives them all.
        combs = (np.arange(size) % (2 * width) == np.arange(2 * width)[:, None]).astype(float)

        def bands(one: Series) -> Array:
            images = jax.vmap(jax.grad(lambda x: jnp.sum((one._innovations(x) / one.sd) ** 2) / 2))(
                combs
            )
            rows = np.arange(size) + np.arange(width)[:, None]
            return jnp.pad(images, [(0, 0), (0, width)])[np.arange(size)[None] % (2 * width), rows]

        for _ in self.batch_shape:
            bands = jax.vmap(bands)
        return bands(self)

    def _log_kernel(self, x: Array) -> Array:
        z = self._innovations(x) / self.sd[..., None]
        return -jnp.sum(z * z, -1) / 2 - self.rank * (jnp.log(self.sd) + LOG_2PI / 2)


class AR1(Series):
    """θ[t] - mean = a (θ[t-1] - mean) + N(0, sd²), in its stationary law.

    For `bj.smooth`, a parameter may be left out, to be estimated, or be a prior; and a `mean` of
    None has a flat prior.
    """

    a: Any
    loc: Any

    def __init__(
        self,
        a: ArrayLike = None,
        sd: ArrayLike = None,
        size: int | None = None,
        *,
        mean: ArrayLike = 0.0,
    ) -> None:
        if not (mean is None or is_given(mean)):
            raise TypeError("AR1's mean must be a number, or None for a flat prior.")
        self._set_scales(size, 1, a=(a, _STATIONARY), sd=(sd, NONNEGATIVE), loc=(mean, FINITE))

    @property
    def null_space(self) -> np.ndarray:
        return np.zeros((self.draw_shape[-1], 0))

    def marginals(self) -> Normal:
        a, xp = on_host(self.a), namespace(self)
        sd = self.sd / xp.sqrt((1 - a) * (1 + a))
        return Normal(xp.broadcast_to(self.loc[..., None], self.draw_shape), sd[..., None])

    def _innovations(self, x: Array) -> Array:
        a = self.a[..., None]
        return jnp.concatenate(
            [jnp.sqrt((1 - a) * (1 + a)) * x[..., :1], x[..., 1:] - a * x[..., :-1]], -1
        )

    def _log_prob(self, x: Array) -> Array:
        return self._log_kernel(x - self.loc[..., None]) + jnp.log((1 - self.a) * (1 + self.a)) / 2

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        noise = self.sd[..., None] * jax.random.normal(key, shape + self.event_shape)
        noise = noise.at[..., 0].divide(jnp.sqrt((1 - self.a) * (1 + self.a)))
        pairs = jnp.broadcast_to(self.a[..., None], noise.shape), noise
        found = jax.lax.associative_scan(
            lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), pairs, axis=noise.ndim - 1
        )
        return self.loc[..., None] + found[1]

    def _mode(self) -> Array:
        return self._mean()


class RandomWalk(Series):
    """Differences of `order` 1 or 2 that are N(0, sd²), with a density of 1 for the first values.

    It is improper, so it has a density but no moments or draws. For `bj.smooth`, `sd` may be left
    out, to be estimated, or be a prior.

    >>> prior = bj.RandomWalk(order=2, sd=0.5, size=10)
    >>> prior.rank, prior.null_space.shape
    (8, (10, 2))
    """

    order: int = eqx.field(static=True)

    def __init__(self, order: int = 1, sd: ArrayLike = None, size: int | None = None) -> None:
        self.order = as_size(order, "order")
        if order > 2:
            raise ValueError(f"order must be 1 or 2, but is {order}.")
        self._set_scales(size, order + 1, sd=(sd, NONNEGATIVE))

    @property
    def is_proper(self) -> bool:
        return False

    @property
    def null_space(self) -> np.ndarray:
        return np.vander(np.arange(float(self.draw_shape[-1])), self.order, increasing=True)

    def _innovations(self, x: Array) -> Array:
        return jnp.diff(x, self.order)

    def _log_prob(self, x: Array) -> Array:
        return self._log_kernel(x)

    def marginals(self) -> Distribution:
        raise ValueError("RandomWalk is improper, so it has no moments, regions or draws.")

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.marginals()

    def _mode(self) -> Array:
        return self.marginals()
