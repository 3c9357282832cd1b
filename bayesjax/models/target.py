"""A model and its data as a function of one unconstrained vector: what every route works on."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.supports import Interval, Support
from ..numerics.inputs import Array, first_offender, is_traced, namespace
from ..numerics.program import Program
from ..numerics.rows import map_rows
from .binding import Binding, Layout, flatten
from .data import Data, fingerprint
from .jeffreys import JeffreysTerm
from .model import AbstractModel


class Evaluation(NamedTuple):
    log_density: Array  # without Jeffreys' prior
    log_jacobian: Array
    values: Array  # all parameters on their own scale, flattened
    supports: tuple[Support, ...]
    law: Any  # of the observations, if Jeffreys' prior needs it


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

    def constrain(self, points: Array) -> Array:
        """The parameters on their own scale, for each row."""
        is_real = not jax.tree.leaves(supports := self.program.code.varies.supports)
        if is_real and all(isinstance(support, Interval) for support in supports):
            return points
        return map_rows(self.program, points, _values)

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
        names = {"layout": self.layout, "improper": self.improper}
        return {"fingerprint": fingerprint, "proper": proper, **names}


def _values(result: Evaluation) -> Array:
    return result.values


class Problem(Binding):
    """A model and its observations, ready for a numerical route.

    Attributes:
        target: What the numerical routes take.
        start: The unconstrained point at which searches begin.
        fingerprint: A hash of the observations.
    """

    def __init__(
        self,
        model: AbstractModel,
        data: Any,
        init: Mapping[str, Any] | None = None,
        *,
        jacobian: bool = True,
        prior: bool = True,
        allow_empty: bool = False,
    ) -> None:
        super().__init__(model, data)
        if self.free.size == 0 and not allow_empty:
            raise ValueError("The model has no free parameter. For its evidence, use bj.infer.")
        self._prior, self._blocks = prior, getattr(model, "blocks", ()) if prior else ()
        program = self.trace(self._evaluate, self.free.size)
        if None in self.propriety:
            _refuse_outer_broadcast(program, self.data)
        jeffreys = JeffreysTerm.bind(self, program) if self._blocks else None
        outward = self.for_users(map(_outward, self.supports))
        self.target = Target(
            program, jeffreys, self.layout, self.free, jacobian, self.propriety, outward
        )
        self.start = self.complete(init, "init")
        self.fingerprint = fingerprint(self.data.observations)

    def _evaluate(self, x: Array) -> Evaluation:
        params, entries, slopes = self.from_free(x)
        terms, law = self.model.terms(params, entries, self.data)
        chosen = list(terms.values())[0 if self._prior else -1 :]
        density, jacobian, values = _combine(chosen, slopes, list(params.values()))
        law = law if self._blocks else None
        return Evaluation(density, jacobian, values, self.supports_for_users(entries), law)

    def raise_not_finite(self) -> NoReturn:
        """Say why no finite point was found, by running the model on concrete values."""
        self.data.require(np.isfinite, self.target.program.constants, "The data must be finite.")
        if self.target.jeffreys is not None:
            self.target.jeffreys.refuse_if_singular(self.target.program, self.start, self.free)
        params, entries, _ = self.from_free(jnp.asarray(self.start))
        cause = "The gradient or Hessian of the log density is NaN or infinite"
        for label, term in reversed(self.model.terms(params, entries, self.data)[0].items()):
            if not is_traced(term) and not (finite := np.isfinite(term)).all():
                cause = f"{label} is {first_offender(term, finite).replace(' (missing)', '')}"
        with np.printoptions(threshold=6, precision=4):
            where = ", ".join(f"{name} = {np.asarray(value)}" for name, value in params.items())
        raise ValueError(
            f"{cause} at the start ({where}), and it is not finite at 80 other points either. "
            "Check the supports and the data, or give a valid point as init={...}."
        )


def _outward(support: Support) -> int:
    if not isinstance(support, Interval):
        return 0
    return (support.upper is None) - (support.lower is None)


# Compiled only so that tracing, which every plain call repeats, has less to do.
@jax.jit
def _combine(terms: list[Array], slopes: list[Array], values: list[Array]) -> tuple[Array, ...]:
    totals = (sum(map(jnp.sum, parts), jnp.zeros(())) for parts in (terms, slopes))
    return *totals, flatten(values)


def _refuse_outer_broadcast(program: Program, data: Data) -> None:
    """Catch n observations meeting n predictions in an n × n table, in a hand-written density."""
    shapes = [array.shape for array in data.arrays.values()]
    for n in program.code.outer_lengths - {1}:
        if (n, n) in shapes or not {(n,), (n, 1)} & set(shapes):
            continue
        raise ValueError(
            f"The log density combines data and predictions of shapes ({n},) and ({n}, 1), which "
            f"broadcast to ({n}, {n}) and count each observation {n} times. Flatten the column "
            "with .ravel(), or if the table is meant, expand both with jnp.broadcast_to."
        )
