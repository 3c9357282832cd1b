"""Looking around before sampling: which modes are there, and is the main one nearly normal?"""

import concurrent.futures
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...models.target import Target
from ...numerics.compiling import Compiled
from ...numerics.inputs import Array, namespace, on_host
from ...numerics.loops import batch_size, map_in_batches, on_cpu, select, while_loop
from ...numerics.maximise import DENSE_LIMIT, maximise
from ...numerics.newton import Status
from ..modes import Search, assess
from .whitening import Whitening, from_curvature

MAX_MODES = 8
# A mode with a smaller share of the mass changes no summary by more than Monte Carlo error.
NEGLIGIBLE = 1e-4
_SCOUTS, _SCOUT_STEPS, _SCREEN_DRAWS = 40, 50, 1000
_seen: weakref.WeakSet = weakref.WeakSet()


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


@Compiled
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


def _outposts(target: Target, whitening: Whitening, start: Array, seed: int) -> Array:
    """Where the scouts begin: the places from which other modes are usually reached."""
    xp, noise = namespace(whitening, start), _noise(seed, (_SCOUTS - 4, len(start)))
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


@Compiled
def _scout(target: Target, whitening: Whitening, starts: Array) -> tuple[Array, Array, Array]:
    """Send scouts uphill. Return where they end, how high, and if they have stopped.

    They take Barzilai-Borwein gradient steps in whitened coordinates, at a small part of the cost
    of Newton steps, and most soon reach the known mode.
    """
    log_density = target.prepare()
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

    return map_in_batches(
        run, whitening.from_free(starts), 1 if on_cpu() else batch_size(target.width)
    )


@Compiled
def _weigh(target: Target, whitening: Whitening, noise: Array) -> Array:
    """Importance weights of draws from the Laplace approximation, the largest being 1."""
    log_density = target.prepare()
    heights = map_in_batches(log_density, whitening.to_free(noise), batch_size(target.width))
    log_weights = jnp.where(jnp.isnan(heights), -jnp.inf, heights) + jnp.sum(noise**2, 1) / 2
    return jnp.exp(log_weights - jnp.max(log_weights))


@Compiled
def _tail_shape(weights: Array) -> Array:
    from blackjax.diagnostics import pareto_khat

    return pareto_khat(weights, tail="upper")


def _pareto_k(target: Target, main: Peak, traced: bool) -> Array:
    if not traced and main.log_mass == -np.inf:
        return np.float64(np.inf)
    weights = _weigh(target, main.whitening, _noise(0, (_SCREEN_DRAWS, len(main.whitening.loc))))
    # Nearly equal weights have no tail to speak of, and a shape fitted to them means nothing.
    if not traced:
        return np.float64(0.0 if np.mean(np.asarray(weights)) > 0.5 else _tail_shape(weights))
    pareto_k = jnp.where(jnp.mean(weights) > 0.5, 0.0, _tail_shape(weights))
    return jnp.where(main.log_mass > -np.inf, pareto_k, np.inf)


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
            tally.patience - xp.where(slot.any(), 1, waste),
        )

    # Those that have stopped come first, then the highest, until too many lead to nothing new.
    is_cheap = (target.program.code.work * ends.shape[1] < 10**5) & (tally.main.log_mass > -np.inf)
    waste = xp.where(is_cheap, 6, 16)
    depth, worth = tally.main.height - heights, ~is_near(tally.main, ends, 1.0)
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


def _climb_while_compiling(target: Target, start: Array, screen: bool) -> Peak:
    """`_climb`. For a new model, a second core meanwhile compiles the rest of the survey."""
    if target.program.code in _seen:
        return jax.device_get(_climb(target, start))
    _seen.add(target.program.code)
    size = len(start)
    matrix = np.eye(size) if size <= DENSE_LIMIT else np.ones(size)

    def compile_rest() -> None:
        for function, rows in [(_scout, _SCOUTS), (_weigh, _SCREEN_DRAWS)][: 1 + screen]:
            function.prepare(
                target, Whitening(np.zeros(size), matrix, matrix), np.zeros((rows, size))
            )

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(compile_rest)
        return jax.device_get(_climb(target, start))


def survey(target: Target, start: Array, traced: bool, screen: bool) -> Survey:
    """Find the modes, and with `screen` test the Laplace approximation at the main one."""
    xp = jnp if traced else np
    main = _climb(target, start) if traced else _climb_while_compiling(target, start, screen)
    modes = xp.tile(main.whitening.loc, (MAX_MODES, 1))
    log_masses = xp.where(xp.arange(MAX_MODES) == 0, main.log_mass, -np.inf)
    tally = _Tally(main, modes, log_masses, None, xp.asarray(32))
    for seed in range(1 if traced else 8):
        whitening = tally.main.whitening
        scouts = _scout(target, whitening, _outposts(target, whitening, start, seed))
        tally = _examine(target, tally._replace(patience=xp.asarray(32)), scouts, traced)
        # Where there is a second mode there may be many, so send more scouts.
        if traced or np.count_nonzero(_shares(tally.log_masses)) in (0, 1, MAX_MODES):
            break
    order = xp.argsort(-tally.log_masses)
    pareto_k = _pareto_k(target, tally.main, traced) if screen else np.float64(np.nan)
    return Survey(tally.main, tally.modes[order], _shares(tally.log_masses)[order], pareto_k)
