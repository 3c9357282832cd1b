"""Looking around before integrating: which modes are there, and is the main one nearly normal?"""

import dataclasses
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..models.problem import Problem
from ..models.target import Target
from ..numerics.maximise import DENSE_LIMIT
from ..numerics.newton import Status
from ..tracing.inputs import Array, is_traced, namespace, on_host
from ..tracing.loops import (
    Threads,
    transforming,
    while_loop,
)
from ..tracing.rows import compile_rows
from .pareto import tail_shape
from .peaks import Peak, check_propriety, climb
from .scan import MAX_LINES, Lines, Scan, choose_lines, parallel_peaks, prior_draws, scan
from .scouts import NEARBY, SCOUTS, fixed_noise, scout, starting_points
from .search import Search, check_finite
from .whitening import Whitening

MAX_MODES = 8
# A mode with a smaller share of the mass changes no summary by more than Monte Carlo error.
NEGLIGIBLE = 1e-4
_SCREEN_DRAWS, _ROUNDS = 1000, 8
_seen: weakref.WeakSet = weakref.WeakSet()


class Survey(NamedTuple):
    main: Peak
    modes: Array  # (MAX_MODES, d), those with real mass first
    shares: Array  # of the mass, or 0 for an empty slot

    @property
    def count(self) -> Array:  # type: ignore[override]
        return (self.shares > 0).sum()

    @property
    def is_complete(self) -> Array:
        """Whether all the modes with real mass are known."""
        return (self.count < MAX_MODES) & self.main.search.is_resolved


def screen(target: Target, main: Peak, traced: bool) -> Array:
    """The tail shape of the importance weights of draws from the Laplace approximation."""
    if not traced and main.log_mass == -np.inf:
        return np.float64(np.inf)
    noise = fixed_noise(0, (_SCREEN_DRAWS, len(main.top)))
    log_weights = target.heights(main.whitening.to_free(noise)) + (noise**2).sum(1) / 2
    return namespace(log_weights).where(main.log_mass > -np.inf, tail_shape(log_weights), np.inf)


class _Tally(NamedTuple):
    main: Peak
    modes: Array
    log_masses: Array
    heights: Array


def _is_near(peak: Peak, points: Array, radius: float = 2.0) -> Array:
    near = (peak.whitening.from_free(points) ** 2).sum(-1) < radius**2
    return near & (peak.log_mass > -np.inf)


def _is_pole(target: Target, peak: Peak, other: Peak) -> Array:
    """Whether a search ran to a bound at which the density is infinite, as at a vanishing scale."""
    has_failed = (peak.log_mass == -np.inf) & (peak.search.status != Status.ESCAPING)
    return has_failed & (~target.is_real & (abs(peak.top) > abs(other.top) + 10)).any()


def _outranks(target: Target, peak: Peak, main: Peak) -> Array:
    """A posterior's modes rank by their mass, and other maxima by their height.

    A search that did not converge counts if it is clearly higher: the modes are then not the top.
    """
    xp, rise = namespace(peak, main), peak.height - main.height
    rounding = 1e-12 * xp.minimum(abs(main.height), 1e300)
    margin = rounding + (2.0 if target.jacobian else 0.1)
    is_mode, was_mode = peak.log_mass > -np.inf, main.log_mass > -np.inf
    gain = peak.log_mass - main.log_mass if target.jacobian else rise
    over_mode = xp.where(is_mode, gain > rounding + 1e-7, rise > margin)
    # At the same height, a search that saw where it was heading says more than one that did not.
    is_clearer = (peak.search.status == Status.ESCAPING) & (main.search.status != Status.ESCAPING)
    least_rise = 1e-3 if target.jacobian else xp.where(is_clearer, -1e-6, 1e-3)
    over_failure = xp.where(is_mode, rise > -margin, rise > least_rise)
    is_better = xp.where(was_mode, over_mode, over_failure) & ~_is_pole(target, peak, main)
    return is_better | (is_mode & _is_pole(target, main, peak))


def _is_cheap(target: Target) -> bool:
    code = target.program.code
    return code.work * target.free.size < 10**5 and not code.has_solver


def _examine(target: Target, tally: _Tally, starts: Array, ranks: Array, traced: bool) -> _Tally:
    """Run Newton's method from the starts in order of rank, until too many lead to nothing new."""
    xp = jnp if traced else np
    is_few = starts.shape[1] <= MAX_LINES and not traced
    waste = xp.where(_is_cheap(target) & (is_few | (tally.main.log_mass > -np.inf)), 6, 16)

    def examine(state: tuple[_Tally, Array, Array]) -> tuple[_Tally, Array, Array]:
        tally, waiting, patience = state
        peak = climb(target, starts[chosen := xp.argmax(waiting)])
        peak = peak if traced else jax.device_get(peak)
        known = (_is_near(peak, tally.modes, 0.1) & (tally.log_masses > -np.inf)).any()
        is_main = ~known & _outranks(target, peak, tally.main)
        slot = xp.arange(MAX_MODES) == xp.argmin(tally.log_masses)
        slot &= ~known & (peak.log_mass > tally.log_masses.min())
        done = _is_near(peak, starts) | (xp.arange(len(starts)) == chosen)
        tally = _Tally(
            jax.tree.map(lambda a, b: xp.where(is_main, a, b), peak, tally.main),
            xp.where(slot[:, None], peak.whitening.loc[None], tally.modes),
            xp.where(slot, peak.log_mass, tally.log_masses),
            xp.where(slot, peak.height, tally.heights),
        )
        cost = xp.where(slot.any() | is_main, 1, waste)
        return tally, xp.where(done, -np.inf, waiting), patience - cost

    waiting = xp.where(_is_near(tally.main, starts, 1.0), -np.inf, ranks)
    state = tally, waiting, xp.asarray(32)
    return while_loop(lambda s: (s[1].max() > -np.inf) & (s[2] > 0), examine, state, traced)[0]


def _send_scouts(
    target: Target, tally: _Tally, start: Array, seed: int, traced: bool
) -> tuple[Array, Array]:
    """Where the scouts end, and their ranks: those that have stopped first, then the highest."""
    xp, whitening = jnp if traced else np, tally.main.whitening
    ends = scout(target, whitening, starting_points(target, whitening, start, seed))
    ends = ends if traced else jax.device_get(ends)
    ranks = xp.where(ends.stopped, 1e6, 0.0) - xp.clip(tally.main.height - ends.heights, -1e5, 1e5)
    return ends.points, xp.where(ends.heights > -np.inf, ranks, -np.inf)


def _shares(log_masses: Array) -> Array:
    xp = namespace(log_masses)
    masses = xp.exp(log_masses - xp.maximum(log_masses.max(), -1e300))
    masses = xp.where(masses > NEGLIGIBLE, masses, 0.0)
    return masses / xp.maximum(masses.sum(), 1.0)


def _climb_while_compiling(target: Target, start: Array) -> Peak:
    """`climb`. For a new model, a second core meanwhile compiles the rest of the survey."""
    if target.program.code in _seen or target.begins_locally:
        return jax.device_get(climb(target, start))
    _seen.add(target.program.code)
    size = len(start)
    matrix = np.eye(size) if size <= DENSE_LIMIT else np.ones(size)

    def compile_rest() -> None:
        whitening = Whitening(np.zeros(size), matrix, matrix)
        scout.lower(target, whitening, np.zeros((SCOUTS, size))).compile()
        if size <= DENSE_LIMIT:
            compile_rows(target, size)

    with Threads(1) as pool:
        pool.submit(compile_rest)
        return jax.device_get(climb(target, start))


def _scan_through(target: Target, lines: Lines, peak: Peak) -> Scan:
    return scan(target, lines, peak.top, peak.height, peak.whitening.conditional_sd())


def _follow_lines(target: Target, tally: _Tally, lines: Lines, seed: int) -> tuple[_Tally, Array]:
    """Climb from the peaks on the lines; unless there are none, from draws of the prior too."""
    (starts, rough, rebounds), main = _scan_through(target, lines, tally.main), tally.main
    is_plain = starts[0][1].max() == -np.inf and not rebounds.any()
    if main.log_mass > -np.inf and seed == 0 and is_plain:
        return tally, rough
    draws, heights = prior_draws(target, lines, main.top, seed)
    if main.log_mass == -np.inf:  # it may have run so far that its lines show nothing
        starts += scan(target, lines, draws[0], heights[0], np.ones(len(main.top))).starts
    elif rebounds.any() and not target.program.code.has_solver:
        points = parallel_peaks(target, lines, main.top, np.flatnonzero(rebounds), SCOUTS, seed)
        ends = jax.device_get(scout(target, main.whitening, points))
        starts.append((ends.points, ends.heights))
    for points, ranks in [*starts, (draws, heights)]:
        tally = _examine(target, tally, points, ranks, False)
    return tally, rough


def _search_widely(target: Target, tally: _Tally, start: Array) -> tuple[_Tally, Array]:
    """Scouts and scans, again from each better mode. Also returns the rough coordinates."""
    lines, rough = choose_lines(target, tally.main.top), tally.main.search.rough
    is_due = lines is not None
    for seed in range(_ROUNDS):
        before = tally.main.height
        tally = _examine(target, tally, *_send_scouts(target, tally, start, seed, False), False)
        if lines is not None and (is_due or tally.main.height != before):
            before = tally.main.height
            tally, rough = _follow_lines(target, tally, lines, seed)
            is_lost = tally.main.log_mass == -np.inf and seed < 2 and _is_cheap(target)
            is_due = is_lost or abs(tally.main.height - before) > 1e-3
        # Where there is a second mode there may be many, so send more scouts.
        modes = np.count_nonzero(_shares(tally.log_masses)) if target.jacobian else 1
        if not is_due and modes in (0, 1, MAX_MODES):
            break
    return tally, rough


def _search_once(target: Target, tally: _Tally, start: Array) -> tuple[_Tally, Array]:
    """Under a transformation: one round of scouts, and one scan."""
    (starts, ranks), rough = _send_scouts(target, tally, start, 0, True), tally.main.search.rough
    if (lines := choose_lines(target, tally.main.top)) is not None:
        [(points, heights)], rough, _ = _scan_through(target, lines, tally.main)
        first = 2e6 + jnp.clip(heights - tally.main.height, -1e5, 1e5)
        ranks = jnp.append(ranks, jnp.where(heights > -np.inf, first, -np.inf))
        starts = jnp.concatenate([starts, points])
    return _examine(target, tally, starts, ranks, True), rough


def find_modes(target: Target, start: Array, traced: bool) -> Survey:
    """The mode that `start` leads to, or a better one, and all others with real mass."""
    xp = jnp if traced else np
    main = climb(target, start) if traced else _climb_while_compiling(target, start)
    log_masses = xp.where(xp.arange(MAX_MODES) == 0, main.log_mass, -np.inf)
    modes, heights = xp.tile(main.whitening.loc, (MAX_MODES, 1)), xp.full(MAX_MODES, main.height)
    tally, rough = _Tally(main, modes, log_masses, heights), main.search.rough
    if not (target.begins_locally if traced else target.is_settled_by(main.search.status)):
        tally, rough = (_search_once if traced else _search_widely)(target, tally, start)
    main, modes, log_masses, heights = tally
    # Beside a higher point that is no smooth mode, the modes are negligible or cannot be weighed.
    is_overtopped = (main.log_mass == -np.inf) & (log_masses.max() > -np.inf)
    has_rivals = ((log_masses > -np.inf) & (heights > main.height - 20)).any() & target.jacobian
    rough = rough | (
        is_overtopped & has_rivals & (main.search.suspects | ~main.search.suspects.any())
    )
    log_masses = xp.where(is_overtopped, -np.inf, log_masses)
    modes = xp.where(main.log_mass == -np.inf, main.whitening.loc[None], modes)
    order, search = xp.argsort(-log_masses), dataclasses.replace(main.search, rough=rough)
    return Survey(main._replace(search=search), modes[order], _shares(log_masses)[order])


def _with_propriety(target: Target, found: Survey, start: Array, traced: bool) -> Survey:
    # A failed search may have begun too far out to follow a scale any further.
    main, has_stalled = found.main, found.main.search.status == Status.STALLED
    loc = namespace(main, start).where(has_stalled, start, main.whitening.loc)
    main = main._replace(whitening=main.whitening._replace(loc=loc))
    search = check_propriety(dataclasses.replace(target, jacobian=True), main, traced)
    return found._replace(main=found.main._replace(search=search))


def survey(target: Target, start: Array, traced: bool) -> Survey:
    """Find the modes, and check that the posterior is proper."""
    return _with_propriety(target, find_modes(target, start, traced), start, traced)


def unsurveyed(target: Target, start: Array) -> Survey:
    """What stands in for the survey of a model that has no derivatives."""
    xp, size = namespace(target, start), len(start)
    unit, nothing = np.eye(size) if size <= DENSE_LIMIT else np.ones(size), np.float64(-np.inf)
    search, start = Search.ended(np.int64(Status.STALLED), target.free), on_host(start)
    flags = np.False_, np.True_
    main = Peak(
        Whitening(start, unit, unit), start, nothing, nothing, 0 * start, *flags, search, unit
    )
    main = main._replace(search=check_propriety(target, main, transforming(target, start), False))
    return Survey(main, xp.tile(start, (MAX_MODES, 1)), np.zeros(MAX_MODES))


def _refuse_nan_gradient(problem: Problem, main: Peak) -> None:
    """A search that fails where the gradient is NaN at ordinary points has failed for that."""
    starts = starting_points(problem.target, main.whitening, problem.start, 0)
    is_stuck = np.asarray(scout(problem.target, main.whitening, starts).is_stuck)
    for point in starts[NEARBY][is_stuck[NEARBY]][:1]:
        problem.raise_nan_gradient(point)


def highest_peak(problem: Problem) -> Survey:
    """`find_modes` in a plain call, where a model that cannot be climbed is an error."""
    with np.errstate(all="ignore"):
        found = find_modes(problem.target, problem.start, traced=False)
    check_finite(problem, found.main.search.status)
    if found.main.search.status == Status.STALLED and not problem.target.is_smooth:
        _refuse_nan_gradient(problem, found.main)
    return found


def look_around(problem: Problem) -> Survey:
    """`survey` in a plain call."""
    with np.errstate(all="ignore"):
        return _with_propriety(problem.target, highest_peak(problem), on_host(problem.start), False)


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
