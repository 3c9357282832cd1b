"""A model beside its data: the shapes of its parameters, and functions of them as programs."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.supports import Support, real
from ..tracing.faults import check_constants
from ..tracing.inputs import (
    Array,
    UnknownNameError,
    as_float,
    namespace,
    require,
    require_float64,
    suggest,
)
from ..tracing.program import Program, trace
from .data import Data, fingerprint
from .model import AbstractModel, Params
from .priors import support_of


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

    def join(self, params: Mapping[str, Any], argument: str) -> Array:
        """The inverse of `split`, for values that a user gives."""
        if not isinstance(params, Mapping):
            raise TypeError(f"{argument} must be a dict with the keys {list(self.names)}.")
        for name in params:
            self.require(name)
        parts = []
        for name, shape in zip(self.names, self.shapes, strict=True):
            if name not in params:
                raise UnknownNameError(f"{argument} has no value for {name!r}.")
            value = as_float(params[name], f"{argument}[{name!r}]")
            if value.shape not in [(), shape]:
                raise ValueError(f"{argument}[{name!r}] has shape {value.shape}, not {shape}.")
            parts.append(namespace(value).broadcast_to(value, shape).reshape(-1))
        return namespace(parts).concatenate(parts)

    def positions(self, names: Iterable[str]) -> np.ndarray:
        """Where the entries of these parameters lie in the vector."""
        parts = self.split(np.arange(self.size))
        for name in (names := list(names)):
            self.require(name)
        return np.concatenate([parts[name].ravel() for name in names])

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


class Binding:
    """A model bound to data, for the length of one call.

    Attributes:
        layout: The parameters as users name them.
        free: The same for their unconstrained coordinates.
    """

    def __init__(self, model: AbstractModel, data: Any) -> None:
        require_float64()
        if not isinstance(model, AbstractModel):
            raise TypeError(
                f"Expected a bj.Model or bj.LogDensity, but got a {type(model).__name__}. "
                "Wrap a plain function as bj.LogDensity(function, supports)."
            )
        self._raw = model.encode(data)
        self.model: Any = (model := model.bind(self._raw))
        self.data, self._entries = Data(self._raw), list(model.entries)

        def measure() -> None:
            self._entries = model.unfold(lambda _, entry: _origin(support_of(entry)), self.data)[1]

        if model.is_hierarchical:
            self._allowing_masks(lambda: jax.eval_shape(measure))
        # Only their kinds and shapes are of use: the bounds of some are spent tracers.
        self.supports = list(map(support_of, self._entries))
        self._inner = Layout(model.names, tuple(s.shape for s in self.supports))
        self._inner_free = Layout(model.names, tuple(s.free_shape for s in self.supports))
        names = tuple(x for name in model.names for x in model.labels.get(name, [name]))
        self.layout = Layout(names, self.for_users(self._inner.shapes, ()))
        self.free = Layout(names, self.for_users(self._inner_free.shapes, ()))

    def for_users[Item](self, items: Iterable[Item], labelled: Any = None) -> tuple[Item, ...]:
        """An item of each parameter, repeated for the labelled entries, or replaced there."""
        labels = self.model.labels
        return tuple(
            item if name not in labels or labelled is None else labelled
            for name, item in zip(self.model.names, items, strict=True)
            for _ in labels.get(name, [name])
        )

    @property
    def propriety(self) -> tuple[bool | None, ...]:
        """Whether the prior of each parameter is proper, or None where that is not known."""
        return self.for_users(self.priors_are_proper)

    @property
    def priors_are_proper(self) -> list[bool | None]:
        """The same by the model's own names."""
        return list(map(self.model.is_proper, self._entries))

    @property
    def fingerprint(self) -> Array:
        """A hash of the observations, with their weights."""
        return fingerprint(self.data.observations, getattr(self.model, "weights", None))

    def supports_for_users(self, entries: list) -> tuple[Support, ...]:
        return self.for_users(map(support_of, entries), real())

    def _allowing_masks[Item](self, function: Callable[[], Item]) -> Item:
        try:
            return function()
        except TypeError, IndexError:
            if not self.data.has_booleans or self.data.keep_booleans:
                raise
        # As numbers, booleans are never silently wrong, and fail loudly if used as masks.
        self.data = Data(self._raw, keep_booleans=True)
        return function()

    def trace(
        self, function: Callable[[Array], Any], size: int | None = None, is_density: bool = False
    ) -> Program:
        """A function of one vector, by default the parameters, with the data it uses checked."""
        size = self.layout.size if size is None else size
        program = self._allowing_masks(
            lambda: trace(function, size, written=self.model.functions, is_density=is_density)
        )
        self.data.require(lambda x: x == x, program.constants, "Remove or fill in missing values.")
        return check_constants(program)

    def from_free(self, x: Array) -> tuple[Params, list, list[Array]]:
        """The parameters, their priors or supports, and the terms of the log Jacobian."""
        slopes = []

        def choose(name: str, entry: Any) -> Array:
            value, log_slope = _enter(self._inner_free, name, support_of(entry), x)
            slopes.append(log_slope)
            return value

        params, entries = self.model.unfold(choose, self.data)
        return params, entries, slopes

    def from_values(self, values: Array) -> tuple[Params, list]:
        """The parameters and their priors or supports, from one vector on their own scale."""
        given = self._inner.split(values)
        return self.model.unfold(lambda name, _: given[name], self.data)

    def unconstrain(self, values: Array) -> Array:
        """The inverse of `from_free`; not finite outside the supports."""
        params, entries = self.from_values(values)
        pairs = zip(entries, params.values(), strict=True)
        return flatten(support_of(entry).unconstrain(value) for entry, value in pairs)

    def complete(self, given: Mapping[str, Any] | None, argument: str) -> Array:
        """Unconstrained coordinates from values for some parameters, and 0 for the others."""
        if given is None:
            return np.zeros(self.free.size)
        known = dict.fromkeys(self.layout.names, 0.0) | dict(given)
        values, parts = self._inner.split(self.layout.join(known, argument)), []

        def choose(name: str, entry: Any) -> Array:
            free = jnp.zeros((support := support_of(entry)).free_shape)
            if name in given or name in self.model.labels:
                free = support.unconstrain(values[name])
                message = f"{argument}[{name!r}] must lie strictly inside its support"
                require(jnp.isfinite(free).all(), values[name], message)
            parts.append(free)
            return support.constrain(free)

        self.model.unfold(choose, self.data)
        return flatten(parts)


def flatten(arrays: Iterable[Array]) -> Array:
    return jnp.concatenate([jnp.zeros(0), *(jnp.reshape(array, -1) for array in arrays)])


@jax.jit
def constrain_all(supports: tuple[Support, ...], free: Array) -> Array:
    """All parameters on their own scale, from unconstrained coordinates on the last axis."""
    layout = Layout(tuple(map(str, range(len(supports)))), tuple(x.free_shape for x in supports))
    with jax.numpy_rank_promotion("allow"):
        parts = zip(supports, layout.split(free).values(), strict=True)
        values = [support.constrain(x).reshape(*free.shape[:-1], -1) for support, x in parts]
    return jnp.concatenate(values, -1)


def _origin(support: Support) -> Array:
    return support.constrain(jnp.zeros(support.free_shape))


# Compiled only so that tracing, which every plain call repeats, has less to do.
@jax.jit(static_argnums=(0, 1))
def _enter(free: Layout, name: str, support: Support, x: Array) -> tuple[Array, Array]:
    part = free.split(x)[name]
    return support.constrain(part), support.log_slope(part)
