"""Pareto smoothing of importance weights, by BlackJAX."""

import jax
import jax.numpy as jnp
import numpy as np
lazy from blackjax.diagnostics import pareto_khat, psis_weights

from ..tracing.inputs import Array, is_traced, namespace

MAX_SHAPE = 0.7


@jax.jit
def _smooth(log_weights: Array) -> tuple[Array, Array]:
    smoothed, shape = psis_weights(log_weights)
    # BlackJAX normalises the weights. One that it leaves alone restores their scale.
    low = jnp.argmin(jnp.where(log_weights > log_weights.max() - 700, log_weights, np.inf))
    return smoothed + (log_weights[low] - smoothed[low]), shape


@jax.jit
def _tail_shape(weights: Array) -> Array:
    return pareto_khat(weights, tail="upper")


def _are_even(log_weights: Array) -> Array:
    """Nearly equal weights have no tail to speak of, and a shape fitted to them means nothing."""
    return namespace(log_weights).exp(log_weights - log_weights.max()).mean() > 0.5


def tail_shape(log_weights: Array) -> Array:
    """The Pareto k of the largest tenth of the weights."""
    xp, even = namespace(log_weights), _are_even(log_weights)
    if not is_traced(even) and even:
        return np.float64(0)
    return xp.where(even, 0.0, _tail_shape(xp.exp(log_weights - log_weights.max())))


def smooth(log_weights: Array) -> tuple[Array, Array]:
    """Log weights with the largest replaced by Pareto quantiles, and the Pareto k."""
    xp, even = namespace(log_weights), _are_even(log_weights)
    if not is_traced(even) and even:
        return log_weights, np.float64(0)
    fixed = jax.lax.stop_gradient(log_weights) if xp is jnp else log_weights
    found = _smooth(fixed) if xp is np else jax.lax.cond(even, lambda x: (x, 0.0), _smooth, fixed)
    smoothed, shape = map(xp.asarray, found)
    change = xp.where(~even & xp.isfinite(smoothed - fixed), smoothed - fixed, 0.0)
    return log_weights + change, xp.where(even, 0.0, xp.where(shape == shape, shape, np.inf))
