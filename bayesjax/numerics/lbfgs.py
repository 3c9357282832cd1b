"""Maximisation without a matrix, by optax's L-BFGS in coordinates of equal curvature."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
lazy import optax

from ..tracing.inputs import Array
from ..tracing.loops import select
from .newton import Objective, Optimum, Status, finite_start

_ROUNDS, _STEPS_PER_ROUND = 40, 250


def _equilibrate(objective: Objective, x: Array, scale: Array) -> Array:
    """Scales that give the Hessian rows of about unit length, from products with random signs.

    This is Ruiz's iteration. Each sweep halves the orders of magnitude between the units.
    """
    _, product = jax.linearize(jax.grad(objective), x)

    def sweep(i: Array, scale: Array) -> Array:
        def add_probe(j: Array, total: Array) -> Array:
            signs = jax.random.rademacher(jax.random.key(8 * i + j), x.shape, x.dtype)
            return total + (product(signs / scale) / scale) ** 2 / 8

        length = jnp.sqrt(lax.fori_loop(0, 8, add_probe, jnp.zeros_like(x)))
        return scale * jnp.where((length > 0) & (length < jnp.inf), jnp.sqrt(length), 1.0)

    return lax.fori_loop(0, 8, sweep, scale)


def _descend(loss: Objective, size: int, limit: Array) -> tuple[Array, Array]:
    solver, value_and_grad = optax.lbfgs(), optax.value_and_grad_from_state(loss)

    def step(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        z, state, count, _ = carry
        value, gradient = value_and_grad(z, state=state)
        move, state = solver.update(gradient, state, z, value=value, grad=gradient, value_fn=loss)
        moving = (jnp.max(jnp.abs(gradient)) > 1e-9) & (jnp.max(jnp.abs(move)) > 1e-12)
        return jnp.where(moving, z + move, z), state, count + 1, moving

    zeros = jnp.zeros(size)
    carry = (zeros, solver.init(zeros), 0, True)
    z, _, count, _ = lax.while_loop(lambda c: c[3] & (c[2] < limit), step, carry)
    return z, count


def solve_curvature(objective: Objective, x: Array, scale: Array, right: Array) -> Array:
    """Solve -H v = right by conjugate gradients, preconditioned by `scale`."""
    _, product = jax.linearize(jax.grad(objective), x)

    def solve(apply: Callable[[Array], Array], b: Array) -> Array:
        return jax.scipy.sparse.linalg.cg(apply, b, tol=1e-11, maxiter=5000)[0]

    def apply(v: Array) -> Array:
        return -product(v / scale) / scale

    return lax.custom_linear_solve(apply, right / scale, solve, symmetric=True) / scale


def lbfgs(objective: Objective, start: Array) -> Optimum:
    """Climb to a local maximum in rounds, rescaling before each.

    A round ends with one Newton step by conjugate gradients. That reaches the digits which a line
    search on rounded values cannot, and its length tells a maximum from a point that runs away.
    """

    def is_finite(x: Array) -> Array:
        return jnp.isfinite(objective(x))

    def climb(state: tuple[Array, Optimum]) -> tuple[Array, Optimum]:
        count, best = state
        scale = _equilibrate(objective, best.point, best.root)
        limit = jnp.minimum(20 * (count + 1), _STEPS_PER_ROUND)
        z, steps = _descend(lambda z: -objective(best.point + z / scale), len(start), limit)
        x = best.point + z / scale
        value, gradient = jax.value_and_grad(objective)(x)
        is_close = jnp.max(jnp.abs(gradient / scale)) < 1e-3
        step = solve_curvature(objective, x, scale, jnp.where(is_close, gradient, 0.0))
        gain = jnp.sum(gradient * step)
        new_value, new_gradient = jax.value_and_grad(objective)(x + step)
        x, value = select(new_value > value - 1e-6, (x + step, new_value), (x, value))
        # At a true maximum the step uses up the slope along it; when escaping a third is left.
        left = jnp.abs(jnp.sum(new_gradient * step))
        at_top = is_close & (jnp.abs(gain) < 1e-9)
        rounding = jnp.max(jnp.abs(step) / (jnp.abs(x) + 1 / scale)) < 1e-9
        status = jnp.select(
            [~jnp.isfinite(value), at_top & ((left <= 0.1 * gain) | rounding), at_top],
            [Status.NOT_FINITE, Status.CONVERGED, Status.ESCAPING],
            jnp.where(count + 1 < _ROUNDS, Status.RUNNING, Status.STALLED),
        )
        drift = step * (gradient * step > 1e-3 * gain)
        return count + 1, Optimum(x, value, scale, drift, best.idle, status, best.steps + steps)

    _, start = lax.while_loop(
        lambda state: ~is_finite(state[1]) & (state[0] < 80),
        lambda state: (state[0] + 1, start + finite_start(state[0], len(start))),
        (0, start),
    )
    zero, zeros = jnp.int64(0), jnp.zeros_like(start)
    first = Optimum(start, jnp.float64(0), zeros + 1, zeros, zeros > 0, zero, zero)
    return lax.while_loop(lambda state: state[1].status == Status.RUNNING, climb, (0, first))[1]
