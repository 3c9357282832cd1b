"""Rules of a fixed size for integrals and sums of a function with one main peak.

They find the peak themselves, at any place and width. Their nodes are constants, so unlike adaptive
quadrature they are cheap to differentiate any number of times. Functions take points on a new first
axis and return logarithms.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr

from ..tracing.inputs import Array

type LogFunction = Callable[[Array], Array]

_SIDE, _EDGE = 96, 40
_TERMS = 2 * (_SIDE + _EDGE)
_LADDER = 3.0 ** np.arange(-24, 40)


def _column(values: Array, shape: tuple[int, ...]) -> Array:
    return jnp.reshape(values, (-1, *[1] * len(shape)))


def _heights(function: LogFunction, points: Array) -> Array:
    heights = lax.stop_gradient(function(points))
    return jnp.where(jnp.isfinite(heights), heights, -jnp.inf)


def find_peak(function: LogFunction, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """The highest point and its height, by ever finer scans of ±1e17."""

    def zoom(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
        lower, upper, *_ = state
        points = lower + (upper - lower) * _column(np.linspace(0, 1, 33), shape)
        heights = _heights(function, jnp.sinh(points))
        best = jnp.take_along_axis(points, jnp.argmax(heights, 0, keepdims=True), 0)[0]
        step = (upper - lower) / 32
        return best - step, best + step, best, jnp.max(heights, 0)

    far = jnp.full(shape, 40.0)
    _, _, best, height = lax.fori_loop(0, 12, zoom, (-far, far, far, far))
    return lax.stop_gradient((jnp.sinh(best), height))


def _outline(function: LogFunction, shape: tuple[int, ...]) -> tuple[Array, Array, Array]:
    """The peak; and below and above it, a distance with most mass and one with all."""
    peak, _ = find_peak(function, shape)
    ladder = _column(_LADDER, shape)
    heights = _heights(function, jnp.concatenate([peak - ladder, peak + ladder]))
    masses = heights.reshape(2, len(_LADDER), *shape) + jnp.log(ladder)
    matters = masses > jnp.max(masses, 1, keepdims=True) - 40
    reach = 3 * jnp.max(jnp.where(matters, ladder, _LADDER[0]), 1)
    return peak, jnp.asarray(_LADDER)[jnp.argmax(masses, 1)] / 3, reach


def line_nodes(function: LogFunction, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Nodes and log weights for the real line. They crowd toward the peak, which may be a kink."""
    peak, scale, reach = _outline(function, shape)
    step = (jnp.log(reach / scale) + 3.6)[:, None] / (_SIDE - 1)
    s = step * _column(np.arange(_SIDE), shape) - 3.3
    distances = scale[:, None] * jnp.exp(s - jnp.exp(-s))
    log_weights = jnp.log(step * distances * (1 + jnp.exp(-s)))
    return jnp.concatenate([peak - distances[0], peak + distances[1]]), jnp.concatenate(log_weights)


def find_cuts(function: LogFunction, shape: tuple[int, ...], valleys: int) -> Array:
    """Sorted points between which the function has one peak: its top, and its main `valleys`."""
    peak, scale, _ = _outline(function, shape)
    distances = scale[:, None] * _column(np.geomspace(1e-2, 1e7, 256), shape)
    points = jnp.concatenate([peak - distances[0, ::-1], peak[None], peak + distances[1]])
    heights = _heights(function, points)
    # A valley matters as much as the lower of the summits on its two sides.
    summit = jnp.minimum(lax.cummax(heights), lax.cummax(heights, reverse=True))[1:-1]
    is_valley = (heights[1:-1] <= heights[:-2]) & (heights[1:-1] < heights[2:])
    rank = jnp.where(is_valley & (summit > heights[1:-1] + 1e-3), summit, -jnp.inf)
    best = jnp.argsort(-rank, 0)[:valleys]
    places, ranks = (jnp.take_along_axis(x, best, 0) for x in (points[1:-1], rank))
    return jnp.sort(jnp.concatenate([jnp.where(ranks > -jnp.inf, places, peak), peak[None]]), 0)


def interval_nodes(function: LogFunction, lower: Array, upper: Array) -> tuple[Array, Array]:
    """`line_nodes` between two ends, of which one may be infinite. They move with the ends."""
    has_lower, has_upper, is_empty = lower > -jnp.inf, upper < jnp.inf, upper <= lower

    def inside(v: Array, ends: Array) -> tuple[Array, Array]:
        a, b = jnp.where(has_lower, ends[0], 0.0), jnp.where(has_upper, ends[1], 0.0)
        width, v = jnp.where(has_lower & has_upper & ~is_empty, b - a, 1.0), jnp.clip(v, -700, 700)
        between = jnp.where(v < 0, a + width * lax.logistic(v), b - width * lax.logistic(-v))
        log_slope = jnp.log(width) - jnp.logaddexp(0, v) - jnp.logaddexp(0, -v)
        x = jnp.where(has_lower, jnp.where(has_upper, between, a + jnp.exp(v)), b - jnp.exp(-v))
        return x, jnp.where(has_lower, jnp.where(has_upper, log_slope, v), -v)

    def on_line(v: Array) -> Array:
        x, log_slope = inside(v, lax.stop_gradient(ends))
        return jnp.where(jnp.abs(v) < 700, function(x) + log_slope, -jnp.inf)

    ends = jnp.stack(jnp.broadcast_arrays(lower, upper))
    v, log_weights = line_nodes(on_line, ends.shape[1:])
    usable = jnp.isfinite(on_line(v))
    x, log_slope = inside(jnp.where(usable, v, v[:1]), ends)
    return x, jnp.where(usable & ~is_empty, log_weights + log_slope, -jnp.inf)


def count_nodes(
    function: LogFunction, shape: tuple[int, ...], lower: Array, upper: Array
) -> tuple[Array, Array]:
    """Nodes and log weights for a sum over the whole numbers from `lower` to `upper`.

    If few terms matter they are the nodes. Otherwise the terms at each end fade into an integral
    over real arguments, which by Poisson's summation formula equals the sum of a smooth function.
    """

    def at_counts(x: Array) -> Array:
        # Beyond the ends the function falls, so that the scans are led back.
        inside = jnp.clip(jnp.round(x), lower, upper)
        return function(inside) - 50 * jnp.maximum(jnp.abs(x - inside) - 0.5, 0)

    lower, upper = lax.stop_gradient((lower, upper))
    peak, _, reach = _outline(at_counts, shape)
    first = jnp.maximum(jnp.floor(peak - reach[0]), lower)
    last = jnp.minimum(jnp.ceil(peak + reach[1]), upper)
    counts = first + _column(np.arange(_TERMS), shape)

    def inner_share(x: Array) -> Array:
        return ndtr((x - first - _EDGE / 2) / 2.4) * ndtr((last - x - _EDGE / 2) / 2.4)

    ends = jnp.concatenate([counts[:_EDGE], last - _column(np.arange(_EDGE), shape)])
    # Even steps in the logit of the position resolve both ends and the middle.
    span = jnp.maximum(last - first, _TERMS)
    limit = jnp.log(span / 3)
    t = limit * _column(np.linspace(-1, 1, 2 * _SIDE), shape)
    middle = first + span * lax.logistic(t)
    widths = span * lax.logistic(t) * lax.logistic(-t) * 2 * limit / (2 * _SIDE - 1)
    weights = jnp.concatenate([1 - inner_share(ends), widths * inner_share(middle)])
    is_short = last - first < _TERMS
    nodes = jnp.where(is_short, jnp.minimum(counts, last), jnp.concatenate([ends, middle]))
    return nodes, jnp.log(jnp.where(is_short, counts <= last, weights))
