"""The one Newton solver: safeguarded, and blind to the units of its coordinates."""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..tracing.inputs import Array, namespace
from ..tracing.loops import batch_size, map_in_batches, select
from .linalg.dense import cholesky, solve_cholesky

type Objective = Callable[[Array], Array]

MAX_STEPS = 300
# The least squared pivot of a unit-diagonal Hessian that rounding cannot explain.
SINGULAR = 1e-12
LEAST_DAMPING = 1e-10


class Status(enum.IntEnum):
    RUNNING = 0
    CONVERGED = 1
    SINGULAR = 2  # stationary, but the curvature is not positive definite
    ESCAPING = 3  # the value levels off while the point runs away
    STALLED = 4  # no progress, or no end to it
    NOT_FINITE = 5  # no point with a finite value and derivatives was found
    ENDLESS = 6  # never from the search: set by callers that find exp(value) has no integral


class Optimum(NamedTuple):
    point: Array
    value: Array
    root: Array  # lower Cholesky factor of minus the Hessian; its rough diagonal if that is too big
    drift: Array  # the last step, with 0 for the coordinates that it hardly moved
    idle: Array  # which of those are losing their curvature, so that no limit identifies them
    status: Array
    steps: Array


class _State(NamedTuple):
    best: Optimum
    step: Array
    gain: Array  # gradient · step, twice the rise that the quadratic model expects
    log_det: Array
    scale: Array  # the root of the curvature along each coordinate
    searched: Array  # whether `step` comes from a line search
    fading: Array  # how many steps in a row the curvature has kept changing near the top
    kicks: Array


def derivatives(objective: Objective, x: Array, width: int) -> tuple[Array, Array, Array]:
    """Value, gradient and minus the Hessian, in batches of columns that bound the memory."""
    (value, gradient), linear = jax.linearize(jax.value_and_grad(objective), x)
    size = max(batch_size(width), 2**23 // width)
    hessian = map_in_batches(lambda v: linear(v)[1], jnp.eye(len(x)), size)
    return value, gradient, -hessian


def by_differences(objective: Objective, step: float = 3e-3) -> Objective:
    """A `local` for a few coordinates of unit scale, from values alone.

    For an objective with long loops, whose derivatives XLA would run many times slower.
    """

    def local(x: Array) -> Array:
        centre, eye, pairs = lax.stop_gradient(x), np.eye(len(x)), np.triu_indices(len(x), 1)
        sums = eye[pairs[0]] + eye[pairs[1]]
        offsets = np.concatenate([0 * eye[:1], eye, -eye, 2 * eye, -2 * eye, sums, -sums])
        values = lax.map(objective, centre[None] + step * offsets)
        up, down, far_up, far_down = values[1 : 4 * len(x) + 1].reshape(4, -1) - values[0]
        gradient = (8 * (up - down) - (far_up - far_down)) / 12
        bends, move = (16 * (up + down) - (far_up + far_down)) / 12, (x - centre) / step
        mixed = (values[4 * len(x) + 1 :] - values[0]).reshape(2, -1).sum(0) - sums @ (up + down)
        second = bends @ move**2 + mixed @ (move[pairs[0]] * move[pairs[1]])
        return values[0] + gradient @ move + second / 2

    return local


def scatter(count: Array, size: int) -> Array:
    """A fixed direction without symmetries, different for each `count`."""
    phase = np.sqrt(np.arange(2, size + 2) * np.pi) * (count + 1.0)
    return 2 * (phase - namespace(count).floor(phase)) - 1


def finite_start(attempt: Array, size: int) -> Array:
    """The offset to try when the first `attempt` points were not finite: ever further out."""
    return scatter(attempt, size) * jnp.exp(0.25 * attempt)


def _damped_root(curvature: Array) -> tuple[Array, Array, Array]:
    """Factor the curvature, raising its diagonal in proportion until that is possible."""
    scale = jnp.sqrt(jnp.abs(jnp.diagonal(curvature)))
    scale = jnp.where(scale > 0, scale, 1.0)
    unit = curvature / scale[:, None] / scale[None, :]

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        _, damping, _ = state
        damping = jnp.where(
            damping < 1e-9, LEAST_DAMPING + 1e6 * damping, damping * (4 + damping / 16)
        )
        damping = jnp.maximum(damping, 0.0)
        root = cholesky(unit + damping * jnp.eye(len(unit)))
        return root, damping, jnp.all(jnp.diagonal(root) ** 2 > SINGULAR)

    root, damping, _ = lax.while_loop(
        lambda state: ~state[2] & (state[1] < 1e150), attempt, (unit, -1.0, False)
    )
    return scale[:, None] * root, scale, damping


def _line_search(objective: Objective, state: _State, value: Array, wanted: Array) -> Array:
    """The multiple of the step to take, over any number of orders of magnitude; 0 if none helps."""

    def probe(search: tuple[Array, ...]) -> tuple[Array, ...]:
        count, best, best_value, _ = search
        shrunk = jnp.exp(-jnp.minimum(0.7 * count * (count + 1), 14 * count))
        trial = jnp.where(best > 0, 2 * best, shrunk)
        value = objective(state.best.point + trial * state.step)
        better = (value > best_value) & (value < jnp.inf)
        go_on = (better | (best == 0)) & (count < 50)
        return count + 1, *select(better, (trial, value), (best, best_value)), go_on

    rose = (value > state.best.value) & (value < jnp.inf)
    start = select(rose, (1.0, value), (0.0, state.best.value))
    return lax.while_loop(lambda search: search[3], probe, (1.0, *start, wanted))[1]


def _arrive(state: _State, x: Array, value: Array, gradient: Array, curvature: Array) -> _State:
    """Move to `x`, plan the next step and judge whether this is the end."""
    (root, scale, damping), is_bare = _damped_root(curvature), jnp.diagonal(curvature) == 0
    step = solve_cholesky(root, gradient)
    gain = jnp.sum(gradient * step)
    log_det = 2 * jnp.sum(jnp.log(jnp.diagonal(root)))

    # A small gradient alone also describes separation, where the curvature never settles.
    change = jnp.abs(log_det - state.log_det)
    at_noise = (gain < 1e-6) & (gain > 0.5 * state.gain)
    stationary = (gain < 1e-16) | at_noise
    fading = jnp.where((gain < 1e-3) & (change > 0.2), state.fading + 1, 0)
    # A symmetric start can sit on a saddle, which only a push will leave.
    on_saddle = stationary & (damping > 1e-9) & (state.kicks < 3) & (state.fading < 3)
    status = jnp.select(
        [
            stationary & (damping == 0) & (change < 0.01),
            ((gain < 1e-11) | (damping > 0)) & (state.fading >= 3),
            stationary & (damping > 0) & ~on_saddle,
        ],
        [Status.CONVERGED, Status.ESCAPING, Status.SINGULAR],
        Status.RUNNING,
    )
    fades = (scale < 0.9 * state.scale) & (fading > 0)
    leaves = ((step * scale) ** 2 > 1e-3 * gain) | (fades & (jnp.abs(step) > 0.05))
    moves = step * leaves
    idle = jnp.where(status == Status.RUNNING, (fades | is_bare) & ~leaves, state.best.idle)
    drift = jnp.where((status == Status.RUNNING) & (gain > 0), moves, state.best.drift)
    step = jnp.where(on_saddle, 0.1 * scatter(state.kicks, len(x)) / scale, step)
    best = Optimum(x, value, root, drift, idle, status, state.best.steps)
    return _State(best, step, gain, log_det, scale, on_saddle, fading, state.kicks + on_saddle)


def newton(
    objective: Objective,
    start: Array,
    width: int,
    limit: Array = MAX_STEPS,
    local: Objective | None = None,
) -> Optimum:
    """Climb to a local maximum. `width` is the size of the objective's largest working array.

    `local` is the same function to second order, in a form that is cheaper to differentiate.
    """

    def iterate(state: _State) -> _State:
        best = state.best._replace(steps=state.best.steps + 1)
        state = state._replace(best=best)
        x = best.point + state.step
        value, gradient, curvature = derivatives(local or objective, x, width)
        finite = jnp.isfinite(value + jnp.sum(gradient) + jnp.sum(curvature))
        lost = best.value == -jnp.inf
        # Near the top, rounding in the value can exceed the rise.
        rise, slack = value - best.value, jnp.where(state.gain < 1e-3, 1e-3, 0.0)
        too_short = (state.gain > 200) & (rise > 0.6 * state.gain)
        accept = finite & (
            lost | state.searched | ((rise > 1e-4 * state.gain - slack) & ~too_short)
        )

        search = ~accept & ~lost & ~state.searched
        multiple = _line_search(objective, state, jnp.where(finite, value, -jnp.inf), search)
        failure = jnp.select(
            [lost & (best.steps > 80), lost | (multiple > 0) | state.searched, state.fading >= 3],
            [Status.NOT_FINITE, Status.RUNNING, Status.ESCAPING],
            Status.STALLED,
        )
        retry = state.step * jnp.where(state.searched, 0.25, multiple)
        retreat = state._replace(
            best=best._replace(status=failure),
            step=jnp.where(lost, finite_start(best.steps, len(x)), retry),
            searched=jnp.array(True),
        )
        curvature = jnp.where(accept, curvature, jnp.eye(len(x)))
        return select(accept, _arrive(state, x, value, gradient, curvature), retreat)

    zeros, infinity, zero = jnp.zeros_like(start), jnp.float64(jnp.inf), jnp.int64(0)
    best = Optimum(start, -infinity, jnp.eye(len(start)), zeros, zeros > 0, zero, zero)
    best = lax.while_loop(
        lambda state: (state.best.status == Status.RUNNING) & (state.best.steps < limit),
        iterate,
        _State(best, zeros, infinity, infinity, zeros, jnp.array(False), zero, zero),
    ).best
    return best._replace(status=jnp.where(best.status == 0, Status.STALLED, best.status))
