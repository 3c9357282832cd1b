"""Families that arise as the predictive distributions of conjugate updates."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ...numerics.special import log1mexp, log_binomial, log_poisson, safe_log
from ...tracing.inputs import COUNT, POSITIVE, Array, ArrayLike, broadcast, checked, on_host
from ..host import Counts
from ..pairs import log_order
from ..supports import Interval
from .counts import Binomial, Count
from .gamma import InverseGamma
from .multivariate import Dirichlet, Multivariate
from .positive import Decreasing, Exponential
from .unit import Beta


class BetaBinomial(Count):
    """The successes in `trials` trials whose common chance is drawn from Beta(a, b)."""

    trials: Array
    a: Array
    b: Array
    _pieces: ClassVar[int] = 2

    def __init__(self, trials: ArrayLike, a: ArrayLike, b: ArrayLike) -> None:
        self._set(trials=(trials, COUNT), a=(a, POSITIVE), b=(b, POSITIVE))

    @property
    def support(self) -> Interval:
        return Interval(0.0, self.trials, shape=self.batch_shape)

    def _standard(self) -> Counts | None:
        def ratio(k: Array, n: Array, a: Array, b: Array) -> Array:
            return (n - k) * (a + k) / (k + 1) / abs(b + (n - k - 1))

        # With tiny shapes, a deep valley would pass for the end of the table.
        return (
            Counts(ratio, self.trials, self.a, self.b) if np.min(on_host(self.a)) > 1e-6 else None
        )

    def _is_at_limit(self) -> Array:
        return jnp.all(jnp.minimum(self.a, self.b) > 1e7)  # a binomial

    def _log_density(self, x: Array) -> Array:
        # Likelihood × prior / posterior at any one chance. Near the posterior mean, each of the
        # three is a binomial probability in which the large terms cancel on paper.
        a, b = self.a + x, self.b + (self.trials - x)
        p, q = jax.lax.stop_gradient((a / (a + b), b / (a + b)))
        chance = p, q, jnp.log(p), jnp.log(q)

        def kernel(a: Array, b: Array) -> Array:
            return log_binomial(a, b, *chance) - jnp.log(1 / a + 1 / b)

        return log_binomial(x, self.trials - x, *chance) + (kernel(self.a, self.b) - kernel(a, b))

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        # At most x successes: the (x + 1)-th smallest of the uniforms lies above the chance.
        above, below = log_order(Beta(x + 1, jnp.maximum(self.trials - x, 1)), Beta(self.a, self.b))
        return below, above

    def _turns(self) -> Array:
        n, a, b = self.trials, self.a, self.b
        turn = (n * (a - 1) - (b - 1)) / jnp.where(a + b == 2, 1.0, a + b - 2)
        return jnp.clip(jnp.ceil(turn), 0, n)[None]

    def _mode(self) -> Array:
        is_flat = (self.a == 1) & (self.b == 1)
        return jnp.where(is_flat, jnp.floor(self.trials / 2), self._find_mode())

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        chance_key, key = jax.random.split(key)
        return Binomial(self.trials, Beta(self.a, self.b)._sample(chance_key, shape))._sample(
            key, shape
        )

    def _mean(self) -> Array:
        return self.trials * self.a / (self.a + self.b)

    def _var(self) -> Array:
        return self.trials * (self.a + self.b + self.trials) * Beta(self.a, self.b)._var()


class Lomax(Decreasing):
    """A waiting time whose rate is drawn from Gamma(shape, scale): sf = (1 + x / scale)^-shape."""

    shape: Array
    scale: Array

    def __init__(self, shape: ArrayLike, scale: ArrayLike = 1.0) -> None:
        self._set(shape=(shape, POSITIVE), scale=(scale, POSITIVE))

    def _log_density(self, x: Array) -> Array:
        return jnp.log(self.shape / self.scale) - (self.shape + 1) * jnp.log1p(x / self.scale)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        log_sf = -self.shape * jnp.log1p(x / self.scale)
        return log1mexp(log_sf), log_sf

    def _inner_quantile(self, p: Array, q: Array) -> Array:
        return self.scale * jnp.expm1(Exponential(self.shape)._inner_quantile(p, q))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.scale * jnp.expm1(jax.random.exponential(key, shape) / self.shape)

    def _mean(self) -> Array:
        return InverseGamma(self.shape, self.scale)._mean()

    def _var(self) -> Array:
        return InverseGamma(self.shape, self.scale)._var() * self.shape


def log_multinomial(counts: Array, probs: Array) -> Array:
    """The multinomial log probability: independent Poisson counts, given their total."""
    total = jnp.sum(counts, -1, keepdims=True)
    each = log_poisson(counts, total * probs, safe_log(total) + safe_log(probs))
    return jnp.sum(each, -1) - log_poisson(total, total, safe_log(total))[..., 0]


class DirichletMultinomial(Multivariate):
    """The counts by category of `trials` draws whose chances come from Dirichlet(concentration)."""

    concentration: Array
    trials: Array

    def __init__(self, trials: ArrayLike, concentration: ArrayLike) -> None:
        trials = checked(trials, "DirichletMultinomial's trials", COUNT)[..., None]
        trials, self.concentration = broadcast(
            trials=trials, a=Dirichlet(concentration).concentration
        )
        self.trials = trials[..., 0]

    @property
    def is_discrete(self) -> bool:
        return True

    @property
    def support(self) -> Interval:
        return self.marginals().support

    def marginals(self) -> BetaBinomial:
        chances = Dirichlet(self.concentration).marginals()
        return BetaBinomial(self.trials[..., None], chances.a, chances.b)

    def _log_prob(self, x: Array) -> Array:
        outside = ((x < 0) | (x > jnp.floor(x))).any(-1) | (jnp.abs(x.sum(-1) - self.trials) > 0)
        x = jnp.where(outside[..., None], 0.0, x)
        prior, posterior = Dirichlet(self.concentration), Dirichlet(self.concentration + x)
        probs = jax.lax.stop_gradient(posterior._mean())
        inside = log_multinomial(x, probs) + (prior._log_prob(probs) - posterior._log_prob(probs))
        return jnp.where(outside, -jnp.inf, inside)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        chance_key, key = jax.random.split(key)
        probs = jnp.nan_to_num(Dirichlet(self.concentration)._sample(chance_key, shape))
        return jax.random.multinomial(
            key, jnp.broadcast_to(jnp.nan_to_num(self.trials), shape), probs
        )

    def _mode(self) -> Array:
        raise NotImplementedError("The joint mode has no formula: see marginals().mode().")
