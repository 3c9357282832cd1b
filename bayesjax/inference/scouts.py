"""Cheap gradient ascents from many starts, to see whether they all lead to one mode."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..models.target import Target
from ..tracing.inputs import Array, namespace, on_host
from ..tracing.loops import batch_size, map_in_batches, on_cpu, select
from .whitening import Whitening

SCOUTS, _STEPS = 40, 50
NEARBY = slice(16, 24)  # the scouts that begin near the start


class Ends(NamedTuple):
    points: Array
    heights: Array
    stopped: Array
    is_stuck: Array  # whether the density was finite at the outset, and its gradient not


def fixed_noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Fixed draws: the route then depends on the model and data, and not on the key."""
    return np.random.default_rng(seed).standard_normal(shape)


def starting_points(target: Target, whitening: Whitening, start: Array, seed: int) -> Array:
    """Where the scouts begin: the places from which other modes are usually reached."""
    xp, noise = namespace(whitening, start), fixed_noise(seed, (SCOUTS - 4, len(start)))
    # The mode with its labels switched, along either axis, or with its signs flipped.
    order = target.free.split(np.arange(len(start))).values()
    swaps = [
        np.concatenate([(swap(part) if part.ndim else part).ravel() for part in order])
        for swap in (np.flipud, lambda x: np.flip(x, -1), lambda x: np.roll(x, seed + 1, -1))
    ]
    mirrors = xp.stack([*(whitening.loc[swap] for swap in swaps), -whitening.loc])
    around = whitening.to_free(noise[:12] * np.geomspace(3, 1000, 12)[:, None])
    # Steps this small keep every scale sensible, and break the symmetry of the start another way.
    nearby = on_host(start)[None] + noise[12:20]
    return xp.concatenate([mirrors, around, nearby, 10 * noise[20:]])


@jax.jit
def scout(target: Target, whitening: Whitening, starts: Array) -> Ends:
    """Send scouts uphill.

    They take Barzilai-Borwein gradient steps in whitened coordinates, at a small part of the cost
    of Newton steps, and most soon reach the known mode.
    """
    log_density = target.prepare()
    climb = jax.value_and_grad(lambda z: log_density(whitening.to_free(z)))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, z, height, gradient, rate, _ = state
        # No step is much longer than the way home.
        rate = jnp.minimum(rate, (1 + jnp.linalg.norm(z)) / jnp.linalg.norm(gradient))
        new_height, new_gradient = climb(z + rate * gradient)
        rises = (new_height > height) & jnp.isfinite(new_height + jnp.sum(new_gradient**2))
        bend = 1 - jnp.sum(new_gradient * gradient) / (jnp.sum(gradient**2) + 1e-300)
        growth = jnp.where(count == 0, 1.0, 1 / jnp.maximum(bend, 0.05))
        moved = z + rate * gradient, new_height, new_gradient, rate * growth
        is_stuck = (count == 0) & jnp.isfinite(new_height) & jnp.isnan(new_gradient).any()
        return count + 1, *select(rises, moved, (z, height, gradient, rate / 8)), is_stuck

    def has_stopped(state: tuple[Array, ...]) -> Array:
        _, z, _, gradient, *_ = state
        # Even at this slope, the whole way home would gain next to nothing.
        return jnp.sum(gradient**2) * jnp.sum(z**2) < 1e-2

    def keep_going(state: tuple[Array, ...]) -> Array:
        away = (jnp.sum(state[1] ** 2) > 1) & ~has_stopped(state)
        return (state[0] == 0) | (away & (state[0] < _STEPS))

    def run(z: Array) -> Ends:
        end = lax.while_loop(keep_going, step, (0, z, -jnp.inf, jnp.zeros_like(z), 1.0, False))
        return Ends(whitening.to_free(end[1]), end[2], has_stopped(end), end[5])

    return map_in_batches(
        run, whitening.from_free(starts), 1 if on_cpu() else batch_size(target.width)
    )
