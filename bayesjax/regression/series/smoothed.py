"""The result of `smooth`."""

from collections.abc import Sequence
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
lazy import pandas

from ...distributions.base import Distribution
from ...distributions.families.real import Normal
from ...distributions.predictive import Predictive
from ...inference.posterior import Posterior
from ...inference.result import Result
from ...numerics.newton import Status
from ...tracing.inputs import (
    COUNT,
    FINITE,
    NONNEGATIVE,
    Array,
    ArrayLike,
    Domain,
    as_key,
    as_shape,
    as_size,
    checked,
    is_traced,
    namespace,
    on_host,
    refuse_too_many,
    require,
)
from ...tracing.loops import batch_size, map_in_batches
from ..glm import Family
from ..mixed.prediction import through_link
from .hidden import Clock, Path, Scales
from .series import Series
from .times import as_dates, as_times, by_calendar

MAX_SKEW = 0.5


class Latent(Distribution):
    """The posterior of a series. Its draws are joint, and all else is of each point by itself."""

    paths: Path  # one for each node of the scales' posterior, on the axis after any batch
    weights: Array

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return *self.weights.shape[:-1], self.paths.mean.shape[-1]

    def marginals(self) -> Distribution:
        mean, var = (on_host(x).mT for x in (self.paths.mean, self.paths.var))
        return _mixture(self.weights, mean, var)

    def mean(self) -> Array:
        return self._average(on_host(self.paths.mean))

    def var(self) -> Array:
        mean, var = on_host(self.paths.mean), on_host(self.paths.var)
        return self._average(
            var if mean.shape[-2] == 1 else var + (mean - self.mean()[..., None, :]) ** 2
        )

    def sd(self) -> Array:
        return self.var() ** 0.5

    def _average(self, values: Array) -> Array:
        return (
            values[..., 0, :]
            if values.shape[-2] == 1
            else (on_host(self.weights)[..., None] * values).sum(-2)
        )

    def sample(self, key: Array, shape: Any = ()) -> Array:
        shape = as_shape(shape)
        refuse_too_many(count := int(np.prod(shape)), int(np.prod(self.draw_shape)), "sample")
        return _draws(as_key(key), self, count).reshape(*shape, *self.draw_shape)

    @property
    def support(self) -> Any:
        return self.marginals().support

    def _call(self, method: str, *args: Array, **options: Any) -> Any:
        return self.marginals()._call(method, *args, **options)

    def __getitem__(self, index: Any) -> Distribution:
        return self.marginals()[index]

    def __repr__(self) -> str:
        return f"Latent(shape {self.draw_shape})"

    def _broadcast(self, batch: tuple[int, ...]) -> Any:
        return self.marginals()._broadcast(batch)

    def _is_undefined(self) -> Array:
        return jnp.isnan(self.mean())

    def _log_prob(self, x: Array) -> Array:
        return self.marginals()._log_prob(x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        return self.marginals()._log_tails(x)

    def _quantile(self, p: Array, q: Array) -> Array:
        return self.marginals()._quantile(p, q)

    def _hpd(self, mass: Array) -> Any:
        return self.marginals()._hpd(mass)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return self.sample(key, shape[: len(shape) - len(self.draw_shape)])

    def _mode(self) -> Array:
        return self.marginals()._mode()

    _mean, _var = mean, var


@jax.jit(static_argnums=2)
def _draws(key: Array, latent: Latent, count: int) -> Array:
    if latent.weights.ndim > 1:
        keys = jax.random.split(key, len(latent.weights))
        return jax.vmap(lambda key, one: _draws(key, one, count), out_axes=1)(keys, latent)

    def draw(key: Array) -> Array:
        node = jax.random.choice(jax.random.fold_in(key, 1), len(latent.weights), p=latent.weights)
        return jax.tree.map(lambda x: x[node], latent.paths).draw(key)

    size = batch_size(latent.draw_shape[-1])
    return map_in_batches(draw, jax.random.split(key, count), size if size > 64 else 1)


def _mixture(weights: Array, mean: Array, var: Array) -> Distribution:
    """From moments (..., points, nodes). A value that is known has the least sd there is."""
    law = Normal(0.0, 1.0)
    law = eqx.tree_at(lambda x: (x.loc, x.scale), law, (mean, (var + 1e-300) ** 0.5))
    if weights.shape[-1] == 1:
        return jax.tree.map(lambda x: x[..., 0], law)
    return eqx.tree_at(
        lambda x: (x.weights, x.components),
        Predictive([1.0], Normal([0.0])),
        (namespace(weights).broadcast_to(on_host(weights)[..., None, :], mean.shape), law),
    )


class SmoothingDiagnostics(eqx.Module):
    """Attributes:
    status: Of the search for the scales: 1 converged, 4 stalled, 5 nothing finite found.
    skew: For counts, the greatest distance of a mean from its mode, in sds. The means are
        corrected by it, and above 0.5 the Gaussian approximation is not `ok`.
    """

    status: Array
    skew: Array


class Smoothed(Result):
    """A smoothed series.

    Attributes:
        latent: Its posterior, as a distribution with one entry for each point.
        prior: The prior with its scales filled in: estimates, or posterior medians.
        noise_sd: The same for the noise; None for counts.
        log_evidence: The log marginal likelihood at those estimates, or over the scales' priors. A
            flat prior counts as a density of 1 for the first values.
        singular: Whether an estimated scale is zero. That is an answer, and `ok`.
        posterior: Of the scales that had priors, or None.
    """

    latent: Latent
    prior: Series
    noise_sd: Array
    log_evidence: Array
    singular: Array
    posterior: Posterior | None
    diagnostics: SmoothingDiagnostics
    scales: Scales  # at each node
    clock: Clock  # without its gaps
    times: Array  # as numbers, or None for 0, 1, 2, …
    trials: Array  # of every observation, or NaN if they varied
    offset: Array  # the same
    family: Family = eqx.field(static=True)
    dated: bool = eqx.field(static=True)

    @property
    def end(self) -> Array:
        """The last time."""
        return (
            self.latent.draw_shape[-1] - 1.0 if self.times is None else on_host(self.times)[..., -1]
        )

    def to_pandas(self, mass: float = 0.95) -> Any:
        """The series' mean, sd and interval, by time."""
        lower, upper = self.latent.interval(mass)
        columns = {
            "mean": self.latent.mean(),
            "sd": self.latent.sd(),
            "lower": lower,
            "upper": upper,
        }
        return pandas.DataFrame(columns, as_dates(self.times) if self.dated else self.times)

    def sample(self, key: Array, n: int) -> Array:
        """`n` joint draws of the series."""
        return self.latent.sample(key, as_size(n, "n"))

    def _steps_ahead(self, steps: int) -> Array:
        """The time from the last one to each of the next, going on by the series' own step."""
        counts = np.arange(1.0, steps + 1)
        if self.times is None:
            return counts
        times, xp = on_host(self.times), namespace(self.times)
        gaps = xp.diff(times)
        step = (times[-1] - times[0]) / xp.count_nonzero(gaps)
        is_even = ((gaps == 0) | (abs(gaps - step) < 1e-5 * step)).all()
        if self.dated and xp is np and (later := by_calendar(times, steps)) is not None:
            return later - times[-1]
        if xp is np and not is_even:
            raise ValueError(
                f"The times are uneven, with gaps from {gaps[gaps > 0].min():g} to {gaps.max():g}, "
                "so the series has no step. Give those of the forecast as times=."
            )
        return require(is_even, counts * step, "")

    def _carried(self, name: str, given: ArrayLike, domain: Domain) -> Array:
        """The future trials or offset as a column: as given, or the constant one of the past."""
        if given is None and not is_traced(given := getattr(self, name)) and np.isnan(given):
            raise ValueError(
                f"The {name} varied by point, so give {name}= for the future, or kind='latent'."
            )
        return checked(given, name, domain).reshape(-1, 1)

    def forecast(
        self,
        steps: int | None = None,
        *,
        times: ArrayLike = None,
        kind: Literal["observation", "mean", "latent"] = "observation",
        noise_sd: ArrayLike = None,
        trials: ArrayLike = None,
        offset: ArrayLike = None,
    ) -> Distribution:
        """The distribution at each of the series' next `steps`, or at some later `times`.

        A step is that of the series, such as a week or a month. Uneven times have none.

        Args:
            kind: Of an observation, of its mean, or of the series, which for counts is on the
                scale of the link.
            noise_sd: Of the future observations. It is needed if the past ones each had their own.
            trials: For a binomial. They are needed unless the past ones were all the same.
            offset: Likewise, for counts.
        """
        if kind not in ("observation", "mean", "latent"):
            raise ValueError(f"kind must be 'observation', 'mean' or 'latent', but is {kind!r}.")
        if (steps is None) == (times is None):
            raise TypeError("forecast takes either a number of steps or times=.")
        is_gaussian = self.family.name == "gaussian"
        has_noise = is_gaussian and kind == "observation"
        if has_noise and noise_sd is None and self.noise_sd.ndim > np.ndim(self.ok):
            raise ValueError(
                "The noise varied by point, so give noise_sd= for the future, or kind='latent'."
            )
        noise_sd = None if noise_sd is None else checked(noise_sd, "noise_sd", NONNEGATIVE)
        times = None if times is None else as_times(times)[0].reshape(-1)
        count = as_size(steps, "steps") if times is None else len(times)
        refuse_too_many(count, 64 * self.latent.weights.shape[-1], "forecast")

        def one(fit: Smoothed) -> Distribution:
            ahead = fit._steps_ahead(count) if times is None else times - on_host(fit.end)
            ahead = require(
                ahead >= 0, ahead, "The distance of times from the last one must be 0 or more"
            )
            paths, weights = fit.latent.paths, fit.latent.weights
            moments = _ahead(fit.clock, fit.scales, paths.last, paths.last_cov, ahead)
            mean, var = map(on_host, moments)
            if has_noise:
                noise = (
                    on_host(fit.scales.noise)[None] if noise_sd is None else noise_sd.reshape(-1, 1)
                )
                var = var + noise**2
            if is_gaussian or kind == "latent":
                return _mixture(weights, mean, var)
            # Each node's normal law gets its own slice of an even grid of scores.
            nodes = len(weights)
            scores = np.linspace(-6, 6, max(481 // nodes, 25) * nodes).reshape(-1, 1, nodes)
            masses = np.exp(-(scores[:, 0] ** 2) / 2)
            eta = (mean + fit._carried("offset", offset, FINITE))[None] + scores * var[None] ** 0.5
            weights = (masses / masses.sum(0) * on_host(weights)[None]).reshape(-1)
            size = (
                None
                if fit.trials is None and trials is None
                else fit._carried("trials", trials, COUNT)
            )
            return through_link(
                self.family, eta.mT.reshape(len(weights), -1), weights, size, None, kind == "mean"
            )

        return self._each(one)

    def _problems(self) -> list[str]:
        if self.posterior is not None and self.posterior.problems:
            return self.posterior.problems
        if self.diagnostics.status == Status.STALLED:
            return ["The search for the scales did not converge. Give them values or priors."]
        if not np.isfinite(self.log_evidence):
            return [
                "There is no answer: the observations are too few or invalid, or the prior fits "
                "them exactly, as a constant does counts that are all zero."
            ]
        return [
            "The counts are too sparse for a Gaussian approximation (skew "
            f"{self.diagnostics.skew:.2f}). Add neighbouring counts together, or use the prior in "
            "a bj.Model with bj.mcmc."
        ]

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.ok):
            return f"Smoothed({self._status()})"
        noise = (
            f", noise sd {self.noise_sd:.6g}"
            if self.noise_sd is not None and not self.noise_sd.ndim
            else ""
        )
        return (
            f"Smoothed({self.prior}{noise}, log evidence {self.log_evidence:.6f}; {self._status()})"
        )


@jax.jit
def _ahead(clock: Clock, scales: Scales, last: Array, cov: Array, ahead: Array) -> Sequence[Array]:
    """The moments (times, nodes) of the series."""
    h, rho, q = ahead[:, None] / clock.unit, scales.rho[None], scales.step[None] ** 2
    if clock.order == 2:
        own, other, growth = 1.0, h, h * (h + 1) * (2 * h + 1) / 6
    else:
        own, growth = clock.carry(abs(rho), h)
        own = own * jnp.where(rho < 0, jnp.cos(jnp.pi * h), 1.0)
        other = 1 - own
    var = (
        own**2 * cov[None, :, 0, 0]
        + 2 * own * other * cov[None, :, 0, 1]
        + other**2 * cov[None, :, 1, 1]
    )
    return jnp.broadcast_arrays(own * last[None, :, 0] + other * last[None, :, 1], var + q * growth)
