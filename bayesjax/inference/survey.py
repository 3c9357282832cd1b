"""Looking around before integrating: which modes are there, and is the main one nearly normal?"""

import concurrent.futures
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..models.target import Problem, Target
from ..numerics.inputs import Array, is_traced, namespace, on_host
from ..numerics.loops import batch_size, map_in_batches, on_cpu, select, transforming, while_loop
from ..numerics.maximise import DENSE_LIMIT
from ..numerics.newton import Status
from ..numerics.rows import compile_rows
from .modes import Search, check_finite
from .pareto import tail_shape
from .peaks import Peak, check_propriety, climb
from .whitening import Whitening

MAX_MODES = 8
# A mode with a smaller share of the mass changes no summary by more than Monte Carlo error.
NEGLIGIBLE = 1e-4
_SCOUTS, _SCOUT_STEPS, _SCREEN_DRAWS = 40, 50, 1000
_seen: weakref.WeakSet = weakref.WeakSet()


class Survey(NamedTuple):
    main: Peak
    modes: Array  # (MAX_MODES, d), those with real mass first
    shares: Array  # of the mass, or 0 for an empty slot

    @property
    def count(self) -> Array:  # type: ignore[override]
        return (self.shares > 0).sum()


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


@jax.jit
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


def screen(target: Target, main: Peak, traced: bool) -> Array:
    """The tail shape of the importance weights of draws from the Laplace approximation."""
    if not traced and main.log_mass == -np.inf:
        return np.float64(np.inf)
    noise = _noise(0, (_SCREEN_DRAWS, len(main.top)))
    log_weights = target.heights(main.whitening.to_free(noise)) + (noise**2).sum(1) / 2
    return namespace(log_weights).where(main.log_mass > -np.inf, tail_shape(log_weights), np.inf)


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
        peak = climb(target, ends[chosen])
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


def _climb_while_compiling(target: Target, start: Array) -> Peak:
    """`climb`. For a new model, a second core meanwhile compiles the rest of the survey."""
    if target.program.code in _seen:
        return jax.device_get(climb(target, start))
    _seen.add(target.program.code)
    size = len(start)
    matrix = np.eye(size) if size <= DENSE_LIMIT else np.ones(size)

    def compile_rest() -> None:
        whitening = Whitening(np.zeros(size), matrix, matrix)
        _scout.lower(target, whitening, np.zeros((_SCOUTS, size))).compile()
        if size <= DENSE_LIMIT:
            compile_rows(target, size)

    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(compile_rest)
        return jax.device_get(climb(target, start))


def survey(target: Target, start: Array, traced: bool) -> Survey:
    """Find the modes, and check that the posterior is proper."""
    xp = jnp if traced else np
    main = climb(target, start) if traced else _climb_while_compiling(target, start)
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
    main = tally.main._replace(search=check_propriety(target, tally.main, traced))
    return Survey(main, tally.modes[order], _shares(tally.log_masses)[order])


def unsurveyed(target: Target, start: Array) -> Survey:
    """What stands in for the survey of a model that has no derivatives."""
    xp, size = namespace(target, start), len(start)
    unit, nothing = np.eye(size) if size <= DENSE_LIMIT else np.ones(size), np.float64(-np.inf)
    search = Search(np.int64(Status.STALLED), np.int64(0), np.zeros(size, bool), target.free)
    start = on_host(start)
    main = Peak(Whitening(start, unit, unit), start, nothing, nothing, 0 * start, np.False_, search)
    main = main._replace(search=check_propriety(target, main, transforming(target, start), False))
    return Survey(main, xp.tile(start, (MAX_MODES, 1)), np.zeros(MAX_MODES))


def look_around(problem: Problem) -> Survey:
    """`survey` in a plain call, where a model that is nowhere finite is an error."""
    with np.errstate(all="ignore"):
        found = survey(problem.target, problem.start, traced=False)
    check_finite(problem, found.main.search.status)
    return found


def are_modes_covered(found: Survey, frame: Whitening, points: Array, weights: Array) -> Array:
    """Whether each mode with an estimated 1% of the mass has a tenth of that in weight."""
    xp = namespace(found, points, weights)
    if xp is np and found.shares[1] == 0:
        return np.True_
    modes = frame.from_free(found.modes)
    closeness = frame.from_free(points) @ modes.T - (modes**2).sum(1)[None] / 2
    nearest = xp.argmax(xp.where(found.shares[None] > 0, closeness, -np.inf), -1)
    visits = weights @ (nearest[:, None] == xp.arange(len(modes))[None])
    return ((visits >= found.shares / 10) | (found.shares < 0.01)).all()


def separate_peaks(target: Target, found: Survey) -> tuple[list[Peak], Array]:
    """Each mode with its own curvature, and their shares. Under a transformation, the main one."""
    if is_traced(found) or found.shares[1] == 0:
        return [found.main], np.ones(1)
    modes, shares = found.modes[found.shares > 0], found.shares[found.shares > 0]
    return [jax.device_get(climb(target, mode)) for mode in modes], shares
