"""Many small matrices at once, held as (rows, columns, count) so that arithmetic vectorises."""

import functools
import math
import operator

import jax
import jax.numpy as jnp
import numpy as np

from ...tracing.inputs import Array, namespace
from .dense import cholesky, solve_cholesky, solve_lower

# Up to this size a single matrix is cheaper unrolled than by a call to LAPACK.
_UNROLLED = 4


def transpose(a: Array) -> Array:
    return a.swapaxes(0, 1)


def product(*factors: Array) -> Array:
    """The matrix product of each set of blocks."""

    def multiply(a: Array, b: Array) -> Array:
        return functools.reduce(operator.add, (a[:, k, None] * b[None, k] for k in range(len(b))))

    return functools.reduce(multiply, factors)


def identity(size: int) -> Array:
    return np.eye(size)[:, :, None]


def total_product(a: Array, b: Array) -> Array:
    """Σ aᵀ b over the blocks."""
    if a.size * b.shape[1] < 2048:
        return product(transpose(a), b).sum(-1)
    return sum(jnp.matmul(left, right.T) for left, right in zip(a, b, strict=True))


def segment_sum(values: Array, index: Array, size: int) -> Array:
    """Totals over the trailing axes, which `index` sorts into `size` groups."""
    lead, index = values.shape[: values.ndim - index.ndim], index.reshape(-1)
    rows = values.reshape(math.prod(lead), len(index))
    if namespace(values, index) is np:
        totals = [np.bincount(index, row, size).astype(float, copy=False) for row in rows]
        return (totals[0] if len(rows) == 1 else np.array(totals)).reshape(*lead, size)
    added = jnp.zeros((size, len(rows))).at[index].add(rows.T, mode="promise_in_bounds")
    return added.T.reshape(*lead, size)


def take(values: Array, index: Array) -> Array:
    """`values[..., index]`, for indices that are known to be in range."""
    if namespace(values, index) is np:
        return np.take(values, index, -1)
    return (
        jnp.asarray(values)
        .at[..., index]
        .get(mode="promise_in_bounds", wrap_negative_indices=False)
    )


@jax.custom_jvp
def invert_blocks(a: Array) -> tuple[Array, Array]:
    """The inverses of positive definite blocks, by sweeping, and the sum of log determinants."""
    pivots = []
    for k, unit in enumerate(identity(len(a))):
        pivots.append(a[k, k])
        line = jnp.where(unit == 1, -1.0, a[k])
        kept = (1 - unit)[:, None] * (1 - unit)[None]
        a = kept * a - line[:, None] * (line * (1 / pivots[-1])[None])[None]
    shares = (math.prod(pivots[k : k + 4]) for k in range(0, len(a), 4))
    return -a, sum((jnp.sum(jnp.log(x)) for x in shares), jnp.zeros(()))


@invert_blocks.defjvp
def _invert_blocks_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (inverse, log_det), (change,) = invert_blocks(*primals), tangents
    return (inverse, log_det), (-product(inverse, change, inverse), jnp.sum(inverse * change))


@jax.custom_jvp
def invert(a: Array) -> tuple[Array, Array]:
    """The inverse and the log determinant of one positive definite matrix."""
    if len(a) <= _UNROLLED:
        inverse, log_det = invert_blocks(a[:, :, None])
        return inverse[:, :, 0], log_det
    half = solve_lower(root := cholesky(a), jnp.eye(len(a)))
    return half.T @ half, 2 * jnp.sum(jnp.log(jnp.diagonal(root)))


@invert.defjvp
def _invert_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (inverse, log_det), (change,) = invert(*primals), tangents
    return (inverse, log_det), (-matmul(inverse, change, inverse), jnp.sum(inverse * change))


def matmul(*factors: Array) -> Array:
    """The product of single matrices, unrolled if they are small."""
    if all(0 < len(x) <= _UNROLLED for x in factors[1:]):
        return product(*(x[:, :, None] for x in factors))[:, :, 0]
    return functools.reduce(jnp.matmul, factors)


@jax.custom_jvp
def quadratic(a: Array, b: Array) -> tuple[Array, Array]:
    """bᵀ a⁻¹ b and log det a. A large matrix is inverted only for a derivative."""
    if len(a) <= _UNROLLED:
        inverse, log_det = invert(a)
        return matmul(b.T, inverse, b), log_det
    half = solve_lower(root := cholesky(a), b)
    return half.T @ half, 2 * jnp.sum(jnp.log(jnp.diagonal(root)))


@functools.partial(quadratic.defjvp, symbolic_zeros=True)
def _quadratic_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (a, b), (d_a, d_b) = primals, tangents
    solved, d_log_det = solve(a, b), jnp.zeros(())
    d_b = jnp.zeros_like(b) if isinstance(d_b, jax.custom_derivatives.SymbolicZero) else d_b
    if not isinstance(d_a, jax.custom_derivatives.SymbolicZero):
        d_b, d_log_det = d_b - matmul(d_a, solved) / 2, jnp.sum(invert(a)[0] * d_a)
    half = matmul(solved.T, d_b)
    return quadratic(a, b), (half + half.T, d_log_det)


def solve(a: Array, b: Array) -> Array:
    """a⁻¹ b for a positive definite matrix, without differentiating its factorisation."""
    if len(a) <= _UNROLLED:
        return matmul(invert(a)[0], b)
    root = cholesky(jax.lax.stop_gradient(a))
    return jax.lax.custom_linear_solve(
        lambda x: a @ x, b, lambda _, x: solve_cholesky(root, x), symmetric=True
    )
