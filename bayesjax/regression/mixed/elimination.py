"""Integrating out the group effects b = Λu, u ~ N(0, I), from cross-products alone.

With V = I + ZΛΛᵀZᵀ and some columns C, `System.eliminate` gives CᵀV⁻¹C and log det V. The effects'
conditional means and covariances are the derivatives of those two in the cross-products.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...numerics.linalg.blocks import (
    identity,
    invert_blocks,
    product,
    quadratic,
    segment_sum,
    take,
    total_product,
    transpose,
)
from ...tracing.inputs import Array
from .structure import Cells, Gram, Pattern

Roots = Sequence[Array]


def conditional(gram: Array, root: Array) -> tuple[Array, Array]:
    """For blocks A of ZᵀZ: (A + Σ⁻¹)⁻¹, also where Σ is singular, and Σ log det(I + AΣ)."""
    root = root[:, :, None]
    inverse, log_det = invert_blocks(identity(len(root)) + product(transpose(root), gram, root))
    return product(root, inverse, transpose(root)), log_det


class Meetings(NamedTuple):
    """J: a factor's rows against the crossed effects: (q, cells), or (q, crossed, groups)."""

    values: Array
    cells: Cells | None
    size: int

    def times(self, blocks: Array) -> Meetings:
        """W J, for a block W of each group."""
        if self.cells is None:
            return self._replace(values=product(blocks, self.values))
        return self._replace(
            values=product(take(blocks, self.cells.group), self.values[:, None])[:, 0]
        )

    def project(self, right: Array) -> Array:
        """Jᵀ times (columns, r, groups)."""
        if self.cells is None:
            return total_product(self.values, right)
        each = product(self.values[None], take(right, self.cells.group))[0]
        return segment_sum(each, self.cells.column, self.size).T

    def gram(self, blocks: Array) -> Array:
        """Jᵀ W J, for symmetric blocks."""
        left, right, where = self.values, self.times(blocks).values, self.cells
        if where is None:
            return total_product(left, right)
        pairs = sum(
            take(a, where.left) * take(b, where.right) for a, b in zip(left, right, strict=True)
        )
        halves = jnp.concatenate([pairs, sum(left * right) / 2])
        lower = segment_sum(halves, where.target, self.size**2).reshape(self.size, self.size)
        return lower + lower.T


class System(eqx.Module):
    """ZᵀZ, ZᵀC and CᵀC.

    If `split`, the first factor's rows hold coordinates in an orthonormal basis of each group, and
    the other products use the part of C outside it. Eliminating that factor then only adds, so that
    nothing cancels however large its effects are.
    """

    pattern: Pattern
    gram: Gram
    sides: tuple[Array, ...]
    corner: Array
    split: bool = eqx.field(static=True, default=False)

    @property
    def width(self) -> int:
        """The size of the largest working array."""
        pairs = 0 if self.pattern.cells is None else len(self.pattern.cells.left)
        return max(pairs, *(x.size for x in jax.tree.leaves((self.gram, self.sides, self.corner))))

    def eliminate(self, roots: Roots) -> tuple[Array, Array]:
        system, total = self, jnp.zeros(())
        for level, root in enumerate(roots[: self.pattern.depth]):
            if self.split and level == 0:
                system, log_det, _ = self.eliminate_first(root)
            else:
                covariance, log_det = conditional(system.own(level), root)
                system = system.absorb(level, -covariance, -covariance)
            total += log_det
        if not self.pattern.crossed:
            return system.corner, total
        square = system.scale(roots, system.scale(roots, system.gram.square, 0), 1)
        side = system.scale(roots, system.sides[-1], 0)
        explained, log_det = quadratic(square + jnp.eye(len(square)), side)
        return system.corner - explained, total + log_det

    def eliminate_first(self, root: Array) -> tuple[System, Array, Array]:
        """If `split`: the rest, the log determinant, and what takes the first rows to ZᵀV⁻¹C."""
        half, eye = product(own := self.own(0), root[:, :, None]), identity(len(root))
        inverse, log_det = invert_blocks(eye + product(half, transpose(half)))
        return self.absorb(0, inverse - eye, inverse), log_det, product(transpose(own), inverse)

    def own(self, level: int) -> Array:
        return self.gram.blocks[level][:, : self.pattern.sizes[level][0]]

    def meetings(self, level: int) -> Meetings:
        size, cells = self.pattern.crossed, self.pattern.cells
        values = self.gram.blocks[level][:, -size:] if cells is None else self.gram.cells
        return Meetings(values, cells, size)

    def absorb(self, level: int, among: Array, weight: Array) -> System:
        """Add Dᵀ W D to all that follows a level, where D is that level's rows.

        W is `among` between effects, or None for nothing, and `weight` for the columns of C.
        """
        pattern, (_, cells, square) = self.pattern, self.gram
        blocks, sides, index = list(self.gram.blocks), list(self.sides), None
        rest, solved = blocks[level][:, pattern.sizes[level][0] :], product(weight, sides[level])
        for k in range(level + 1, pattern.depth):
            (size, count), parents = pattern.sizes[k], pattern.parents[k - 1]
            index, left = (
                parents if index is None else take(parents, index),
                transpose(rest[:, :size]),
            )
            sides[k] += segment_sum(product(left, solved), index, count)
            if among is not None:
                blocks[k] += segment_sum(product(left, among, rest), index, count)
            rest = rest[:, size:]
        if pattern.crossed:
            sides[-1] += (meetings := self.meetings(level)).project(solved)
            square += 0.0 if among is None else meetings.gram(among)
        corner = self.corner + total_product(sides[level], solved)
        return System(pattern, Gram(tuple(blocks), cells, square), tuple(sides), corner)

    def scale(self, roots: Roots, matrix: Array, axis: int) -> Array:
        """Λᵀ times a matrix, or the matrix times Λ, for the crossed effects: a band at a time."""
        positions, roots = self.pattern.positions(), roots[self.pattern.depth :]
        total: Array = 0.0
        for shift in range(max(map(len, roots))):
            bands = [jnp.diagonal(jnp.roll(x, -shift, 0)) * (shift < len(x)) for x in roots]
            band = jnp.concatenate(
                [jnp.repeat(b, x.shape[1]) for b, x in zip(bands, positions, strict=True)]
            )
            index = np.concatenate([np.roll(x, -shift, 0).ravel() for x in positions])
            moved = jnp.take(matrix, index, axis, mode="clip") if shift else matrix
            total += jnp.expand_dims(band, 1 - axis) * moved
        return total

    def joined(self) -> System:
        """The plain cross-products of a `split` system."""
        if not self.split:
            return self
        whole, back = self.absorb(0, None, identity(len(self.own(0)))), transpose(self.own(0))
        (first, *blocks), cells, square = whole.gram
        if self.pattern.cells is not None:
            cells = self.meetings(0).times(back).values
        gram = Gram((product(back, first), *blocks), cells, square)
        return dataclasses.replace(
            whole, gram=gram, sides=(product(back, whole.sides[0]), *whole.sides[1:])
        )

    def combine(self, coefficients: Array) -> System:
        """The system of one column, C times the coefficients."""
        *chain, crossed = self.sides
        sides = (
            *((x * coefficients[None, :, None]).sum(1, keepdims=True) for x in chain),
            crossed @ coefficients[:, None],
        )
        return dataclasses.replace(self, sides=sides, corner=jnp.zeros((1, 1)))

    def by_factor(self, sides: Sequence[Array]) -> list[Array]:
        """The last column of something shaped like `sides`, as (columns, groups) of each factor."""
        *chain, crossed = sides
        return [x[:, -1] for x in chain] + [crossed[x, -1] for x in self.pattern.positions()]

    def diagonal(self, gram: Gram) -> list[Array]:
        """Each factor's own blocks (columns, columns, groups) of something shaped like `gram`."""
        chain = [block[:, : len(block)] for block in gram.blocks]
        return chain + [gram.square[x[:, None], x[None]] for x in self.pattern.positions()]

    def means(self, roots: Roots) -> list[Array]:
        """E(b | y), where y is the one column of C."""

        def fit(sides: tuple[Array, ...]) -> Array:
            return -dataclasses.replace(self, sides=sides).eliminate(roots)[0][0, 0] / 2

        return self.by_factor(jax.grad(fit)(self.sides))

    def covariances(self, roots: Roots) -> list[Array]:
        """Cov(b | y) within each group."""
        slopes = jax.grad(lambda x: dataclasses.replace(self, gram=x).eliminate(roots)[1])(
            self.gram
        )
        return self.diagonal(slopes)
