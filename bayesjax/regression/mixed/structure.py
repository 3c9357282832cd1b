"""The sparse design Z of the group effects, and its cross-products.

Factors that nest inside one another form a chain, which is eliminated block by block. The others
are crossed: their effects share one dense matrix.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
lazy import pandas

from ...numerics.linalg.blocks import segment_sum, take
from ...tracing.inputs import Array, namespace

# The Hessian needs about 12 copies of the crossed effects' matrix for each variance parameter.
MAX_CROSSED, MAX_WORK = 6000, 2**27
# A sparse pair costs as much as so many entries of a dense product.
_PAIR_COST = 150


class Cells(NamedTuple):
    """Where the chain's first factor meets a crossed effect, and the pairs of those in a group."""

    group: Array
    column: Array
    left: Array
    right: Array
    target: Array  # in the crossed effects' flattened matrix: of each pair, then of each cell


class Pattern(eqx.Module):
    """What the elimination needs to know of Z, which does not include its rows."""

    parents: tuple[Array, ...]  # for each group of the chain, its group in the next factor
    cells: Cells | None  # None where the meetings are stored densely
    sizes: tuple[tuple[int, int], ...] = eqx.field(static=True)  # columns and groups of each factor
    depth: int = eqx.field(static=True)  # how many factors the chain has

    @property
    def crossed(self) -> int:
        return sum(width * count for width, count in self.sizes[self.depth :])

    def positions(self) -> list[np.ndarray]:
        """For each crossed factor, where its effects (columns, groups) lie among them all."""
        sizes = self.sizes[self.depth :]
        starts = np.cumsum([0, *(width * count for width, count in sizes)])
        return [
            np.arange(a, b).reshape(x) for a, b, x in zip(starts, starts[1:], sizes, strict=False)
        ]


class Gram(NamedTuple):
    """Zᵀ W Z."""

    blocks: tuple[Array, ...]  # each factor of the chain against itself and all that follows it
    cells: Array  # or, for the crossed effects, the first factor against them in its `Cells`
    square: Array  # the crossed effects against themselves


class Structure(eqx.Module):
    """Z by rows: for each factor the values of its columns (columns, n), and each row's group."""

    pattern: Pattern
    values: tuple[Array, ...]
    codes: tuple[Array, ...]
    entries: Array  # of the crossed factors: (k, n)
    columns: Array  # where those lie among the crossed effects
    cell: Array  # and among the `Cells`

    def gram(self, weights: Array = None, first: Array = None) -> Gram:
        """`first`, if given, stands for the first factor's columns on the left of the product."""
        pattern, xp = self.pattern, namespace(self, weights)
        size, blocks, cells = pattern.crossed, [], None

        def weigh(values: Array) -> Array:
            return values if weights is None else values * weights[None]

        for k, (_, count) in enumerate(pattern.sizes[: pattern.depth]):
            left = weigh(self.values[k]) if first is None or k else first
            parts = [self._totals(k, left, x) for x in self.values[k : pattern.depth]]
            meetings = left[:, None] * self.entries[None]
            if pattern.cells is not None:
                cells = segment_sum(meetings, self.cell, len(pattern.cells.group))
            elif size:
                index = self.columns * count + self.codes[k][None]
                parts.append(segment_sum(meetings, index, size * count).reshape(-1, size, count))
            blocks.append(xp.concatenate(parts, 1))
        pairs = weigh(self.entries)[:, None] * self.entries[None]
        square = segment_sum(pairs, self.columns[:, None] * size + self.columns[None], size**2)
        return Gram(tuple(blocks), cells, square.reshape(size, size))

    def _totals(self, k: int, left: Array, right: Array) -> Array:
        return segment_sum(left[:, None] * right[None], self.codes[k], self.pattern.sizes[k][1])

    def project(self, right: Array, start: int = 0) -> tuple[Array, ...]:
        """Zᵀ times (r, n) columns: (columns, r, groups) along the chain, and last (crossed, r)."""
        chain = [self._totals(k, self.values[k], right) for k in range(start, self.pattern.depth)]
        crossed = segment_sum(
            right[:, None] * self.entries[None], self.columns, self.pattern.crossed
        )
        return *chain, crossed.T

    def expand(self, effects: Sequence[Array]) -> Array:
        """Z b, from the effects (columns, groups) of each factor."""
        depth, xp = self.pattern.depth, namespace(effects)
        flat = xp.concatenate([np.zeros(0), *(x.reshape(-1) for x in effects[depth:])])
        parts = [*zip(self.values[:depth], effects, self.codes, strict=False)]
        parts += [(self.entries, flat, self.columns)] * bool(len(flat))
        return sum((z * take(b, index)).sum(0) for z, b, index in parts)

    def subtract_lagged(self, previous: Array, own: Array, lagged: Array) -> Structure:
        """The design whose rows are `own` × this row + `lagged` × the previous one."""
        own, lagged, half = own[None], lagged[None], self.entries[: len(self.entries) // 2]
        values = tuple(own * z + lagged * take(z, previous) for z in self.values)
        entries = namespace(own).concatenate([own * half, lagged * take(half, previous)])
        return dataclasses.replace(self, values=values, entries=entries)

    def orthogonalise(self, columns: Array, basis: Array) -> tuple[Array, Array]:
        """Coordinates of (r, n) columns in a `basis` of each first group, and what is left over."""
        coordinates = []
        for direction in basis:
            coordinates.append(self._totals(0, direction[None], columns)[0])
            columns = columns - direction[None] * take(coordinates[-1], self.codes[0])
        return namespace(columns).stack(coordinates), columns

    def basis(self) -> Array:
        """Orthonormal columns that span the first factor's in each group, padded with zeros."""
        codes, count = self.codes[0], self.pattern.sizes[0][1]
        found: list[Array] = []
        for column in self.values[0]:
            floor = squares = segment_sum(column**2, codes, count)
            if found:
                column = self.orthogonalise(column[None], found)[1][0]
                squares = segment_sum(column**2, codes, count)
            scale = 1 / np.sqrt(np.where(squares > 1e-18 * floor, squares, np.inf))
            found.append(column * take(scale, codes))
        return np.array(found)


def padded(count: int) -> int:
    """Few groups are rounded up with empty ones, so that similar designs share a compilation."""
    return next(
        (size for size in [8, 16, 24, 32, 48, 64, 96, 128, 192, 256] if size >= count), count
    )


def _parents(child: Array, parent: Array, count: int) -> Array:
    """The parent of each child, or None if some child has two. A code of -1 is neither."""
    if not (known := (child >= 0) & (parent >= 0)).all():
        child, parent = child[known], parent[known]
    found = np.zeros(count, np.int64)
    found[child] = parent
    return found if (found[child] == parent).all() else None


def _refuse_crossed(size: int, reason: str) -> None:
    raise ValueError(
        f"The design is too large for memory: {size:,} effects are crossed with the largest "
        f"factor, {reason}. Drop a crossed factor or its slopes, or merge its levels."
    )


def _find_cells(codes: Array, count: int, columns: Array, size: int) -> tuple[Any, Array]:
    """The cells and the cell of each entry, or None twice if dense products are quicker."""
    if count * size**2 < 1e5 * _PAIR_COST or not size:
        return None, None
    cell, keys = pandas.factorize((codes[None] * size + columns).ravel(), sort=True)
    group, column = np.divmod(keys, size)
    lengths = np.bincount(group, minlength=count)
    pairs = (lengths * (lengths - 1) // 2).sum()
    if count * size <= MAX_WORK // 2 and (
        count * size**2 < _PAIR_COST * pairs or pairs > MAX_WORK // 4
    ):
        return None, None
    if pairs > MAX_WORK // 4:
        _refuse_crossed(size, f"and meet in {pairs:,} pairs, of which {MAX_WORK // 4:,} fit")
    # In the order of their columns, so that the writes stay in the cache.
    order = np.argsort(column.astype(np.int16), kind="stable").astype(np.int32)
    firsts = (np.cumsum(lengths) - lengths)[group[order]].astype(np.int32)
    earlier, column = order - firsts, column.astype(np.int32)
    right = np.arange(pairs, dtype=np.int32)
    right += np.repeat(firsts + earlier - np.cumsum(earlier, dtype=np.int32), earlier)
    target = np.repeat(column[order] * np.int32(size), earlier) + column[right]
    target = np.concatenate([target, column * np.int32(size + 1)])
    return Cells(group, column, np.repeat(order, earlier), right, target), cell.reshape(
        columns.shape
    )


def arrange(
    codes: Sequence[Array], sizes: Sequence[tuple[int, int]], previous: Array = None
) -> tuple[list[int], int]:
    """An order of the factors that puts the best chain first, and the length of that chain.

    With serial correlation, a factor of the chain must not change from a `previous` row.
    """
    order = sorted(range(len(sizes)), key=lambda k: -sizes[k][1])
    able = [k for k in order if previous is None or (codes[k][previous] == codes[k]).all()]
    chains: list[list[int]] = [[]]
    for k in able:
        nested = [
            x
            for x in chains
            if not x or _parents(codes[x[-1]], codes[k], sizes[x[-1]][1]) is not None
        ]
        chains.append([*max(nested, key=lambda x: sum(np.prod(sizes[j]) for j in x)), k])

    def left_over(chain: list[int]) -> int:
        return sum(sizes[k][0] * sizes[k][1] for k in order if k not in chain)

    # Beside many crossed effects, only a chain of one factor can be stored sparsely.
    single = min([[], *([k] for k in able)], key=left_over)
    best = min(chains, key=left_over)
    if left_over(best) and left_over(single) < 2 * left_over(best) + 100:
        best = single
    return best + [k for k in order if k not in best], len(best)


def build(
    values: Sequence[Array],
    codes: Sequence[Array],
    counts: Sequence[int],
    depth: int,
    previous: Array = None,
) -> Structure:
    """Z from its factors, as `arrange` orders them. A code of -1, with values of 0, is no group."""
    sizes = tuple((len(z), padded(count)) for z, count in zip(values, counts, strict=True))
    links = zip(itertools.pairwise(codes[:depth]), sizes, strict=False)
    pattern = Pattern(tuple(_parents(*pair, size[1]) for pair, size in links), None, sizes, depth)
    size, codes = pattern.crossed, [x if x.min() >= 0 else np.maximum(x, 0) for x in codes]
    if size > MAX_CROSSED:
        _refuse_crossed(size, f"and at most {MAX_CROSSED:,} can be")
    if depth > 1 and size * sizes[0][0] * sizes[0][1] > MAX_WORK // 2:
        _refuse_crossed(size, f"whose own {sizes[0][1]:,} groups are nested")
    rows, cell = len(codes[0]) if codes else len(previous), None
    entries = np.concatenate([np.zeros((0, rows)), *values[depth:]])
    found = (x[:, index] for x, index in zip(pattern.positions(), codes[depth:], strict=True))
    columns = np.concatenate([np.zeros((0, rows), int), *found])
    if previous is not None:
        entries = np.concatenate([entries, 0 * entries])
        columns = np.concatenate([columns, columns[:, previous]])
    if depth == 1:
        cells, cell = _find_cells(codes[0], sizes[0][1], columns, size)
        pattern = dataclasses.replace(pattern, cells=cells)
    return Structure(pattern, tuple(values[:depth]), tuple(codes[:depth]), entries, columns, cell)
