"""Updates with an unknown variance: linear regression, and what reduces to it."""

import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.families.gamma import InverseGamma
from ..distributions.families.multivariate import align, covariance_root
from ..distributions.families.real import StudentT
from ..numerics.special import LOG_2PI, log_gamma_ratio
from ..numerics.splitmix import hash_each
from ..tracing.inputs import (
    COUNT,
    FINITE,
    NONNEGATIVE,
    POSITIVE,
    Array,
    ArrayLike,
    as_key,
    as_shape,
    as_size,
    broadcast,
    checked,
    is_traced,
    namespace,
    on_host,
    require,
)
from .update import Step, Update, either, finish, observations, total_of, unpack


def _solve(upper: Array, vector: Array, transpose: bool = False) -> Array:
    solve = functools.partial(jax.scipy.linalg.solve_triangular, trans=int(transpose))
    return jnp.vectorize(solve, signature="(p,p),(p)->(p)")(upper, vector)


class NormalInverseGamma(eqx.Module):
    """β | σ² ~ N(mean, σ² precision⁻¹) and σ² ~ InverseGamma(shape, scale).

    With a scalar `precision`, `mean` is a scalar too, and `precision` the number of observations
    that it is worth. The marginals are `coefficients` (Student t) and `variance`.
    """

    loc: Array
    root: Array  # upper triangular, with precision = root.T @ root
    variance: InverseGamma
    is_scalar: bool = eqx.field(static=True)

    def __init__(
        self, mean: ArrayLike, precision: ArrayLike, shape: ArrayLike, scale: ArrayLike
    ) -> None:
        mean, self.is_scalar = checked(mean, "mean", FINITE), np.ndim(precision) == 0
        if self.is_scalar:
            mean, root = (
                mean[..., None],
                checked(precision, "precision", POSITIVE)[None, None] ** 0.5,
            )
        else:
            root = covariance_root(precision, "precision").mT
        variance = InverseGamma(shape, scale)
        mean, _ = broadcast(mean=mean, shape=np.zeros((*variance.batch_shape, 1)))
        self.loc, self.root = align(mean, root, "mean and precision")
        self.variance = variance._broadcast(self.loc.shape[:-1])

    def _squeeze(self, vector: Array) -> Array:
        return vector[..., 0] if self.is_scalar else vector

    @property
    def mean(self) -> Array:
        return self._squeeze(self.loc)

    @property
    def precision(self) -> Array:
        return self.root[..., 0, 0] ** 2 if self.is_scalar else self.root.mT @ self.root

    @jax.jit(static_argnums=2)
    def _project(self, x: Array, noise: bool) -> StudentT:
        """The law of x β, plus an error if `noise`, for x of shape (..., rows, p)."""
        with jax.numpy_rank_promotion("allow"):
            leverage = jnp.sum(_solve(self.root[..., None, :, :], x, transpose=True) ** 2, -1)
            shape, scale = self.variance.shape[..., None], self.variance.scale[..., None]
            centre = jnp.sum(x * self.loc[..., None, :], -1)
            return StudentT(2 * shape, centre, jnp.sqrt(scale / shape * (leverage + noise)))

    @property
    def coefficients(self) -> StudentT:
        law = self._project(np.eye(self.loc.shape[-1]), False)
        return jax.tree.map(self._squeeze, law)

    def sample(self, key: Array, shape: Any = ()) -> dict[str, Array]:
        """Joint draws of "coefficients" and "variance"."""
        variance_key, key = jax.random.split(as_key(key))
        variance = self.variance.sample(variance_key, shape)
        z = _solve(self.root, jax.random.normal(key, as_shape(shape) + self.loc.shape))
        coefficients = self._squeeze(self.loc + jnp.sqrt(variance)[..., None] * z)
        return {"coefficients": coefficients, "variance": variance}

    def __repr__(self) -> str:
        return f"NormalInverseGamma(coefficients={self.coefficients!r}, variance={self.variance!r})"


class RegressionUpdate(Update):
    def predictive(self, x: ArrayLike, *, noise: bool = True) -> StudentT:
        """A further observation at each row of `x`, or without `noise` its mean."""
        x, size = checked(x, "x", FINITE), self.posterior.loc.shape[-1]
        if x.shape[-1:] != (size,):
            raise ValueError(f"x must have {size} columns, but has shape {x.shape}.")
        law = self.posterior._project(x if x.ndim > 1 else x[None], noise)
        return law if x.ndim > 1 else law[..., 0]


class NextValueUpdate(Update):
    next_row: Array

    def predictive(self) -> StudentT:
        """The next observation."""
        return self.posterior._project(self.next_row[..., None, :], True)[..., 0]


@jax.jit(static_argnums=3)
def _absorb(prior: Any, table: Array, n: Array, is_scalar: bool) -> tuple[Step, Array]:
    """Update from the rows [x, y], by QR: cross-products would square the condition number.

    Also return, for each column, the share of its length that the columns before it leave.
    """
    size, batch = table.shape[-1] - 1, np.broadcast_shapes(table.shape[:-2], n.shape)
    rows = [table, jnp.zeros((max(size + 1 - table.shape[-2], 0), size + 1))]
    if prior is not None:
        batch = np.broadcast_shapes(batch, prior.loc.shape[:-1])
        rows.append(jnp.concatenate([prior.root, prior.root @ prior.loc[..., None]], -1))
        # The prior's scale as one more residual keeps the factor regular under a perfect fit.
        residual = jnp.sqrt(2 * prior.variance.scale)[..., None, None]
        rows.append(jnp.pad(residual, [(0, 0)] * (residual.ndim - 1) + [(size, 0)]))
    table = jnp.concatenate([jnp.broadcast_to(x, batch + x.shape[-2:]) for x in rows], -2)
    factor = jnp.linalg.qr(table, mode="r")
    factor *= jnp.sign(jnp.diagonal(factor, axis1=-2, axis2=-1))[..., None]
    diagonal = jnp.diagonal(factor, axis1=-2, axis2=-1)
    shares = jax.lax.stop_gradient(diagonal / jnp.linalg.norm(table, axis=-2))
    root, scale = factor[..., :size, :size], diagonal[..., size] ** 2 / 2
    if prior is None:
        valid = jnp.where((shares > 1e-13).all(-1), 1.0, jnp.nan)
        root, shape = root * valid[..., None, None], valid * (n - size) / 2
        log_evidence, prior_size = jnp.zeros(batch), jnp.zeros(batch)
    else:
        before, shape = prior.variance, prior.variance.shape + n / 2
        ratios = jnp.diagonal(prior.root, axis1=-2, axis2=-1) / jnp.abs(diagonal[..., :size])
        log_evidence = (
            jnp.sum(jnp.log(ratios), -1)
            + log_gamma_ratio(before.shape, n / 2)
            + before.shape * jnp.log(before.scale / scale)
            - n / 2 * (LOG_2PI + jnp.log(scale))
        )
        # The prior's share of the posterior precision, averaged over directions.
        share = jnp.sum(_solve(root[..., None, :, :], prior.root, transpose=True) ** 2, (-2, -1))
        prior_size = prior.root[..., 0, 0] ** 2 if is_scalar else n * share / (size - share)
    like = NormalInverseGamma(0.0, 1.0 if is_scalar else np.eye(1), 1.0, 1.0)
    parts = (
        _solve(root, factor[..., :size, size]),
        root,
        InverseGamma(shape, scale)._broadcast(batch),
    )
    posterior = eqx.tree_at(lambda law: (law.loc, law.root, law.variance), like, parts)
    return Step(posterior, log_evidence, prior_size, n), shares


def _update(
    kind: type, name: str, prior: Any, table: Array, n: Any, mark: Array, *more: Any
) -> Any:
    law, before = (None, None) if prior is None else unpack(prior, name, NormalInverseGamma)
    size, n = table.shape[-1] - 1, checked(n, "n", COUNT)
    if law is None:
        n = require(on_host(n) > size, n, f"Under the improper prior, n must be above {size}")
    elif law.loc.shape[-1] != size:
        raise ValueError(f"The prior has {law.loc.shape[-1]} coefficients, but the data {size}.")
    with jax.numpy_rank_promotion("allow"):
        step, shares = _absorb(law, table, n, name == "normal_unknown_variance")
    if law is None and not is_traced(shares) and not (fine := np.asarray(shares) > 1e-13).all():
        column = np.argmin(fine.reshape(-1, size + 1).all(0))
        cause = f"Column {column} of x is 0 or a combination of those before it"
        raise ValueError(
            f"{cause if column < size else 'The data are fitted exactly'}, so the posterior "
            "under the improper prior is improper too. Give a NormalInverseGamma prior."
        )
    return finish(kind, step, law is not None, mark, before, *more)


def _join(x: Array, y: Array) -> Array:
    xp = namespace(x, y)
    if x.ndim < 2 or x.shape[-2] != y.shape[-1]:
        raise ValueError(
            f"x needs a row for each entry of y, but has shape {x.shape} for {y.shape}."
        )
    x, y = broadcast(x=x, y=y[..., None])
    return xp.concatenate([x, y[..., :1]], -1)


def _square_root(products: Array) -> Array:
    """Rows with the given cross-products, which may be singular."""
    xp = namespace(products)
    norms = xp.sqrt(xp.diagonal(products, axis1=-2, axis2=-1))
    norms = xp.where(norms > 0, norms, 1.0)[..., None, :]
    values, vectors = xp.linalg.eigh(products / norms / norms.mT)
    values = require(values > -1e-10, values, "Each eigenvalue of the cross-products must be >= 0")
    return xp.sqrt(xp.where(values < 1e-15, 0.0, values))[..., None] * vectors.mT * norms


def regression(
    prior: Any,
    x: ArrayLike = None,
    y: ArrayLike = None,
    *,
    xtx: ArrayLike = None,
    xty: ArrayLike = None,
    yty: ArrayLike = None,
    n: ArrayLike = None,
) -> RegressionUpdate:
    """Update for y = x β + normal errors. The prior is a `NormalInverseGamma`, or None for 1/σ².

    Give the design matrix `x`, with its own column of ones if wanted, and `y`; or the
    cross-products and `n`, which keep half the digits.
    """
    if either("regression", y, xtx=xtx, xty=xty, yty=yty, n=n):
        y = observations(y, FINITE)
        table, n, mark = _join(checked(x, "x", FINITE), y), y.shape[-1], total_of(hash_each(y))
    else:
        xty, yty = checked(xty, "xty", FINITE), checked(yty, "yty", NONNEGATIVE)
        xp, top = namespace(xtx, xty, yty), _join(checked(xtx, "xtx", FINITE), xty)
        bottom = _join(xty[..., None, :], yty[..., None])
        table, mark = _square_root(xp.concatenate([top, bottom], -2)), hash_each(yty, np.uint64(2))
    return _update(RegressionUpdate, "regression", prior, table, n, mark)


def normal_unknown_variance(
    prior: Any,
    y: ArrayLike = None,
    *,
    mean: ArrayLike = None,
    sd: ArrayLike = None,
    n: ArrayLike = None,
) -> NextValueUpdate:
    """Update for a normal mean and variance, from a scalar `NormalInverseGamma` or None for 1/σ².

    Give the observations `y`, or their `mean`, their sample `sd` (divisor n - 1) and `n`. Both give
    the evidence of the observations themselves.
    """
    if either("normal_unknown_variance", y, mean=mean, sd=sd, n=n):
        y = on_host(observations(y, FINITE))
        n, mark = y.shape[-1], total_of(hash_each(y))
        table = _join(np.ones((n, 1)), y)
    else:
        mean, sd, n = map(
            on_host,
            broadcast(
                mean=checked(mean, "mean", FINITE),
                sd=checked(sd, "sd", NONNEGATIVE),
                n=checked(n, "n", COUNT),
            ),
        )
        xp, mark = namespace(mean, sd, n), hash_each(mean, hash_each(sd, hash_each(n)))
        entries = [xp.sqrt(n), xp.sqrt(n) * mean, 0 * n, xp.sqrt(xp.maximum(n - 1, 0)) * sd]
        table = xp.stack(entries, -1).reshape(*n.shape, 2, 2)
    return _update(NextValueUpdate, "normal_unknown_variance", prior, table, n, mark, np.ones(1))


def autoregression(
    x: ArrayLike, order: int = 1, intercept: bool = True, *, prior: Any = None
) -> NextValueUpdate:
    """Regress a series on its own last `order` values, given the first `order` of them.

    The coefficients are the intercept, if any, and then the lags in order. The prior is a
    `NormalInverseGamma`, or None for 1/σ². Stationarity is not imposed.
    """
    x, order = on_host(observations(x, FINITE, "x")), as_size(order, "order")
    xp, length = namespace(x), x.shape[-1]
    if length < order:
        raise ValueError(f"x has {length} values, fewer than the order {order}.")
    lags = [x[..., order - lag : length + 1 - lag] for lag in range(1, order + 1)]
    rows, y = xp.stack([xp.ones_like(lags[0])] * bool(intercept) + lags, -1), x[..., order:]
    table, mark = _join(rows[..., :-1, :], y), total_of(hash_each(y))
    return _update(
        NextValueUpdate, "autoregression", prior, table, length - order, mark, rows[..., -1, :]
    )
