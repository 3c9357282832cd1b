"""The mode of the latent values u given the other parameters θ, and the curvature there.

With g the log joint density, û(θ) solves ∂g/∂u = 0 and H = -∂²g/∂u². Derivatives of any order come
from that equation: H dû = d(∂g/∂u) at fixed u.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from ..numerics.linalg.sparse import SparseFactor, take
from ..tracing.inputs import AnyArray
from ..tracing.loops import batch_size, map_in_batches, select
from ..tracing.program import Program
from .structure import Structure

type Density = Callable[[jax.Array], jax.Array]

MAX_STEPS = 200


class Joint(eqx.Module):
    """The log joint density, as a program of θ on its own scale and then the unconstrained u."""

    program: Program
    structure: Structure
    is_real: AnyArray  # which of u are values themselves, and not their logarithms or logits

    def given(self, theta: jax.Array) -> Density:
        """As a function of u. Call this outside loops, and its result inside."""
        log_density = self.program.prepare()
        return lambda u: log_density(jnp.concatenate([theta, u]))

    def derivatives(self, density: Density, u: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The value, the gradient, and H in the storage of the structure's plan."""
        (value, gradient), linear = jax.linearize(jax.value_and_grad(density), u)
        products = map_in_batches(
            lambda colour: -linear((self.structure.colours == colour).astype(float))[1],
            jnp.arange(self.structure.products),
            batch_size(self.program.width // 8),
        )
        padded = jnp.concatenate([products.ravel(), jnp.array([0.0, 1.0])])
        return value, gradient, take(padded, self.structure.sources)

    def factor(self, hessian: jax.Array) -> SparseFactor:
        return SparseFactor.of(self.structure.plan, hessian, self.structure.size)


class NewtonState(NamedTuple):
    """Attributes:
    point: The best so far, at which the log density is `value`.
    step: Newton's step from there, of which the multiple `length` is to be tried.
    decrement: gradient · step: the squared distance from the mode, in standard deviations.
    factor: The `entries` and the `corner` of the factor of H at the point.
    """

    point: jax.Array
    value: jax.Array
    step: jax.Array
    length: jax.Array
    decrement: jax.Array
    factor: tuple[jax.Array, jax.Array]
    has_converged: jax.Array
    steps: jax.Array


def _positive_factor(joint: Joint, hessian: jax.Array, blank: Any) -> tuple[SparseFactor, Any]:
    """Factor H, with its diagonal raised in proportion if need be; and whether it was."""
    structure = joint.structure
    diagonal = structure.is_diagonal * jnp.where(hessian == 0, 1.0, abs(hessian))

    def attempt(state: tuple[Any, ...]) -> tuple[Any, ...]:
        tries = state[0]
        factor = joint.factor(hessian + jnp.where(tries > 0, 1e-3 * 8.0**tries, 0.0) * diagonal)
        return tries + 1, (factor.entries, factor.corner), jnp.isfinite(factor.log_determinant())

    start = 0, blank, False
    tries, (entries, corner), _ = lax.while_loop(lambda x: ~x[2] & (x[0] < 20), attempt, start)
    return SparseFactor(structure.plan, entries, corner, structure.size), tries > 1


def newton_step(joint: Joint, density: Density, state: NewtonState) -> NewtonState:
    """Try one point: move there and plan the next step, or else shorten this one."""
    point = state.point + state.length * state.step
    value, gradient, hessian = joint.derivatives(density, point)
    rise, is_finite = value - state.value, jnp.isfinite(value + gradient.sum() + hessian.sum())
    # Near the mode, rounding in the value can exceed the rise.
    slack = jnp.where(state.decrement < 1e-3, 1e-3, 0.0) + 1e-13 * abs(value)
    is_better = is_finite & (rise > 1e-4 * state.length * state.decrement - slack)
    hessian = jnp.where(is_better, hessian, joint.structure.is_diagonal | (hessian == 1))
    factor, is_damped = _positive_factor(joint, hessian, state.factor)
    step = factor.solve(gradient)
    decrement = gradient @ step
    at_noise = (decrement < 1e-6 + 1e-15 * abs(value)) & (decrement > state.decrement / 2)
    has_converged = ((decrement < 1e-18) | at_noise) & ~is_damped & (state.steps > 0)
    # Down an exponential, Newton's steps are all of one length, and far too short.
    is_short = (decrement > 100 * len(point)) & (rise > 0.6 * state.decrement) & (state.steps > 0)
    has_crept = (rise <= 1e-9 * abs(value) * is_damped) & (decrement > state.decrement / 2)
    is_stuck = has_crept | ~jnp.isfinite(decrement)
    length = jnp.select([is_stuck, is_short], [0.0, 2 * state.length], 1.0)
    parts = factor.entries, factor.corner
    moved = NewtonState(point, value, step, length, decrement, parts, has_converged, state.steps)
    state = select(is_better, moved, state._replace(length=state.length / 8))
    return state._replace(steps=state.steps + 1)


@jax.custom_jvp
def conditional_mode(joint: Joint, theta: jax.Array) -> tuple[jax.Array, SparseFactor]:
    """û(θ), which is NaN if none is found from u = 0; and the factor of H, without derivatives."""
    structure, density = joint.structure, joint.given(theta)
    zeros, corner = jnp.zeros(structure.size), jnp.zeros((len(structure.plan.dense),) * 2)
    blank, zero = (jnp.zeros(len(structure.sources)), corner), jnp.zeros(())
    start = NewtonState(zeros, zero - jnp.inf, zeros, zero + 1, zero, blank, zero > 0, jnp.int64(0))

    def is_running(state: NewtonState) -> jax.Array:
        has_footing = (state.value > -jnp.inf) | (state.steps == 0)
        return (
            ~state.has_converged & has_footing & (state.steps < MAX_STEPS) & (state.length > 1e-30)
        )

    end = lax.while_loop(is_running, functools.partial(newton_step, joint, density), start)
    factor = SparseFactor(structure.plan, *end.factor, structure.size)
    # A law that is narrower than the spacing of the floats around it has no curvature to measure.
    spacing = 1e-13 * (abs(end.point) + ~joint.is_real)
    is_resolved = (spacing**2 * factor.precisions() < 1).all()
    return jnp.where(end.has_converged & is_resolved, end.point, jnp.nan), factor


@functools.partial(conditional_mode.defjvp, symbolic_zeros=True)
def _conditional_mode_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    mode, factor = conditional_mode(*primals)
    tree: Any
    leaves, tree = jax.tree.flatten(primals)
    changes = dict(enumerate(tree.flatten_up_to(tangents)))
    changes = {i: x for i, x in changes.items() if type(x) is not SymbolicZero}

    def gradient(moving: dict[int, jax.Array]) -> jax.Array:
        joint, theta = tree.unflatten(moving.get(i, x) for i, x in enumerate(leaves))
        return jax.grad(joint.given(theta))(mode)

    _, change = jax.jvp(gradient, ({i: leaves[i] for i in changes},), (changes,))
    _, curvature = jax.linearize(jax.grad(primals[0].given(primals[1])), mode)
    shift = lax.custom_linear_solve(
        lambda v: -curvature(v), change, lambda _, right: factor.solve(right), symmetric=True
    )
    return (mode, factor), (shift, zero_from_primal(factor, symbolic_zeros=True))
