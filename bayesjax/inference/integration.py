"""How much the error of a marginalised model's integral matters to a result.

If the true log marginal exceeds the computed one by c(θ), a normal law with covariance Σ moves by
Σ ∇c. The slope is a central difference over one standard deviation along each axis of Σ.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from ..latent.conditional import Joint
from ..latent.integral import missing_part
from ..models.problem import Problem
from ..models.target import Target
from ..tracing.inputs import is_traced, on_host
from ..tracing.loops import batch_size, map_in_batches
from ..tracing.rows import map_rows
from .posterior import Posterior
from .result import MAX_INTEGRATION_ERROR

_DRAWS = 500
# On a logarithm's scale, a standard deviation can reach values that no model survives.
_FURTHEST = 2.0


@jax.jit(static_argnums=2)
def integration_error(
    target: Target, joint: Joint, nodes: int, loc: jax.Array, spread: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The greatest move of a coordinate of loc + spread @ z, in its sds; and c at the centre."""
    target, joint, loc, spread = jax.lax.stop_gradient((target, joint, loc, spread))
    evaluate, reach = target.program.prepare(), abs(spread * ~target.is_real[:, None])
    lengths = _FURTHEST / jnp.maximum(reach.max(0, initial=0.0), _FURTHEST)
    steps = lengths[:, None] * spread.T
    missing = map_in_batches(
        lambda x: missing_part(joint, evaluate(x).values, nodes),
        loc[None] + jnp.concatenate([jnp.zeros((1, len(loc))), steps, -steps]),
        batch_size(64 * joint.program.width),
    )
    up, down = missing[1:].reshape(2, len(loc))
    sd = jnp.linalg.norm(spread, axis=1)
    moves = abs(spread @ ((up - down) / (2 * lengths))) / jnp.where(sd > 0, sd, 1.0)
    return moves.max(initial=0.0), missing[0]


def judged(ok: Any, error: jax.Array) -> dict[str, Any]:
    """The fields `ok` and `integration_error`. An error that could not be found counts as large."""
    error = jnp.where(ok & jnp.isnan(error), jnp.inf, error)
    return {"ok": ok & (error < MAX_INTEGRATION_ERROR), "integration_error": error}


@jax.jit
def _moments(draws: jax.Array, weights: jax.Array) -> tuple[jax.Array, jax.Array]:
    weights = jnp.where(jnp.isfinite(draws).all(1), weights, 0.0)
    draws, weights = jnp.where(weights[:, None] > 0, draws, 0.0), weights / weights.sum()
    centred = draws - (mean := weights @ draws)[None]
    return mean, jnp.linalg.cholesky((centred.T * weights[None]) @ centred)


def finish[P: Posterior](problem: Problem, post: P) -> P:
    """A route's result, with the checks of any integral that its model hides, and its warning."""
    model = problem.model
    if getattr(model, "joint", None) is None:
        return post._warn()
    values, weights = jax.lax.stop_gradient(post._thinned(_DRAWS))
    if problem.free.size:
        values = map_rows(problem.trace(problem.unconstrain), values)
    moments = _moments(values, weights)
    error, missing = integration_error(problem.target, model.joint, model.nodes, *moments)
    changes = judged(post.ok, error) | {
        "log_evidence_error": post.log_evidence_error + abs(missing)
    }
    changes = changes if is_traced(changes) else jax.tree.map(on_host, changes)
    if model.improper:
        changes |= {"improper": (*post.improper, *model.improper), "proper": False}
    return dataclasses.replace(post, is_discrete=model.is_discrete, **changes)._warn()
