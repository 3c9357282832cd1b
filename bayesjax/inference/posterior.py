"""The interface of every approximate posterior."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.draws import Draws, unchecked_draws
from ..models.binding import Binding, Layout
from ..models.model import Params, require_likelihood
from ..numerics.estimate import Estimate
from ..numerics.weights import resample
from ..tracing.inputs import (
    MASS,
    NUMBER,
    Array,
    as_key,
    as_size,
    checked,
    is_traced,
    namespace,
    on_host,
)
from .convergence import effective_size
from .export import pointwise_groups, to_data_tree
from .fit import Fit
from .result import Result
from .summary import Summary


class Posterior(Result):
    """A posterior: arrays and a static layout, so it pickles and passes through `jit` and `vmap`.

    `post["beta"]` is that parameter's marginal `Distribution`, batched in its shape.

    Attributes:
        ok: Whether every check passed. `problems` says which did not.
        diagnostics: The numbers behind `ok`.
        method: The route taken.
        reason: Why `infer` took it.
        log_evidence: The log marginal likelihood, with all constants; NaN if not estimated.
        log_evidence_error: Its standard error, or for a deterministic route a rough bound.
        proper: Whether the prior was proper, or None for a `LogDensity`.
        improper: The parameters whose priors were not.
        fingerprint: A hash of the observations, or 0 if the model did not single them out.
        is_discrete: Whether the evidence is a probability and not a density; None if not known.
        integration_error: For a marginalised model, how far the error of its integral may move a
            mean, in posterior standard deviations; else None. `ok` needs under 0.5.
    """

    diagnostics: Any
    log_evidence: Array
    log_evidence_error: Array
    fingerprint: Array
    proper: bool | None = eqx.field(static=True)
    is_discrete: bool | None = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)
    improper: tuple[str, ...] = eqx.field(static=True, default=(), kw_only=True)
    reason: str = eqx.field(static=True, default="", kw_only=True)
    integration_error: Array = eqx.field(default=None, kw_only=True)

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

    @property
    def draws(self) -> Params:
        """An equally weighted sample, the same at each call: (draws, ...) for each parameter."""
        pooled = self._each(lambda one: one._equally_weighted().reshape(-1, one.layout.size))
        return self.layout.split(pooled)

    def __getitem__(self, name: str) -> Distribution:
        self.layout.require(name)
        return self._each(lambda one: one._marginal(name))

    def __iter__(self) -> Any:
        return iter(self.names)

    def sample(self, key: Array, n: int) -> Params:
        """`n` joint draws, as a dict of arrays with the draws first."""
        key, n = as_key(key), as_size(n, "n")
        return self.layout.split(self._each(lambda one: one._sample(key, n)))

    def map(self, function: Callable[[Params], Array]) -> Draws:
        """The distribution of `function(params)`, a derived quantity, from joint draws."""

        def derive(one: Posterior) -> Draws:
            values = one._apply(function).astype(float)
            if not is_traced(values, one.ok) and one.ok:
                checked(values, "The function at each of the draws", NUMBER)
            return one._as_draws(values.reshape(-1, *values.shape[2:]))

        return self._each(derive)

    def prob(self, event: Callable[[Params], Array]) -> Estimate:
        """The probability that `event(params)` is true, with its Monte Carlo error."""

        def estimate(one: Posterior) -> Estimate:
            hits = one._apply(event)
            if hits.dtype != bool:
                raise TypeError(
                    f"event must return booleans, such as params['x'] > 0, but gave {hits.dtype}. "
                    "For the mean of a quantity use post.map(function).mean()."
                )
            return _proportion(hits, one._weights(), jnp.isnan(one._chains()).any())

        return self._each(estimate)

    def summary(self, mass: float = 0.95) -> Summary:
        """Mean, sd, median and equal-tailed interval of every entry, with the route's checks."""
        self._require_single("summary")
        mass = float(checked(mass, "mass", MASS))
        levels = np.array([(1 - mass) / 2, 0.5, (1 + mass) / 2])
        mean, sd, quantiles, extras = jax.tree.map(np.asarray, self._statistics(levels))
        ends = {f"{100 * level:.6g}%": row for level, row in zip(levels, quantiles, strict=True)}
        columns = {"mean": mean, "sd": sd, **ends, **dict(zip(self._extras, extras, strict=True))}
        title = f"{self._describe()}: {self._status()}"
        return Summary(
            title,
            self._labels(),
            columns,
            [*self.notes, *filter(None, [self.reason]), *self.problems],
        )

    def to_arviz(self, model: Any = None, data: Any = None) -> Any:
        """The draws as ArviZ holds them: a `DataTree`.

        Weighted draws are resampled. Given the `Model` and its data, the result also has the
        observations, the log likelihood of each, and the log prior of each parameter.
        """
        self._require_single("to_arviz")
        chains, labels = np.asarray(self._equally_weighted()), self._coordinates()
        groups = {"posterior": self.layout.split(chains), **self._groups()}
        if model is not None:
            binding = bind(self, model, data, "to_arviz", same_observations=True)
            groups |= pointwise_groups(binding, chains)
        return to_data_tree(groups, labels)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.ok):
            return f"Posterior({self.method}, {', '.join(map(str, self.names))}; {self._status()})"
        return repr(self.summary())

    def _repr_html_(self) -> str | None:
        return None if np.ndim(self.ok) else self.summary()._repr_html_()

    def _short_of_accuracy(self) -> list[str]:
        """The problem of a result that passed its route's own checks."""
        return [
            f"The draws are worth only {self.diagnostics.ess:.0f}, too few for the accuracy asked "
            "of infer. Loosen it, or reparametrise."
        ]

    def _require_single(self, method: str) -> None:
        if is_traced(self) or np.ndim(self.ok):
            raise ValueError(
                f"{method} needs one concrete posterior. Call it outside jit and vmap, and take "
                "one from a batch with jax.tree.map(lambda x: x[i], post)."
            )

    def _labels(self) -> list[str]:
        return self.layout.labels()

    def _pooled(self) -> Array:
        """The draws of all chains: (draws, entries)."""
        chains = on_host(self._chains())
        return chains.reshape(chains.shape[0] * chains.shape[1], chains.shape[2])

    def _weights(self) -> Array:
        """The weights of `_pooled`, which sum to 1; or None if they are equal."""
        return None

    def _thinned(self, draws: int | None) -> tuple[Array, Array]:
        """At most so many of the draws, evenly picked, and their weights."""
        if np.ndim(self.ok):
            raise ValueError("This takes one posterior, not a batch: call it under the same vmap.")
        values, weights = self._pooled(), self._weights()
        weights = np.full(len(values), 1 / len(values)) if weights is None else on_host(weights)
        if draws is None or as_size(draws, "draws", 50) >= len(values):
            return values, weights
        return namespace(self).asarray(values)[resample(weights, draws, 0.5)], np.full(
            draws, 1 / draws
        )

    def _equally_weighted(self) -> Array:
        """`_chains`, resampled if they have weights."""
        if (weights := self._weights()) is None:
            return self._chains()
        shuffle = np.random.default_rng(0).permutation(len(weights))
        chosen = resample(weights, len(weights), 0.5)[shuffle]
        return namespace(chosen).asarray(self._pooled())[None, chosen]

    def _as_draws(self, values: Array) -> Draws:
        return unchecked_draws(values, self._weights())

    def _from_draws(self, name: str) -> Draws:
        return self._as_draws(self.layout.split(self._pooled())[name])

    def _apply(self, function: Callable[[Params], Array]) -> Array:
        """A function's value at every draw, in the shape (chains, draws, ...)."""
        try:
            each = jax.vmap(jax.vmap(lambda x: jnp.asarray(function(self.layout.split(x)))))
            return each(self._chains())
        except KeyError as error:
            self.layout.require(error.args[0])
            raise

    @property
    def _extras(self) -> tuple[str, ...]:
        """The names of the further columns of the summary."""
        return ()

    def _coordinates(self) -> dict[str, dict[str, list[Any]]]:
        """For a parameter whose axes have labels, the name and the labels of each axis."""
        return {}

    def _groups(self) -> dict[str, Any]:
        """Further groups for ArviZ."""
        return {}

    @abc.abstractmethod
    def _describe(self) -> str: ...

    @abc.abstractmethod
    def _marginal(self, name: str) -> Distribution: ...

    @abc.abstractmethod
    def _sample(self, key: Array, n: int) -> Array:
        """Shape (n, entries)."""

    @abc.abstractmethod
    def _chains(self) -> Array:
        """Draws that stand for the posterior, the same at each call: (chains, draws, entries)."""

    def _statistics(self, levels: Array) -> tuple[Array, Array, Array, tuple[Array, ...]]:
        """Means, sds, quantiles and the `_extras`, of every entry."""
        rows = (_table(self._marginal(name), levels) for name in self.names)
        table = np.concatenate([np.zeros((5, 0)), *rows], 1)
        return table[0], table[1], table[2:], ()


def bind(post: Any, model: Any, data: Any, function: str, same_observations: bool) -> Binding:
    """The model and data, checked to be those of this posterior."""
    if (takes_fit := not same_observations) and isinstance(post, Fit):
        model = getattr(model, "base", model)
    binding = Binding(require_likelihood(model, function), data)
    if not isinstance(post, Posterior | Fit if takes_fit else Posterior):
        raise TypeError(
            f"{function} needs a posterior, as from bj.infer, not a {type(post).__name__}."
        )
    if binding.layout != post.layout:
        theirs, ours = (dict(zip(*x, strict=True)) for x in (binding.layout, post.layout))
        raise ValueError(f"The model has the parameters {theirs}, but the posterior {ours}.")
    if same_observations and not is_traced(binding.data.observations, post.fingerprint):
        given = binding.fingerprint
        if not is_traced(given) and np.any(given != np.asarray(post.fingerprint)):
            raise ValueError(
                f"{function} needs the observations and weights that the fit was made to."
            )
    return binding


@jax.jit
def _table(law: Distribution, levels: Array) -> Array:
    quantiles = law.quantile(levels.reshape(3, *[1] * len(law.draw_shape)))
    return jnp.concatenate([law.mean()[None], law.sd()[None], quantiles]).reshape(5, -1)


@jax.jit
def _proportion(hits: Array, weights: Array, undefined: Array) -> Estimate:
    series = jnp.moveaxis(hits.astype(float), (0, 1), (-2, -1))
    if weights is None:
        count, value = hits.shape[0] * hits.shape[1], series.mean((-2, -1))
        size = jnp.nan_to_num(effective_size(series), nan=count)
        variance = value * (1 - value) / size
    else:
        value, count = series[..., 0, :] @ weights, 1 / jnp.sum(weights**2)
        size, variance = count, (series[..., 0, :] - value[..., None]) ** 2 @ weights**2
    # An event that never or always happened is still uncertain by about one draw.
    error = jnp.sqrt(jnp.maximum(variance, 1 / count / size))
    return Estimate(jnp.where(undefined, jnp.nan, value), jnp.where(undefined, jnp.nan, error))
