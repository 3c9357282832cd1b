"""The first two derivatives of an elimination in closed form, for a chain of one factor.

Autodiff gives the same numbers in several times the time. V is linear in the covariances Σ, so with
K = ZᵀV⁻¹Z, F = ZᵀV⁻¹C and a change Δ of Σ in every group,

    log det V  changes by  tr KΔ - ½ tr KΔKΔ,        CᵀV⁻¹C  by  -FᵀΔF + FᵀΔKΔF.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...numerics.linalg.blocks import (
    invert,
    matmul,
    product,
    total_product,
    transpose,
)
from ...tracing.inputs import Array
from .elimination import Meetings, Roots, System, conditional

type Tail = Callable[[Array, Array], Array]


class Expansion(NamedTuple):
    """An elimination at some `roots`. A change Δ lists the entries of all their covariances."""

    roots: Roots
    matrix: Array
    log_det: Array
    images: list[Array]  # F, as (columns, r, groups) of each factor
    traces: list[Array]  # Σ K over the groups of each factor
    curvature: Array  # of the tail, through the second-order terms
    covariances: list[Array]  # of the effects

    def at(self, roots: Roots) -> tuple[Array, Array, Array]:
        """CᵀV⁻¹C and log det V to first order, and what the tail gains at the second."""
        matrix, log_det, changes = self.matrix, self.log_det, []
        for root, base, f, trace in zip(roots, self.roots, self.images, self.traces, strict=True):
            change, (size, width, _) = matmul(root, root.T) - matmul(base, base.T), f.shape
            flat = f.reshape(1, size * width, -1)
            slopes = total_product(flat, flat).reshape(size, width, size, width)
            matrix -= (change[:, None, :, None] * slopes).sum((0, 2))
            log_det += jnp.sum(change * trace)
            changes.append(change.ravel())
        step = jnp.concatenate(changes)
        return matrix, log_det, jnp.sum(step[:, None] * self.curvature * step[None])

    def means(self, coefficients: Array) -> list[Array]:
        """E(b | y), where y is C times the coefficients."""
        return [
            product(matmul(root, root.T)[:, :, None], product(f, coefficients[:, None, None]))[:, 0]
            for root, f in zip(self.roots, self.images, strict=True)
        ]


def _pair(a: Array, b: Array) -> Array:
    """The matrix H with ΔᵀHΔ = Σ tr(aΔbΔ) over the groups, for a symmetric Δ."""
    size = len(a)
    found = total_product(a.reshape(1, size**2, -1), b.reshape(1, size**2, -1))
    return found.reshape([size] * 4).transpose(1, 2, 3, 0).reshape(size**2, size**2)


def _within(system: System, root: Array) -> Array:
    """The covariance of the first factor's effects, given all others."""
    return conditional(product(transpose(system.own(0)), system.own(0)), root)[0]


def _single(system: System, roots: Roots, tail: Tail) -> Expansion:
    rest, log_det, left = system.eliminate_first(roots[0])
    k, f = product(left, system.own(0)), product(left, system.sides[0])
    omega, slope = jax.grad(tail, (0, 1))(rest.corner, log_det)
    curvature = _pair(k, product(f, omega[:, :, None], transpose(f)) - slope * k / 2)
    return Expansion(
        roots, rest.corner, log_det, [f], [k.sum(-1)], curvature, [_within(system, roots[0])]
    )


def _units(size: int) -> np.ndarray:
    """For each entry of a covariance, the symmetric change that is 1 in all."""
    units = np.eye(size**2).reshape(-1, size, size)
    return (units + units.mT) / 2


def _squared_traces(
    system: System, j: Meetings, k: Array, t: Array, a: Array, lost: Array
) -> tuple[list[Array], Array]:
    """Σ K for each factor, and the matrix of tr KΔKΔ. Here `k` is K before the crossed effects."""
    size, sizes = len(k), system.pattern.sizes[1:]
    starts = np.cumsum([0, *(width * count for width, count in sizes)])
    parts = [slice(*ends) for ends in itertools.pairwise(starts)]
    passed = jnp.eye(len(a)) - a @ t
    crossed = t @ passed

    spread, sideways = {}, {}
    for row, column in zip(*np.tril_indices(size), strict=True):
        unit = np.broadcast_to(_units(size)[row * size + column, :, :, None], k.shape)
        change = j.gram(unit)
        moved, spread[row, column] = change @ passed, a @ change
        sides = [
            [x[:, part].reshape(len(a), width, count) for x in (passed, moved)]
            for part, (width, count) in zip(parts, sizes, strict=True)
        ]
        sideways[row, column] = jnp.stack(
            [
                jnp.vdot(x[:, c], y[:, d])
                for x, y in sides
                for c, d in np.ndindex(x.shape[1], x.shape[1])
            ]
        )
    entries = [(max(pair), min(pair)) for pair in np.ndindex(size, size)]
    overlaps = {(x, y): jnp.vdot(spread[x], spread[y].T) for x in spread for y in spread if x <= y}
    first = _pair(k, k - 2 * lost) + jnp.array(
        [[overlaps[min(x, y), max(x, y)] for y in entries] for x in entries]
    )
    edge = jnp.stack([sideways[x] for x in entries])

    def between(row: int, column: int) -> Array:
        block = crossed[parts[row], parts[column]].reshape(*sizes[row], *sizes[column])
        found = jnp.einsum("agbh,cgdh->acbd", block, block)
        return found.reshape(sizes[row][0] ** 2, -1)

    others = jnp.block([[between(x, y) for y in range(len(sizes))] for x in range(len(sizes))])
    traces = [
        (k - lost).sum(-1),
        *(crossed[x[:, None], x[None]].sum(-1) for x in system.pattern.positions()),
    ]
    return traces, jnp.block([[first, edge], [edge.T, others]])


def _crossed(system: System, roots: Roots, tail: Tail) -> Expansion:
    """T is the crossed effects' K before them, A their covariance given y, and J the link to it."""
    rest, log_det, left = system.eliminate_first(roots[0])
    j, k, t, side = (
        system.meetings(0).times(left),
        product(left, system.own(0)),
        rest.gram.square,
        rest.sides[-1],
    )
    precision = system.scale(roots, system.scale(roots, t, 0), 1) + jnp.eye(len(t))
    (inverse, more), flipped, scaled = (
        invert(precision),
        [x.T for x in roots],
        system.scale(roots, side, 0),
    )
    a, solved = system.scale(flipped, system.scale(flipped, inverse, 0), 1), inverse @ scaled
    # One refinement gives an explicit inverse the accuracy of a solve.
    solved = system.scale(flipped, solved + inverse @ (scaled - precision @ solved), 0)
    matrix, log_det, f = (
        rest.corner - side.T @ solved,
        log_det + more,
        product(left, system.sides[0]),
    )
    first, others = f - jax.linear_transpose(j.project, f)(solved)[0], side - t @ solved
    images = [first, *(others[x].swapaxes(1, 2) for x in system.pattern.positions())]
    omega, slope = jax.grad(tail, (0, 1))(matrix, log_det)
    omega = (omega + omega.T) / 2

    # ΔF for each entry of each covariance: its part in the first factor, and in the others.
    firsts = [product(unit[:, :, None], first) for unit in _units(len(k))]
    links, moves = [j.project(x) for x in firsts], [jnp.zeros_like(side)] * len(firsts)
    for i, root in enumerate(roots[1:], 1):
        for unit in _units(len(root)):
            moves.append(
                system.scale(
                    [unit if n == i else np.zeros(x.shape) for n, x in enumerate(roots)], others, 0
                )
            )
            links.append(jnp.zeros_like(side))
    link, move = jnp.stack(links), jnp.stack(moves)
    through = link + t @ move
    forms = jnp.einsum("imr,jmr->ij", move @ omega, through + link) - jnp.einsum(
        "imr,jmr->ij", through @ omega, a @ through
    )
    own = _pair(k, product(first, omega[:, :, None], transpose(first)))
    lost = jax.linear_transpose(j.gram, k)(a)[0]  # J A Jᵀ within each group
    lost, sigma = (lost + transpose(lost)) / 2, matmul(roots[0], roots[0].T)[:, :, None]
    traces, squares = _squared_traces(system, j, k, t, a, lost)
    curvature = forms + jnp.pad(own, (0, len(forms) - len(own))) - slope * squares / 2
    covariances = [_within(system, roots[0]) + product(sigma, lost, sigma)]
    covariances += [a[x[:, None], x[None]] for x in system.pattern.positions()]
    return Expansion(roots, matrix, log_det, images, traces, curvature, covariances)


def expand(system: System, roots: Roots, tail: Tail) -> Expansion:
    """The expansion of a `split` system, for a scalar `tail` of CᵀV⁻¹C and log det V."""
    return (_crossed if system.pattern.crossed else _single)(system, roots, tail)
