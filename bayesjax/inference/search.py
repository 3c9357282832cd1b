"""How a search for a maximum ended, in numbers and in words."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..models.binding import Layout
from ..models.problem import Problem
from ..models.target import Target
from ..numerics.linalg.dense import solve_lower
from ..numerics.newton import Optimum, Status
from ..tracing.inputs import Array, is_traced


class Search(eqx.Module):
    """How the search for a maximum ended.

    Attributes:
        status: 1 converged, 2 Hessian not positive definite, 3 no finite maximum, 4 stalled,
            5 nothing finite found, 6 the posterior is improper.
        steps: The number of iterations.
        suspects: Which unconstrained coordinates a failure involves.
        rough: Along which the density is too rough to tell where its modes are.
    """

    status: Array
    steps: Array
    suspects: Array
    rough: Array
    free: Layout = eqx.field(static=True)
    flat: bool = eqx.field(static=True, default=False)  # a density under an improper prior

    @property
    def is_improper(self) -> Array:
        """Whether the posterior is known to have no finite integral."""
        is_level = (self.status == Status.SINGULAR) | (self.status == Status.ESCAPING)
        return (self.status == Status.ENDLESS) | (is_level & self.flat)

    @classmethod
    def ended(cls, status: Array, free: Layout) -> Search:
        """A search that took no step."""
        nowhere = np.zeros(free.size, bool)
        return cls(status, np.int64(0), nowhere, nowhere, free)

    @property
    def is_resolved(self) -> Array:
        return ~self.rough.any(-1)

    @property
    def is_conclusive(self) -> Array:
        """Whether no route can pass after it, so that its problems are all there is to say."""
        return self.is_improper | (self.status == Status.NOT_FINITE) | ~self.is_resolved

    def problems(self) -> list[str]:
        if not self.is_resolved and not self.is_improper:
            return [
                f"The density is too rough in {self.free.describe(self.rough)} to tell where its "
                "modes are: it oscillates or jumps. Narrow the prior to the values that the data "
                "can resolve. Under a transformation, try a plain call, which looks closer."
            ]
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
    suspects |= optimum.idle & (optimum.status == Status.ESCAPING)
    suspects &= optimum.status != Status.CONVERGED
    flat = target.jacobian and bool(target.improper)
    return Search(optimum.status, optimum.steps, suspects, suspects & False, target.free, flat)


def check_finite(problem: Problem, status: Array) -> None:
    if not is_traced(status) and int(status) == Status.NOT_FINITE:
        problem.raise_not_finite()
