"""Laplace's approximation of a Gaussian field under binomial or Poisson observations.

Each Newton step is the Gaussian posterior under working weights, so a field only has to supply
that: `solve(w, h)` is (Q + W)⁻¹h at the rows, and `log_det(w)` is log det(Q + W) - log det Q.
"""

import abc
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax

from ..numerics.special import softplus
from ..tracing.inputs import Array
from ..tracing.loops import select
from .glm import LINKS, Family

_MAX_STEPS = 200


class Observed(eqx.Module):
    """Counts, of which NaN ones are missing."""

    y: Array
    trials: Array
    family: Family = eqx.field(static=True)

    def _counts(self) -> tuple[Array, Array]:
        """The counts and their trials or exposure, with 0 for both where they are missing."""
        seen = ~jnp.isnan(self.y)
        return jnp.where(seen, self.y, 0.0), seen * (1.0 if self.trials is None else self.trials)

    def guess(self) -> Array:
        """A linear predictor near the data."""
        y, trials = lax.stop_gradient(self._counts())
        return jnp.log((y + 0.5) / (1.0 if self.family.name == "poisson" else trials - y + 0.5))

    def kernel(self, eta: Array) -> Array:
        """The log likelihood of each row on the last axis, less a constant that keeps it small."""
        y, trials, centre = (
            jnp.broadcast_to(x, eta.shape) for x in (*self._counts(), self.guess())
        )
        if self.family.name == "poisson":
            return y * (eta - centre) - trials * (jnp.exp(trials * eta) - y)
        logit = LINKS["binomial"][self.family.link](eta)
        return y * logit - trials * softplus(logit)

    def constant(self) -> Array:
        y, trials = self._counts()
        at = self.guess() * (self.family.link in ("log", "logit"))
        each = self.family.law(at, trials).log_prob(y) - self.kernel(at)
        return jnp.sum(jnp.where(trials > 0, each, 0.0))

    def slopes(self, eta: Array) -> tuple[Array, Array]:
        """The first derivative of each row's log likelihood, and minus the second."""
        slope, change = jax.jvp(
            jax.grad(lambda x: self.kernel(x).sum()), (eta,), (jnp.ones_like(eta),)
        )
        return slope, -change


class Field(eqx.Module):
    """A Gaussian f, with the observations' linear predictor `base + f`."""

    observed: Observed
    base: Array

    @abc.abstractmethod
    def solve(self, weights: Array, right: Array) -> Array: ...

    @abc.abstractmethod
    def log_det(self, weights: Array) -> Array: ...

    def working(self, f: Array) -> tuple[Array, Array]:
        """The weights w and the right-hand side h of the Gaussian that touches the data at f."""
        slope, weights = self.observed.slopes(self.base + f)
        return weights, weights * f + slope

    def step(self, f: Array) -> Point:
        weights, right = self.working(f)
        return Point(moved := self.solve(weights, right), right - weights * moved)

    def height(self, point: Point) -> Array:
        return jnp.sum(self.observed.kernel(self.base + point.f) - point.pull * point.f / 2)

    def laplace(self, mode: Point) -> Array:
        """The log marginal likelihood, less the observations' `constant`."""
        return self.height(mode) - self.log_det(self.working(mode.f)[0]) / 2

    def skew(self, f: Array) -> Array:
        """What to add to h for the Gaussian's mean to be the posterior's, to second order."""
        return -jax.grad(lambda x: self.log_det(self.working(x)[0]))(f) / 2


class Point(NamedTuple):
    f: Array
    pull: Array  # Q f, which needs no Q and exists where the prior has a variance of zero


@jax.custom_jvp
def find_mode(field: Field) -> Point:
    """The mode, which is unique since the posterior is log-concave; NaN if it is not reached."""

    def iterate(state: tuple) -> tuple:
        count, point, height, target, fraction, _ = state
        trial = jax.tree.map(lambda a, b: a + fraction * (b - a), point, target)
        reached = field.height(trial)
        rises = reached >= height - 1e-9 * (1 + abs(height))
        # The first step is taken from near the data, so that huge counts do not overshoot.
        following = field.step(jnp.where(count == 0, field.observed.guess() - field.base, trial.f))
        done = rises & (count > 0) & (jnp.max(abs(following.f - trial.f)) < 1e-7)
        moved = select(
            rises, (trial, reached, following, 1.0), (point, height, target, fraction / 4)
        )
        return count + 1, *moved, done

    zero = Point(jnp.zeros_like(field.base), jnp.zeros_like(field.base))
    state = lax.while_loop(
        lambda state: ~state[5] & (state[0] < _MAX_STEPS) & (state[4] > 1e-12),
        iterate,
        (0, zero, -jnp.inf, zero, 1.0, False),
    )
    return jax.tree.map(lambda x: jnp.where(state[5], x, jnp.nan), state[3])


@find_mode.defjvp
def _find_mode_jvp(primals: tuple[Field], tangents: tuple[Field]) -> tuple[Point, Point]:
    # At the mode a Newton step has no slope in where it starts, so its slope is the mode's.
    mode = find_mode(*primals)
    return mode, jax.jvp(lambda field: field.step(mode.f), primals, tangents)[1]
