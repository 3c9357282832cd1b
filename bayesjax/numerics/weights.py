"""Weights held as logarithms, in NumPy for concrete values and JAX for traced ones."""

import jax
import numpy as np

from ..tracing.inputs import Array, namespace, on_host


def log_sum(log_values: Array, axis: int | None = None) -> Array:
    """log Σ exp, in NumPy for concrete values."""
    xp = namespace(log_values)
    top = xp.maximum(xp.max(log_values, axis, keepdims=True), -1e300)
    top = top if xp is np else jax.lax.stop_gradient(top)
    return xp.log(xp.exp(log_values - top).sum(axis)) + xp.squeeze(top, axis)


def normalise(log_weights: Array) -> Array:
    return namespace(log_weights).exp(log_weights - log_sum(log_weights))


def keep_weighty(points: Array, weights: Array) -> Array:
    """The points, with the heaviest in place of those of no weight, which may be out of range."""
    xp = namespace(points, weights)
    return xp.where((weights == 0)[:, None], xp.asarray(points)[xp.argmax(weights)][None], points)


def resample(weights: Array, count: int, offset: Array) -> Array:
    """`count` indices in proportion to the weights, by systematic resampling."""
    xp = namespace(weights, offset)
    chosen = xp.searchsorted(xp.cumsum(on_host(weights)), (xp.arange(count) + offset) / count)
    return xp.minimum(chosen, len(weights) - 1)
