"""Highest-density regions of any scalar family, continuous or discrete.

The turning points of the density cut the support into monotone segments. A level crosses each at
most once, and the mass that falls below it grows with the level: two nested root searches.
Counts are handled by their edges, edge k lying between the counts k - 1 and k.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..numerics.roots import find_root
from ..tracing.inputs import Array
from ..tracing.loops import select
from .region import Region, union


def _with_slope(function: Callable[[Array], Array], x: Array) -> tuple[Array, Array]:
    return jax.jvp(function, (x,), (jnp.ones_like(x),))


def turning_points(family: Any, grid: Array, count: int) -> Array:
    """The first `count` peaks and valleys that a sorted grid shows, padded with the upper end."""
    locate, (lowest, highest) = jax.jit(family._locator()), family._free_range()
    discrete = family.is_discrete
    grid = lax.stop_gradient(jnp.clip(jnp.round(grid) if discrete else grid, lowest, highest))

    def slope(x: Array) -> Array:
        if discrete:
            return locate(x + 1).log_density - locate(x).log_density
        return _with_slope(lambda x: locate(x).log_density, x)[1]

    # Where the density underflows there is no slope, and a valley all the same.
    rises = slope(grid) > 0
    number = jnp.cumsum(rises[1:] != rises[:-1], 0)
    wanted = jnp.arange(1, count + 1).reshape(-1, 1, *[1] * (grid.ndim - 1))
    cell = jnp.argmax(number >= wanted, 1)
    lower, upper = (jnp.take_along_axis(grid, cell + i, 0) for i in (0, 1))
    sign = jnp.where(jnp.take_along_axis(rises, cell, 0), -1.0, 1.0)

    def excess(x: Array) -> tuple[Array, Array]:
        return sign * jnp.nan_to_num(slope(x), nan=-1.0), jnp.nan

    width = jnp.where(upper > lower, upper - lower, 1.0)
    turns = find_root(
        excess, (lower + upper) / 2, lower, upper, scale=1.0 if discrete else width, whole=discrete
    )
    return jnp.where(number[-1] >= wanted[:, 0], turns, highest)


def highest_density(family: Any, mass: Array) -> Region:
    """The region {x: density(x) >= level} with the given mass, or for counts at least that mass."""
    shape = np.broadcast_shapes(mass.shape, family.batch_shape)
    family = family._broadcast(shape)
    fixed, locate = lax.stop_gradient(family), jax.jit(family._locator())
    unit = int(family.is_discrete)
    lowest, highest = (jnp.broadcast_to(end, (1, *shape)) for end in fixed._free_range())
    edges = jnp.concatenate([lowest, jnp.clip(fixed._turns(), lowest, highest), highest + unit])
    starts, ends = edges[:-1], edges[1:]

    def log_density(x: Array) -> Array:
        return locate(x).log_density

    def tails(edge: Array) -> Array:
        point = locate(edge - unit)
        return jnp.exp(jnp.stack([point.log_cdf, point.log_sf]))

    first, last = fixed._locator()(
        jnp.stack([starts, jnp.maximum(ends - unit, starts)])
    ).log_density
    rises, low, high = last > first, jnp.minimum(first, last), jnp.maximum(first, last)
    sign = jnp.where(rises, 1.0, -1.0)
    # The tails at the end of each segment where the density is least. At the ends of the support
    # they are set exactly, since a stand-in for infinity leaves out some of a very heavy tail.
    none, whole = jnp.zeros((1, 1, *shape)), jnp.ones((1, 1, *shape))
    outer = jnp.concatenate([none, whole]), jnp.concatenate([whole, none])
    edge_tails = jnp.concatenate([outer[0], tails(edges[1:-1]), outer[1]], 1)
    foot_tails = jnp.where(rises, edge_tails[:, :-1], edge_tails[:, 1:])
    top_tails = jnp.where(rises, edge_tails[:, 1:], edge_tails[:, :-1])
    foot, top = select(rises, (starts, ends), (ends, starts))

    tail = lax.stop_gradient(jnp.broadcast_to((1 - mass) / 2, shape))
    guesses, scale = fixed._guess(jnp.stack([tail, 1 - tail]), jnp.stack([1 - tail, tail]))
    scale = jnp.broadcast_to(scale, guesses.shape)[0]
    guess = jnp.where(rises, guesses[0], guesses[1])

    @jax.jit
    def cross(level: Array) -> tuple[Array, Array]:
        """Where each segment meets the level, and whether it does."""
        crosses = (low < level) & (level <= high)

        def excess(x: Array) -> tuple[Array, Array]:
            value, slope = _with_slope(log_density, x)
            # A count at exactly the level is inside, so it must not end a falling search.
            value = jnp.where((value == level) & ~rises & bool(unit), level + 1, value)
            return select(crosses, (sign * (value - level), sign * slope), (jnp.zeros_like(x), 1.0))

        bracket = select(crosses, (starts, ends - unit), (guess, guess))
        root = find_root(excess, guess, *bracket, scale=scale, whole=bool(unit))
        return jnp.where(crosses, root, guess), crosses

    def spare_mass(depth: Array) -> tuple[Array, ...]:
        """Rises with `depth`, minus the log level, as less mass is left outside."""
        root, crosses = cross(-depth)
        cut = jnp.where(crosses, tails(root), jnp.where(-depth <= low, foot_tails, top_tails))
        by_cdf, by_sf = cut - foot_tails
        outside = jnp.sum(sign * jnp.where(cut[0] < cut[1], by_cdf, -by_sf), 0)
        value = jnp.log1p(-mass) - jnp.log(jnp.maximum(outside, 1e-300))
        if unit:
            return value + 1e-14, jnp.nan
        point, slope = locate(root), _with_slope(log_density, root)[1]
        rates = jnp.exp(point.log_density + point.log_slope) / jnp.abs(slope)
        # Judged by the mass, since the level hardly moves where the density is nearly flat.
        is_last = (jnp.abs(value) < 1e-6 * mass) | is_flat
        return value, jnp.sum(jnp.where(crosses, rates, 0.0), 0) / outside, is_last

    heights = fixed._locator()(jnp.clip(guesses, lowest, highest)).log_density
    is_flat = jnp.max(high, 0) - jnp.min(low, 0) < 1e-11
    depth = find_root(spare_mass, -jnp.mean(heights, 0), -jnp.max(high, 0), tolerance=0)

    root, crosses = cross(-depth)
    cut = jnp.where(crosses, root, jnp.where(-depth <= low, foot, top))
    lower, upper = select(rises, (cut, ends), (starts, cut))
    used = -depth <= high
    joined = upper[:-1] == lower[1:]
    bottom, summit = family.support.bounds
    pieces = union(
        jnp.where(lower <= lowest, bottom, family._from_free(jnp.where(lower <= lowest, 0, lower))),
        jnp.where(
            upper >= highest + unit,
            summit,
            family._from_free(jnp.where(upper >= highest + unit, 0, upper - unit)),
        ),
        used,
        joined,
        family._pieces,
    )

    # Every set of the right size is shortest under a flat density: take the central one.
    bottom, summit = select(is_flat, (bottom, summit), (0.0, 1.0))
    trim = (summit - bottom + unit) * (1 - mass) / 2
    trim = jnp.floor(trim) if unit else trim
    central = jnp.full_like(pieces, jnp.nan)
    central = central.at[..., 0, :].set(jnp.stack([bottom + trim, summit - trim], -1))
    level = jnp.exp(jnp.where(is_flat, high[0], -depth))
    return Region(jnp.where(is_flat[..., None, None], central, pieces), level)
