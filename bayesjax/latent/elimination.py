"""Integrating out the group effects b = Λu, u ~ N(0, I), from cross-products alone.

With V = I + ZΛΛᵀZᵀ and some columns C, `System.eliminate` gives CᵀV⁻¹C and log det V. The effects'
conditional means and covariances are the derivatives of those two in the cross-products.
"""

import dataclasses
from collections.abc import Sequence

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.blocks import (
    identity,
    invert_blocks,
    product,
    quadratic,
    segment_sum,
    take,
    total_product,
    transpose,
)
from ..numerics.inputs import Array
from .structure import Gram, Pattern

Roots = Sequence[Array]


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
            own, root, eye = system._own(level), root[:, :, None], identity(len(root))
            if self.split and level == 0:
                half = product(own, root)
                weight, log_det = invert_blocks(eye + product(half, transpose(half)))
                system = system._absorb(0, weight - eye, weight)
            else:
                inverse, log_det = invert_blocks(eye + product(transpose(root), own, root))
                weight = -product(root, inverse, transpose(root))
                system = system._absorb(level, weight, weight)
            total += log_det
        if not self.pattern.crossed:
            return system.corner, total
        square = system._scale(roots, system._scale(roots, system.gram.square, 0), 1)
        side = system._scale(roots, system.sides[-1], 0)
        explained, log_det = quadratic(square + jnp.eye(len(square)), side)
        return system.corner - explained, total + log_det

    def _own(self, level: int) -> Array:
        return self.gram.blocks[level][:, : self.pattern.sizes[level][0]]

    def _absorb(self, level: int, among: Array, weight: Array) -> "System":
        """Add Dᵀ W D to all that follows a level, where D is that level's rows.

        W is `among` between effects, or None for nothing, and `weight` for the columns of C.
        """
        pattern, (blocks, cells, square) = self.pattern, self.gram
        blocks, sides, index = list(blocks), list(self.sides), None  # type: ignore[assignment]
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
        if (where := pattern.cells) is not None:
            each = (cells[:, None] * take(solved, where.group)).sum(0)
            sides[-1] += segment_sum(each, where.column, len(square)).T
            if among is not None:
                right = product(take(among, where.group), cells[:, None])[:, 0]
                pairs = (take(cells, where.left) * take(right, where.right)).sum(0)
                lower = segment_sum(pairs, where.target, square.size).reshape(square.shape)
                diagonal = segment_sum((cells * right).sum(0), where.column, len(square))
                square += lower + lower.T + jnp.diag(diagonal)
        elif pattern.crossed:
            sides[-1] += total_product(rest, solved)
            square += 0.0 if among is None else total_product(rest, product(among, rest))
        corner = self.corner + total_product(sides[level], solved)
        return System(pattern, Gram(tuple(blocks), cells, square), tuple(sides), corner)

    def _scale(self, roots: Roots, matrix: Array, axis: int) -> Array:
        """Λᵀ times a matrix, or the matrix times Λ, for the crossed effects: a band at a time."""
        positions, roots, total = self.pattern.positions(), roots[self.pattern.depth :], 0.0
        for shift in range(max(map(len, roots))):
            bands = [jnp.diagonal(jnp.roll(x, -shift, 0)) * (shift < len(x)) for x in roots]
            band = jnp.concatenate(
                [jnp.repeat(b, x.shape[1]) for b, x in zip(bands, positions, strict=True)]
            )
            index = np.concatenate([np.roll(x, -shift, 0).ravel() for x in positions])
            moved = jnp.take(matrix, index, axis, mode="clip") if shift else matrix
            total += jnp.expand_dims(band, 1 - axis) * moved
        return total

    def joined(self) -> "System":
        """The plain cross-products of a `split` system."""
        if not self.split:
            return self
        whole, back = self._absorb(0, None, identity(len(self._own(0)))), transpose(self._own(0))
        (first, *blocks), cells, square = whole.gram
        if self.pattern.cells is not None:
            cells = product(take(back, self.pattern.cells.group), cells[:, None])[:, 0]
        gram = Gram((product(back, first), *blocks), cells, square)
        return dataclasses.replace(
            whole, gram=gram, sides=(product(back, whole.sides[0]), *whole.sides[1:])
        )

    def combine(self, coefficients: Array) -> "System":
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
