"""Families on the whole numbers."""

import jax
import jax.numpy as jnp
import numpy as np

from ...numerics.incomplete import incomplete_beta, incomplete_gamma
from ...numerics.special import (
    log_binomial,
    log_poisson,
    logistic_with_logs,
    safe_log,
    softplus,
    times_log,
    with_logs,
)
from ...tracing.inputs import (
    COUNT,
    NONNEGATIVE,
    NUMBER,
    POSITIVE,
    PROBABILITY,
    Array,
    ArrayLike,
    Domain,
    on_host,
    require,
)
from ..host import Counts
from ..supports import Interval
from ..univariate import Univariate
from .unit import log_gamma_draws


class Count(Univariate):
    @property
    def is_discrete(self) -> bool:
        return True

    @property
    def support(self) -> Interval:
        return Interval(0.0, None, shape=self.batch_shape)


def one_of(family: str, probs: ArrayLike, logits: ArrayLike) -> dict[str, tuple[ArrayLike, Domain]]:
    if (probs is None) == (logits is None):
        raise TypeError(f"{family} takes exactly one of probs and logits.")
    return {"probs": (probs, PROBABILITY)} if logits is None else {"logits": (logits, NUMBER)}


class Trials(Count):
    """Successes in trials with one chance, kept in the form in which it was given."""

    _probs: Array
    _logits: Array

    def _set_chance(self, probs: ArrayLike, logits: ArrayLike, **others: ArrayLike) -> None:
        self._probs = self._logits = None
        ((name, chance),) = one_of(type(self).__name__, probs, logits).items()
        self._set(**others, **{f"_{name}": chance})

    def _chance(self) -> tuple[Array, Array, Array, Array]:
        return with_logs(self._probs) if self._logits is None else logistic_with_logs(self._logits)

    @property
    def probs(self) -> Array:
        return self._chance()[0]

    @property
    def logits(self) -> Array:
        return self._chance()[2] - self._chance()[3] if self._logits is None else self._logits


class Bernoulli(Trials):
    """1 with probability `probs`, or with log odds `logits`, and else 0."""

    def __init__(self, probs: ArrayLike = None, *, logits: ArrayLike = None) -> None:
        self._set_chance(probs, logits)

    @property
    def support(self) -> Interval:
        return Interval(0.0, 1.0, shape=self.batch_shape)

    def _log_prob(self, x: Array, whole: bool = True) -> Array:
        if self._logits is None or not whole:
            return super()._log_prob(x, whole)
        # The inner loop of logistic regression: both helper terms depend on the data alone.
        invalid = jnp.where((x == 0) | (x == 1), 0.0, jnp.where(x == x, -jnp.inf, x))
        return invalid - softplus(jnp.where(x == 1, -1.0, 1.0) * self._logits)

    def _log_density(self, x: Array) -> Array:
        _, _, log_p, log_q = self._chance()
        return times_log(x, log_p) + times_log(1 - x, log_q)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        _, _, log_p, log_q = self._chance()
        return log_q + 0 * x, log_p + 0 * x

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.bernoulli(key, self.probs, shape).astype(float)

    def _mean(self) -> Array:
        return self.probs

    def _var(self) -> Array:
        p, q, _, _ = self._chance()
        return p * q

    def _mode(self) -> Array:
        return (self.probs > 0.5).astype(float)


class Binomial(Trials):
    """The successes in `trials` independent trials, with chance `probs` or log odds `logits`.

    >>> print(f"{bj.Binomial(10_000_000, 0.25).log_prob(2_500_000):.6f}")
    -8.140998
    """

    trials: Array

    def __init__(
        self, trials: ArrayLike, probs: ArrayLike = None, *, logits: ArrayLike = None
    ) -> None:
        self._set_chance(probs, logits, trials=(trials, COUNT))

    @property
    def support(self) -> Interval:
        return Interval(0.0, self.trials, shape=self.batch_shape)

    def _standard(self) -> Counts:
        if self._logits is None:
            return Counts(lambda k, n, p: (n - k) * p / (k + 1) / (1 - p), self.trials, self._probs)
        return Counts(lambda k, n, x: (n - k) * np.exp(x) / (k + 1), self.trials, self._logits)

    def _log_density(self, x: Array) -> Array:
        return log_binomial(x, self.trials - x, *self._chance())

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        _, above, below = incomplete_beta(x + 1, jnp.maximum(self.trials - x, 1))(*self._chance())
        return below, above

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        trials, probs = jnp.nan_to_num(self.trials), jnp.nan_to_num(self.probs)
        return jax.random.binomial(key, trials, probs, shape)

    def _mean(self) -> Array:
        return self.trials * self.probs

    def _var(self) -> Array:
        p, q, _, _ = self._chance()
        return self.trials * p * q

    def _mode(self) -> Array:
        return jnp.minimum(jnp.floor((self.trials + 1) * self.probs), self.trials)


class Poisson(Count):
    """The Poisson distribution with mean `rate`, which may be 0."""

    rate: Array

    def __init__(self, rate: ArrayLike) -> None:
        self._set(rate=(rate, NONNEGATIVE))

    def _standard(self) -> Counts:
        return Counts(lambda k, rate: rate / (k + 1), self.rate)

    def _log_density(self, x: Array) -> Array:
        return log_poisson(x, self.rate, safe_log(self.rate))

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        _, above, below = incomplete_gamma(x + 1)(self.rate, safe_log(self.rate))
        return below, above

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        # By inversion: JAX's own sampler works in float32, which distorts it for large rates.
        p = jax.random.uniform(key, shape)
        return self._quantile(p, 1 - p)

    def _mean(self) -> Array:
        return self.rate

    def _var(self) -> Array:
        return self.rate

    def _mode(self) -> Array:
        return jnp.floor(self.rate)


class NegativeBinomial(Count):
    """The failures before the `r`-th success, each trial succeeding with probability `p`.

    `r` need not be whole. For regression give the `mean` instead of `p`: the variance is then
    mean + mean² / r.
    """

    r: Array
    odds: Array  # of failure, (1 - p) / p, which keeps its digits when p is next to 1

    def __init__(self, r: ArrayLike, p: ArrayLike = None, *, mean: ArrayLike = None) -> None:
        if (p is None) == (mean is None):
            raise TypeError("NegativeBinomial takes exactly one of p and mean.")
        if mean is None:
            r, p = self._checked(r=(r, POSITIVE), p=(p, PROBABILITY))
            p = require(on_host(p) > 0, p, "NegativeBinomial's p must be above 0")
            self.r, self.odds = r, (1 - on_host(p)) / on_host(p)
        else:
            r, mean = self._checked(r=(r, POSITIVE), mean=(mean, NONNEGATIVE))
            self.r, self.odds = r, on_host(mean) / on_host(r)

    @property
    def p(self) -> Array:
        return 1 / (1 + self.odds)

    def _is_at_limit(self) -> Array:
        return jnp.all(self.r > 1e7)  # a Poisson

    def _chance(self) -> tuple[Array, Array, Array, Array]:
        log_p = -jnp.log1p(self.odds)
        return self.p, self.odds * self.p, log_p, log_p + safe_log(self.odds)

    def _standard(self) -> Counts:
        return Counts(lambda k, r, odds: (r + k) * odds / (k + 1) / (1 + odds), self.r, self.odds)

    def _log_density(self, x: Array) -> Array:
        return log_binomial(self.r, x, *self._chance()) - jnp.log1p(x / self.r)

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        return incomplete_beta(self.r, x + 1)(*self._chance())[1:]

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        rate_key, count_key = jax.random.split(key)
        rate = self.odds * jnp.exp(log_gamma_draws(rate_key, self.r, shape))
        return Poisson(rate)._sample(count_key, shape)

    def _mean(self) -> Array:
        return self.r * self.odds

    def _var(self) -> Array:
        return self.r * self.odds * (1 + self.odds)

    def _mode(self) -> Array:
        return jnp.floor(jnp.maximum(self.r - 1, 0.0) * self.odds)
