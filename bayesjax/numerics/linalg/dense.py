"""Cholesky factors and triangular solves of single matrices."""

import jax.numpy as jnp
from jax import lax

from ...tracing.inputs import Array


def cholesky(matrix: Array) -> Array:
    """The lower factor, with NaN in it if the matrix is not positive definite."""
    return lax.linalg.cholesky(matrix)


def solve_lower(root: Array, right: Array, transpose: bool = False) -> Array:
    """L⁻¹ b, or L⁻ᵀ b, for a vector or a matrix b."""
    columns = right.reshape(len(right), -1)
    solved = lax.linalg.triangular_solve(
        root, columns, left_side=True, lower=True, transpose_a=transpose
    )
    return jnp.reshape(solved, right.shape)


def solve_cholesky(root: Array, right: Array) -> Array:
    """(L Lᵀ)⁻¹ b."""
    return solve_lower(root, solve_lower(root, right), transpose=True)
