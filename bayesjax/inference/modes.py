"""Point estimates: the posterior mode and the maximum-likelihood estimate."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..models.binding import Layout
from ..models.model import AbstractModel, Params
from ..models.target import Problem, Target
from ..numerics.inputs import Array, is_traced
from ..numerics.linalg import solve_lower
from ..numerics.maximise import maximise
from ..numerics.newton import Optimum, Status
from .result import Result


class Search(eqx.Module):
    """How the search for a maximum ended.

    Attributes:
        status: 1 converged, 2 Hessian not positive definite, 3 no finite maximum, 4 stalled,
            5 nothing finite found, 6 the posterior is improper.
        steps: The number of iterations.
        suspects: Which unconstrained coordinates a failure involves.
    """

    status: Array
    steps: Array
    suspects: Array
    free: Layout = eqx.field(static=True)
    flat: bool = eqx.field(static=True, default=False)  # a density under an improper prior

    @property
    def is_improper(self) -> Array:
        """Whether the posterior is known to have no finite integral."""
        is_level = (self.status == Status.SINGULAR) | (self.status == Status.ESCAPING)
        return (self.status == Status.ENDLESS) | (is_level & self.flat)

    def problems(self) -> list[str]:
        names = self.free.describe(self.suspects)
        return ["The posterior is improper."] * bool(self.is_improper) + {
            Status.ENDLESS: [
                f"Its density does not fall off in {names}, which are not identified: the data are "
                "too few, or separated. Give them proper priors."
            ],
            Status.SINGULAR: [
                f"The Hessian is not positive definite: {names} are not identified, or only in "
                "combination. Drop one, give them proper priors, or centre collinear covariates."
            ],
            Status.ESCAPING: [
                f"There is no finite maximum: the log density levels off as {names} run to "
                "infinity or to a bound, as under separation. Give them proper, tighter priors."
            ],
            Status.STALLED: [
                f"The search for a maximum did not converge in {names}. The density may have a "
                "kink, or be unbounded, as a centred hierarchical model is at a scale of zero."
            ],
            Status.NOT_FINITE: ["The log density is NaN or infinite at every point tried."],
        }.get(Status(int(self.status)), [])


def assess(optimum: Optimum, target: Target) -> Search:
    """Find the coordinates behind a failure."""
    root, suspects = jax.lax.stop_gradient(optimum.root), optimum.drift != 0
    if root.ndim == 2:
        # Variance inflation factors: the damped Hessian's inverse is huge along its null space.
        inflation = jnp.sum(solve_lower(root, jnp.eye(len(root))) ** 2, 0) * jnp.sum(root**2, 1)
        inflated = inflation > 1e-4 * jnp.max(inflation)
        suspects = jnp.where(optimum.status == Status.SINGULAR, inflated, suspects)
    suspects &= optimum.status != Status.CONVERGED
    flat = target.jacobian and bool(target.improper)
    return Search(optimum.status, optimum.steps, suspects, target.free, flat)


def check_finite(problem: Problem, status: Array) -> None:
    if not is_traced(status) and int(status) == Status.NOT_FINITE:
        problem.raise_not_finite()


class Mode(Result):
    """A maximum of the posterior density or of the likelihood.

    Attributes:
        params: The estimate, as a dict; NaN where there is none.
        log_density: The value there.
        on_boundary: Whether the maximum is on the edge of a support. That is an answer, good to
            about 1e-10, but it has no derivative.
        diagnostics: How the search ended.
    """

    values: Array
    log_density: Array
    on_boundary: Array
    diagnostics: Search
    layout: Layout = eqx.field(static=True)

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
        return f"Mode({', '.join(parts)}; {self._status()}{edge})"


@jax.jit
def find_mode(target: Target, start: Array) -> Mode:
    optimum = maximise(target, start)
    found = target.evaluate(optimum.point)
    drifts = zip(found.supports, target.free.split(optimum.drift).values(), strict=True)
    settles = jnp.array([(s.is_bounded(drift) | (drift == 0)).all() for s, drift in drifts]).all()
    on_boundary = (optimum.status == Status.ESCAPING) & settles
    ok = (optimum.status == Status.CONVERGED) | on_boundary
    valid, search = jnp.where(ok, 1.0, jnp.nan), assess(optimum, target)
    return Mode(ok, valid * found.values, valid * optimum.value, on_boundary, search, target.layout)


def _estimate(problem: Problem) -> Mode:
    mode = find_mode(problem.target, problem.start)
    check_finite(problem, mode.diagnostics.status)
    return mode._warn()


def map_estimate(
    model: AbstractModel, data: Any = None, *, init: Mapping[str, Any] | None = None
) -> Mode:
    """The local maximum of the posterior density on the parameters' own scale, with no Jacobian.

    Uses Newton's method with exact derivatives, or L-BFGS above 500 dimensions. The answer does not
    depend on the units of covariates, and is differentiable in the data and hyperparameters.

    Args:
        init: Starting values for some or all parameters.
    """
    return _estimate(Problem(model, data, init, jacobian=False))


def mle(model: AbstractModel, data: Any = None, *, init: Mapping[str, Any] | None = None) -> Mode:
    """The maximum-likelihood estimate. The prior only supplies the supports.

    A `LogDensity` has no separate prior, so its whole function is taken as the log likelihood.
    """
    return _estimate(Problem(model, data, init, jacobian=False, prior=False))
