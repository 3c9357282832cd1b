"""The Laplace approximation: a normal law from the curvature at the mode."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.special import gammaincinv

from ..distributions.base import Distribution
from ..distributions.real import Normal
from ..distributions.supports import Interval, Support, real
from ..distributions.transformed import ConstrainedNormal
from ..models.binding import Layout
from ..models.model import AbstractModel, Params
from ..models.target import Problem, Target
from ..numerics.inputs import Array, on_host
from ..numerics.linalg import solve_lower
from ..numerics.loops import batch_size, map_in_batches, vmap_in_batches
from ..numerics.maximise import maximise
from ..numerics.newton import Optimum, Status
from ..numerics.special import LOG_2PI
from .modes import Search, check_finite
from .peaks import as_peak, check_propriety
from .posterior import Posterior

MAX_DIMENSION = 10_000
MAX_DISTANCE = 0.4
_PROBES = 16
_DRAWS = 8000


class LaplaceDiagnostics(eqx.Module):
    """Attributes:
    distance: A rough total-variation distance from the posterior: the most by which a probability
        can be off. 0 is exact, under 0.1 is good, and above 0.4 `ok` is false.
    search: How the search for the mode ended.
    """

    distance: Array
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
        return self.layout.split(self._each(lambda one: one._constrain(one.loc)))

    def _split(self, vector: Array) -> Params:
        return Layout(self.names, tuple(s.free_shape for s in self.supports)).split(vector)

    @jax.jit
    def _constrain(self, vector: Array) -> Array:
        with jax.numpy_rank_promotion("allow"):
            parts = zip(self.supports, self._split(vector).values(), strict=True)
            values = [s.constrain(part).reshape(*vector.shape[:-1], -1) for s, part in parts]
        return jnp.concatenate(values, -1)

    def _marginal(self, name: str) -> Distribution:
        support = self.supports[self.names.index(name)]
        if not isinstance(support, Interval):  # entries of a simplex or ordering have no formula
            return self._from_draws(name)
        rows = self._split(np.arange(len(self.loc)))[name]
        return _constrained(on_host(self.loc)[rows], on_host(self.spread)[rows], support)

    def _from_normal(self, z: Array) -> Array:
        return self._constrain(self.loc[None] + z @ self.spread.T)

    @jax.jit(static_argnums=2)
    def _sample(self, key: Array, n: int) -> Array:
        return self._from_normal(jax.random.normal(key, (n, self.spread.shape[1])))

    def _chains(self) -> Array:
        return self._sample(jax.random.key(0), _DRAWS)[None]

    def _describe(self) -> str:
        distance = f"distance from the posterior about {self.diagnostics.distance:.2f}"
        return f"Laplace approximation on the {self.scale} scale, {distance}"

    def _problems(self) -> list[str]:
        return self.diagnostics.search.problems() or [
            "The posterior is far from normal: the total-variation distance of the Laplace "
            f"approximation is about {self.diagnostics.distance:.2f}. Use bj.infer."
        ]


@jax.jit
def _constrained(loc: Array, spread: Array, support: Interval) -> Distribution:
    free = Normal(loc, jnp.sqrt(jnp.sum(spread**2, -1)))
    is_real = support.lower is None and support.upper is None
    return free if is_real else ConstrainedNormal(free, support)


@functools.lru_cache(maxsize=32)
def _probes(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Fixed opposite pairs of standardised points, spread wide; and their log weights."""
    pairs, widening = _PROBES // 2, 1 + 1 / size
    directions = np.random.default_rng(0).normal(size=(pairs, size))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    radii = np.sqrt(2 * gammaincinv(size / 2, (np.arange(pairs) + 0.5) / pairs))
    points = widening * radii[:, None] * directions
    return np.concatenate([points, -points]), np.tile(radii**2 / 2, 2)


def _compare(target: Target, centre: Array, spread: Array, peak: Array) -> tuple[Array, Array]:
    """The distance and the error in log evidence, by importance sampling at the probes."""
    points, log_weights = _probes(len(centre))
    log_density, size = target.prepare(), batch_size(target.width)
    heights = map_in_batches(log_density, centre[None] + points @ spread.T, size)
    exact = jnp.where(jnp.isnan(heights), -jnp.inf, heights - peak) + log_weights
    normal = log_weights - np.sum(points**2, 1) / 2
    distance = jnp.sum(jnp.abs(jax.nn.softmax(exact) - jax.nn.softmax(normal))) / 2
    shift = jax.nn.logsumexp(exact) - jax.nn.logsumexp(normal)
    return jnp.nan_to_num(distance, nan=1.0), jnp.abs(shift) + distance**2


def _check(target: Target, optimum: Optimum, start: Array) -> Search:
    peak = as_peak(target, optimum, start)
    return check_propriety(dataclasses.replace(target, jacobian=True), peak, traced=True)


@jax.jit
def _fit(target: Target, start: Array, fingerprint: Array) -> LaplacePosterior:
    optimum = maximise(target, start, dense=True)
    check = vmap_in_batches(_check, batch_size(target.width * _PROBES))
    search = check(*jax.lax.stop_gradient((target, optimum, start)))
    converged, size = search.status == Status.CONVERGED, len(start)
    valid = jnp.where(converged, 1.0, jnp.nan)
    loc, found = valid * optimum.point, target.evaluate(optimum.point)
    spread = valid * solve_lower(optimum.root, jnp.eye(size)).T
    log_volume = size * LOG_2PI / 2 - jnp.sum(jnp.log(jnp.diagonal(optimum.root)))
    log_evidence, supports = valid * optimum.value + log_volume, found.supports
    compare = vmap_in_batches(_compare, batch_size(target.width * _PROBES))
    distance, error = compare(*jax.lax.stop_gradient((target, loc, spread, optimum.value)))
    if not target.jacobian:
        # At a stationary point Hessians transform linearly, so one search serves both scales.
        loc, linear = jax.linearize(lambda x: target.evaluate(x).values, loc)
        spread, log_evidence = jax.vmap(linear, 1, 1)(spread), log_evidence + found.log_jacobian
        supports = tuple(real(shape) for shape in target.layout.shapes)
    return LaplacePosterior(
        ok=converged & (distance <= MAX_DISTANCE),
        diagnostics=LaplaceDiagnostics(valid * distance, search),
        log_evidence=log_evidence,
        log_evidence_error=valid * error,
        method="laplace",
        **target.identity(fingerprint),
        loc=loc,
        spread=spread,
        supports=supports,
        scale="unconstrained" if target.jacobian else "natural",
    )


def laplace(
    model: AbstractModel,
    data: Any = None,
    *,
    scale: Literal["unconstrained", "natural"] = "unconstrained",
    init: Mapping[str, Any] | None = None,
) -> LaplacePosterior:
    """Approximate the posterior by N(mode, H⁻¹), with H the exact negative Hessian at the mode.

    The log evidence is g(mode) + (d / 2) log 2π - ½ log det H, with g the log joint density. The
    result is differentiable in the data and hyperparameters. It describes the one mode that the
    search reaches; `mcmc` looks for others.

    Args:
        scale: Where the law is normal. On the unconstrained scale the mode and Hessian include the
            Jacobian, and marginals respect the supports. On the natural scale the mode is
            `map_estimate`, and marginals are normal even beyond a bound.
        init: Starting values for some or all parameters.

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
    posterior = _fit(problem.target, problem.start, problem.fingerprint)
    check_finite(problem, posterior.diagnostics.search.status)
    return posterior._warn()
