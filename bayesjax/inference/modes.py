"""The maximum of the likelihood, of the restricted likelihood, or of the posterior density."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.supports import real
from ..latent.marginalize import MarginalModel
from ..models.binding import flatten
from ..models.model import AbstractModel, require_likelihood
from ..models.problem import Problem
from ..models.target import Evaluation, Target
from ..numerics.linalg.dense import cholesky, solve_lower
from ..numerics.maximise import maximise
from ..numerics.newton import Status
from ..tracing.inputs import Array, is_traced
from ..tracing.loops import transforming
from .fit import Fit, Uncertainty
from .integrated import with_latent_values
from .peaks import Peak, as_peak
from .search import Search as Search  # stored pickles look for it here
from .search import check_finite
from .survey import highest_peak

# A logarithm or a logit with a greater standard error is too near its boundary for a normal law.
_WIDEST = 1.5


class Mode(Fit):
    """The `Fit` of a model with nothing integrated out, which prints in one line."""

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.ok):
            return f"Mode({self._status()})"
        with np.printoptions(threshold=12, precision=6):
            parts = [
                f"{k}={np.array2string(v)}"
                for k, v in self.layout.split(np.asarray(self.values)).items()
            ]
        edge = ", on the boundary" * bool(self.on_boundary)
        return "\n".join([f"Mode({', '.join(parts)}; {self._status()}{edge})", *self.notes])


def _uncertainty(
    target: Target, peak: Peak, top: Evaluation, is_free: jax.Array, valid: jax.Array
) -> Uncertainty | None:
    """From the curvature in the coordinates that are not on a boundary."""
    if peak.cholesky.ndim == 1:
        return None
    rows = peak.cholesky * is_free[:, None]
    factor = cholesky(rows @ rows.T + jnp.diag(~is_free))
    spread = valid * solve_lower(factor, jnp.diag(is_free.astype(float))).T
    is_known = is_free & (target.is_real | (jnp.linalg.norm(spread, axis=1) < _WIDEST))
    if not target.has_moving_supports:
        return Uncertainty(valid * peak.top, spread, is_known, top.supports)
    # A support that depends on another parameter leaves only the parameters' own scale.
    linear = jax.linearize(lambda x: target.evaluate(x).values, peak.top)[1]
    supports = tuple(real(shape) for shape in target.layout.shapes)
    is_known = jnp.full(len(top.values), is_known.all())
    return Uncertainty(valid * top.values, jax.vmap(linear, 1, 1)(spread), is_known, supports)


@jax.jit(static_argnums=2)
def _as_mode(target: Target, peak: Peak, method: str, fingerprint: Array) -> Mode:
    top, search = target.evaluate(peak.top), peak.search
    # A search can leap so far toward a family's limit that its last steps only polish the rest.
    polished = jnp.where(abs(peak.heading) < 1e-5 * abs(peak.top), 0.0, peak.heading)
    has_leapt = ~target.is_real & (peak.top > 30) & top.at_limit
    heading = jnp.where(has_leapt.any(), jnp.where(has_leapt, 1.0, polished), peak.heading)
    drifts = zip(top.supports, target.free.split(heading).values(), strict=True)
    endless = flatten((drift != 0) & ~support.is_bounded(drift) for support, drift in drifts) > 0
    # One parameter may run to infinity, if the law then has a limit.
    settles = (endless.sum() <= top.at_limit) & peak.is_identified
    on_boundary = (search.status == Status.ESCAPING) & settles
    is_maximum = (search.status == Status.CONVERGED) | on_boundary
    valid, values = jnp.where(is_maximum, 1.0, jnp.nan), top.values
    if target.program.code.varies.at_limit:
        beyond = target.evaluate(peak.top + endless * jnp.sign(heading)).values
        is_infinite = on_boundary & (beyond != values)
        values = jnp.where(is_infinite, jnp.sign(beyond - values) * jnp.inf, values)
    is_free = ~on_boundary | ((heading == 0) & ~search.suspects)
    log_likelihood = peak.height if target.jeffreys is None else top.log_density
    return Mode(
        ok=is_maximum & search.is_resolved,
        values=valid * values,
        log_density=valid * peak.height,
        on_boundary=on_boundary,
        diagnostics=search,
        log_likelihood=valid * (log_likelihood - (top.log_prior if method == "map" else 0.0)),
        fingerprint=fingerprint,
        uncertainty=_uncertainty(target, peak, top, is_free, valid),
        layout=target.layout,
        notes=target.notes,
        method=method,
        is_discrete=target.is_discrete,
    )


@jax.jit(static_argnums=2)
def find_mode(target: Target, start: Array, method: str = "map", fingerprint: Array = None) -> Mode:
    """The local maximum that the search reaches from `start`."""
    return _as_mode(target, as_peak(target, maximise(target, start), start), method, fingerprint)


def _highest_mode(problem: Problem, method: str) -> Mode:
    target, about = problem.target, (method, problem.fingerprint)
    if transforming(target, problem.start):
        return find_mode(target, problem.start, *about)
    if target.begins_locally:
        mode = find_mode(target, problem.start, *about)
        if target.is_settled_by(mode.diagnostics.status):
            return mode
    return _as_mode(target, highest_peak(problem).main, *about)


def as_fitted(model: Any, method: str, nodes: int | None) -> AbstractModel:
    """The model whose density a method maximises, with what it declares integrated out."""
    if isinstance(model, MarginalModel):
        nodes = model.nodes if nodes is None else nodes
    base = getattr(model, "base", model)
    latent = [*getattr(model, "latent", ()), *getattr(base, "latent", ())]
    flat = require_likelihood(base, "reml").coefficients if method == "reml" else ()
    if method == "reml" and not flat:
        raise ValueError("reml integrates out the coefficients: name them as Model(coefficients=).")
    if not latent and not flat:
        if nodes is not None:
            raise ValueError("nodes is for latent values: name them as Model(latent=).")
        return model
    if method == "reml" and set(base.names) <= {*latent, *flat}:
        raise ValueError("The model has no scale for reml to estimate. Use bj.mle.")
    return MarginalModel(base, [*latent, *flat], nodes, flat)


def estimate(model: Any, data: Any, init: Any, method: str, nodes: int | None) -> Fit:
    model = as_fitted(model, method, nodes)
    problem = Problem(model, data, init, jacobian=False, prior=method == "map")
    fit: Fit = _highest_mode(problem, method)
    check_finite(problem, fit.diagnostics.status)
    if isinstance(model, MarginalModel):
        fit = with_latent_values(problem, fit, data)
    return fit._warn()


def map_estimate(
    model: AbstractModel,
    data: Any = None,
    *,
    init: Mapping[str, Any] | None = None,
    nodes: int | None = None,
) -> Fit:
    """The maximum of the posterior density on the parameters' own scale, with no Jacobian.

    Uses Newton's method with exact derivatives, or L-BFGS above 500 dimensions. The answer does not
    depend on the units of covariates, and is differentiable in the data and hyperparameters.
    A plain call goes on to look for higher modes. Under a transformation the maximum is local.

    Args:
        model: Any values that it declares as `latent` are integrated out.
        init: Where the search begins, for some or all of the other parameters.
        nodes: For that integral, as in `marginalize`.
    """
    return estimate(model, data, init, "map", nodes)


def mle(
    model: AbstractModel,
    data: Any = None,
    *,
    init: Mapping[str, Any] | None = None,
    nodes: int | None = None,
) -> Fit:
    """The maximum-likelihood estimate, found as in `map_estimate`.

    Latent values are integrated out under their priors. The other priors supply the supports, and
    show where to look. A `LogDensity` has no separate prior, so its whole function is taken as the
    log likelihood.
    """
    return estimate(model, data, init, "ml", nodes)


def reml(
    model: AbstractModel,
    data: Any = None,
    *,
    init: Mapping[str, Any] | None = None,
    nodes: int | None = None,
) -> Fit:
    """Restricted maximum likelihood: `mle` with the coefficients integrated out under a flat prior.

    That removes the bias that estimating them gives to the scales.

    >>> fit = bj.reml(*bj.glm("y ~ 1", {"y": [1, 2, 3, 6]}))
    >>> print(f"{fit.params['sigma'] ** 2:.6f}", fit["Intercept"].interval(0.95))
    4.666667 [-0.437435, 6.43743]
    """
    return estimate(model, data, init, "reml", nodes)
