"""Gaussian Markov chains under noisy observations, in time linear in their length.

A backward pass finds what the later observations say of each state, as weights and targets. Given
those the posterior is a Markov chain again, which a forward pass follows for moments or draws.
Weights are only ever added and divided, so no ratio of variances makes them cancel.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ...numerics.linalg.recurrence import State, recur
from ...numerics.special import LOG_2PI
from ...tracing.inputs import Array

# A first value of this variance is one of constant density, to rounding.
DIFFUSE = 1e60
_LOG_FLAT = np.log(DIFFUSE) + LOG_2PI


def _ratio(top: Array, bottom: Array, otherwise: float = 0.0) -> Array:
    """For a share of a weight, which may be no weight at all."""
    return jnp.where(bottom > 1e-100, top / jnp.where(bottom > 1e-100, bottom, 1.0), otherwise)


class Filtered(NamedTuple):
    """Observations y with weights w, as the backward pass leaves them."""

    messages: State  # what the observations from each point on say of its state
    log_det: Array  # of I + W Cov(θ)
    residuals: list[tuple[Array, Array]]  # weights and gaps, whose squares sum to yᵀ Cov(y)⁻¹ y

    def inner(self, other: Filtered) -> Array:
        pairs = zip(self.residuals, other.residuals, strict=True)
        return sum(jnp.sum(weight * a * b) for (weight, a), (_, b) in pairs)


class Level(NamedTuple):
    """θ[t] = a[t] θ[t-1] + N(0, q[t]), and θ[0] ~ N(0, first). `ahead` is a[t+1]."""

    a: Array
    ahead: Array
    q: Array
    first: Array

    def _variance(self, is_first: Array) -> Array:
        return jnp.where(is_first, self.first, self.q)

    def filter(self, w: Array, y: Array, is_flat: bool) -> Filtered:
        def weigh(state: State, inputs: Any, is_first: Array) -> State:
            chain, w, y = inputs
            total = w + chain.ahead**2 * state[0]
            return total, w * y + chain.ahead * state[1], 1 + chain._variance(is_first) * total

        d, later = recur(weigh, 2, (self, w, y), len(w), backward=True)
        total, pull, m = w + self.ahead**2 * d, w * y + self.ahead * later, _ratio(later, d)
        growth = 1 + self._variance(jnp.arange(len(w)) == 0) * total
        last = total[0] / growth[0], _ratio(pull[0], total[0])
        residuals = [(d * _ratio(w, total, 1.0), self.ahead * y - m), last]
        return Filtered((total, pull), jnp.log(growth).sum() - is_flat * _LOG_FLAT, residuals)

    def advance(self, state: State, messages: State, is_first: Array, noise: State) -> State:
        """The next state of the posterior chain, for some standard normal noise."""
        (total, pull), q = messages, self._variance(is_first)
        kept = 1 / (1 + q * total)
        return (kept * self.a * state[0] + kept * q * pull + _scaled(noise[0], kept * q),)

    def widen(self, state: State, messages: State, is_first: Array) -> State:
        """The next variance of the posterior chain."""
        kept = 1 / (1 + (q := self._variance(is_first)) * messages[0])
        return ((kept * self.a) ** 2 * state[0] + kept * q,)


class Trend(NamedTuple):
    """A level and its slope, over gaps of h ≥ 1 steps. Each step's change of slope has variance q.

    A gap adds (h - v) slopes to the level, then noise to the slope, then v slopes and noise to the
    level. For whole gaps that is exactly the sum of their steps.
    """

    h: Array
    q: Array

    def _gap(self, is_first: Array) -> State:
        """The variances for the level and the slope, v, and h - v."""
        h = self.h
        v = jnp.where(h > 0, (h + 1) / 2, 0.0)
        level = jnp.where(is_first, DIFFUSE, self.q * h * (h * h - 1) / 12)
        return level, jnp.where(is_first, DIFFUSE, self.q * h), jnp.where(is_first, 0.0, v), h - v

    def _weigh(self, state: State, w: Array, is_first: Array) -> State:
        """The entries of a 2 × 2 precision and its determinant, in which every step is linear."""
        (a, b, c, det), (level, slope, after, before) = state, self._gap(is_first)
        a, det = a + w, det + w * c
        c = c + level * det + after * (2 * b + after * a)
        b, divisor = b + after * a, 1 + level * a + slope * c
        a = a + slope * det
        return a, b + before * a, c + before * (2 * b + before * a), det, divisor

    @staticmethod
    def _observe(
        weights: State, targets: State, w: Array, y: Array
    ) -> tuple[State, tuple[Array, Array]]:
        """Rotate an observation into d₁ (level + u slope - m₁)² + d₂ (slope - m₂)²."""
        (a, b, det), (m1, m2) = weights, targets
        u, d2, kept = b * _ratio(1.0, a), det * _ratio(1.0, a), a * _ratio(1.0, a + w)
        total, gap = d2 + w * kept * u * u, u * m2 - (m1 - y)
        share = w * kept * _ratio(1.0, total)
        return (
            a + w,
            kept * u,
            m1 + w * _ratio(1.0, a + w) * (y - m1),
            total,
            m2 - share * u * gap,
        ), (share * d2, gap)

    def filter(self, w: Array, y: Array, is_flat: bool) -> Filtered:
        def aim(state: State, inputs: Any, is_first: Array) -> State:
            chain, weights, w, y = inputs
            (_, u, m1, d2, m2), (_, slope, after, _) = (
                self._observe(weights, state, w, y)[0],
                chain._gap(is_first),
            )
            return m1 - (u + after) * slope * d2 / (1 + slope * d2) * m2, m2, 1.0

        states = recur(lambda s, x, first: x[0]._weigh(s, x[1], first), 4, (self, w), len(w), True)
        weights = states[0], states[1], states[3]
        messages, residual = self._observe(
            weights, recur(aim, 2, (self, weights, w, y), len(w), True), w, y
        )
        growth = self._weigh(states, w, jnp.arange(len(w)) == 0)[-1]
        return Filtered(messages, jnp.log(growth).sum() - 2 * _LOG_FLAT, [residual])

    def advance(self, state: State, messages: State, is_first: Array, noise: State) -> State:
        (d1, u, m1, d2, m2), (q1, q2, after, before) = messages, self._gap(is_first)
        level, slope, kept, lever = (
            state[0] + before * state[1],
            state[1],
            1 / (1 + q1 * d1),
            u + after,
        )
        spread = q2 / (1 + q2 * (d2 + kept * d1 * lever**2))
        pull = d2 * (m2 - slope) + kept * d1 * lever * (m1 - level - lever * slope)
        slope = slope + spread * pull + _scaled(noise[1], spread)
        level = level + after * slope
        return level + q1 * kept * d1 * (m1 - level - u * slope) + _scaled(
            noise[0], q1 * kept
        ), slope

    def widen(self, state: State, messages: State, is_first: Array) -> State:
        (d1, u, _, d2, _), (q1, q2, after, before) = messages, self._gap(is_first)

        def mix(p: State, a: Array, b: Array) -> tuple[Array, Array]:
            """The variance of a × first + b × second, and its covariance with the second."""
            return a * a * p[0] + 2 * a * b * p[1] + b * b * p[2], a * p[1] + b * p[2]

        kept, lever, (level, both) = 1 / (1 + q1 * d1), u + after, mix(state, 1.0, before)
        rest = 1 / (1 + q2 * (d2 + kept * d1 * lever**2))
        slope, both = mix((state[2], both, level), rest, -q2 * rest * kept * d1 * lever)
        slope = slope + q2 * rest
        level, both = mix((level, both, slope), kept, kept * (after - q1 * d1 * u))
        return level + q1 * kept, both, slope


Chain = Level | Trend


def _scaled(noise: Array, variance: Array) -> Array:
    return 0.0 if noise is None else noise * jnp.sqrt(variance)


def follow(chain: Chain, messages: State, noise: Any = (None, None)) -> State:
    """The posterior means of the states, or with standard normal `noise` a joint draw."""

    def step(state: State, inputs: Any, is_first: Array) -> State:
        return *inputs[0].advance(state, inputs[1], is_first, inputs[2]), 1.0

    return recur(step, 1 + isinstance(chain, Trend), (chain, messages, noise), len(messages[0]))


def moments(chain: Chain, messages: State) -> tuple[State, State]:
    """The posterior means of the states, and the upper triangles of their covariances."""

    def step(state: State, inputs: Any, is_first: Array) -> State:
        own, messages = inputs
        if isinstance(own, Trend):
            return *own.widen(state, messages, is_first), 1.0
        mean = own.advance(state[:1], messages, is_first, (None,))
        return *mean, *own.widen(state[1:], messages, is_first), 1.0

    # XLA makes one kernel only of a small loop, so a trend's means have their own.
    found = recur(step, 2 + isinstance(chain, Trend), (chain, messages), len(messages[0]))
    return (follow(chain, messages), found) if isinstance(chain, Trend) else (found[:1], found[1:])
