"""Families of vectors. Their cdfs, quantiles and regions are those of each entry by itself."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln

from ...numerics.special import LOG_2PI, log_poisson, safe_log
from ...tracing.inputs import (
    FINITE,
    POSITIVE,
    Array,
    ArrayLike,
    as_size,
    checked,
    namespace,
    on_host,
    require,
)
from ..base import Distribution
from ..region import Region
from ..supports import Increasing, Interval, Simplex, Support
from ..univariate import Univariate
from .gamma import log_gamma_density
from .real import Normal
from .unit import Beta, log_gamma_draws


class Multivariate(Distribution):
    """A family whose draws are vectors. Without batch axes, `d[i]` is the law of entry i."""

    event_ndim: ClassVar[int] = 1

    @abc.abstractmethod
    def marginals(self) -> Distribution:
        """The laws of the entries, as a batch of scalar distributions."""

    def __getitem__(self, index: Any) -> Distribution:
        return super().__getitem__(index) if self.batch_shape else self.marginals()[index]

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return self.marginals()._log_tails(x)

    def _quantile(self, p: Array, q: Array) -> Array:
        return self.marginals()._quantile(p, q)

    def _hpd(self, mass: Array) -> Region:
        return self.marginals()._hpd(mass)

    def _mean(self) -> Array:
        return self.marginals()._mean()

    def _var(self) -> Array:
        return self.marginals()._var()


def covariance_root(matrix: ArrayLike, name: str) -> Array:
    """The lower Cholesky factor of a matrix that must be symmetric and positive definite."""
    matrix = on_host(checked(matrix, name, FINITE))
    if matrix.ndim < 2 or matrix.shape[-1] != matrix.shape[-2]:
        raise ValueError(f"{name} must be a square matrix, but has shape {matrix.shape}.")
    xp = namespace(matrix)
    sd = xp.sqrt(abs(xp.diagonal(matrix, axis1=-2, axis2=-1)))
    is_symmetric = abs(matrix - matrix.mT) <= 1e-6 * sd[..., :, None] * sd[..., None, :]
    matrix = require(is_symmetric, matrix, f"Each entry of {name} must equal its mirror image")
    try:
        return xp.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        raise ValueError(f"{name} must be positive definite.") from None


def align(vector: Array, matrix: Array, names: str) -> tuple[Array, Array]:
    """A vector and a square matrix, broadcast to the same batch shape and size."""
    try:
        shape = np.broadcast_shapes(vector.shape, matrix.shape[:-1])
        if shape[-1] != matrix.shape[-1]:
            raise ValueError
    except ValueError:
        raise ValueError(f"{names} do not fit: shapes {vector.shape} and {matrix.shape}.") from None
    xp = namespace(vector, matrix)
    return xp.broadcast_to(vector, shape), xp.broadcast_to(matrix, (*shape, shape[-1]))


class MultivariateNormal(Multivariate):
    """The normal law of a vector, from its `covariance` or its lower `cholesky` factor."""

    loc: Array
    cholesky: Array

    def __init__(
        self, loc: ArrayLike, covariance: ArrayLike = None, *, cholesky: ArrayLike = None
    ) -> None:
        if (covariance is None) == (cholesky is None):
            raise TypeError("MultivariateNormal takes exactly one of covariance and cholesky.")
        if cholesky is None:
            root = covariance_root(covariance, "MultivariateNormal's covariance")
        else:
            root = on_host(checked(cholesky, "MultivariateNormal's cholesky", FINITE))
            if root.ndim < 2 or root.shape[-1] != root.shape[-2]:
                raise ValueError(f"cholesky must be a square matrix, but has shape {root.shape}.")
            row, column = np.indices(root.shape[-2:])
            valid = namespace(root).where(row == column, root > 0, (row > column) | (root == 0))
            root = require(
                valid, root, "cholesky must be lower triangular, positive on its diagonal"
            )
        loc = checked(loc, "MultivariateNormal's loc", FINITE)
        self.loc, self.cholesky = align(loc, root, "MultivariateNormal's loc and covariance")

    @property
    def support(self) -> Support:
        return Interval(None, None, shape=self.draw_shape)

    def covariance(self) -> Array:
        return self.cholesky @ self.cholesky.mT

    def marginals(self) -> Normal:
        return Normal(self.loc, (on_host(self.cholesky) ** 2).sum(-1) ** 0.5)

    def _log_prob(self, x: Array) -> Array:
        def standardise(root: Array, gap: Array) -> Array:
            return jax.scipy.linalg.solve_triangular(root, gap, lower=True)

        if (size := self.loc.shape[-1]) <= 64:
            # Under a fixed covariance the inverse is found once, which leaves samplers a product.
            identity = jnp.broadcast_to(jnp.eye(size), self.cholesky.shape)
            z = jnp.einsum("...ij,...j->...i", standardise(self.cholesky, identity), x - self.loc)
        else:
            z = jnp.vectorize(standardise, signature="(k,k),(k)->(k)")(self.cholesky, x - self.loc)
        log_sd = jnp.log(jnp.diagonal(self.cholesky, axis1=-2, axis2=-1))
        return -jnp.sum(z * z / 2 + log_sd + LOG_2PI / 2, -1)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        z = jax.random.normal(key, shape + self.event_shape)
        return self.loc + jnp.einsum("...ij,...j->...i", self.cholesky, z)

    def _mode(self) -> Array:
        return self.loc


class Dirichlet(Multivariate):
    """The law of probabilities x with density proportional to ∏ x[i]^(concentration[i] - 1)."""

    concentration: Array

    def __init__(self, concentration: ArrayLike) -> None:
        self._set(concentration=(concentration, POSITIVE))
        if self.concentration.shape[-1:] in [(), (0,), (1,)]:
            raise ValueError("Dirichlet's concentration needs at least 2 entries on its last axis.")

    @property
    def support(self) -> Support:
        return Simplex(shape=self.draw_shape)

    def marginals(self) -> Beta:
        a, xp = on_host(self.concentration), namespace(self)
        # Summed from both ends: total - a would lose the small entries beside a huge one.
        zero = xp.zeros_like(a[..., :1])
        before = xp.concatenate([zero, xp.cumsum(a[..., :-1], -1)], -1)
        after = xp.concatenate([xp.cumsum(a[..., :0:-1], -1)[..., ::-1], zero], -1)
        return Beta(a, before + after)

    def _log_prob(self, x: Array) -> Array:
        outside = (x < 0).any(-1) | (jnp.abs(jnp.sum(x, -1) - 1) > 1e-6)
        x = jnp.where(outside[..., None], 0.5, x)
        # Independent gammas at total * x, over the gamma density of their total.
        a, total = self.concentration, jnp.sum(self.concentration, -1, keepdims=True)
        terms = log_gamma_density(a, total * x, jnp.log(total) + safe_log(x))
        whole = log_poisson(total, total, jnp.log(total))[..., 0]
        inside = jnp.sum(terms, -1) - whole + (a.shape[-1] - 1) * jnp.log(total[..., 0])
        return jnp.where(outside, -jnp.inf, inside)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.nn.softmax(log_gamma_draws(key, self.concentration, shape + self.event_shape))

    def _mode(self) -> Array:
        excess = jnp.maximum(self.concentration - 1, 0.0)
        highest = self.concentration == jnp.max(self.concentration, -1, keepdims=True)
        excess = jnp.where((excess > 0).any(-1, keepdims=True), excess, highest)
        return excess / jnp.sum(excess, -1, keepdims=True)


class Ordered(Multivariate):
    """`size` independent draws from a continuous `base`, sorted: a prior that fixes labels.

    It has a density and a sampler. Take its moments and regions from draws.
    """

    base: Univariate
    size: int = eqx.field(static=True)

    def __init__(self, base: Univariate, size: int) -> None:
        if not isinstance(base, Univariate) or base.is_discrete or base.batch_shape:
            raise TypeError("Ordered needs one continuous scalar distribution, such as Normal().")
        self.base, self.size = base, as_size(size, "size")

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return *self.base.batch_shape, self.size

    @property
    def support(self) -> Support:
        return Increasing(
            Interval(self.base.support.lower, self.base.support.upper, shape=(self.size,))
        )

    def marginals(self) -> Distribution:
        raise NotImplementedError("Ordered has no marginals in closed form: use Draws(d.sample()).")

    def _log_prob(self, x: Array) -> Array:
        inside = jnp.sum(self.base[..., None]._log_prob(x), -1) + gammaln(self.size + 1.0)
        return jnp.where((jnp.diff(x) < 0).any(-1), -jnp.inf, inside)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jnp.sort(self.base[..., None]._sample(key, (*shape, self.size)))

    def _mode(self) -> Array:
        return jnp.broadcast_to(self.base._mode()[..., None], self.draw_shape)
