"""A scan of the density along each parameter, over all that its prior allows.

A gradient leads only to the nearest mode, and nowhere from a plateau. A line through the best point
so far shows the other modes as peaks. Where the density oscillates, as it does in a frequency, the
line is refined until every wave has several points, and what stays unresolved is reported.
"""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..models.target import Target
from ..tracing.inputs import Array, namespace

MAX_LINES = 12
# The share of a parameter's prior that may stay unresolved: in a plain call, and without refining.
_TOLERANCE, _TRACED_TOLERANCE = 1e-3, 0.05
_PEAKS, _DRAWS, _WINDOW = 8, 1024, 8

_TAIL = np.exp(np.arange(-14, -4.0, 0.7))
_SIZES = np.geomspace(1e-6, 1e6, 25)
# Unconstrained values that suit a logarithm or a logit, and those that suit any real number.
_LOGS, _REALS = np.linspace(-24.5, 24.5, 50), np.concatenate([-_SIZES[::-1], _SIZES])
_STEPS = np.concatenate([-np.geomspace(1e4, 2, 20), [0], np.geomspace(2, 1e4, 20)])


class Lines(NamedTuple):
    """Attributes:
    axes: The unconstrained coordinates to scan.
    levels: Probabilities, evenly spread but for the tails.
    quantiles: Of the prior along each axis, at those levels.
    """

    axes: np.ndarray
    levels: np.ndarray
    quantiles: Array


class Scan(NamedTuple):
    """Attributes:
    starts: Sets of points to climb from, with their ranks, of which -inf marks an empty place. The
        first has the highest peaks of each line, apart from the base, and their log densities.
    rough: The coordinates along which a mode may hide.
    rebounds: For each line, whether it falls and then rises again, in a plain call.
    """

    starts: list[tuple[Array, Array]]
    rough: Array
    rebounds: Array


def _along(base: Array, axes: np.ndarray, values: Array) -> Array:
    """The points that differ from `base` in one axis each, for (axes, count) values."""
    is_axis = axes[:, None, None] == np.arange(len(base))[None, None]
    points = namespace(base, values).where(is_axis, values[..., None], base[None, None])
    return points.reshape(-1, len(base))


def _interpolate(x: Array, known: Array, values: Array) -> Array:
    """`interp` for each row."""
    if namespace(x, known, values) is jnp:
        return jax.vmap(jnp.interp)(*map(jnp.asarray, (x, known, values)))
    return np.stack([np.interp(*row) for row in zip(x, known, values, strict=True)])


def _ladders(target: Target, axes: np.ndarray) -> np.ndarray:
    return np.where(target.is_real[axes, None], _REALS[None], _LOGS[None])


def _axes(target: Target) -> np.ndarray:
    """All coordinates if they are few; else those of the smallest arrays that are not real."""
    parts = [x.ravel() for x in target.free.split(np.arange(target.free.size)).values()]
    if target.free.size > MAX_LINES:
        parts = [x for x in parts if x.size == 1 or not target.is_real[x].any()]
    return np.concatenate([np.zeros(0, int), *sorted(parts, key=len)])[:MAX_LINES]


def choose_lines(target: Target, base: Array) -> Lines | None:
    """Find the prior's quantiles along each axis from its density, by zooming in on the mass.

    An improper prior counts as even over the orders of magnitude.
    """
    if target.is_smooth or not len(axes := _axes(target)):
        return None
    xp = namespace(target, base)
    count = int(np.clip(2**21 / (len(axes) * target.program.code.operations), 32, 512))
    count = count if xp is np else min(count, 64)
    levels = np.sort(np.concatenate([_TAIL, np.linspace(0.02, 0.98, count), 1 - _TAIL]))
    ladders, wanted = _ladders(target, axes), np.tile(levels, (len(axes), 1))
    evenly = _interpolate(wanted, np.tile(np.linspace(0, 1, 50), (len(axes), 1)), ladders)
    wide = np.where(target.is_real[axes, None], 1e6, 1.5) * ladders
    grid = xp.sort(xp.concatenate([ladders, wide, base[axes, None]], 1), 1)
    for zoom in range(3):
        logs = target.log_priors(_along(base, axes, grid)).reshape(grid.shape)
        logs = xp.maximum(logs - logs.max(1, keepdims=True), -700)
        # The greater end stands for a cell at first, so that a narrow peak is not lost.
        pair = xp.exp(xp.stack([logs[:, 1:], logs[:, :-1]]))
        masses = xp.diff(grid) * (pair.max(0) if zoom < 2 else pair.mean(0))
        masses = masses / masses.sum(1, keepdims=True)
        if zoom == 0:
            is_proper = (masses[:, :1] + masses[:, -1:]) < 0.01
        cdf = xp.concatenate([0 * masses[:, :1], xp.cumsum(masses + 1e-14, 1)], 1)
        quantiles = _interpolate(wanted, cdf, grid)
        grid = xp.sort(xp.concatenate([grid[:, :: 1 + 3 * zoom], quantiles], 1), 1)
    return Lines(axes, levels, xp.where(is_proper, quantiles, evenly))


def _rough_cells(heights: Array, top: Array) -> Array:
    """Which cells of each line are among a few points that turn three times or more."""
    xp, heights = namespace(heights), namespace(heights).maximum(heights, -1e300)
    rises = xp.diff(heights)
    # Wiggles that are slight beside their depth are rounding, or the error of a solver.
    matters = abs(rises) > 0.01 + 2e-3 * abs(top - heights[..., 1:])
    turns = ((rises[..., 1:] > 0) != (rises[..., :-1] > 0)) & matters[..., 1:] & matters[..., :-1]
    padding = [(0, 0)] * (heights.ndim - 1) + [(_WINDOW // 2 + 1, _WINDOW // 2)]
    total = xp.cumsum(xp.pad(turns, padding), -1)
    return total[..., _WINDOW:] - total[..., :-_WINDOW] >= 3


def _refine(
    target: Target, base: Array, lines: Lines, i: int, x: Array, heights: Array
) -> tuple[Array, Array, float]:
    """Quarter the rough cells of one line until none is left. Also returns their prior mass."""
    budget = np.clip(2**32 // target.program.code.operations, 2**12, 2**19)
    while True:
        masses = np.diff(np.interp(x, lines.quantiles[i], lines.levels))
        rough = _rough_cells(heights, heights.max()) & (masses > 1e-9)
        unresolved = masses @ rough
        if unresolved < _TOLERANCE / 2 or len(x) >= budget:
            return x, heights, unresolved
        cells = np.flatnonzero(rough)
        cells = cells[np.argsort(-masses[cells])[: (budget - len(x)) // 3 + 1]]
        cells = cells[masses[cells] > masses[cells[0]] / 16]
        more = (x[cells, None] + np.diff(x)[cells, None] * np.array([0.27, 0.5, 0.76])).ravel()
        found = target.heights(_along(base, lines.axes[i : i + 1], more[None]))
        order = np.argsort(x := np.append(x, more))
        x, heights = x[order], np.append(heights, found)[order]


def _highest_peaks(x: Array, heights: Array, centre: Array, top: Array) -> tuple[Array, Array]:
    """The places and heights of one line's best peaks, other than that at its `centre`."""
    xp = namespace(x, heights)
    left, right = xp.append(-np.inf, heights[:-1]), xp.append(heights[1:], -np.inf)
    is_inner = (xp.minimum(left, right) > -np.inf) | (heights > top + 1e-6)
    stands_out = heights > xp.minimum(left, right) + 1e-3 + 1e-6 * abs(top - heights)
    is_peak = (heights >= xp.maximum(left, right)) & is_inner & (x != centre)
    # A level stretch that only joins a lower one is a shoulder, unless it is the highest of all.
    is_peak &= (stands_out & (heights > xp.maximum(left, right))) | (
        (xp.arange(len(x)) == xp.argmax(heights)) & (heights > top + 1e-6)
    )
    ranked = xp.where(is_peak, heights, -np.inf)
    best = xp.argsort(-ranked)[:_PEAKS]
    return x[best], ranked[best]


def _rebounds(heights: np.ndarray) -> np.ndarray:
    """Whether each line has a valley that is more than rounding."""
    heights = np.maximum(heights, -1e300)
    left, right = (np.maximum.accumulate(x, 1) for x in (heights, heights[:, ::-1]))
    depths = np.minimum(left, right[:, ::-1]) - heights
    return ((depths > 0.5 + 1e-3 * (left[:, -1:] - heights)) & (heights > -1e300)).any(1)


def _shifted_peaks(
    target: Target, lines: Lines, base: Array, i: int, x: Array
) -> tuple[Array, Array]:
    """The peaks that stand out most when a wavy line is moved along each other axis.

    At the wrong phase, the true frequency is a trough. Returns the points and their ranks.
    """
    moves = [(j, level) for level in (0.3, 0.7, 0.1, 0.9, 0.5) for j in range(len(lines.axes))]
    affordable = max(2**29 // (len(x) * target.program.code.operations), 4)
    points, ranks = [base[None]], [[-np.inf]]
    for j, level in [move for move in moves if move[0] != i][:affordable]:
        moved = base.copy()
        moved[lines.axes[j]] = np.interp(level, lines.levels, lines.quantiles[j])
        heights = target.heights(_along(moved, lines.axes[i : i + 1], x[None]))
        lower, middle, upper = np.percentile(np.maximum(heights, -1e300), [25, 50, 75])
        places, peaks = _highest_peaks(x, heights, np.nan, heights.max())
        points.append(_along(moved, lines.axes[i : i + 1], places[None, :2]))
        ranks.append((peaks[:2] - middle) / (upper - lower + 1e-9))
    return np.concatenate(points), np.concatenate(ranks)


def scan(target: Target, lines: Lines, base: Array, height: Array, sd: Array) -> Scan:
    """Look along each line through a point. Under a transformation no line is refined."""
    xp, axes = namespace(target, base), lines.axes
    near = base[axes, None] + sd[axes, None] * _STEPS[None]
    x = xp.concatenate([lines.quantiles, near, _ladders(target, axes)], 1)
    if target.program.code.has_solver:  # it is slow at values that the prior rules out
        x = xp.clip(x, lines.quantiles[:, :1], lines.quantiles[:, -1:])
    x = xp.sort(x, 1)
    heights = target.heights(_along(base, axes, x)).reshape(x.shape)
    masses = xp.diff(_interpolate(x, lines.quantiles, np.tile(lines.levels, (len(axes), 1))))
    unresolved, shifted = (masses * _rough_cells(heights, heights.max())).sum(1), []
    if xp is jnp:
        places, peaks = jax.vmap(_highest_peaks, (0, 0, 0, None))(x, heights, base[axes], height)
    else:
        rows = []
        for i, (values, logs) in enumerate(zip(x, heights, strict=True)):
            if unresolved[i] > 0:
                values, logs, unresolved[i] = _refine(target, base, lines, i, values, logs)
            rows.append(_highest_peaks(values, logs, base[axes[i]], height))
            if rows[-1][1].min() > -np.inf and unresolved[i] <= _TOLERANCE:
                shifted.append(_shifted_peaks(target, lines, base, i, values))
        places, peaks = np.stack(rows, 1)
    is_rough = unresolved > (_TOLERANCE if xp is np else _TRACED_TOLERANCE)
    rough = (is_rough[:, None] & (axes[:, None] == np.arange(len(base))[None])).any(0)
    rebounds = _rebounds(heights) if xp is np else None
    return Scan([(_along(base, axes, places), peaks.reshape(-1)), *shifted], rough, rebounds)


@functools.cache
def _latin_hypercube(count: int, size: int, seed: int) -> np.ndarray:
    strata = np.tile((np.arange(count) + 0.5) / count, (size, 1))
    return np.random.default_rng(seed).permuted(strata, axis=1)


def _spread(lines: Lines, base: Array, count: int, seed: int) -> np.ndarray:
    """Points all over the prior, with more than its share in the tails."""
    uniform, shape = _latin_hypercube(count, len(lines.axes), seed), lines.quantiles.shape
    levels = np.where(np.arange(count) % 2, uniform, 1 / (1 + np.exp(12 - 18 * uniform)))
    points = np.tile(base, (count, 1))
    points[:, lines.axes] = _interpolate(
        levels, np.broadcast_to(lines.levels, shape), lines.quantiles
    ).T
    return points


def prior_draws(target: Target, lines: Lines, base: Array, seed: int) -> tuple[Array, Array]:
    """The best of many points spread over the prior."""
    count = int(np.clip(2**24 // target.program.code.operations, 64, _DRAWS))
    heights = target.heights(points := _spread(lines, base, count, seed))
    best = np.argsort(-heights)[:_PEAKS]
    return points[best], heights[best]


def parallel_peaks(
    target: Target, lines: Lines, base: Array, chosen: Array, count: int, seed: int
) -> Array:
    """The highest peak on each of `count` lines that are parallel to the `chosen` ones.

    The place of a narrow dip shows only when the amplitude and the width are both near its own.
    """
    points = _spread(lines, base, 2 * count, seed)[1::2]
    for point, i in zip(points, itertools.cycle(chosen)):
        x = lines.quantiles[i]
        heights = target.heights(_along(point, lines.axes[i : i + 1], x[None]))
        point[lines.axes[i]] = _highest_peaks(x, heights, np.nan, heights.max())[0][0]
    return points
