"""The interface of every approximate posterior."""

import abc
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.draws import Draws
from ..models.model import Params
from ..models.target import Layout
from ..numerics.inputs import MASS, Array, as_key, as_size, checked, is_traced
from .convergence import effective_size
from .result import Estimate, Result
from .summary import Summary


class Posterior(Result):
    """A posterior: arrays and a static layout, so it pickles and passes through `jit` and `vmap`.

    `post["beta"]` is that parameter's marginal `Distribution`, batched in its shape.

    Attributes:
        ok: Whether every check passed. `problems` says which did not.
        diagnostics: The numbers behind `ok`.
        method: The route taken.
        log_evidence: The log marginal likelihood, with all constants; NaN if not estimated.
        log_evidence_error: Its rough error.
        proper: Whether the prior was proper, or None for a `LogDensity`.
        fingerprint: A hash of the observations, or 0 if the model did not single them out.
    """

    diagnostics: Any
    log_evidence: Array
    log_evidence_error: Array
    fingerprint: Array
    proper: bool | None = eqx.field(static=True)
    method: str = eqx.field(static=True)
    layout: Layout = eqx.field(static=True)

    @property
    def names(self) -> tuple[str, ...]:
        return self.layout.names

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
            return Draws(values.reshape(-1, *values.shape[2:]))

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
            return _proportion(hits, jnp.isnan(one._chains()).any())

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
        return Summary(title, self.layout.labels(), columns, self.problems)

    def to_arviz(self) -> Any:
        """The draws as ArviZ holds them: a `DataTree`, or `InferenceData` before ArviZ 1."""
        self._require_single("to_arviz")
        try:
            import arviz
        except ImportError:
            raise ImportError("to_arviz needs ArviZ: pip install arviz") from None
        groups = {"posterior": self.layout.split(np.asarray(self._chains())), **self._groups()}
        if arviz.__version__.startswith("0."):
            return arviz.from_dict(**groups)
        return arviz.from_dict(groups)

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.ok):
            return f"Posterior({self.method}, {', '.join(map(str, self.names))}; {self._status()})"
        return repr(self.summary())

    def _repr_html_(self) -> str | None:
        return None if np.ndim(self.ok) else self.summary()._repr_html_()

    def _require_single(self, method: str) -> None:
        if is_traced(self) or np.ndim(self.ok):
            raise ValueError(
                f"{method} needs one concrete posterior. Call it outside jit and vmap, and take "
                "one from a batch with jax.tree.map(lambda x: x[i], post)."
            )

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

    @abc.abstractmethod
    def _statistics(self, levels: Array) -> tuple[Array, Array, Array, tuple[Array, ...]]:
        """Means, sds, quantiles and the `_extras`, of every entry."""


@jax.jit
def _proportion(hits: Array, undefined: Array) -> Estimate:
    series = jnp.moveaxis(hits.astype(float), (0, 1), (-2, -1))
    count, value = hits.shape[0] * hits.shape[1], series.mean((-2, -1))
    # An event that never or always happened is still uncertain by about one draw.
    variance = jnp.maximum(value * (1 - value), 1 / count)
    error = jnp.sqrt(variance / jnp.nan_to_num(effective_size(series), nan=count))
    return Estimate(jnp.where(undefined, jnp.nan, value), jnp.where(undefined, jnp.nan, error))
