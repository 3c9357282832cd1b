"""Looking around before sampling: which modes are there, and is the main one nearly normal?"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...models.target import Target
from ...numerics.inputs import Array, namespace
from ...numerics.loops import batch_size, map_in_batches, on_cpu, select, while_loop
from ...numerics.maximise import maximise
from ...numerics.newton import Status
from ..modes import Search, assess
from .whitening import Whitening, from_curvature

MAX_MODES = 8
# A mode with a smaller share of the mass changes no summary by more than Monte Carlo error.
NEGLIGIBLE = 1e-4
_SCOUTS, _SCOUT_STEPS, _SCREEN_DRAWS = 32, 50, 1000


class Peak(NamedTuple):
    whitening: Whitening
    height: Array
    log_mass: Array  # by the Laplace approximation; -inf if this is no proper maximum
    search: Search


class Survey(NamedTuple):
    main: Peak
    modes: Array  # (MAX_MODES, d), those with real mass first
    shares: Array  # of the mass, or 0 for an empty slot
    pareto_k: Array


@jax.jit
def _climb(target: Target, start: Array) -> Peak:
    optimum = maximise(target, start)
    found, root = optimum.status == Status.CONVERGED, optimum.root
    log_mass = optimum.value - jnp.sum(jnp.log(root if root.ndim == 1 else jnp.diagonal(root)))
    # Without a maximum, the chains begin where the search did and learn the scales themselves.
    plain = jnp.ones(len(root)) if root.ndim == 1 else jnp.eye(len(root))
    fallback = jnp.where(optimum.status == Status.SINGULAR, optimum.point, start)
    whitening = from_curvature(*select(found, (optimum.point, root), (fallback, plain)))
    log_mass = jnp.where(found, log_mass, -jnp.inf)
    return Peak(whitening, optimum.value, log_mass, assess(optimum, target.free))


def _noise(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    """Fixed draws: the route then depends on the model and data, and not on the key."""
    return np.random.default_rng(seed).standard_normal(shape)


@jax.jit
def _scout(target: Target, whitening: Whitening, noise: Array) -> tuple[Array, Array, Array]:
    """Send scouts uphill from far away. Return where they end, how high, and if they have stopped.

    They take Barzilai-Borwein gradient steps in whitened coordinates, at a small part of the cost
    of Newton steps, and most soon reach the known mode.
    """
    log_density, half = target.prepare(), len(noise) // 2
    climb = jax.value_and_grad(lambda z: log_density(whitening.to_free(z)))

    def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, z, height, gradient, rate = state
        # No step is much longer than the way home.
        rate = jnp.minimum(rate, (1 + jnp.linalg.norm(z)) / jnp.linalg.norm(gradient))
        new_height, new_gradient = climb(z + rate * gradient)
        rises = (new_height > height) & jnp.isfinite(new_height + jnp.sum(new_gradient**2))
        bend = 1 - jnp.sum(new_gradient * gradient) / (jnp.sum(gradient**2) + 1e-300)
        growth = jnp.where(count == 0, 1.0, 1 / jnp.maximum(bend, 0.05))
        moved = z + rate * gradient, new_height, new_gradient, rate * growth
        return count + 1, *select(rises, moved, (z, height, gradient, rate / 8))

    def has_stopped(state: tuple[Array, ...]) -> Array:
        _, z, _, gradient, _ = state
        # Even at this slope, the whole way home would gain next to nothing.
        return jnp.sum(gradient**2) * jnp.sum(z**2) < 1e-2

    def keep_going(state: tuple[Array, ...]) -> Array:
        away = (jnp.sum(state[1] ** 2) > 1) & ~has_stopped(state)
        return (state[0] == 0) | (away & (state[0] < _SCOUT_STEPS))

    def run(z: Array) -> tuple[Array, Array, Array]:
        end = lax.while_loop(keep_going, step, (0, z, -jnp.inf, jnp.zeros_like(z), 1.0))
        return whitening.to_free(end[1]), end[2], has_stopped(end)

    # Half start around the origin, and half at 3 to 1,000 standard deviations from the mode.
    around = noise[half:] * np.geomspace(3, 1000, half)[:, None]
    starts = jnp.concatenate([whitening.from_free(10 * noise[:half]), around])
    return map_in_batches(run, starts, 1 if on_cpu() else batch_size(target.width))


@jax.jit
def _pareto_k(target: Target, whitening: Whitening, noise: Array) -> Array:
    """The tail shape of the importance weights of the Laplace approximation."""
    from blackjax.diagnostics import pareto_khat

    log_density = target.prepare()
    heights = map_in_batches(log_density, whitening.to_free(noise), batch_size(target.width))
    log_weights = jnp.where(jnp.isnan(heights), -jnp.inf, heights) + jnp.sum(noise**2, 1) / 2
    weights = jnp.exp(log_weights - jnp.max(log_weights))
    # Nearly equal weights have no tail to speak of, and a shape fitted to them means nothing.
    return jnp.where(jnp.mean(weights) > 0.5, 0.0, pareto_khat(weights, tail="upper"))


class _Tally(NamedTuple):
    main: Peak
    modes: Array
    log_masses: Array
    waiting: Array  # the rank of each scout whose end is still to be examined, else -inf
    patience: Array


def _examine(target: Target, tally: _Tally, scouts: tuple[Array, ...], traced: bool) -> _Tally:
    """Run Newton's method from the scouts that ended away from every known mode."""
    xp = jnp if traced else np
    ends, heights, stopped = scouts if traced else jax.device_get(scouts)

    def is_near(peak: Peak, points: Array, radius: float = 2.0) -> Array:
        near = (peak.whitening.from_free(points) ** 2).sum(-1) < radius**2
        return near & (peak.log_mass > -np.inf)

    def examine(tally: _Tally) -> _Tally:
        chosen = xp.argmax(tally.waiting)
        peak = _climb(target, ends[chosen])
        peak = peak if traced else jax.device_get(peak)
        known = (is_near(peak, tally.modes, 0.1) & (tally.log_masses > -np.inf)).any()
        slot = xp.arange(MAX_MODES) == xp.argmin(tally.log_masses)
        slot &= ~known & (peak.log_mass > tally.log_masses.min())
        is_main = ~known & (peak.log_mass > tally.main.log_mass)
        done = is_near(peak, ends) | (xp.arange(len(ends)) == chosen)
        return _Tally(
            jax.tree.map(lambda a, b: xp.where(is_main, a, b), peak, tally.main),
            xp.where(slot[:, None], peak.whitening.loc[None], tally.modes),
            xp.where(slot, peak.log_mass, tally.log_masses),
            xp.where(done, -np.inf, tally.waiting),
            tally.patience - xp.where(slot.any(), 1, 8),
        )

    # A scout that is still on the move matters only if it is about as high as typical draws.
    depth = tally.main.height - heights
    worth = (stopped | (depth < 20 + ends.shape[1])) & ~is_near(tally.main, ends, 1.0)
    ranks = xp.where(stopped, 1e6, 0.0) - xp.clip(depth, -1e5, 1e5)
    tally = tally._replace(waiting=xp.where(worth & (heights > -np.inf), ranks, -np.inf))
    return while_loop(
        lambda t: (t.waiting.max() > -np.inf) & (t.patience > 0), examine, tally, traced
    )


def _shares(log_masses: Array) -> Array:
    xp = namespace(log_masses)
    masses = xp.exp(log_masses - xp.maximum(log_masses.max(), -1e300))
    masses = xp.where(masses > NEGLIGIBLE, masses, 0.0)
    return masses / xp.maximum(masses.sum(), 1.0)


def survey(target: Target, start: Array, traced: bool, screen: bool) -> Survey:
    """Find the modes, and with `screen` test the Laplace approximation at the main one."""
    xp, size = jnp if traced else np, len(start)
    main = _climb(target, start)
    main = main if traced else jax.device_get(main)
    modes = xp.tile(main.whitening.loc, (MAX_MODES, 1))
    log_masses = xp.where(xp.arange(MAX_MODES) == 0, main.log_mass, -np.inf)
    tally = _Tally(main, modes, log_masses, None, xp.asarray(32))
    for seed in range(1 if traced else 8):
        scouts = _scout(target, tally.main.whitening, _noise(seed, (_SCOUTS, size)))
        tally = _examine(target, tally._replace(patience=xp.asarray(32)), scouts, traced)
        # Where there is a second mode there may be many, so send more scouts.
        if traced or np.count_nonzero(_shares(tally.log_masses)) in (0, 1, MAX_MODES):
            break
    order, pareto_k = xp.argsort(-tally.log_masses), xp.asarray(np.nan)
    if screen:
        pareto_k = _pareto_k(target, tally.main.whitening, _noise(0, (_SCREEN_DRAWS, size)))
        pareto_k = xp.where(tally.main.log_mass > -np.inf, xp.asarray(pareto_k), np.inf)
    return Survey(tally.main, tally.modes[order], _shares(tally.log_masses)[order], pareto_k)
