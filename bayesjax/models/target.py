"""A model and its data as a function of one unconstrained vector: what every route works on."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import numpy as np

from ..distributions.supports import Support, is_whole_line
from ..numerics.newton import Status
from ..tracing.inputs import Array, namespace
from ..tracing.program import Program
from ..tracing.rows import map_rows
from .binding import Layout
from .jeffreys import JeffreysTerm
from .model import Landscape


class Evaluation(NamedTuple):
    log_density: Array  # without Jeffreys' prior
    log_prior: Array  # likewise; 0 for a model that does not set its prior apart
    log_jacobian: Array
    values: Array  # all parameters on their own scale, flattened
    supports: tuple[Support, ...]
    law: Any  # of the observations, if Jeffreys' prior needs it
    at_limit: Array  # whether that law has become its family's limit, as a t does the normal


class Target(eqx.Module):
    """The traced model. Equal code compiles once, whatever the data and hyperparameters."""

    program: Program
    jeffreys: JeffreysTerm | None
    layout: Layout = eqx.field(static=True)  # of the parameters
    free: Layout = eqx.field(static=True)  # of their unconstrained coordinates
    jacobian: bool = eqx.field(static=True)  # whether this is the density of those coordinates
    proper: tuple[bool | None, ...] = eqx.field(static=True)  # each prior; None if not known
    # For a parameter with one bound, the sign of the way to infinity; else 0.
    outward: tuple[int, ...] = eqx.field(static=True)
    landscape: Landscape = eqx.field(static=True)
    is_discrete: bool | None = eqx.field(static=True)  # of the observations; None if not known
    notes: tuple[str, ...] = eqx.field(static=True)

    def prepare(self) -> Callable[[Array], Array]:
        """The log density as a function. Call this outside loops, and its result inside."""
        evaluate = self.program.prepare()
        log_prior = self.jeffreys and self.jeffreys.prepare(self.program)

        def log_density(x: Array) -> Array:
            result = evaluate(x)
            total = result.log_density + log_prior(x) if log_prior else result.log_density
            return total + result.log_jacobian if self.jacobian else total

        return log_density

    def prepare_rough(self) -> Callable[[Array], Array] | None:
        """The log density without the curvature of Jeffreys' prior, if slight and costly."""
        if (
            self.jeffreys is None
            or self.program.width < 20 * self.free.size
            or self.width * self.free.size < 10**5
        ):
            return None
        rest = dataclasses.replace(self, jeffreys=None).prepare()
        with_slope = jax.value_and_grad(self.jeffreys.prepare(self.program))

        def log_density(x: Array) -> Array:
            value, slope = with_slope(fixed := jax.lax.stop_gradient(x))
            return rest(x) + value + slope @ (x - fixed)

        return log_density

    def evaluate(self, x: Array) -> Evaluation:
        return self.program.prepare()(x)

    def heights(self, points: Array) -> Array:
        """The log density at each row, with -inf for NaN and at a pole."""
        heights = map_rows(self, points)
        return namespace(heights).where(heights < np.inf, heights, -np.inf)

    def log_priors(self, points: Array) -> Array:
        """The log prior density of the unconstrained coordinates at each row, or -inf."""
        logs = map_rows(self.program, points, _without_likelihood)[1]
        return namespace(logs).where(logs < np.inf, logs, -np.inf)

    def constrain(self, points: Array) -> Array:
        """The parameters on their own scale, for each row."""
        if self.is_real.all():
            return points
        return map_rows(self.program, points, _without_likelihood)[0]

    @property
    def is_real(self) -> np.ndarray:
        """Which unconstrained coordinates are parameters themselves."""
        supports = self.program.code.varies.supports
        plain = list(map(is_whole_line, supports))
        return np.repeat(np.array(plain, bool), list(map(math.prod, self.free.shapes)))

    @property
    def is_smooth(self) -> bool:
        return self.landscape != "unknown"

    @property
    def begins_locally(self) -> bool:
        """Whether one search is tried before any wide one."""
        return self.landscape in ("unimodal", "costly")

    def is_settled_by(self, status: Array) -> bool:
        """Whether a first search that ended so leaves nothing to look for."""
        if self.landscape == "unimodal":
            return int(status) != Status.STALLED
        return self.landscape == "costly" and int(status) in (Status.CONVERGED, Status.NOT_FINITE)

    @property
    def width(self) -> int:
        return self.program.width * (1 if self.jeffreys is None else self.free.size)

    @property
    def has_moving_supports(self) -> bool:
        """Whether the bounds of some parameter depend on another."""
        return any(jax.tree.leaves(self.program.code.varies.supports))

    @property
    def improper(self) -> tuple[str, ...]:
        """The parameters whose priors are known to be improper."""
        return tuple(x for x, ok in zip(self.layout.names, self.proper, strict=True) if ok is False)

    def identity(self, fingerprint: Array) -> dict[str, Any]:
        """The fields by which a posterior says what it is a posterior of."""
        proper = None if None in self.proper else all(self.proper)
        names = {"layout": self.layout, "improper": self.improper, "notes": self.notes}
        return {
            "fingerprint": fingerprint,
            "proper": proper,
            "is_discrete": self.is_discrete,
            **names,
        }


def _without_likelihood(result: Evaluation) -> tuple[Array, Array]:
    return result.values, result.log_prior + result.log_jacobian
