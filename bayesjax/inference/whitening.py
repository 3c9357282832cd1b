"""The linear change of coordinates in which a posterior is close to a standard normal."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ..numerics.linalg.dense import solve_lower
from ..tracing.inputs import Array, namespace


def _times(rows: Array, matrix: Array) -> Array:
    """rows @ matrix, for a matrix that may be stored as its diagonal."""
    if matrix.ndim == 2:
        return rows @ matrix
    return rows * matrix.reshape((1,) * (rows.ndim - 1) + (-1,))


class Whitening(NamedTuple):
    """x = loc + z @ matrix. The matrix and its inverse are dense, or stored as diagonals."""

    loc: Array
    matrix: Array
    inverse: Array

    def to_free(self, z: Array) -> Array:
        return self.loc.reshape((1,) * (z.ndim - 1) + (-1,)) + _times(z, self.matrix)

    def from_free(self, x: Array) -> Array:
        return _times(x - self.loc.reshape((1,) * (x.ndim - 1) + (-1,)), self.inverse)

    def gradient_to_free(self, gradient: Array) -> Array:
        return _times(gradient, self.inverse.T)

    def gradient_from_free(self, gradient: Array) -> Array:
        return _times(gradient, self.matrix.T)

    def conditional_sd(self) -> Array:
        """Of each coordinate, with the others held fixed."""
        return 1 / (self.inverse if self.inverse.ndim == 1 else (self.inverse**2).sum(1) ** 0.5)

    def diagonal(self) -> Whitening:
        """The diagonal one between the marginal and the conditional scales."""
        if self.matrix.ndim == 1:
            return self
        scale = ((self.matrix**2).sum(0) / (self.inverse**2).sum(1)) ** 0.25
        return Whitening(self.loc, scale, 1 / scale)


def from_curvature(mode: Array, root: Array) -> Whitening:
    """From the Cholesky factor of the negative Hessian, or a diagonal that stands for it."""
    inverse = 1 / root if root.ndim == 1 else solve_lower(root, jnp.eye(len(root)))
    return Whitening(mode, inverse, root)


def _centred(rows: Array, weights: Array) -> Array:
    """About each chain's own mean, since chains may sit in different modes; then pooled."""
    rows = namespace(rows, weights).where(weights > 0, rows, 0.0)
    means = rows.sum(1, keepdims=True) / weights.sum()
    return (weights * (rows - means)).reshape(-1, rows.shape[-1])


def refit_to_draws(current: Whitening, z: Array, weights: Array) -> Whitening:
    """`refit` without gradients: to the covariance of the draws, shrunk toward its diagonal."""
    xp, size, count = namespace(current, z, weights), z.shape[-1], weights.sum() * len(z)
    z = xp.nan_to_num(_centred(z, weights))
    variances = (z**2).sum(0) / count
    variances = xp.where((variances > 0) & (variances < np.inf), variances, 1.0)
    if current.matrix.ndim == 1:
        scale = current.matrix * xp.sqrt(variances)
        return Whitening(current.loc, scale, 1 / scale)
    z = z / xp.sqrt(variances)[None]
    correlation = (xp.nan_to_num(z.T @ z) + 5 * size * xp.eye(size)) / (count + 5 * size)
    root = xp.linalg.cholesky(correlation).T * xp.sqrt(variances)[None]
    return Whitening(current.loc, root @ current.matrix, current.inverse @ xp.linalg.inv(root))


def refit(current: Whitening, z: Array, gradients: Array, weights: Array) -> Whitening:
    """The whitening under which draws and gradients have the same covariance.

    That minimises the Fisher divergence to a standard normal, and for a normal posterior is exact
    however little the chains have moved. Draws have shape (chains, n, d), and `weights` (1, n, 1)
    marks the ones to use.
    """
    xp, size = namespace(current, z, weights), z.shape[-1]
    shrinkage = 2 * size / (weights.sum() * len(z))
    z, gradients = _centred(z, weights), _centred(gradients, weights)
    x, slopes = _times(z, current.matrix), current.gradient_to_free(gradients)
    scale = ((x**2).sum(0) / (slopes**2).sum(0)) ** 0.25
    scale = xp.where((scale > 0) & (scale < np.inf), scale, current.diagonal().matrix)
    if current.matrix.ndim == 1:
        return Whitening(current.loc, scale, 1 / scale)

    # The dense estimate shrinks toward the better of the present and the diagonal whitening.
    plain = x / scale[None], slopes * scale[None]
    restart = (plain[0] ** 2).sum() * (plain[1] ** 2).sum() < (z**2).sum() * (gradients**2).sum()
    matrix = xp.where(restart, xp.diag(scale), current.matrix)
    inverse = xp.where(restart, xp.diag(1 / scale), current.inverse)

    def covariance(rows: Array) -> tuple[Array, Array]:
        total = xp.nan_to_num(rows.T @ rows, nan=0.0, posinf=0.0, neginf=0.0)
        mean = xp.where(xp.trace(total) > 0, xp.trace(total) / size, 1.0)
        return total / mean + shrinkage * xp.eye(size), mean

    spread, spread_size = covariance(xp.where(restart, plain[0], z))
    steepness, steepness_size = covariance(xp.where(restart, plain[1], gradients))
    values, vectors = xp.linalg.eigh(steepness)
    root = vectors * xp.sqrt(values)[None]
    middle, turn = xp.linalg.eigh(root.T @ spread @ root)
    stretch = (middle * spread_size / steepness_size) ** 0.25
    forward = (turn * stretch[None]).T @ (root / values[None]).T
    return Whitening(current.loc, forward @ matrix, inverse @ root @ turn / stretch[None])
