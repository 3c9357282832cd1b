"""Adaptive quadrature of positive functions over the real line, in logarithms."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ..tracing.inputs import Array
from ..tracing.loops import map_in_batches
from .special import log_sum_exp

# (arguments, points) -> logarithms of the integrands, with shape (outputs, points)
type Integrand = Callable[[Any, Array], Array]

_SPLITS = 90
# These bound the gap between two rules. For a smooth integrand the finer one is far better.
_TOLERANCE, _FAILURE = 1e-9, 1e-5
_FAR = np.array([-230.0, -60, -16, -5, 5, 16, 60, 230])


def _clenshaw_curtis(order: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes and weights on [0, 1]. The ends are nodes, so no peak can hide at a panel's edge."""
    nodes = -np.cos(np.pi * np.arange(order + 1) / order)
    moments = [0 if k % 2 else 1 / (1 - k * k) for k in range(order + 1)]
    return (nodes + 1) / 2, np.linalg.solve(
        np.polynomial.chebyshev.chebvander(nodes, order).T, moments
    )


_NODES, _WEIGHTS = _clenshaw_curtis(16)
_EXCESS = _WEIGHTS - np.insert(_clenshaw_curtis(8)[1], np.arange(1, 9), 0)


def _panels(integrand: Integrand, args: Any, frame: Array, ends: Array) -> tuple[Array, Array]:
    """Log integrals and log errors over panels of t, where x = centre + scale sinh(t)."""
    (centre, scale), width = frame, ends[1] - ends[0]
    t = ends[0][:, None] + width[:, None] * _NODES
    logs = integrand(args, (centre + scale * jnp.sinh(t)).reshape(-1)).reshape(-1, *t.shape)
    logs += jnp.log(scale * jnp.cosh(t) * jnp.where(width > 0, width, 1.0)[:, None])
    # A node may fall exactly on an integrable pole.
    logs = jnp.where((width[:, None] > 0) & (logs != jnp.inf), logs, -jnp.inf)
    top = lax.stop_gradient(jnp.maximum(jnp.max(logs, -1), -1e300))
    values = jnp.exp(logs - top[..., None])
    total = log_sum_exp(logs + np.log(_WEIGHTS))
    return total, lax.stop_gradient(top + jnp.log(jnp.abs(jnp.sum(values * _EXCESS, -1))))


def _adapt(integrand: Integrand, args: Any, breaks: Array) -> tuple[Array, Array, Array]:
    """Halve the worst panel until all are good. Return the log integrals, frame and panels."""
    breaks = jnp.sort(jnp.where(jnp.isfinite(breaks), breaks, jnp.nan))
    low, centre, high = jnp.nanquantile(breaks, jnp.array([0.3, 0.5, 0.7]))
    frame = jnp.stack([centre, jnp.where(high > low, (high - low) / 2, 1.0)])
    inner = jnp.clip(jnp.nan_to_num(jnp.arcsinh((breaks - centre) / frame[1])), _FAR[0], _FAR[-1])
    edges = jnp.sort(jnp.concatenate([inner, _FAR]))
    ends = jnp.stack([edges[:-1], edges[1:]])
    totals, errors = _panels(integrand, args, frame, ends)
    pad = functools.partial(jnp.pad, pad_width=((0, 0), (0, _SPLITS)))

    def relative(state: tuple[Array, ...]) -> Array:
        whole = jnp.maximum(log_sum_exp(state[2]), -1e300)[:, None]
        # A logarithm in the thousands has lost that many roundings already.
        return jnp.max(jnp.exp(state[3] - whole) / (1 + 1e-5 * jnp.abs(whole)), 0)

    def split(state: tuple[Array, ...]) -> tuple[Array, ...]:
        free, *tables = state
        worst = jnp.argmax(relative(state))
        lower, upper = tables[0][:, worst]
        halves = jnp.array([[lower, (lower + upper) / 2], [(lower + upper) / 2, upper]])
        slots, new = (
            jnp.arange(tables[0].shape[1]),
            (halves, *_panels(integrand, args, frame, halves)),
        )
        return free + 1, *(
            jnp.where(slots == worst, pair[:, :1], jnp.where(slots == free, pair[:, 1:], table))
            for table, pair in zip(tables, new, strict=True)
        )

    count = ends.shape[1]
    state = count, pad(ends), *(pad(x, constant_values=-jnp.inf) for x in (totals, errors))
    state = lax.while_loop(
        lambda s: (jnp.sum(relative(s)) > _TOLERANCE) & (s[0] < count + _SPLITS), split, state
    )
    failed = jnp.sum(relative(state)) > _FAILURE
    return jnp.where(failed, jnp.nan, log_sum_exp(state[2])), frame, state[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _integrate(integrand: Integrand, args: Any, breaks: Array) -> Array:
    return _adapt(integrand, args, breaks)[0]


@_integrate.defjvp
def _integrate_jvp(integrand: Integrand, primals: Any, tangents: Any) -> tuple[Array, Array]:
    value, frame, ends = _adapt(integrand, *lax.stop_gradient(primals))
    valid = jnp.where(jnp.isnan(value), jnp.nan, 1.0)

    def on_final_panels(args: Any) -> Array:
        return valid * log_sum_exp(_panels(integrand, args, frame, ends)[0])

    return jax.jvp(on_final_panels, primals[:1], tangents[:1])


def log_integral(integrand: Integrand, args: Any, breaks: Array) -> Array:
    """The logarithms of some integrals over the real line, differentiable in `args`.

    `breaks` are points that outline where the integrands change. The relative error is about 1e-12
    for smooth integrands and 1e-9 with kinks; the result is NaN if it cannot be brought under 1e-5.
    """
    return _integrate(integrand, args, lax.stop_gradient(breaks))


def over_batch(function: Callable[..., Any], shape: tuple[int, ...], *args: Any) -> Any:
    """Apply a function to each element of pytrees whose leaves begin with `shape`.

    Quadrature needs thousands of numbers for each element, so a few are taken at a time.
    """
    if not shape:
        return function(*args)
    flat = jax.tree.map(lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), args)
    # A gradient would otherwise keep the nodes of every element at once.
    keep = jax.checkpoint if math.prod(shape) > 128 else lambda f: f
    result = map_in_batches(keep(lambda each: function(*each)), flat, 128)
    return jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), result)
