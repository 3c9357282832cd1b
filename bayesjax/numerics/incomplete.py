"""Both tails of the incomplete beta and gamma functions, in logarithms, with no open-ended loop.

The tail away from the mean is a continued fraction of fixed depth (DiDonato and Morris, ACM TOMS
18, 1992), and the other its complement. For large shapes the fraction is slow within a few standard
deviations of the mean, so that stretch is covered by Gauss-Legendre quadrature. The gamma function
is the beta function with one infinite shape, and shares the code. All of it is plain arithmetic,
so autodiff supplies derivatives of any order in every argument.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from ..tracing.inputs import Array
from ..tracing.loops import select, with_forward_slopes
from .special import (
    atanh_excess,
    binomial_deviance,
    binomial_remainder,
    deviance,
    log1mexp,
    log_factorial_remainder,
    polynomial,
)

_DEPTH = 40
_LARGE = 40.0
_REACH = 2.6  # standard deviations
# The tails swap at x = (a + c) / (a + b + 2c). A larger c speeds up the fraction for tiny shapes,
# but takes more digits from the complement.
_SWAP = 1.5
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(10)


class Tails(NamedTuple):
    log_kernel: Array  # the density of logit x (beta) or log z (gamma)
    log_lower: Array
    log_upper: Array


class _LowerTail(NamedTuple):
    """I_x(a, b) in quantities that stay finite when a or b is infinite."""

    inverse_a: Array
    x: Array
    y: Array  # 1 - x
    bx: Array
    gap: Array  # a - (a + b) x
    x_rate: Array  # 1 / ((a + b) x): how fast log x falls as the gap grows
    y_rate: Array  # 1 / ((a + b) y)


@with_forward_slopes
def _fraction(r: Array, x: Array, y: Array, bx: Array, gap: Array) -> Array:
    """Kernel / tail, evaluated from the last term back to the first."""

    def term(rest: Array, n: Array) -> tuple[Array, None]:
        # `rest` holds the numerator of term n + 1 over everything that follows it.
        before, shrink = 1 + (n - 1) * r, 1 / (1 + (2 * n - 1) * r)
        growth, after = n * (bx - n * x) * shrink, 1 + (2 * n + 1) * r
        denominator = (n + growth * r + rest) * after + (1 + n * r) * (gap + 1 + n * (1 + y))
        return before * shrink * (x * before + bx * r) * growth * after / denominator, None

    rest, _ = lax.scan(term, jnp.zeros_like(gap), np.arange(_DEPTH, 0.0, -1), unroll=8)
    return (gap + 1) / (1 + r) + rest


def _log1p_excess(t: Array) -> Array:
    """log(1 + t) / t - 1, for |t| < 0.42."""
    s = t / (2 + t)
    return (1 - s) * atanh_excess(s, 12) - s


def _tails(log_kernel: Array, is_lower: Array, tail: _LowerTail, large_sd: Array) -> Tails:
    # The identity below holds for any length of the stretch, which therefore has no derivative.
    length = lax.stop_gradient(
        jnp.where(large_sd > 0, jnp.maximum(_REACH * large_sd - tail.gap, 0), 0)
    )
    x_rate, y_rate, gap = select(length > 0, (tail.x_rate, tail.y_rate, tail.gap), (0.0, 0.0, 0.0))

    def kernel_ratio(s: Array) -> Array:
        x_part = (1 + gap * x_rate) * _log1p_excess(-s * x_rate)
        y_part = (1 - gap * y_rate) * _log1p_excess(s * y_rate)
        return jnp.exp(s * (y_part - x_part - gap * (x_rate + y_rate)))

    def add_node(total: Array, rule: tuple[Array, Array]) -> tuple[Array, None]:
        s = length * rule[0]
        return total + rule[1] * kernel_ratio(s) / ((1 - s * x_rate) * (1 + s * y_rate)), None

    mean, _ = lax.scan(add_node, jnp.zeros_like(length), ((1 + _NODES) / 2, _WEIGHTS / 2))
    x_factor, y_factor = 1 - length * x_rate, 1 + length * y_rate
    fraction = _fraction(
        tail.inverse_a, tail.x * x_factor, tail.y * y_factor, tail.bx * x_factor, tail.gap + length
    )
    ratio = kernel_ratio(length) / fraction + mean * length * (x_rate + y_rate)
    direct = log_kernel + jnp.log(ratio)
    other = log1mexp(direct)
    return Tails(log_kernel, *select(is_lower, (direct, other), (other, direct)))


def _rate(mean: Array) -> Array:
    return 1 / jnp.maximum(mean, 1.0)  # used only for large shapes, where the mean is above 1


def incomplete_beta(a: Array, b: Array) -> Callable[[Array, Array, Array, Array], Tails]:
    """I_x(a, b) and its complement, as a function of x, y = 1 - x and their logarithms.

    The caller supplies all four, because each can be exact where another has no digits left.
    """
    variance = 1 / (1 / a + 1 / b)
    constant = binomial_remainder(a, b) + jnp.log(variance)
    large_sd = jnp.where(jnp.minimum(a, b) > _LARGE, jnp.sqrt(variance), 0.0)
    deviances = binomial_deviance(a, b)

    def tails(x: Array, y: Array, log_x: Array, log_y: Array) -> Tails:
        gap, x_rate, y_rate = a * y - b * x, _rate((a + b) * x), _rate((a + b) * y)
        is_lower = gap + _SWAP * (y - x) > 0
        lower = _LowerTail(1 / a, x, y, b * x, gap, x_rate, y_rate)
        upper = _LowerTail(1 / b, y, x, a * y, -gap, y_rate, x_rate)
        log_kernel = constant - deviances(x, y, log_x, log_y)
        return _tails(log_kernel, is_lower, select(is_lower, lower, upper), large_sd)

    return tails


def incomplete_gamma(a: Array) -> Callable[[Array, Array], Tails]:
    """P(a, z) and Q(a, z), as a function of z and its logarithm."""
    constant = jnp.log(a) - log_factorial_remainder(a)
    large_sd = jnp.where(a > _LARGE, jnp.sqrt(a), 0.0)

    def tails(z: Array, log_z: Array) -> Tails:
        is_lower = z < a + _SWAP
        lower = _LowerTail(1 / a, 0.0, 1.0, z, a - z, _rate(z), 0.0)
        upper = _LowerTail(0.0, 1.0, 0.0, a, z - a, 0.0, _rate(z))
        log_kernel = constant - deviance(a, z, log_z)
        return _tails(log_kernel, is_lower, select(is_lower, lower, upper), large_sd)

    return tails


class Pearson(NamedTuple):
    """A beta density near x, as g(t) = (1 + y t)^(a - 1) (1 - x t)^(b - 1). Gamma has x = 0."""

    x: Array
    y: Array
    slope: Array  # (a - 1) y - (b - 1) x
    bend: Array  # (a + b - 2) x y


def series_step(near: Pearson, area: Array, guess: Array) -> tuple[Array, Array]:
    """The change in logit x (or log z) that adds `area` under g, and whether that is exact.

    The power series of g follows from its differential equation. Within about a fifth of a standard
    deviation it reaches a quantile at once, for far less than a second continued fraction.
    """
    x, y, slope, bend = near
    # In units of the guess, so that the coefficients show the size of their terms.
    terms = [jnp.ones_like(guess), slope * guess]
    for k in range(1, 17):
        recent = (slope - k * (y - x)) * terms[k] + ((k - 1) * x * y - bend) * guess * terms[k - 1]
        terms.append(recent * guess * (1 / (k + 1)))
    integral = [term * (1 / (k + 1)) for k, term in enumerate(terms)]
    wanted = jnp.where(guess == 0, 1.0, area / guess)
    t = 1 + (wanted - polynomial(integral, 1.0)) / polynomial(terms, 1.0)
    for _ in range(2):
        correction = (wanted - t * polynomial(integral, t)) / polynomial(terms, t)
        t += correction
    remainder = jnp.abs(terms[-1]) + jnp.abs(terms[-2]) + correction**2
    is_exact = (remainder < 1e-13) & (jnp.abs(t - 1) < 0.2)
    return jnp.log1p(t * guess / (1 - x * t * guess)), is_exact
