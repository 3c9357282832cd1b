"""The log of the integral over the latent values, and an estimate of its error.

Laplace's method gives log f(θ) = g(θ, û) - ½ log det H + (m / 2) log 2π, for m latent values. It is
exact if g is quadratic in them. Where they fall into small independent blocks, adaptive
Gauss-Hermite quadrature multiplies in each block's E[exp(g(û + δ) - g(û) + ½ δᵀHδ)], δ ~ N(0, H⁻¹).
"""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.linalg.sparse import SparseFactor, add_at, log_determinant, take
from ..numerics.special import LOG_2PI
from ..numerics.splitmix import fast_key
from ..tracing.loops import batch_size, map_in_batches
from ..tracing.program import Slot, run
from .conditional import Density, Joint, conditional_mode
from .structure import Blocks


def _by_block(joint: Joint, blocks: Blocks, point: jax.Array) -> jax.Array:
    """The log density of each block, up to terms without latent values.

    The program is linear in its terms, so a term's share is the derivative in a weight on it.
    """
    arguments, steps, [result] = joint.program.code.flat

    def weighted(weights: dict[tuple[int, int], jax.Array]) -> jax.Array:
        values = dict(zip(arguments, [point, *joint.program.constants], strict=True))
        for position, (eqn, inputs, outputs) in enumerate(steps):
            inputs = list(inputs)
            for i, slot in enumerate(inputs):
                if (position, i) in weights:
                    inputs[i] = Slot(slot.aval, varies=True)
                    values[inputs[i]] = values[slot] * weights[position, i]
            run((eqn, inputs, outputs), values)
        return values[result]

    if blocks.count == 1:
        return weighted({})[None]
    shares = jax.grad(weighted)(
        {x: jnp.ones(steps[x[0]][1][x[1]].aval.shape) for x in blocks.terms}
    )
    totals = jnp.zeros(blocks.count + 1)
    for term, owners in zip(blocks.terms, blocks.owners, strict=True):
        totals = add_at(totals, owners, shares[term].ravel())
    return totals[:-1]


def _quadrature_correction(
    joint: Joint, theta: jax.Array, mode: jax.Array, factor: SparseFactor, nodes: int
) -> jax.Array:
    """What Gauss-Hermite quadrature adds to Laplace's approximation."""
    blocks: Any = joint.structure.blocks
    scores, weights = np.polynomial.hermite_e.hermegauss(nodes)
    grid = np.array(list(itertools.product(range(nodes), repeat=blocks.size)))
    log_weights = np.log(weights / weights.sum())[grid].sum(1)
    at_mode = _by_block(joint, blocks, jnp.concatenate([theta, mode]))

    def log_ratio(node: jax.Array) -> jax.Array:
        noise = take(node, blocks.place)
        point = jnp.concatenate([theta, mode + factor.unwhiten(noise)])
        squares = add_at(jnp.zeros(blocks.count), blocks.block, noise**2)
        return _by_block(joint, blocks, point) - at_mode + squares / 2

    size = batch_size(joint.program.width)
    # Recomputed for a gradient, which would otherwise keep every working array of every node.
    at_node = log_ratio if size >= len(grid) else jax.checkpoint(log_ratio)
    log_ratios = map_in_batches(at_node, jnp.asarray(scores[grid]), size)
    return jax.nn.logsumexp(log_ratios + log_weights[:, None], 0).sum()


@jax.jit(static_argnums=2)
def log_marginal(joint: Joint, theta: jax.Array, nodes: int) -> jax.Array:
    """log ∫ exp g(θ, u) du, with so many nodes along each axis of a block."""
    mode, factor = conditional_mode(joint, theta)
    value, _, hessian = joint.derivatives(joint.given(theta), mode)
    laplace = value - log_determinant(hessian, factor) / 2 + len(mode) * LOG_2PI / 2
    if nodes == 1:
        return laplace
    return laplace + _quadrature_correction(joint, theta, mode, joint.factor(hessian), nodes)


def _next_order(density: Density, mode: jax.Array, factor: SparseFactor, width: int) -> jax.Array:
    """The next term of Laplace's expansion, from fixed pairs of draws a, b ~ N(0, H⁻¹).

    With T(a, b) the vector of third derivatives along a and b, it is the mean of
    D⁴g(a, a, b, b) / 8 + T(a, a)ᵀ H⁻¹ T(b, b) / 8 + T(a, b)ᵀ H⁻¹ T(a, b) / 12.
    """

    def along(function: Density, direction: jax.Array) -> Density:
        return lambda u: jax.jvp(function, (u,), (direction,))[1]

    def third(a: jax.Array, b: jax.Array) -> jax.Array:
        return along(along(jax.grad(density), a), b)(mode)

    def one(number: jax.Array) -> jax.Array:
        a, b = jax.vmap(factor.unwhiten)(jax.random.normal(fast_key(number[None]), (2, len(mode))))
        fourth = along(along(along(along(density, a), a), b), b)(mode)
        aa, bb, ab = jax.vmap(third)(jnp.stack([a, b, a]), jnp.stack([a, b, b]))
        solved = jax.vmap(factor.solve)(jnp.stack([bb, ab]))
        return (fourth + aa @ solved[0]) / 8 + ab @ solved[1] / 12

    # Each term is a sum over the latent values, so its relative noise falls with their number.
    pairs = int(np.clip(2**14 // len(mode), 4, 256))
    return map_in_batches(one, jnp.arange(pairs), batch_size(4 * width)).mean()


def missing_part(joint: Joint, theta: jax.Array, nodes: int) -> jax.Array:
    """An estimate of the true log marginal less `log_marginal`."""
    mode, factor = conditional_mode(joint, theta)
    if (blocks := joint.structure.blocks) is None:
        return _next_order(joint.given(theta), mode, factor, joint.program.width)
    finer = max(2 * nodes + 1, 15) if blocks.size == 1 else max(nodes + 2, 13 - 2 * blocks.size)
    present = _quadrature_correction(joint, theta, mode, factor, nodes) if nodes > 1 else 0.0
    return _quadrature_correction(joint, theta, mode, factor, finer) - present
