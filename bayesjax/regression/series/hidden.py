"""A hidden series at given scales: its marginal likelihood and its posterior."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp

from ...numerics.linalg.recurrence import State
from ...numerics.special import LOG_2PI
from ...tracing.inputs import Array
from ..field import Field, Observed, find_mode
from .chains import DIFFUSE, Chain, Filtered, Level, Trend, follow, moments


class Scales(NamedTuple):
    """The AR coefficient and the innovation's sd over one `Clock.unit`, and the noise's sd."""

    rho: Array
    step: Array
    noise: Array


class Clock(eqx.Module):
    """The prior's kind, and the gaps between the times in a `unit` of the user's time."""

    gaps: Array  # one number if they are even
    unit: Array
    order: int = eqx.field(static=True)  # 0 for an autoregression
    signed: bool = eqx.field(static=True)  # whether the gaps are whole, so that a may be negative

    def carry(self, rho: Array, gaps: Array) -> tuple[Array, Array]:
        """The coefficient over some gaps, and their variance relative to a unit's."""
        if self.order:
            return jnp.ones(()), gaps
        return rho**gaps, (1 - rho ** (2 * gaps)) / ((1 - rho) * (1 + rho))

    def chain(self, scales: Scales) -> Chain:
        q, rho = scales.step**2, scales.rho
        if self.order == 2:
            return Trend(self.gaps, q)
        a, growth = (
            self.carry(rho, self.gaps) if self.gaps.ndim else (1.0 if self.order else rho, 1.0)
        )
        first = DIFFUSE if self.order else q / ((1 - rho) * (1 + rho))
        return Level(a, jnp.roll(a, -1) if jnp.ndim(a) else a, q * growth, first)

    def stretch(self, rho: Array) -> Array:
        """`Scales.step` over the user's sd, which is per unit of their own time."""
        if self.order:
            return self.unit ** (self.order - 0.5)
        fade = jnp.log(jnp.maximum(rho**2, 1e-300))
        return jnp.sqrt(jnp.expm1(fade) / jnp.expm1(fade / self.unit))


class Conditioned(NamedTuple):
    """A series given Gaussian observations: a chain, plus a level that has a flat prior."""

    chain: Chain
    data: Filtered
    ones: Filtered | None  # the same for observations that are all 1, if there is such a level

    def level(self) -> tuple[Array, Array]:
        """Its estimate and its precision."""
        ones: Any = self.ones
        return ones.inner(self.data) / ones.inner(ones), ones.inner(ones)

    def log_det(self) -> Array:
        return self.data.log_det + (
            0.0 if self.ones is None else jnp.log(self.level()[1]) - LOG_2PI
        )

    def squares(self) -> Array:
        total = self.data.inner(self.data)
        return total if self.ones is None else total - self.level()[0] ** 2 * self.level()[1]

    def means(self) -> Array:
        found = follow(self.chain, self.data.messages)[0]
        return found if self.ones is None else found + self.level()[0] * self.loading()

    def loading(self) -> Array:
        """How the series' mean moves with the level."""
        ones: Any = self.ones
        return 1 - follow(self.chain, ones.messages)[0]


class Path(eqx.Module):
    """The posterior of the series, with what joint draws and forecasts need.

    `last` and `last_cov` are of the final value, and beside it the slope or the level.
    """

    mean: Array
    var: Array
    last: Array
    last_cov: Array
    chain: Chain
    weights: State
    loading: Array

    @classmethod
    def of(cls, found: Conditioned, centre: Array) -> Path:
        means, (var, *rest) = moments(found.chain, found.data.messages)
        mean, loading, other = means[0] + centre, None, means[1][-1] if rest else centre
        both, second = (x[-1] for x in rest) if rest else (0.0, 0.0)
        if found.ones is not None:
            (level, precision), loading = found.level(), found.loading()
            mean, var, other = mean + level * loading, var + loading**2 / precision, centre + level
            both, second, loading = (
                loading[-1] / precision,
                1 / precision,
                loading / jnp.sqrt(precision),
            )
        messages, var = found.data.messages, jnp.maximum(var, 0.0)
        weights = (messages[0], messages[1], messages[3]) if rest else messages[:1]
        last_cov = jnp.array([[var[-1], both], [both, second]])
        return cls(mean, var, jnp.array([mean[-1], other]), last_cov, found.chain, weights, loading)

    def draw(self, key: Array) -> Array:
        """Noise through the posterior chain with its targets at zero, about the mean."""
        w, zero = self.weights, jnp.zeros(())
        messages = (w[0], zero) if len(w) == 1 else (w[0], w[1], zero, w[2], zero)
        noise = jax.random.normal(key, (1 + (len(w) > 1), len(self.mean) + 1))
        found = self.mean + follow(self.chain, messages, tuple(noise[:, 1:]))[0]
        return found if self.loading is None else found + noise[0, 0] * self.loading


class Hidden(eqx.Module):
    """Observations of a series. Gaussian ones are `y`, less a `centre`, with relative `weights`."""

    clock: Clock
    centre: Array
    y: Array  # NaN where missing
    weights: Array
    counts: Observed | None
    offset: Array
    has_level: bool = eqx.field(static=True)

    @property
    def flat(self) -> int:
        """How many directions have a flat prior."""
        return self.clock.order + self.has_level

    def condition(self, scales: Scales, w: Array, y: Array) -> Conditioned:
        chain, is_flat = self.clock.chain(scales), self.clock.order > 0
        return Conditioned(
            chain,
            chain.filter(w, y, is_flat),
            chain.filter(w, jnp.ones(()), is_flat) if self.has_level else None,
        )

    def _gaussian(self, scales: Scales) -> tuple[Conditioned, Array, Array]:
        """Also the log determinant of Cov(y) with its 2π, and the number of observations."""
        # No noise is the limit of very little, which the passes reach without loss.
        seen, variance = (
            ~jnp.isnan(self.y),
            scales.noise**2 + 1e-30 * scales.step**2 * jnp.min(self.weights),
        )
        w = jnp.where(seen, self.weights / variance, 0.0)
        found, count = (
            self.condition(scales, w, jnp.where(seen, self.y - self.centre, 0.0)),
            seen.sum(dtype=jnp.int32).astype(float),
        )
        logs = (
            jnp.sum(seen * jnp.log(self.weights))
            if self.weights.ndim
            else count * jnp.log(self.weights)
        )
        return found, found.log_det() + count * (jnp.log(variance) + LOG_2PI) - logs, count

    def field(self, scales: Scales) -> HiddenField:
        counts: Any = self.counts
        return HiddenField(
            counts, jnp.broadcast_to(self.offset + self.centre, self.y.shape), self, scales
        )

    @jax.jit
    def log_likelihood(self, scales: Scales) -> Array:
        if self.counts is None:
            found, log_det, _ = self._gaussian(scales)
            return -(log_det + found.squares()) / 2
        field = self.field(scales)
        return field.laplace(find_mode(field)) + self.counts.constant()

    @jax.jit
    def profile(self, scales: Scales) -> tuple[Array, Array]:
        """The log likelihood at the best multiple of both sds, and that multiple."""
        found, log_det, count = self._gaussian(scales)
        variance = found.squares() / (count - self.flat)
        return -(log_det + (count - self.flat) * (1 + jnp.log(variance))) / 2, jnp.sqrt(variance)

    def solve(self, scales: Scales) -> tuple[Path, Array, Array]:
        """The posterior, the log likelihood, and the greatest skew in sds of the approximation."""
        if self.counts is None:
            found, log_det, _ = self._gaussian(scales)
            return Path.of(found, self.centre), -(log_det + found.squares()) / 2, jnp.zeros(())
        mode = find_mode(field := self.field(scales))
        weights, right = field.working(mode.f)
        variances = Path.of(field.condition(weights, right), self.centre).var
        skew = (
            variances
            * jax.jvp(lambda f: field.working(f)[0], (mode.f,), (jnp.ones_like(right),))[1]
        )
        path = Path.of(field.condition(weights, right - skew / 2), self.centre)
        shifts = abs(path.mean - self.centre - mode.f) / jnp.sqrt(path.var + 1e-300)
        return (
            path,
            field.laplace(mode) + self.counts.constant(),
            jax.lax.stop_gradient(shifts.max()),
        )


class HiddenField(Field):
    hidden: Hidden
    scales: Scales

    def condition(self, weights: Array, right: Array) -> Conditioned:
        return self.hidden.condition(
            self.scales, weights, right / jnp.where(weights > 0, weights, 1.0)
        )

    def solve(self, weights: Array, right: Array) -> Array:
        return self.condition(weights, right).means()

    def log_det(self, weights: Array) -> Array:
        return self.condition(weights, jnp.zeros_like(weights)).log_det()
