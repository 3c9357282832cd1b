"""A model and its observations, checked and traced for a numerical route."""

from collections.abc import Mapping
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.supports import Interval, Support
from ..numerics.newton import scatter
from ..tracing.faults import find_singularity
from ..tracing.inputs import Array, first_offender, is_traced
from ..tracing.loops import transforming
from ..tracing.program import Program
from .binding import Binding, flatten
from .data import Data
from .jeffreys import JeffreysTerm
from .model import AbstractModel, Params
from .target import Evaluation, Target


class Problem(Binding):
    """A model and its observations, ready for a numerical route.

    Attributes:
        target: What the numerical routes take.
        start: The unconstrained point at which searches begin.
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
        self.law: Any = None  # of the observations, without its arrays
        program = self.trace(self._evaluate, self.free.size, is_density=True)
        if None in self.propriety:
            _refuse_outer_broadcast(program, self.data)
        self.target = Target(
            program,
            JeffreysTerm.bind(self, program) if self._blocks else None,
            self.layout,
            self.free,
            jacobian,
            self.propriety,
            outward=self.for_users(map(_outward, self.supports)),
            landscape=self.model.landscape(prior),
            is_discrete=None if self.law is None else self.law.is_discrete,
            notes=model.notes,
        )
        self.start = self.complete(init, "init")
        if not transforming(program, self.start):
            self._refuse_open_edges()
            if init is None and (guess := model.guess(self._raw)) is not None:
                self.start = guess

    def _evaluate(self, x: Array) -> Evaluation:
        params, entries, slopes = self.from_free(x)
        terms, law = self.model.terms(params, entries, self.data)
        *priors, likelihood = terms.values()
        prior, likelihood, jacobian, values = _combine(
            priors, likelihood, slopes, [*params.values()]
        )
        self.law, supports = jax.tree.map(lambda _: None, law), self.supports_for_users(entries)
        return Evaluation(
            prior + likelihood if self._prior else likelihood,
            prior,
            jacobian,
            values,
            supports,
            law if self._blocks else None,
            False if law is None else law._is_at_limit(),
        )

    def _terms_at(self, x: Array) -> tuple[Params, dict[str, Array]]:
        """The parameters and the terms of the log density, by running the model itself."""
        params, entries, _ = self.from_free(jnp.asarray(x))
        return params, self.model.terms(params, entries, self.data)[0]

    def _refuse_open_edges(self) -> None:
        """Refuse an observation at an end of the support that has no finite density."""
        if (edges := self.data.edges) is None:
            return
        y, (on_edge, support) = np.asarray(self.data.observations), edges
        y = y.min(-1) if self.law.event_ndim else y
        for count in range(2):
            terms = self._terms_at(self.start + 0.1 * scatter(count, self.free.size))[1]
            on_edge = on_edge & np.isinf([*terms.values()][-1])
        if on_edge.any():
            raise ValueError(
                f"data['y'] has {first_offender(y, ~on_edge)}, but the support of "
                f"{type(self.law).__name__} is {support}, without that end. Use a "
                "likelihood that gives such a value a probability of its own, or leave the row out."
            )

    def raise_nan_gradient(self, x: Array) -> None:
        """Name the operation that has no finite slope at a point, if there is one."""
        if (fault := find_singularity(self.target.program, x)) is None:
            return
        rows = [
            f"{path} has {np.asarray(array)[fault.element]:g}"
            for path, array in self.data.arrays.items()
            if any(np.array_equal(array, constant) for constant in fault.constants)
        ]
        place = f" at index {', '.join(map(str, fault.element))}" if fault.element else ""
        raise ValueError(
            f"The log density is finite, but its gradient is NaN: {fault.operation}"
            f"({', '.join(f'{value:g}' for value in fault.operands)}) at {fault.source} has no "
            f"finite slope{place}{', where ' * bool(rows)}{' and '.join(rows)}. Give it a harmless "
            "input there, as in jnp.where(x > 0, f(jnp.where(x > 0, x, 1.0)), limit)."
        )

    def raise_not_finite(self) -> NoReturn:
        """Say why no finite point was found."""
        self.data.require(np.isfinite, self.target.program.constants, "The data must be finite.")
        if self.target.jeffreys is not None:
            self.target.jeffreys.refuse_if_singular(self.target.program, self.start, self.free)
        (params, terms), cause = self._terms_at(self.start), None
        for label, term in reversed(terms.items()):
            if not is_traced(term) and not (finite := np.isfinite(term)).all():
                cause = f"{label} is {first_offender(term, finite).replace(' (missing)', '')}"
        if cause is None:
            self.raise_nan_gradient(np.asarray(self.start))
            cause = "The gradient or Hessian of the log density is NaN or infinite"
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
def _combine(priors: list, likelihood: Array, slopes: list, values: list) -> tuple[Array, ...]:
    totals = (sum(map(jnp.sum, parts), jnp.zeros(())) for parts in (priors, [likelihood], slopes))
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
