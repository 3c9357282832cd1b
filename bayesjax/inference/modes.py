"""Point estimates: the posterior mode and the maximum-likelihood estimate."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..models.binding import Layout, flatten
from ..models.model import AbstractModel, Params
from ..models.problem import Problem
from ..models.target import Target
from ..numerics.maximise import maximise
from ..numerics.newton import Status
from ..tracing.inputs import Array, is_traced
from ..tracing.loops import transforming
from .peaks import Peak, as_peak
from .result import Result
from .search import Search, check_finite
from .survey import highest_peak


class Mode(Result):
    """A maximum of the posterior density or of the likelihood.

    Attributes:
        params: The estimate, as a dict; NaN where there is none.
        log_density: The value there.
        on_boundary: Whether the maximum is on the edge of a support. That is an answer, good to
            about 1e-10, but it has no derivative. A shape is infinite if the best law is its
            family's limit, as the Poisson is the negative binomial's.
        diagnostics: How the search ended.
    """

    values: Array
    log_density: Array
    on_boundary: Array
    diagnostics: Search
    layout: Layout = eqx.field(static=True)
    notes: tuple[str, ...] = eqx.field(static=True)

    @property
    def params(self) -> Params:
        return self.layout.split(self.values)

    def _problems(self) -> list[str]:
        return self.diagnostics.problems()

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


@jax.jit
def _as_mode(target: Target, peak: Peak) -> Mode:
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
    fields = valid * values, valid * peak.height, on_boundary, search
    return Mode(is_maximum & search.is_resolved, *fields, target.layout, target.notes)


@jax.jit
def find_mode(target: Target, start: Array) -> Mode:
    """The local maximum that the search reaches from `start`."""
    return _as_mode(target, as_peak(target, maximise(target, start), start))


def _highest_mode(problem: Problem) -> Mode:
    target = problem.target
    if transforming(target, problem.start):
        return find_mode(target, problem.start)
    if target.landscape == "unimodal":
        mode = find_mode(target, problem.start)
        if int(mode.diagnostics.status) != Status.STALLED:
            return mode
    return _as_mode(target, highest_peak(problem).main)


def _estimate(problem: Problem) -> Mode:
    mode = _highest_mode(problem)
    check_finite(problem, mode.diagnostics.status)
    return mode._warn()


def map_estimate(
    model: AbstractModel, data: Any = None, *, init: Mapping[str, Any] | None = None
) -> Mode:
    """The maximum of the posterior density on the parameters' own scale, with no Jacobian.

    Uses Newton's method with exact derivatives, or L-BFGS above 500 dimensions. The answer does not
    depend on the units of covariates, and is differentiable in the data and hyperparameters.
    A plain call goes on to look for higher modes. Under a transformation the maximum is local.

    Args:
        init: Where the search begins, for some or all parameters.
    """
    return _estimate(Problem(model, data, init, jacobian=False))


def mle(model: AbstractModel, data: Any = None, *, init: Mapping[str, Any] | None = None) -> Mode:
    """The maximum-likelihood estimate, found as in `map_estimate`.

    The prior supplies the supports, and shows where to look. A `LogDensity` has no separate
    prior, so its whole function is taken as the log likelihood.
    """
    return _estimate(Problem(model, data, init, jacobian=False, prior=False))
