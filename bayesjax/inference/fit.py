"""`Fit`: a maximum of the likelihood or of the posterior, with the normal law of its curvature."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.draws import unchecked_draws
from ..distributions.families.real import Normal, StudentT
from ..distributions.supports import Interval, Support
from ..distributions.transformed import constrained_normal
from ..models.binding import Layout, constrain_all
from ..models.model import Params
from ..numerics.linalg.sparse import SparseFactor
from ..tracing.inputs import MASS, as_key, as_size, checked, is_traced, refuse_too_many
from .result import Result
from .search import Search
from .summary import Summary

_DRAWS = 4000
_TITLES = frozendict(ml="Maximum likelihood", reml="REML", map="Posterior mode")


class Conditional(eqx.Module):
    """The normal law of the integrated values, given the other parameters.

    Attributes:
        positions: Where they lie among all the unconstrained coordinates.
        variances: For each of those coordinates; 0 if it is not integrated.
        df: Satterthwaite's degrees of freedom for each, if the coefficients have t laws.
    """

    factor: SparseFactor
    positions: jax.Array
    variances: jax.Array
    df: jax.Array | None


class Uncertainty(eqx.Module):
    """The normal law loc + spread @ z of the unconstrained coordinates of all the parameters.

    Attributes:
        spread: A column for each coordinate that was maximised. The rows of integrated values have
            the slopes of their conditional modes, which is the delta method.
        is_known: False for a coordinate at or near a boundary, which has no normal law.
    """

    loc: jax.Array
    spread: jax.Array
    is_known: jax.Array
    supports: tuple[Support, ...]
    conditional: Conditional | None = None

    def sd(self) -> jax.Array:
        variances = (self.spread**2).sum(1)
        variances += 0.0 if self.conditional is None else self.conditional.variances
        return jnp.where(self.is_known, jnp.sqrt(variances), jnp.nan)

    @jax.jit(static_argnums=2)
    def sample(self, key: jax.Array, n: int) -> jax.Array:
        outer, inner = jax.random.split(key)
        free = self.loc[None] + jax.random.normal(outer, (n, self.spread.shape[1])) @ self.spread.T
        if (given := self.conditional) is not None:
            noise = jax.random.normal(inner, (n, len(given.positions)))
            free = free.at[:, given.positions].add(jax.vmap(given.factor.unwhiten)(noise))
        return constrain_all(self.supports, jnp.where(self.is_known[None], free, jnp.nan))


class Fit(Result):
    """The result of `mle`, `reml` or `map_estimate`.

    `fit["beta"]` is that parameter's approximate law: normal on the unconstrained scale, with the
    curvature at the maximum. Under REML the coefficients of a Gaussian model have Satterthwaite's t
    laws. The law is NaN for a parameter at or near a boundary: use `bj.profile` there.

    Attributes:
        params: The estimates, as a dict; NaN where there are none.
        log_density: The maximum of the function that was maximised.
        log_likelihood: At the estimates, with any latent values integrated out.
        on_boundary: Whether the maximum is on the edge of a support. That is an answer, good to
            about 1e-10, but it has no derivative. A shape is infinite if the best law is its
            family's limit, as the Poisson is the negative binomial's.
        diagnostics: How the search ended.
        integration_error: How far the error of the integral over latent values may move an
            estimate, in standard errors; None if there is no integral. `ok` needs under 0.5.
        method: "ml", "reml" or "map".
    """

    values: jax.Array
    log_density: jax.Array
    on_boundary: jax.Array
    diagnostics: Search
    log_likelihood: jax.Array
    fingerprint: jax.Array
    uncertainty: Uncertainty | None
    layout: Layout = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)
    method: str = eqx.field(static=True)
    is_discrete: bool | None = eqx.field(static=True)
    integration_error: jax.Array | None = None
    design: jax.Array | None = None  # under REML, a hash of how the coefficients enter
    latent_names: tuple[str, ...] = eqx.field(static=True, default=())
    flat_names: tuple[str, ...] = eqx.field(static=True, default=())  # integrated by REML
    nodes: int | None = eqx.field(static=True, default=None)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name in self.layout.names if name not in self.latent_names)

    @property
    def params(self) -> Params:
        values = self.layout.split(self.values)
        return {name: values[name] for name in self.names}

    @property
    def latent_modes(self) -> Params:
        """The conditional modes of the latent values at the estimates, or BLUPs."""
        values = self.layout.split(self.values)
        return {name: values[name] for name in self.latent_names}

    @property
    def latent(self) -> dict[str, Distribution]:
        """The laws of the latent values, with the uncertainty of the estimates to first order.

        They are NaN if an estimate is at or near a boundary, where that order says nothing.
        """
        return {name: self[name] for name in self.latent_names}

    @property
    def size(self) -> int:
        """The number of free parameters, without the latent values."""
        free = self.diagnostics.free
        flat = (x for name, x in zip(*self.layout, strict=True) if name in self.flat_names)
        return free.size + sum(int(np.prod(shape)) for shape in flat)

    @property
    def aic(self) -> jax.Array:
        """Akaike's criterion: twice the number of parameters, less twice the log likelihood."""
        return 2 * self.size - 2 * self.log_likelihood

    def __getitem__(self, name: str) -> Distribution:
        self.layout.require(name)
        return self._each(lambda one: one._marginal(name))

    def __iter__(self) -> Any:
        return iter(self.names)

    def sample(self, key: jax.Array, n: int) -> Params:
        """`n` joint draws from the normal law, of the parameters and the latent values."""
        key, n = as_key(key), as_size(n, "n")
        return self.layout.split(self._each(lambda one: one._sample(key, n)))

    def summary(self, mass: float = 0.95) -> Summary:
        """The estimate, standard error and interval of every entry."""
        if is_traced(self) or np.ndim(self.ok):
            raise ValueError("summary needs one concrete fit. Call it outside jit and vmap.")
        tail = (1 - float(checked(mass, "mass", MASS))) / 2
        columns: dict[str, list[Any]] = {"estimate": [*self.params.values()]}
        laws = [self[name] for name in self.names]
        columns["sd"] = [law.sd() for law in laws]
        for level in (tail, 1 - tail):
            columns[f"{100 * level:.6g}%"] = [law.quantile(level) for law in laws]
        title = f"{_TITLES[self.method]}, log likelihood {self.log_likelihood:.6f}"
        title += f", AIC {self.aic:.2f}" * (self.method != "map")
        edge = ["An estimate at or near a boundary has no sd. Use bj.profile or bj.infer."]
        has_edge = bool(self.ok) and not np.all(self._law().is_known[self._own_rows()])
        return Summary(
            f"{title}: {self._status()}",
            Layout(self.names, tuple(map(np.shape, self.params.values()))).labels(),
            {key: np.concatenate([np.ravel(x) for x in parts]) for key, parts in columns.items()},
            [*self.notes, *edge * has_edge, *self.problems],
        )

    def __repr__(self) -> str:
        is_single = not is_traced(self) and not np.ndim(self.ok)
        return repr(self.summary()) if is_single else f"Fit({self._status()})"

    def _law(self) -> Uncertainty:
        if self.uncertainty is None:
            raise ValueError(
                "This fit has no standard errors, as one of over 500 parameters has not. "
                "Use bj.laplace, or integrate out the many with bj.marginalize."
            )
        return self.uncertainty

    def _free_layout(self) -> Layout:
        return Layout(self.layout.names, tuple(x.free_shape for x in self._law().supports))

    def _own_rows(self) -> np.ndarray:
        """Where the coordinates that were maximised lie among them all."""
        return self._free_layout().positions(self.diagnostics.free.names)

    def _marginal(self, name: str) -> Distribution:
        law, index = self._law(), self.layout.names.index(name)
        if not isinstance(support := law.supports[index], Interval):
            values, weights = self._thinned(None)
            return unchecked_draws(self.layout.split(values)[name], weights)
        rows = self._free_layout().split(np.arange(len(law.loc)))[name]
        return _marginal(law, rows, support, name in self.flat_names)

    def _sample(self, key: jax.Array, n: int) -> jax.Array:
        refuse_too_many(n, self.layout.size, "sample")
        return self._law().sample(key, n)

    def _thinned(self, draws: int | None) -> tuple[jax.Array, np.ndarray]:
        """Draws that stand for the normal law, the same at each call, and their weights."""
        if np.ndim(self.ok):
            raise ValueError("This takes one fit, not a batch: call it under the same vmap.")
        count = _DRAWS if draws is None else as_size(draws, "draws", 50)
        return self._sample(jax.random.key(0), count), np.full(count, 1 / count)

    def _problems(self) -> list[str]:
        return self.diagnostics.problems()


@jax.jit(static_argnums=3)
def _marginal(law: Uncertainty, rows: jax.Array, support: Interval, is_flat: bool) -> Distribution:
    given = law.conditional
    if is_flat and given is not None and given.df is not None:
        return StudentT(given.df[rows], law.loc[rows], jnp.sqrt(given.variances[rows]))
    return constrained_normal(Normal(law.loc[rows], law.sd()[rows]), support)
