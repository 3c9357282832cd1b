"""Building blocks of log densities that stay accurate for huge parameters and at legal edges.

The large terms of a count's log-probability cancel. Following C. Loader, "Fast and accurate
computation of binomial probabilities" (2000), they are cancelled on paper, which leaves
`stirling_error` and `deviance`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.scipy.special import digamma, gammaln

from ..tracing.inputs import Array

LOG_2 = math.log(2)
LOG_2PI = math.log(2 * math.pi)


def polynomial(coefficients: Sequence[Array], x: Array) -> Array:
    """c[0] + c[1] x + ..., unrolled so that it fuses with its neighbours."""
    if len(coefficients) > 6:  # two chains of operations, which a processor overlaps
        return polynomial(coefficients[::2], x * x) + x * polynomial(coefficients[1::2], x * x)
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def atanh_excess(s: Array, terms: int) -> Array:
    """atanh(s) / s - 1, with a relative error of about s ** (2 * terms)."""
    return s * s * polynomial([1 / (2 * k + 3) for k in range(terms)], s * s)


def safe_log(x: Array) -> Array:
    """log(x), with slope 0 at x = 0, so that an unused -inf puts no NaN into a gradient."""
    return jnp.where(x == 0, -jnp.inf, jnp.log(jnp.where(x == 0, 1.0, x)))


def safe_log1p(x: Array) -> Array:
    """log(1 + x), with slope 0 at x = -1."""
    return jnp.where(x == -1, -jnp.inf, jnp.log1p(jnp.where(x == -1, 0.0, x)))


def times_log(weight: Array, log_x: Array) -> Array:
    """weight * log_x, where 0 * log(0) is 0."""
    at_zero = log_x == -jnp.inf
    limit = jnp.where(weight == 0, 0.0, -jnp.sign(weight) * jnp.inf)
    return jnp.where(at_zero, jax.lax.stop_gradient(limit), weight * jnp.where(at_zero, 0.0, log_x))


def log1mexp(x: Array) -> Array:
    """log(1 - exp(x)) for x <= 0."""
    near = x > -LOG_2
    return jnp.where(near, safe_log(-jnp.expm1(x)), jnp.log1p(-jnp.exp(jnp.where(near, -1.0, x))))


def log_sum_exp(terms: Array) -> Array:
    """Over the last axis, with finite derivatives even where every term is -inf."""
    top = jax.lax.stop_gradient(jnp.max(terms, -1))
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    return top + safe_log(jnp.sum(jnp.exp(terms - top[..., None]), -1))


def log_weighted_sum(weights: Array, logs: Array) -> Array:
    """log Σ weights × exp(logs) over the last axis, with its slope in a weight of 0 too."""
    is_zero = weights == 0
    # The other weights go into the exponent, where the least of them cannot underflow.
    terms = jnp.log(jnp.where(is_zero, 1.0, weights)) + jnp.where(
        is_zero & ~(logs < jnp.inf), 0.0, logs
    )
    top = jax.lax.stop_gradient(jnp.max(jnp.where(is_zero, -jnp.inf, terms), -1))
    top = jnp.where(jnp.isfinite(top), top, 0.0)
    shifted = terms - top[..., None]
    sizes = jnp.exp(jnp.where(is_zero & (shifted > 700), 700.0, shifted))
    return top + safe_log(jnp.sum(jnp.where(is_zero, weights, 1.0) * sizes, -1))


@jax.custom_jvp
def _sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), from the same exponential as `softplus`."""
    small = jnp.exp(-jnp.abs(x))
    return jnp.where(x > 0, 1.0, small) / (1 + small)


@functools.cache
def _short_atanh() -> list[float]:
    """The series of `atanh_excess` for s up to ⅓, in 10 terms for 15, by Chebyshev's economy."""
    series: Any = np.polynomial.Polynomial([1 / (2 * k + 3) for k in range(18)])
    short = series.convert(domain=[0, 1 / 9], kind=np.polynomial.Chebyshev).truncate(10)
    return short.convert(kind=np.polynomial.Polynomial).coef.tolist()


@jax.custom_jvp
def _softplus(x: Array) -> Array:
    """log(1 + exp(x)), with every derivative right at 0.

    The logarithm is a series, log(1 + e) = 2 atanh(e / (2 + e)), since that vectorises on a CPU.
    """
    small = jnp.exp(-jnp.abs(x))
    s = small / (2 + small)
    return jnp.maximum(x, 0.0) + 2 * s * (1 + s * s * polynomial(_short_atanh(), s * s))


# Under `jit` a custom rule is traced once, and not at each use.
sigmoid, softplus = jax.jit(_sigmoid), jax.jit(_softplus)
_sigmoid.defjvps(lambda dx, value, x: value * sigmoid(-x) * dx)
_softplus.defjvps(lambda dx, _, x: sigmoid(x) * dx)


_STIRLING = [
    1 / 12,
    -1 / 360,
    1 / 1260,
    -1 / 1680,
    1 / 1188,
    -691 / 360360,
    1 / 156,
    -3617 / 122400,
]


@jax.custom_jvp
def _stirling_error(x: Array) -> Array:
    """log Γ(x + 1) - (x + ½) log x + x - ½ log 2π, for x > 0."""
    inverse, small = 1 / jnp.where(x > 10, x, 10.0), jnp.where(x > 10, 1.0, x)
    direct = gammaln(small + 1) - (small + 0.5) * jnp.log(small) + small - LOG_2PI / 2
    return jnp.where(x > 10, inverse * polynomial(_STIRLING, inverse * inverse), direct)


def _stirling_slope(x: Array) -> Array:
    inverse, small = 1 / jnp.where(x > 10, x, 10.0), jnp.where(x > 10, 1.0, x)
    series = polynomial([-(2 * k + 1) * c for k, c in enumerate(_STIRLING)], inverse * inverse)
    return jnp.where(
        x > 10, inverse * inverse * series, digamma(small) - jnp.log(small) + 0.5 / small
    )


stirling_error = jax.jit(_stirling_error)
_stirling_error.defjvps(lambda dx, _, x: _stirling_slope(x) * dx)


def log_factorial_remainder(x: Array) -> Array:
    """log Γ(x + 1) - x log x + x, which grows only as ½ log x and is 0 at 0."""
    safe = jnp.where(x == 0, 1.0, x)
    return jnp.where(x == 0, 0.0, stirling_error(safe) + (LOG_2PI + jnp.log(safe)) / 2)


def log_gamma(x: Array) -> Array:
    """log Γ(x) for x > 0, from parts that the functions here share and that vectorise."""
    return stirling_error(x) + (x - 0.5) * jnp.log(x) - x + LOG_2PI / 2


def _compare(count: Array, mean: Array, log_mean: Array, gap: Array) -> tuple[Array, ...]:
    near = jnp.abs(gap) < 0.1 * (count + mean)
    s = jnp.where(near, gap, 0.0) / jnp.where(near, count + mean, 1.0)
    return near, s, atanh_excess(s, 8), log_mean - jnp.log(jnp.where(count == 0, 1.0, count))


@jax.custom_jvp
def _deviance(count: Array, mean: Array, log_mean: Array, gap: Array) -> Array:
    near, s, excess, log_ratio = _compare(count, mean, log_mean, gap)
    return jnp.where(near, s * (gap + 2 * count * excess), -times_log(count, log_ratio) - gap)


@functools.partial(_deviance.defjvp, symbolic_zeros=True)
def _deviance_jvp(primals: tuple[Array, ...], tangents: tuple[Array, ...]) -> tuple[Array, Array]:
    """The derivative is far simpler than the function, and has no cancellation to avoid."""
    value, (_, _, log_mean, gap) = deviance(*primals), primals
    d_count, d_mean, d_log_mean, _ = (None if type(t) is SymbolicZero else t for t in tangents)
    at_zero, total = log_mean == -jnp.inf, jnp.zeros_like(value)
    if d_log_mean is not None:
        total -= gap * d_log_mean
    if d_mean is not None:
        total += jnp.where(at_zero, d_mean, 0.0)
    if d_count is not None:
        near, s, excess, log_ratio = _compare(*primals)
        total += jnp.where(near, 2 * s * (1 + excess), jnp.where(at_zero, 0, -log_ratio)) * d_count
    return value, total


@jax.jit
def deviance(count: Array, mean: Array, log_mean: Array, gap: Array = None) -> Array:
    """count log(count / mean) + mean - count, without cancellation where the two are close.

    `log_mean` serves where `mean` underflows. `gap` is count - mean, if it is known more exactly.
    """
    return _deviance(count, mean, log_mean, count - mean if gap is None else gap)


def log_poisson(count: Array, mean: Array, log_mean: Array) -> Array:
    """log(mean ** count exp(-mean) / Γ(count + 1)), for any real count >= 0."""
    return -log_factorial_remainder(count) - deviance(count, mean, log_mean)


def binomial_remainder(k: Array, m: Array) -> Array:
    """The part of `log_binomial` that does not depend on the probability."""
    return log_factorial_remainder(k + m) - log_factorial_remainder(k) - log_factorial_remainder(m)


def binomial_deviance(k: Array, m: Array) -> Callable[[Array, Array, Array, Array], Array]:
    """The rest of -`log_binomial`, as a function of p, q and their logarithms."""
    n = k + m
    log_n = jnp.log(jnp.where(n == 0, 1.0, n))

    def total(p: Array, q: Array, log_p: Array, log_q: Array) -> Array:
        gap = k * q - m * p
        return deviance(k, n * p, log_n + log_p, gap) + deviance(m, n * q, log_n + log_q, -gap)

    return total


def log_binomial(k: Array, m: Array, p: Array, q: Array, log_p: Array, log_q: Array) -> Array:
    """log(Γ(k + m + 1) / (Γ(k + 1) Γ(m + 1)) p ** k q ** m), for real k, m >= 0 and p + q = 1."""
    return binomial_remainder(k, m) - binomial_deviance(k, m)(p, q, log_p, log_q)


def with_logs(p: Array) -> tuple[Array, Array, Array, Array]:
    """p, 1 - p and their logarithms."""
    return p, 1 - p, safe_log(p), safe_log1p(-p)


def logistic_with_logs(u: Array) -> tuple[Array, Array, Array, Array]:
    """`with_logs` of sigmoid(u), each part to full relative precision."""
    return sigmoid(u), sigmoid(-u), -softplus(-u), -softplus(u)


def log_gamma_ratio(x: Array, shift: Array) -> Array:
    """log Γ(x + shift) - log Γ(x), accurate where x dwarfs the shift."""
    growth = (x - 0.5) * jnp.log1p(shift / x) + shift * (jnp.log(x + shift) - 1)
    return growth + stirling_error(x + shift) - stirling_error(x)


def log_beta(a: Array, b: Array) -> Array:
    """log B(a, b). JAX's `betaln` has only six digits at (0.5, 8)."""
    entropy = (a - 0.5) * jnp.log1p(b / a) + (b - 0.5) * jnp.log1p(a / b)
    errors = stirling_error(a) + stirling_error(b) - stirling_error(a + b)
    return (LOG_2PI - jnp.log(a + b)) / 2 - entropy + errors
