"""How far a normal approximation is from a posterior, by importance sampling at fixed points."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy import stats

from ..models.target import Target
from ..numerics.splitmix import fast_key
from ..numerics.weights import log_sum
from ..tracing.inputs import Array
from ..tracing.loops import batch_size, map_in_batches, on_cpu, select, vmap_in_batches

PROBES = 16
MIN_COVERAGE = 0.9
# If the first probes show a greater distance or error than these, more blocks measure the coverage.
_SUSPICIOUS_DISTANCE, _SUSPICIOUS_ERROR = 0.1, 0.06
_LEAST_BLOCKS, _BLOCKS = 16, 128
_WIDE_DF = 3


@functools.lru_cache(maxsize=32)
def _radii(size: int) -> tuple[np.ndarray, np.ndarray]:
    """For each block of opposite pairs: their distances from the mode, and minus the log density.

    The first block is from a widened normal. The others are half from the normal and half from a t.
    """
    pairs = PROBES // 2
    first = stats.chi.ppf((np.arange(pairs) + 0.5) / pairs, size)
    levels = (np.arange(count := _BLOCKS * pairs // 2) + 0.5) / count
    normal, wide = stats.chi2(size), stats.f(size, _WIDE_DF, scale=size)
    squares = np.concatenate([normal.ppf(levels), wide.ppf(levels)])
    log_density = np.logaddexp(normal.logpdf(squares), wide.logpdf(squares))
    log_density -= (size / 2 - 1) * np.log(squares)  # from a squared radius to a point
    # Each block spans all the levels, and so does any run of blocks, so that they can stop early.
    order = np.arange(2 * count).reshape(pairs, _BLOCKS).T[79 * np.arange(_BLOCKS) % _BLOCKS]
    radii = np.vstack([(1 + 1 / size) * first, np.sqrt(squares)[order]])
    return radii, np.vstack([first**2 / 2, -log_density[order]])


def _compare(target: Target, centre: Array, spread: Array, peak: Array) -> tuple[Array, ...]:
    (radii, log_weights), size = _radii(len(centre)), len(centre)
    log_density, evaluate = target.prepare(), target.program.prepare()
    first = np.random.default_rng(0).normal(size=(PROBES // 2, size))
    if target.jacobian:
        loc, sd = centre, jnp.linalg.norm(spread, axis=1)
    else:
        loc, linear = jax.linearize(lambda x: evaluate(x).values, centre)
        sd = jnp.linalg.norm(jax.vmap(linear, 1, 1)(spread), axis=1)

    def at(x: Array) -> tuple[Array, Array, Array]:
        """The log density, what it lacks of the Jacobian, and the point on the normal's scale."""
        if target.jacobian:
            return log_density(x), jnp.zeros(()), x
        return (
            log_density(x),
            evaluate(x).log_jacobian - evaluate(centre).log_jacobian,
            evaluate(x).values,
        )

    def block(state: tuple[Any, ...]) -> tuple[Any, ...]:
        count, (distance, error, is_suspicious), sums = state
        noise = jax.random.normal(fast_key(count[None]), first.shape)
        directions = jnp.where(count == 0, first, noise)
        z = directions * (jnp.asarray(radii)[count] / jnp.linalg.norm(directions, axis=1))[:, None]
        z, own = jnp.concatenate([z, -z]), jnp.tile(jnp.asarray(log_weights)[count], 2)
        heights, lacking, values = map_in_batches(
            at, centre[None] + z @ spread.T, batch_size(target.width)
        )
        exact = jnp.where(jnp.isnan(heights), -jnp.inf, heights - peak) + own
        normal = own - jnp.sum(z**2, 1) / 2
        gap = jnp.sum(jnp.abs(jax.nn.softmax(exact) - jax.nn.softmax(normal))) / 2
        gap = jnp.nan_to_num(gap, nan=1.0)
        slip = jnp.abs(log_sum(exact) - log_sum(normal)) + gap**2
        is_far = (gap > _SUSPICIOUS_DISTANCE) | (slip > _SUSPICIOUS_ERROR)
        is_far |= jnp.abs(lacking).max() > 0.5
        weights = jnp.nan_to_num(jnp.exp(exact + lacking - log_weights[1, 0])) * (count > 0)
        outside = jnp.abs(values - loc[None]) > 1.959964 * sd[None]
        outside = jnp.concatenate([jnp.ones((PROBES, 1)), outside], 1)
        sums = sums + jnp.stack([weights, weights**2]) @ outside
        verdict = select(count == 0, (gap, slip, is_far), (distance, error, is_suspicious))
        return count + 1, verdict, sums

    def least_coverage(sums: Array, errors: float) -> Array:
        """With so many standard errors added to that of each parameter."""
        mass, squares = sums
        return 1 - ((mass[1:] - errors * jnp.sqrt(squares[1:])) / mass[0]).max()

    def keep_going(state: tuple[Any, ...]) -> Array:
        count, (_, _, is_suspicious), sums = state
        is_safe = (count > _LEAST_BLOCKS) & (least_coverage(sums, -2) > MIN_COVERAGE)
        return (count == 0) | (is_suspicious & ~is_safe & (count <= _BLOCKS))

    start = jnp.int64(0), (0.0, 0.0, False), jnp.zeros((2, len(loc) + 1))
    _, (distance, error, is_suspicious), sums = jax.lax.while_loop(keep_going, block, start)
    # The least of many noisy estimates is too low, so each is raised by its standard error.
    coverage = jnp.minimum(least_coverage(sums, 1), 0.95)
    return distance, error, jnp.where(is_suspicious, coverage, 0.95)


def compare(target: Target, centre: Array, spread: Array, peak: Array) -> tuple[Array, ...]:
    """The total-variation distance, the error in log evidence, and the least 95% coverage.

    The normal has its mode at `centre`, where the log density is `peak`, and the covariance
    `spread @ spread.T`.
    """
    # In a batch, every fit would wait for the one that needs the closer look.
    size = 1 if on_cpu() else batch_size(target.width * PROBES)
    return vmap_in_batches(_compare, size)(target, centre, spread, peak)
