"""The marginal likelihood of a linear mixed model, from its response and its design."""

import dataclasses
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...numerics.linalg.blocks import identity, invert, matmul, quadratic, take
from ...numerics.special import LOG_2PI
from ...tracing.inputs import Array, namespace
from ..series.times import over
from .elimination import Roots, System
from .expansion import Expansion, expand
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

    def colour(self, phi: Array, noise: Array) -> Array:
        """Residuals from independent noise. Each pass doubles how far back a row has looked."""

        def double(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            total, rho, back = state
            return total + rho * total[back], rho * rho[back], back[back]

        rho, sd = self.lags(phi)
        return jax.lax.fori_loop(
            0, len(noise).bit_length(), double, (sd * noise, rho, self.previous)
        )[0]

    def per_unit(self, phi: Array) -> Array:
        """The correlation one unit of the user's time apart."""
        return over(phi, 1 / self.unit)

    def from_unit(self, phi: Array) -> Array:
        return over(phi, self.unit)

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

    def from_products(self, matrix: Array, log_det: Array, sigma: Array = None) -> Array:
        squares, log_det = project_out(matrix, log_det, self.reml)
        variance = squares / self.freedom if sigma is None else sigma**2
        fit = self.freedom if sigma is None else squares / variance
        return -(log_det + self.constant + fit + self.freedom * (jnp.log(variance) + LOG_2PI)) / 2

    def log_likelihood(
        self, roots: Roots, phi: Array, sigma: Array = None, local: bool = False
    ) -> Array:
        """If `local`, only the first two derivatives in the arguments are right."""
        if not (local and self.has_one_level):
            return self.from_products(*self.reduce(roots, phi), sigma)
        matrix, log_det, second = self.expand(*jax.lax.stop_gradient((roots, sigma))).at(roots)
        return self.from_products(matrix, log_det, sigma) + second

    @property
    def has_one_level(self) -> bool:
        return isinstance(self.source, System) and self.source.pattern.depth == 1

    def expand(self, roots: Roots, sigma: Array = None) -> Expansion:
        source: Any = self.source
        return expand(
            source, roots, lambda matrix, log_det: self.from_products(matrix, log_det, sigma)
        )

    def from_rest(self, roots: Roots, rest: Array, local: bool) -> Array:
        """The log likelihood at roots of the covariances themselves, log σ and φ's coordinate."""
        sigma = jnp.exp(rest[0])
        phi = (
            self.source.serial.correlation(rest[1]) if isinstance(self.source, SerialRows) else None
        )
        return self.log_likelihood([root / sigma for root in roots], phi, sigma, local)

    def rest_of(self, design: Any, fit: Any) -> np.ndarray:
        if (serial := design.serial) is None:
            return np.log([fit.residual_sd])
        phi = np.clip(serial.from_unit(fit.phi), -1 if serial.signed else 1e-6, 1)
        return np.array(
            [np.log(fit.residual_sd), np.arctanh(phi) if serial.signed else np.log(phi / (1 - phi))]
        )

    def local(self, point: Array) -> Array:
        return self.log_likelihood(*self.unpack(point), local=True)

    def prepare(self) -> Any:
        return jax.jit(lambda point: self.log_likelihood(*self.unpack(point)))

    @property
    def width(self) -> int:
        return self.source.width

    def starts(self) -> Array:
        """Moment estimates; and further starts if the likelihood could have several maxima."""
        if isinstance(source := self.source, SerialRows):
            firsts = (
                np.append(1.0 * on_diagonal(self.blocks), 0.3),
                np.append(0.3 * on_diagonal(self.blocks), 2.0),
            )
            return np.array(firsts[: 1 + (self.width < _CHEAP)])
        # The analysis of variance, which for a balanced design is the answer.
        used, whole, corner = (
            jnp.sum(jnp.diagonal(source.own(0)) > 0),
            source.joined(),
            source.corner,
        )
        between = jnp.sum(jnp.diagonal(corner)[:-1] < 1e-9)
        spare = self.freedom - used + self.reml * between
        variance = jnp.where(
            spare > 2, corner[-1, -1] / spare, whole.corner[-1, -1] / self.freedom / 2
        )
        inflation = used / jnp.maximum(used - self.reml * between, 1)
        first = from_moments(self.blocks, whole, variance / inflation)[None]
        if self.width >= _CHEAP:
            return first
        # Several maxima need groups of unequal information, or terms that can stand for each other.
        a, is_single = whole.own(0), len(self.blocks) == 1
        is_even = jnp.all((abs(a - identity(len(a))) < 0.6) | (a == 0).all((0, 1))[None, None])
        return jnp.concatenate(
            [first, jnp.where(is_even & is_single, jnp.nan, spread_starts(self.blocks))]
        )
