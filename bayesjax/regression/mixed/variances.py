"""The coordinates in which variance components are searched for, and their natural ones.

A factor's covariance is σ² ΛΛᵀ, block-diagonal over its terms. The search is over the asinh of the
entries of a lower triangular Λ. That has no bounds, a variance of zero is an ordinary stationary
point, and a large variance is on a log scale.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
lazy from scipy.linalg import block_diag

from ...numerics.linalg.blocks import solve
from ...numerics.newton import scatter
from ...tracing.inputs import Array
from .elimination import System

# For each factor, the number of columns in each of its terms.
type Blocks = tuple[tuple[int, ...], ...]


def mask(sizes: tuple[int, ...]) -> np.ndarray:
    """Which entries of a factor's Λ are free."""
    return block_diag(*map(np.tri, sizes)) > 0


def on_diagonal(blocks: Blocks) -> np.ndarray:
    """For each coordinate, whether it is on the diagonal."""
    flags = (np.eye(sum(sizes), dtype=bool)[mask(sizes)] for sizes in blocks)
    return np.concatenate([np.zeros(0, bool), *flags])


def to_roots(blocks: Blocks, point: Array) -> list[Array]:
    """Each Λ, from the leading coordinates of a point."""
    roots, entries, start = [], jnp.sinh(point), 0
    for free in map(mask, blocks):
        places = np.eye(free.size)[free.ravel()].reshape(-1, *free.shape)
        roots.append(jnp.sum(entries[start : start + len(places), None, None] * places, 0))
        start += len(places)
    return roots


def spread_starts(blocks: Blocks) -> np.ndarray:
    """Small variances, large ones, and points on the edges, where other maxima mostly lie.

    A search that starts with a column of Λ at zero stays there until it finds the edge's best.
    """
    diagonal = on_diagonal(blocks)
    column = np.concatenate(
        [np.argwhere(mask(x))[:, 1] + sum(map(sum, blocks[:k])) for k, x in enumerate(blocks)]
    )
    edges = np.cumsum([size for sizes in blocks for size in sizes]) - 1
    rows = [0.15 * diagonal, 3.5 * diagonal]
    for i in range(min(2 * len(diagonal), 10) if len(diagonal) > 1 else 0):
        row = np.where(diagonal, 2 + scatter(i, len(diagonal)), 3 * scatter(i, len(diagonal)))
        rows.append(np.where(column == edges[i % len(edges)], 0.0, row))
    return np.array(rows)


def from_moments(blocks: Blocks, system: System, variance: Array) -> Array:
    """A start, from E ccᵀ = σ²(A + AΣA) for each group's A = ZᵀZ and c = Zᵀy."""
    parts = []
    for sizes, a, c in zip(
        blocks, system.diagonal(system.gram), system.by_factor(system.sides), strict=True
    ):
        size, free = len(a), mask(sizes)
        excess = (c[:, None] * c[None] / variance - a).sum(-1).reshape(-1, 1)
        equations = (a[:, None, :, None] * a[None, :, None]).sum(-1).reshape(size**2, size**2)
        ridge = 1e-12 * jnp.max(equations) * np.eye(size**2)
        rest, columns = solve(equations + ridge, excess).reshape(size, size) * (free | free.T), []
        for k, unit in enumerate(np.eye(size)):  # Cholesky, away from the saddle at zero
            pivot = jnp.sqrt(jnp.maximum(rest[k, k], 0.1))
            columns.append(jnp.where(unit == 1, pivot, rest[k] / pivot * free[:, k]))
            rest -= columns[-1][:, None] * columns[-1][None]
        root = jnp.stack(columns, 1)
        parts += [root[i, j] for i, j in np.argwhere(free)]
    return jnp.clip(jnp.nan_to_num(jnp.arcsinh(jnp.stack(parts))), -20, 20)


def correlation_root(
    sizes: tuple[int, ...], sines: Sequence[Array], cosines: Sequence[Array]
) -> Array:
    """The Cholesky factor of a factor's correlations, from its partial correlations row by row."""
    pairs, rows = iter(zip(sines, cosines, strict=True)), []
    for i, free in enumerate(mask(sizes)):
        row, left = [jnp.zeros(())] * len(free), jnp.ones(())
        for j in np.flatnonzero(free[:i]):
            sine, cosine = next(pairs)
            row[j], left = left * sine, left * cosine
        row[i] = left
        rows.append(jnp.stack(row))
    return jnp.stack(rows)
