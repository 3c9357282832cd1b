"""A model and its data as a function of one unconstrained vector: what every route works on."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.supports import Support
from ..numerics.inputs import (
    Array,
    UnknownNameError,
    as_float,
    first_offender,
    is_traced,
    require,
    require_float64,
    suggest,
)
from ..numerics.program import Program, trace
from .data import Data, fingerprint
from .model import AbstractModel, Params, support_of


class Layout(NamedTuple):
    """The names and shapes of the parts of a vector, in the user's order."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def split(self, vector: Array) -> Params:
        """Cut up the last axis."""
        parts, start = {}, 0
        for name, shape in zip(self.names, self.shapes, strict=True):
            start += (size := math.prod(shape))
            parts[name] = vector[..., start - size : start].reshape((*vector.shape[:-1], *shape))
        return parts

    def labels(self) -> list[str]:
        """A label such as "beta[0]" for each entry of the vector."""
        return [
            f"{name}[{','.join(map(str, index))}]" if shape else str(name)
            for name, shape in zip(self.names, self.shapes, strict=True)
            for index in np.ndindex(shape)
        ]

    def describe(self, chosen: Array) -> str:
        """The labels of the `chosen` entries, as a short list in words."""
        labels = [label for label, flag in zip(self.labels(), chosen, strict=True) if flag]
        more = f" and {len(labels) - 8} more" if len(labels) > 8 else ""
        return ", ".join(labels[:8]) + more if labels else "the parameters"

    def require(self, name: str) -> None:
        if name not in self.names:
            raise UnknownNameError(
                f"There is no parameter {name!r}, only {list(self.names)}."
                + suggest(name, self.names)
            )


class Evaluation(NamedTuple):
    log_density: Array
    log_jacobian: Array
    values: Array  # all parameters on their own scale, flattened
    supports: tuple[Support, ...]


class Target(eqx.Module):
    """The traced model. Equal code compiles once, whatever the data and hyperparameters."""

    program: Program
    layout: Layout = eqx.field(static=True)  # of the parameters
    free: Layout = eqx.field(static=True)  # of their unconstrained coordinates
    jacobian: bool = eqx.field(static=True)  # whether this is the density of those coordinates

    def prepare(self, **overrides: Callable[..., Any]) -> Callable[[Array], Array]:
        """The log density as a function. Call this outside loops, and its result inside."""
        evaluate = self.program.prepare(**overrides)

        def log_density(x: Array) -> Array:
            result = evaluate(x)
            return result.log_density + result.log_jacobian if self.jacobian else result.log_density

        return log_density

    def evaluate(self, x: Array) -> Evaluation:
        return self.program.prepare()(x)

    @property
    def width(self) -> int:
        return self.program.code.width

    @property
    def has_moving_supports(self) -> bool:
        """Whether the bounds of some parameter depend on another."""
        return any(jax.tree.leaves(self.program.code.varies.supports))


class Problem:
    """A model bound to data, for the length of one call.

    Attributes:
        target: What the numerical routes take.
        start: The unconstrained point at which searches begin.
        proper: Whether the prior is proper, or None if that is not known.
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
    ) -> None:
        require_float64()
        if not isinstance(model, AbstractModel):
            raise TypeError(
                f"Expected a bj.Model or bj.LogDensity, but got a {type(model).__name__}. "
                "Wrap a plain function as bj.LogDensity(function, supports)."
            )
        self.model, self.data, self._prior = model, Data(data), prior
        try:
            program = self._trace()
        except (TypeError, IndexError):
            if not self.data.has_booleans:
                raise
            # As numbers, booleans are never silently wrong, and fail loudly if used as masks.
            self.data = Data(data, keep_booleans=True)
            program = self._trace()
        self.data.require(lambda x: x == x, program.constants, "Remove or fill in missing values.")
        if self.proper is None:
            _refuse_outer_broadcast(program, self.data)
        _refuse_stray_indices(program)
        self.target = Target(program, self._layout, self._free, jacobian)
        self.start = np.zeros(self._free.size) if init is None else self._unconstrain(init)
        self.fingerprint = fingerprint(self.data.observations)

    def _trace(self) -> Program:
        model, supports = self.model, []

        def measure(_: str, support: Support) -> Array:
            supports.append(support)
            return support.constrain(jnp.zeros(support.free_shape))

        if model.is_hierarchical:
            jax.eval_shape(lambda: model.unfold(measure, self.data)[0])
        else:
            supports = list(map(support_of, model.entries))
        self._layout = Layout(model.names, tuple(support.shape for support in supports))
        self._free = Layout(model.names, tuple(support.free_shape for support in supports))
        if self._free.size == 0:
            raise ValueError("The model has no free parameter.")
        return trace(self._evaluate, self._free.size)

    def _unfold(self, x: Array) -> tuple[Params, list, list[Array]]:
        slopes = []

        def choose(name: str, support: Support) -> Array:
            value, log_slope = _enter(self._free, name, support, x)
            slopes.append(log_slope)
            return value

        return *self.model.unfold(choose, self.data), slopes

    def _evaluate(self, x: Array) -> Evaluation:
        params, entries, slopes = self._unfold(x)
        self.proper = self.model.is_proper(entries)
        terms = list(self.model.terms(params, entries, self.data).values())
        density, jacobian, values = _combine(
            terms if self._prior else terms[-1:], slopes, list(params.values())
        )
        return Evaluation(density, jacobian, values, tuple(map(support_of, entries)))

    def _unconstrain(self, init: Mapping[str, Any]) -> Array:
        for name in init:
            self._layout.require(name)
        parts = []

        def choose(name: str, support: Support) -> Array:
            free = jnp.zeros(support.free_shape)
            if name in init:
                value = as_float(init[name], f"init[{name!r}]")
                if value.shape not in [(), support.shape]:
                    raise ValueError(
                        f"init[{name!r}] has shape {value.shape}, not {support.shape}."
                    )
                free = support.unconstrain(jnp.broadcast_to(value, support.shape))
                message = f"init[{name!r}] must lie strictly inside its support"
                require(jnp.isfinite(free).all(), value, message)
            parts.append(free.reshape(-1))
            return support.constrain(free)

        self.model.unfold(choose, self.data)
        return jnp.concatenate(parts)

    def raise_not_finite(self) -> NoReturn:
        """Say why no finite point was found, by running the model on concrete values."""
        self.data.require(np.isfinite, self.target.program.constants, "The data must be finite.")
        params, entries, _ = self._unfold(jnp.asarray(self.start))
        cause = "The gradient or Hessian of the log density is NaN or infinite"
        for label, term in reversed(self.model.terms(params, entries, self.data).items()):
            if not is_traced(term) and not (finite := np.isfinite(term)).all():
                cause = f"{label} is {first_offender(term, finite).replace(' (missing)', '')}"
        with np.printoptions(threshold=6, precision=4):
            where = ", ".join(f"{name} = {np.asarray(value)}" for name, value in params.items())
        raise ValueError(
            f"{cause} at the start ({where}), and it is not finite at 80 other points either. "
            "Check the supports and the data, or give a valid point as init={...}."
        )


# These two are compiled only so that tracing, which every plain call repeats, has less to do.
@functools.partial(jax.jit, static_argnums=(0, 1))
def _enter(free: Layout, name: str, support: Support, x: Array) -> tuple[Array, Array]:
    part = free.split(x)[name]
    return support.constrain(part), support.log_slope(part)


@jax.jit
def _combine(terms: list[Array], slopes: list[Array], values: list[Array]) -> tuple[Array, ...]:
    flat = jnp.concatenate([value.reshape(-1) for value in values])
    return sum(map(jnp.sum, terms)), sum(map(jnp.sum, slopes)), flat  # type: ignore[return-value]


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


def _refuse_stray_indices(program: Program) -> None:
    """JAX clamps an index that is out of range, so groups numbered from 1 would merge silently."""
    if not program.code.lookups or is_traced(ranges := program.index_ranges()):
        return
    for least, greatest, length in np.asarray(ranges):
        if least < 0 or greatest >= length:
            raise IndexError(
                f"The model looks up index {least - length if least < 0 else greatest} on an axis "
                f"of length {length}. Indices count from 0: check the group codes and the shapes "
                "of the parameters. If clamping is meant, write x.at[i].get(mode='clip')."
            )
