"""The trapezoid rule around one mode, in coordinates that whiten it and stretch its tails.

For a smooth density the error falls exponentially with the number of nodes. One parameter varies
along the first axis alone, so that summing the other axes gives its marginal density at the nodes.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from ..distributions.gridded import CELLS, FLOOR, interpolate, log_stretch_slope, stretch
from ..numerics.weights import log_sum
from ..tracing.inputs import Array, namespace
from .whitening import Whitening

type Heights = Callable[[Array], Array]

MAX_POINTS = 2**22
_MAX_AXIS = 2**15
_FURTHEST = 150.0  # in t, which is 1e32 standard deviations
_TRACED_NODES = frozendict({1: 384, 2: 96, 3: 36, 4: 19, 5: 13, 6: 10})


class Grid(NamedTuple):
    """x = loc + stretch(t) @ matrix, for t in a box."""

    loc: Array
    matrix: Array
    box: Array  # (2, d)

    def points(self, t: Array) -> tuple[Array, Array]:
        """The points, and the log Jacobians."""
        xp = namespace(self, t)
        log_volume = xp.linalg.slogdet(self.matrix)[1] + log_stretch_slope(t).sum(1)
        return self.loc[None] + stretch(t) @ self.matrix, log_volume


class Sweep(NamedTuple):
    """The result of one grid."""

    grid: Grid
    log_total: Array
    shares: list[Array]  # for each axis, the logs of the shares of the total at its nodes
    logs: Array  # the log density at the nodes

    def between_nodes(self, t: Array) -> Array:
        """The log density at other points, by interpolation."""
        xp, (lower, upper) = namespace(self, t), self.grid.box
        logs = xp.maximum(self.logs, self.logs.max() - 1000)

        def read(*nodes: Array) -> Array:
            if (axis := len(nodes)) == logs.ndim:
                return logs[nodes]
            at = (t[:, axis] - lower[axis]) / (upper - lower)[axis] * (logs.shape[axis] - 1)
            return interpolate(lambda i: read(*nodes, i), logs.shape[axis], at, 4)

        return read()


class Integral(NamedTuple):
    sweep: Sweep
    error: Array  # of the log total
    span: Array  # the first point of the table, and its step
    table: Array  # the log density along the first axis at CELLS + 1 points, with its peak near 0
    roughness: Array  # how far the integral of that table is from the total
    points: Array


def first_grid(frame: Whitening, axis: Array) -> Grid:
    """The grid along whose first axis alone this coordinate changes."""
    xp, size = namespace(frame, axis), len(frame.loc)
    order = (xp.arange(size) + axis) % size
    upper = xp.linalg.qr(xp.asarray(frame.matrix)[:, order], mode="r")
    matrix = (upper * xp.sign(xp.diagonal(upper))[:, None])[:, xp.argsort(order)]
    return Grid(frame.loc, matrix, xp.array([[-4.2] * size, [4.2] * size]))


def sweep(heights: Heights, grid: Grid, counts: tuple[int, ...]) -> Sweep:
    xp, size = namespace(grid), len(counts)
    steps = (grid.box[1] - grid.box[0]) / (np.array(counts) - 1)
    points, log_volume = grid.loc, xp.linalg.slogdet(grid.matrix)[1] + xp.log(steps).sum()
    for axis, count in enumerate(counts):
        t = grid.box[0, axis] + steps[axis] * np.arange(count)
        points = (
            points[..., None, :] + (stretch(t)[:, None] * grid.matrix[axis][None])[(None,) * axis]
        )
        log_volume = log_volume[..., None] + log_stretch_slope(t)[(None,) * axis]
    logs = (found := heights(points.reshape(-1, size)).reshape(counts)) + log_volume
    xp, log_total = namespace(logs), log_sum(logs)
    weights = xp.exp(logs - log_total)
    sums = [weights.sum(tuple(set(range(size)) - {axis})) for axis in range(size)]
    return Sweep(grid, log_total, [xp.log(xp.maximum(x, math.exp(FLOOR))) for x in sums], found)


def _tail(shares: Array, negligible: float) -> tuple[Array, Array]:
    """By how many nodes the last end of an axis should move outward, and the mass beyond it."""
    xp, count = namespace(shares), len(shares)
    last = count - 1 - xp.argmax(shares[::-1] > negligible)
    inner = xp.clip(last, 0, count - 2)
    slope = xp.maximum(shares[inner] - shares[inner + 1], 1e-3)
    crossing = inner + (xp.maximum(shares[inner], shares[last]) - negligible) / slope
    # Just past the crossing. At a cliff that would be too near, so the next node is kept.
    wanted = xp.where(slope > 50, inner + 1, crossing + 0.02 * count)
    return xp.minimum(wanted - (count - 1), 0.7 * count), xp.exp(shares[-1]) / xp.expm1(
        xp.minimum(slope, 50)
    )


def _refit(found: Sweep) -> tuple[Grid, Array]:
    """The grid with each end where the mass runs out, and the share that the present ends miss."""
    xp, box, size = namespace(found), found.grid.box, len(found.shares)
    negligible = math.log(1e-11 if size < 3 else 1e-9 if size < 5 else 1e-8)
    tails = xp.array([[_tail(x[::way], negligible) for x in found.shares] for way in (-1, 1)])
    steps = (box[1] - box[0]) / np.array([len(x) - 1 for x in found.shares])
    moved = xp.clip(
        box + np.array([[-1], [1]]) * tails[..., 0] * steps[None], -_FURTHEST, _FURTHEST
    )
    return found.grid._replace(box=xp.where(moved == moved, moved, box)), tails[..., 1].sum()


def _finish(found: Sweep, change: Array, points: Array) -> Integral:
    xp, shares = namespace(found), found.shares[0]
    fixed, count = found if xp is np else jax.lax.stop_gradient(found), len(shares)
    # The table ends on the last node inside a cliff, or it would lose one of its own wide cells.
    inside = fixed.shares[0] > FLOOR + 1
    first, last = xp.argmax(inside), count - 1 - xp.argmax(inside[::-1])
    at = first + (last - first) * np.linspace(0, 1, CELLS + 1)
    table = interpolate(lambda i: shares[i], count, at, 8)
    heights, (lower, upper) = xp.exp(table), found.grid.box[:, 0]
    roughness = abs((heights[1:] + heights[:-1]).mean() / 2 * (last - first) - 1)
    step = (upper - lower) / (count - 1)
    span = xp.stack([lower + step * first, step * (last - first) / CELLS])
    return Integral(found, change + _refit(fixed)[1], span, table - table.max(), roughness, points)


def integrate(
    heights: Heights, grid: Grid, tolerance: float, known: Array = None, frugal: bool = False
) -> Integral:
    """Fit the box, then add nodes until the total settles or agrees with one that is `known`."""
    size, used = len(grid.loc), 0
    # In few dimensions, a density that needs more has a jump, and would never settle.
    most = MAX_POINTS if size > 2 else 2**19
    is_cheap = size < 3 and not frugal
    steps = np.array([0.45] + [0.72] * (size - 1)) / (3 if size == 1 and is_cheap else 1)
    previous, streak = np.nan, 0
    for attempt in range(60):
        wanted = np.clip(np.ceil((grid.box[1] - grid.box[0]) / steps) + 1, 9, _MAX_AXIS)
        excess = max(np.prod(wanted) / most, 1.0) ** (1 / size)
        found = sweep(heights, grid, counts := tuple(int(x / excess) for x in wanted))
        used, change = used + math.prod(counts), abs(found.log_total - previous)
        grid, missed = _refit(found)
        is_wide = missed < tolerance / 10 and abs(grid.box - found.grid.box).max() < 1.5
        # In few dimensions a second agreement is cheap, and rules out a lucky one.
        streak = streak + 1 if is_wide and change < tolerance else 0
        if (
            known is not None
            and is_wide
            and not is_cheap
            and abs(found.log_total - known) < (1 if frugal else 10) * tolerance
        ):
            return _finish(found, abs(found.log_total - known), used)
        is_spent = used > 3 * most or excess > 1 or (wanted == _MAX_AXIS).any()
        if streak > is_cheap or not np.isfinite(found.log_total) or (is_spent and attempt):
            break
        previous = found.log_total
        if is_wide or attempt > 7:
            steps = steps / max(1.22, 2 ** (0.9 / size))
    return _finish(found, change, used)


def integrate_traced(heights: Heights, fixed: Heights, grid: Grid, nodes: int | None) -> Integral:
    """`integrate` with a set number of nodes. The box is fitted to `fixed`, which has no slope."""
    size = len(grid.loc)
    nodes = nodes or _TRACED_NODES[size]
    counts = (nodes * 3 // 2, *[nodes] * (size - 1))
    coarse = tuple(int(0.75 * count) for count in counts)

    def fit(state: tuple[Array, ...]) -> tuple[Array, ...]:
        found = sweep(fixed, state[1], coarse)
        refitted, missed = _refit(found)
        moved = abs(refitted.box - found.grid.box).max()
        return state[0] + 1, refitted, found.log_total, (moved > 1) | (missed > 1e-7)

    state = jax.lax.while_loop(lambda s: s[3] & (s[0] < 8), fit, (0, grid, 0.0, True))
    found = sweep(heights, state[1], counts)
    used = state[0] * math.prod(coarse) + math.prod(counts)
    return _finish(found, abs(jax.lax.stop_gradient(found.log_total) - state[2]), used)


def scatter_points(found: Sweep, count: int, heights: Heights | None) -> tuple[Array, Array]:
    """Evenly spread points that follow the marginals of the grid, and their log weights.

    They serve derived quantities, whose distribution on the nodes themselves would be lumpy.
    Without `heights`, the density at them is interpolated.
    """
    xp, size = namespace(found), len(found.shares)
    # A Kronecker sequence of the generalised golden ratio, beside even strata on the first axis.
    ratio = max(np.roots([1, *[0] * (size - 2), -1, -1]).real) if size > 1 else 2.0
    multiples = np.append(1 / count, ratio ** -np.arange(1.0, size))
    uniform = (
        (np.arange(count) + 0.5)[:, None] * multiples[None] + np.sqrt(np.arange(size) / 3)
    ) % 1
    t, log_density = [], 0.0
    for u, shares, (lower, upper) in zip(uniform.T, found.shares, found.grid.box.T, strict=True):
        # Flattened, to give the tails more points than their share.
        flat = interpolate(shares.__getitem__, len(shares), np.linspace(0, len(shares) - 1, 257), 4)
        cells = xp.exp((0.6 + 0.07 * size) * (xp.maximum(flat[1:], flat[:-1]) - flat.max())) + 1e-9
        cells = cells / cells.sum()
        through, width = xp.cumsum(cells), (upper - lower) / len(cells)
        cell = xp.minimum(xp.searchsorted(through, u), len(cells) - 1)
        t.append(lower + width * (cell + 1 - (through[cell] - u) / cells[cell]))
        log_density = log_density + xp.log(cells[cell] / width)
    points, log_volume = found.grid.points(at := xp.stack(t, 1))
    logs = heights(points) if heights else found.between_nodes(at)
    return points, logs + log_volume - log_density
