"""The maximum of a `Program`, differentiated through the equation that it satisfies."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.inputs import Array
from ..tracing.loops import batch_size, on_cpu, select, vmap_in_batches
from .lbfgs import lbfgs, solve_curvature
from .linalg.dense import cholesky, solve_cholesky
from .newton import MAX_STEPS, Optimum, Status, derivatives, newton

# Above this many coordinates no d × d matrix is formed, unless the caller needs one.
DENSE_LIMIT = 500
_MAX_RESUMED = 4


def _solve(problem: Any, start: Array, dense: bool) -> Optimum:
    objective = problem.prepare()
    if len(start) > DENSE_LIMIT:
        optimum = lbfgs(objective, start)
        if not dense:
            return optimum
        start = optimum.point
    if (rough := getattr(problem, "prepare_rough", lambda: None)()) is None:
        return newton(objective, start, problem.width, local=getattr(problem, "local", None))
    first = newton(rough, start, problem.width, 25)
    gradient = jax.grad(objective)(first.point)
    is_done = (gradient @ solve_cholesky(first.root, gradient) < 1e-15) & (not dense)
    is_done &= first.status == Status.CONVERGED
    second = newton(objective, first.point, problem.width, jnp.where(is_done, 0, MAX_STEPS))
    return select(is_done, first, second)


def _solve_from_each(problem: Any, starts: Array, dense: bool) -> Optimum:
    """The best of several searches. One that ends without converging is resumed a few times."""

    def search(state: tuple[Any, ...]) -> tuple[Any, ...]:
        row, resumed, point, best = state
        found = _solve(problem, jnp.where(resumed > 0, point, starts[row]), dense)
        is_done, was_done = found.status == Status.CONVERGED, best.status == Status.CONVERGED
        margin = jnp.where(was_done, 1e-7, jnp.where(is_done, -1e-7, 0.0))
        best = select((found.value >= best.value + margin) | (row + resumed == 0), found, best)
        moves_on = is_done | (resumed == _MAX_RESUMED) | (found.status == Status.NOT_FINITE)
        return row + moves_on, jnp.where(moves_on, 0, resumed + 1), found.point, best

    count, zero = jnp.maximum(jnp.isfinite(starts).all(1).sum(), 1), jnp.int64(0)
    blank = Optimum(
        starts[0], -jnp.inf, jnp.eye(starts.shape[1]), starts[0], starts[0] > 0, zero, zero
    )
    return jax.lax.while_loop(lambda x: x[0] < count, search, (zero, zero, starts[0], blank))[3]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _maximise(problem: Any, start: Array, dense: bool) -> Optimum:
    size = batch_size(problem.width * min(start.shape[-1], DENSE_LIMIT))
    # Several searches take uneven times, and a batch would wait for its slowest.
    size = 1 if start.ndim == 2 and on_cpu() else size
    solve = _solve if start.ndim == 1 else _solve_from_each
    return vmap_in_batches(lambda p, x: solve(p, x, dense), size)(problem, start)


@_maximise.defjvp
def _maximise_jvp(dense: bool, primals: Any, tangents: Any) -> tuple[Optimum, Optimum]:
    (problem, start), (d_problem, _) = primals, tangents
    best = _maximise(problem, start, dense or start.shape[-1] <= DENSE_LIMIT)
    # A failed search has no derivative, and must not pass for one that has.
    valid = jnp.where(best.status == Status.CONVERGED, 1.0, jnp.nan)
    _, (d_value, d_gradient) = jax.jvp(
        lambda p: jax.value_and_grad(p.prepare())(best.point), (problem,), (d_problem,)
    )
    if best.root.ndim == 1:
        d_point = valid * solve_curvature(problem.prepare(), best.point, best.root, d_gradient)
        d_root = jnp.zeros_like(best.root)
    else:
        d_point = valid * solve_cholesky(best.root, d_gradient)
        _, d_root = jax.jvp(
            lambda p, x: cholesky(derivatives(p.prepare(), x, p.width)[2]),
            (problem, best.point),
            (d_problem, d_point),
        )
    none = np.zeros((), jax.dtypes.float0)
    rest = jnp.zeros_like(best.drift), np.broadcast_to(none, best.idle.shape), none, none
    return best, Optimum(d_point, valid * d_value, d_root, *rest)


@jax.jit(static_argnames="dense")
def maximise(problem: Any, start: Array, dense: bool = False) -> Optimum:
    """A local maximum of `problem.prepare()`, by Newton's method or, in many dimensions, L-BFGS.

    `problem` is a pytree with that method and a `width`, the size of its largest working array.
    It may have a `local`, for `newton`; and a `prepare_rough()`, the same function with a cheaper
    Hessian, which is tried first. With `dense`, the result has the exact Hessian's factor in any
    dimension. `start` may have a row for each of several searches;
    final rows of NaN are passed over.
    """
    return _maximise(problem, start, dense)
