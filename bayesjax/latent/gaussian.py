"""The marginal likelihood of a linear mixed model, from its response and its design."""

import dataclasses
from typing import Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.blocks import identity, invert, matmul, quadratic, take
from ..numerics.inputs import Array, namespace
from ..numerics.special import LOG_2PI
from .elimination import Roots, System
from .structure import Structure
from .variances import Blocks, from_moments, on_diagonal, spread_starts, to_roots

# Below this size of the working arrays, further searches cost milliseconds.
_CHEAP = 20_000


class Reduction(eqx.Module):
    """All that can be done to independent rows before the response is known."""

    basis: Array  # of the first factor's columns, in each group
    within: Array  # the part of X outside that basis
    system: System  # of X

    @classmethod
    def of(cls, z: Structure, x: Array) -> tuple[Self, Array]:
        """Also a rotation of X, to be applied, that parts directions within and between groups."""
        first, within = z.orthogonalise(x, basis := z.basis())
        rotation = np.linalg.eigh(within @ within.T)[1]
        first, within = rotation.T @ first, rotation.T @ within
        sides = first, *z.project(within, start=1)
        system = System(z.pattern, z.gram(first=basis), sides, within @ within.T, split=True)
        return cls(basis, within, system), rotation

    def complete(self, z: Structure, y: Array) -> tuple[System, Array]:
        """The system of X and y - Xβ, and that β, which takes the bulk out of y within groups."""
        xp, system = namespace(self, y), self.system
        first, rest = z.orthogonalise(y[None], self.basis)
        shift = (self.within @ rest[0]) / (xp.diagonal(system.corner) + 1e-6)
        rest -= (shift @ self.within)[None]
        first -= (system.sides[0] * shift[None, :, None]).sum(1, keepdims=True)
        pairs = zip(system.sides, [first, *z.project(rest, start=1)], strict=True)
        sides, cross = tuple(xp.concatenate(pair, 1) for pair in pairs), self.within @ rest.T
        corner = xp.block([[system.corner, cross], [cross.T, rest @ rest.T]])
        return dataclasses.replace(system, sides=sides, corner=corner), shift


class Serial(eqx.Module):
    """AR(1) residuals: each row's `previous` one, and the gap to it in `unit`s of time, or 0."""

    previous: Array
    gaps: Array
    unit: Array
    signed: bool = eqx.field(static=True)  # whether the gaps are whole, so that φ may be negative

    def correlation(self, coordinate: Array) -> Array:
        return jnp.tanh(coordinate) if self.signed else jax.nn.sigmoid(coordinate)

    def lags(self, phi: Array) -> tuple[Array, Array]:
        """Each residual's correlation with the previous one, and the sd of what is new in it."""
        rho = jnp.where(self.gaps > 0, phi ** jnp.where(self.gaps > 0, self.gaps, 1.0), 0.0)
        return rho, jnp.sqrt((1 - rho) * (1 + rho))

    def whiten(self, phi: Array, z: Structure, columns: Array) -> tuple[Structure, Array, Array]:
        """The design and columns with independent residuals, and their log determinant."""
        rho, sd = self.lags(phi)
        columns = (columns - rho[None] * take(columns, self.previous)) / sd[None]
        return z.subtract_lagged(self.previous, 1 / sd, -rho / sd), columns, 2 * jnp.log(sd).sum()


class SerialRows(eqx.Module):
    serial: Serial
    z: Structure
    columns: Array

    @property
    def width(self) -> int:
        return max(self.columns.size * len(self.columns), self.z.pattern.crossed**2)


def cross(z: Structure, columns: Array, weights: Array = None) -> System:
    """The system of some (r, n) columns."""
    right = columns if weights is None else columns * weights[None]
    return System(z.pattern, z.gram(weights), z.project(right), columns @ right.T)


def project_out(matrix: Array, log_det: Array, reml: Array) -> tuple[Array, Array]:
    """From [X y]ᵀ V⁻¹ [X y] and log det V: the residual sum of squares, and the determinants."""
    explained, spread = quadratic(matrix[:-1, :-1], matrix[:-1, -1:])
    return matrix[-1, -1] - explained[0, 0], log_det + reml * spread


def regress(matrix: Array) -> tuple[Array, Array]:
    """From the same matrix, the estimate of β and (XᵀV⁻¹X)⁻¹."""
    inverse = invert(matrix[:-1, :-1])[0]
    return matmul(inverse, matrix[:-1, -1:])[:, 0], inverse


class Gaussian(eqx.Module):
    """The log likelihood, with β integrated out under a flat prior if `reml`, and else maximised.

    As a problem for `maximise`, it has σ maximised too.
    """

    source: System | SerialRows
    reml: Array  # 1 or 0
    freedom: Array  # the rows, less the columns of X if `reml`
    constant: Array  # what the weights and the scaling of X add to the determinants
    blocks: Blocks = eqx.field(static=True)

    def unpack(self, point: Array) -> tuple[Roots, Array]:
        """Each Λ, and φ or None."""
        source = self.source
        phi = source.serial.correlation(point[-1]) if isinstance(source, SerialRows) else None
        return to_roots(self.blocks, point), phi

    def system(self, phi: Array) -> tuple[System, Array]:
        """The cross-products, and the log determinant of the residuals' correlation."""
        if isinstance(source := self.source, System):
            return source, 0.0
        z, columns, log_det = source.serial.whiten(phi, source.z, source.columns)
        return cross(z, columns), log_det

    def reduce(self, roots: Roots, phi: Array) -> tuple[Array, Array]:
        """[X y]ᵀ V⁻¹ [X y] and log det V, with V in units of σ²."""
        system, serial = self.system(phi)
        matrix, log_det = system.eliminate(roots)
        return matrix, log_det + serial

    def log_likelihood(self, roots: Roots, phi: Array, sigma: Array = None) -> Array:
        squares, log_det = project_out(*self.reduce(roots, phi), self.reml)
        variance = squares / self.freedom if sigma is None else sigma**2
        fit = self.freedom if sigma is None else squares / variance
        return -(log_det + self.constant + fit + self.freedom * (jnp.log(variance) + LOG_2PI)) / 2

    def prepare(self) -> object:
        return jax.jit(lambda point: self.log_likelihood(*self.unpack(point)))

    def prepare_rough(self) -> None:
        return None

    @property
    def width(self) -> int:
        return self.source.width

    def starts(self) -> Array:
        """Moment estimates; and further starts if the likelihood could have several maxima."""
        if isinstance(source := self.source, SerialRows):
            firsts = np.append(1.0 * on_diagonal(self.blocks), 0.3), np.append(0.3 * on_diagonal(self.blocks), 2.0)
            return np.array(firsts[: 1 + (self.width < _CHEAP)])
        used, whole = jnp.sum(jnp.diagonal(source._own(0)) > 0), source.joined()
        inside = source.corner[-1, -1] / jnp.maximum(self.freedom - used, 1)
        variance = jnp.where(self.freedom > used + 2, inside, whole.corner[-1, -1] / self.freedom / 2)
        first = from_moments(self.blocks, whole, variance)[None]
        if self.width >= _CHEAP:
            return first
        # Several maxima need groups of unequal information, or terms that can stand for each other.
        a, is_single = whole._own(0), len(self.blocks) == 1
        is_even = jnp.all((abs(a - identity(len(a))) < 0.6) | (a == 0).all((0, 1))[None, None])
        return jnp.concatenate([first, jnp.where(is_even & is_single, jnp.nan, spread_starts(self.blocks))])
