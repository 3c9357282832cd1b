"""The one root finder: elementwise Newton steps kept inside a shrinking bracket."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ..tracing.inputs import Array
from ..tracing.loops import select

# Enough to grow a bracket to the largest float and then halve it to the last bit.
_MAX_STEPS = 200


class _Search(NamedTuple):
    x: Array
    lower: Array
    upper: Array
    last_step: Array
    done: Array


def _bisect(lower: Array, upper: Array, scale: Array) -> Array:
    """The middle of a bracket, in orders of magnitude where it is wide or open."""
    a, b = jnp.abs(lower) / scale, jnp.abs(upper) / scale
    near, far = jnp.minimum(a, b), jnp.maximum(a, b)
    outward = jnp.where(b >= a, scale, -scale)
    beyond = jnp.minimum((near + 2) * jnp.sqrt(near + 2), jnp.sqrt(near + 1) * jnp.sqrt(far))
    return jnp.where(far > 16 * (near + 1), outward * beyond, lower / 2 + upper / 2)


def find_root(
    function: Callable[[Array], tuple[Array, ...]],
    guess: Array,
    lower: Array = -jnp.inf,
    upper: Array = jnp.inf,
    *,
    scale: Array = 1.0,
    tolerance: float = 1e-8,
    whole: bool = False,
) -> Array:
    """Solve f(x) = 0 elementwise, for f that rises through zero between `lower` and `upper`.

    Args:
        function: Returns f(x) and a positive slope, such that x - f / slope is nearer the root.
            A slope of NaN asks for bisection, which ends on the side where f >= 0. A third
            result, if there is one, says where that step is known to be the last.
        scale: A distance over which f changes appreciably.
        tolerance: A Newton step under `tolerance * scale` is the last, so that the error left is
            about its square.
        whole: Find the least whole number with f >= 0. `lower` itself is then excluded.

    Returns:
        The root, differentiable to any order in whatever `function` closes over. It is NaN where
        f is, and where the search has not ended after a fixed number of steps.
    """
    function = jax.jit(function)  # traced once, though `custom_root` asks for it again
    guess, lower, upper, scale = lax.stop_gradient(jnp.broadcast_arrays(guess, lower, upper, scale))

    def step(search: _Search) -> _Search:
        value, slope, *is_exact = function(search.x)
        lower = jnp.where(value < 0, search.x, search.lower)
        upper = jnp.where(value < 0, search.upper, search.x)
        move = jnp.where((slope > 0) & (slope < jnp.inf), -value / slope, jnp.nan)
        newton, middle = search.x + move, _bisect(lower, upper, scale)
        if whole:
            newton, middle = jnp.clip(jnp.round(newton), lower + 1, upper - 1), jnp.floor(middle)
        arrived = (jnp.abs(move) <= tolerance * scale + 4e-16 * jnp.abs(search.x)) & (not whole)
        # Far from the root, rounding can inflate the slope and fake a small step.
        arrived &= jnp.abs(value) < 0.01
        arrived |= is_exact[0] & ~jnp.isnan(move) if is_exact else False
        # Newton has to gain on its last step, or the bracket is cut instead.
        allowed = 0.75 * search.last_step + 2 * whole
        gains = (newton > lower) & (newton < upper) & (jnp.abs(move) <= allowed)
        x = jnp.where(arrived | gains, jnp.clip(newton, lower, upper), middle)
        closed = (middle <= lower) | (middle >= upper) | (upper - lower <= 1e-15 * scale)
        x = jnp.where(closed & ~arrived, jnp.where(middle == -jnp.inf, middle, upper), x)
        x = jnp.where(jnp.isnan(value), jnp.nan, x)
        last_step = jnp.where(gains, jnp.abs(move), jnp.inf)
        moved = _Search(x, lower, upper, last_step, arrived | closed | jnp.isnan(x))
        return select(search.done, search, moved)

    def solve(_: object, guess: Array) -> Array:
        usable = jnp.isfinite(guess) & (guess >= lower) & (guess <= upper)
        x = jnp.where(usable, guess, _bisect(lower, upper, scale))
        x = jnp.where(jnp.isfinite(x), x, 0.0)
        x = jnp.clip(jnp.round(x), lower + 1, upper) if whole else x
        start = _Search(x, lower, upper, jnp.full_like(x, jnp.inf), jnp.zeros(x.shape, bool))
        _, search = lax.while_loop(
            lambda state: (state[0] < _MAX_STEPS) & ~state[1].done.all(),
            lambda state: (state[0] + 1, step(state[1])),
            (0, start),
        )
        return jnp.where(search.done, search.x, jnp.nan)

    def divide(linear: Callable[[Array], Array], y: Array) -> Array:
        slope = linear(jnp.ones_like(y))
        return y * jnp.where(whole | (slope == 0), 0.0, 1 / jnp.where(slope == 0, 1.0, slope))

    return lax.custom_root(lambda x: function(x)[0], guess, solve, divide)
