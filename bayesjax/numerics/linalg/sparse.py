"""The factor L D Lᵀ of a sparse positive-definite matrix, in the order of an `Elimination`."""

from collections.abc import Callable
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from .dense import cholesky, solve_cholesky, solve_lower
from .elimination import Elimination


def _sweep(
    step: Callable[..., jax.Array], values: jax.Array, steps: Any, reverse: bool = False
) -> jax.Array:
    if not len(steps):
        return values
    return lax.scan(lambda x, places: (step(x, *places), None), values, steps, reverse=reverse)[0]


def take(values: jax.Array, places: Any) -> jax.Array:
    """The entries at places that are known to be valid and not negative."""
    return values.at[places].get(mode="promise_in_bounds", wrap_negative_indices=False)


def add_at(values: jax.Array, places: Any, changes: jax.Array) -> jax.Array:
    return values.at[places].add(changes, mode="promise_in_bounds", wrap_negative_indices=False)


class SparseFactor(eqx.Module):
    """Attributes:
    entries: The plan's storage, with D at the pivots and L D below them.
    corner: The Cholesky factor of the dense block.
    size: The order of the matrix.
    """

    plan: Elimination
    entries: jax.Array
    corner: jax.Array
    size: int = eqx.field(static=True)

    @classmethod
    def of(cls, plan: Elimination, matrix: jax.Array, size: int) -> Self:
        """Factor a matrix in the plan's storage, which has a pivot of 1 for each dense node."""

        def update(x: jax.Array, a: Any, b: Any, pivot: Any, target: Any) -> jax.Array:
            return add_at(x, target, -take(x, a) * (take(x, b) / take(x, pivot)))

        entries, count = _sweep(update, matrix, plan.updates), len(plan.dense)
        lower = entries[len(entries) - 1 - count**2 : -1].reshape(count, count)
        corner = cholesky(lower + jnp.tril(lower, -1).T) if count else lower
        return cls(plan, entries, corner, size)

    @property
    def _pivots(self) -> jax.Array:
        return self.entries[: self.size + 1]

    def log_determinant(self) -> jax.Array:
        """Not finite unless the matrix is positive definite."""
        return jnp.log(self._pivots).sum() + 2 * jnp.log(jnp.diagonal(self.corner)).sum()

    def precisions(self) -> jax.Array:
        """D: of each node, given those that are eliminated after it."""
        return self._pivots[:-1].at[self.plan.dense].set(jnp.diagonal(self.corner) ** 2)

    def _multiplier(self, place: jax.Array, pivot: jax.Array) -> jax.Array:
        return take(self.entries, place) / take(self.entries, pivot)

    def _backward(self, x: jax.Array, solve_corner: Callable[[jax.Array], jax.Array]) -> jax.Array:
        def step(x: jax.Array, place: Any, row: Any, pivot: Any) -> jax.Array:
            return add_at(x, pivot, -self._multiplier(place, pivot) * take(x, row))

        if len(dense := self.plan.dense):
            x = x.at[dense].set(solve_corner(take(x, dense)), unique_indices=True)
        return _sweep(step, x, self.plan.columns, reverse=True)[:-1]

    def solve(self, right: jax.Array) -> jax.Array:
        """H⁻¹ b."""

        def step(x: jax.Array, place: Any, row: Any, pivot: Any) -> jax.Array:
            return add_at(x, row, -self._multiplier(place, pivot) * take(x, pivot))

        halfway = _sweep(step, jnp.append(right, 0.0), self.plan.columns) / self._pivots
        return self._backward(halfway, lambda x: solve_cholesky(self.corner, x))

    def unwhiten(self, noise: jax.Array) -> jax.Array:
        """L⁻ᵀ D^(-1/2) z, which has the covariance H⁻¹ if z is standard normal."""
        scaled = jnp.append(noise, 0.0) * lax.rsqrt(self._pivots)
        return self._backward(scaled, lambda x: solve_lower(self.corner, x, transpose=True))

    def selected_inverse(self) -> jax.Array:
        """The entries of H⁻¹ at the places of the factor, by Takahashi's recurrences."""

        def step(x: jax.Array, a: Any, b: Any, pivot: Any, target: Any) -> jax.Array:
            left, right = self._multiplier(a, pivot), self._multiplier(b, pivot)
            known, is_pair = take(x, target), (a != b).astype(float)
            changes = [
                -known * right,
                -known * left * is_pair,
                known * left * right * (1 + is_pair),
            ]
            return add_at(x, jnp.concatenate([a, b, pivot]), jnp.concatenate(changes))

        count = len(self.plan.dense)
        corner = solve_cholesky(self.corner, jnp.eye(count)) if count else self.corner
        below = jnp.zeros(len(self.entries) - self.size - count**2 - 2)
        start = jnp.concatenate([1 / self._pivots, below, corner.ravel(), jnp.zeros(1)])
        return _sweep(step, start, self.plan.updates, reverse=True)

    def variances(self) -> jax.Array:
        """The diagonal of H⁻¹."""
        inverse, count = self.selected_inverse(), len(self.plan.dense)
        corner = inverse[len(inverse) - 1 - count**2 : -1][:: count + 1]
        return inverse[: self.size].at[self.plan.dense].set(corner)


@jax.custom_jvp
def log_determinant(matrix: jax.Array, factor: SparseFactor) -> jax.Array:
    """That of a matrix whose factor is at hand, with the derivative tr(H⁻¹ dH)."""
    return factor.log_determinant()


@log_determinant.defjvp
def _log_determinant_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    matrix, factor = primals
    # Factored again, so that the inverse has derivatives of its own.
    inverse = SparseFactor.of(factor.plan, matrix, factor.size).selected_inverse()
    return log_determinant(matrix, factor), (factor.plan.weights * inverse) @ tangents[0]
