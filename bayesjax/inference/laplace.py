"""The Laplace approximation: a normal law from the curvature at the mode."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.families.real import Normal
from ..distributions.supports import Interval, Support, real
from ..distributions.transformed import constrained_normal
from ..models.binding import Layout, constrain_all
from ..models.model import AbstractModel, Params
from ..models.problem import Problem
from ..models.target import Target
from ..numerics.linalg.dense import solve_lower
from ..numerics.maximise import maximise
from ..numerics.newton import Optimum, Status
from ..numerics.special import LOG_2PI
from ..tracing.inputs import Array, on_host
from ..tracing.loops import batch_size, transforming, vmap_in_batches
from .integration import finish
from .peaks import as_peak, check_propriety
from .posterior import Posterior
from .probes import MIN_COVERAGE, PROBES, compare
from .search import Search, check_finite
from .survey import look_around

MAX_DIMENSION = 10_000
MAX_DISTANCE = 0.4
_DRAWS = 8000


class LaplaceDiagnostics(eqx.Module):
    """Attributes:
    distance: A rough total-variation distance from the posterior: the most by which a probability
        can be off. 0 is exact, under 0.1 is good, and above 0.4 `ok` is false.
    coverage: The least posterior probability of a parameter's 95% interval, which has to reach
        0.9. It is given as 0.95 where the distance is too small for it to be much less.
    modes: The number of modes with real mass that a plain call found.
    search: How the search for the mode ended.
    """

    distance: Array
    coverage: Array
    modes: Array
    search: Search


class LaplacePosterior(Posterior):
    """A normal law on the named `scale`.

    Attributes:
        scale: "unconstrained" (logs, logits and so on) or "natural".
        loc: Its mean, as one vector on that scale, in the order of the parameters.
        covariance: Its covariance matrix.
        mode: `loc` carried to the parameters' own scale, as a dict.
    """

    loc: Array
    spread: Array  # covariance = spread @ spread.T
    supports: tuple[Support, ...]
    scale: str = eqx.field(static=True)

    @property
    def covariance(self) -> Array:
        return self.spread @ self.spread.mT

    @property
    def mode(self) -> Params:
        return self.layout.split(self._each(lambda one: constrain_all(one.supports, one.loc)))

    def _split(self, vector: Array) -> Params:
        return Layout(self.names, tuple(s.free_shape for s in self.supports)).split(vector)

    def _marginal(self, name: str) -> Distribution:
        support = self.supports[self.names.index(name)]
        if not isinstance(support, Interval):  # entries of a simplex or ordering have no formula
            return self._from_draws(name)
        rows = self._split(np.arange(len(self.loc)))[name]
        return _constrained(on_host(self.loc)[rows], on_host(self.spread)[rows], support)

    def _from_normal(self, z: Array) -> Array:
        return constrain_all(self.supports, self.loc[None] + z @ self.spread.T)

    @jax.jit(static_argnums=2)
    def _sample(self, key: Array, n: int) -> Array:
        return self._from_normal(jax.random.normal(key, (n, self.spread.shape[1])))

    def _chains(self) -> Array:
        return self._sample(jax.random.key(0), _DRAWS)[None]

    def _describe(self) -> str:
        distance = f"distance from the posterior about {self.diagnostics.distance:.2f}"
        return f"Laplace approximation on the {self.scale} scale, {distance}"

    def _problems(self) -> list[str]:
        checks = self.diagnostics
        if checks.modes > 1:
            cause = f"it has {checks.modes} or more separate modes"
        elif checks.distance > MAX_DISTANCE:
            cause = (
                f"the total-variation distance of the approximation is about {checks.distance:.2f}"
            )
        else:
            cause = f"a 95% interval of the approximation holds only about {checks.coverage:.0%}"
        return checks.search.problems() or [
            f"The posterior is far from normal: {cause}. Use bj.infer."
        ]


@jax.jit
def _constrained(loc: Array, spread: Array, support: Interval) -> Distribution:
    return constrained_normal(Normal(loc, jnp.sqrt(jnp.sum(spread**2, -1))), support)


def _check(target: Target, optimum: Optimum, start: Array) -> Search:
    peak = as_peak(target, optimum, start)
    return check_propriety(dataclasses.replace(target, jacobian=True), peak, traced=True)


@jax.jit
def _approximate(
    target: Target,
    top: Array,
    height: Array,
    root: Array,
    search: Search,
    shares: Array,
    mark: Array,
) -> LaplacePosterior:
    """From a mode and the factor of its curvature. Its share is the first of the `shares`."""
    converged, size = search.status == Status.CONVERGED, len(top)
    valid = jnp.where(converged, 1.0, jnp.nan)
    loc, at_top = valid * top, target.evaluate(top)
    spread = valid * solve_lower(root, jnp.eye(size)).T
    log_volume = size * LOG_2PI / 2 - jnp.sum(jnp.log(jnp.diagonal(root)))
    log_evidence, supports = valid * height + log_volume, at_top.supports
    distance, error, coverage = compare(*jax.lax.stop_gradient((target, loc, spread, height)))
    if not target.jacobian:
        # At a stationary point Hessians transform linearly, so one search serves both scales.
        loc, linear = jax.linearize(lambda x: target.evaluate(x).values, loc)
        spread, log_evidence = jax.vmap(linear, 1, 1)(spread), log_evidence + at_top.log_jacobian
        supports = tuple(real(shape) for shape in target.layout.shapes)
    own = jnp.where(converged, shares[0], 1.0)
    distance, coverage, error = 1 - own * (1 - distance), own * coverage, error - jnp.log(own)
    modes = jnp.sum(shares > 0.01)
    return LaplacePosterior(
        ok=converged & search.is_resolved & (distance <= MAX_DISTANCE) & (coverage >= MIN_COVERAGE),
        diagnostics=LaplaceDiagnostics(valid * distance, valid * coverage, modes, search),
        log_evidence=log_evidence,
        log_evidence_error=valid * error,
        method="laplace",
        **target.identity(mark),
        loc=loc,
        spread=spread,
        supports=supports,
        scale="unconstrained" if target.jacobian else "natural",
    )


@jax.jit
def _fit(target: Target, start: Array, shares: Array, mark: Array) -> LaplacePosterior:
    """At the mode that the search reaches from `start`."""
    optimum = maximise(target, start, dense=True)
    check = vmap_in_batches(_check, batch_size(target.width * PROBES))
    search = check(*jax.lax.stop_gradient((target, optimum, start)))
    return _approximate(target, optimum.point, optimum.value, optimum.root, search, shares, mark)


def _fit_best_mode(problem: Problem) -> LaplacePosterior:
    is_traced_call = transforming(problem.target, problem.start)
    if is_traced_call or problem.target.begins_locally:
        local = _fit(problem.target, problem.start, np.ones(1), problem.fingerprint)
        if is_traced_call or problem.target.is_settled_by(local.diagnostics.search.status):
            return local
    main, modes, shares = look_around(problem)
    shares = np.roll(shares, -np.argmin((main.whitening.from_free(modes) ** 2).sum(1)))
    if (root := main.whitening.inverse).ndim == 1:
        return _fit(problem.target, main.top, shares, problem.fingerprint)
    parts = main.top, main.height, root, main.search
    return _approximate(problem.target, *parts, shares, problem.fingerprint)


def laplace(
    model: AbstractModel,
    data: Any = None,
    *,
    scale: Literal["unconstrained", "natural"] = "unconstrained",
    init: Mapping[str, Any] | None = None,
) -> LaplacePosterior:
    """Approximate the posterior by N(mode, H⁻¹), with H the exact negative Hessian at the mode.

    The log evidence is g(mode) + (d / 2) log 2π - ½ log det H, with g the log joint density. The
    result is differentiable in the data and hyperparameters. A plain call looks for other modes;
    under a transformation it describes the one that the search reaches.

    Args:
        scale: Where the law is normal. On the unconstrained scale the mode and Hessian include the
            Jacobian, and marginals respect the supports. On the natural scale the mode is
            `map_estimate`, and marginals are normal even beyond a bound.
        init: Where the search begins, for some or all parameters.

    >>> model = bj.Model({"p": bj.Beta(1, 1)}, lambda params, data: bj.Binomial(20, params["p"]))
    >>> print(f"{bj.laplace(model, {'y': 4}).log_evidence:.6f}")
    -3.062281
    """
    if scale not in ("unconstrained", "natural"):
        raise ValueError(f"scale must be 'unconstrained' or 'natural', but is {scale!r}.")
    problem = Problem(model, data, init, jacobian=scale == "unconstrained")
    if (size := problem.target.free.size) > MAX_DIMENSION:
        raise ValueError(
            f"laplace forms a dense Hessian, and takes at most {MAX_DIMENSION} parameters, but "
            f"this model has {size}. Use bj.mcmc or bj.map_estimate, which form none."
        )
    if problem.target.jacobian and problem.target.has_moving_supports:
        raise ValueError(
            "The support of one parameter depends on another, which laplace cannot carry back "
            "from the unconstrained scale. Use scale='natural', or bj.mcmc."
        )
    posterior = _fit_best_mode(problem)
    check_finite(problem, posterior.diagnostics.search.status)
    return finish(problem, posterior)
