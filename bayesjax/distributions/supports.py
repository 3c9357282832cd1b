"""The sets that parameters live in, each with a smooth map from unconstrained coordinates."""

import abc
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..numerics.special import safe_log, sigmoid, softplus
from ..tracing.inputs import (
    NUMBER,
    Array,
    ArrayLike,
    as_shape,
    broadcast,
    checked,
    is_traced,
    on_host,
    require,
)


class Support(eqx.Module):
    """A set of arrays of one `shape`. Its maps accept leading batch axes."""

    shape: tuple[int, ...] = eqx.field(static=True, kw_only=True)

    @property
    def free_shape(self) -> tuple[int, ...]:
        """The shape of the unconstrained coordinates."""
        return self.shape

    @property
    def size(self) -> int:
        return math.prod(self.free_shape)

    @abc.abstractmethod
    def constrain(self, free: Array) -> Array:
        """The point of the set with the given unconstrained coordinates."""

    @abc.abstractmethod
    def unconstrain(self, value: Array) -> Array:
        """The inverse of `constrain`; not finite on the boundary and outside."""

    @abc.abstractmethod
    def log_slope(self, free: Array) -> Array:
        """Terms that sum to the log Jacobian determinant of `constrain`."""

    @abc.abstractmethod
    def is_bounded(self, direction: Array) -> Array:
        """Whether the value has a finite limit as each coordinate runs off in its `direction`."""


class Interval(Support):
    """Arrays whose entries lie between two bounds. A bound of None is infinite."""

    lower: Array
    upper: Array

    @property
    def bounds(self) -> tuple[Array, Array]:
        lower, upper = self.lower, self.upper
        return -jnp.inf if lower is None else lower, jnp.inf if upper is None else upper

    def constrain(self, free: Array) -> Array:
        if self.upper is None:
            return free if self.lower is None else self.lower + jnp.exp(free)
        if self.lower is None:
            return self.upper - jnp.exp(-free)
        # Measured from the nearer bound, so that rounding never crosses either.
        width = self.upper - self.lower
        below, above = self.lower + width * sigmoid(free), self.upper - width * sigmoid(-free)
        return jnp.where(free < 0, below, above)

    def unconstrain(self, value: Array) -> Array:
        if self.lower is None and self.upper is None:
            return value
        from_lower = 0.0 if self.lower is None else safe_log(value - self.lower)
        return from_lower - (0.0 if self.upper is None else safe_log(self.upper - value))

    def log_slope(self, free: Array) -> Array:
        if self.upper is None:
            return jnp.zeros_like(free) if self.lower is None else free
        if self.lower is None:
            return -free
        return jnp.log(self.upper - self.lower) - softplus(free) - softplus(-free)

    def is_bounded(self, direction: Array) -> Array:
        return jnp.where(direction < 0, self.lower is not None, self.upper is not None)


class Simplex(Support):
    """Positive entries that sum to 1 along the last axis, by their log ratios to the last."""

    @property
    def free_shape(self) -> tuple[int, ...]:
        return *self.shape[:-1], self.shape[-1] - 1

    def constrain(self, free: Array) -> Array:
        return jnp.exp(self.log_slope(free))

    def unconstrain(self, value: Array) -> Array:
        sums_to_one = jnp.abs(jnp.sum(value, -1, keepdims=True) - 1) < 1e-6
        return jnp.where(sums_to_one, jnp.log(value[..., :-1]) - jnp.log(value[..., -1:]), jnp.nan)

    def log_slope(self, free: Array) -> Array:
        # The determinant is the product of all the entries.
        return jax.nn.log_softmax(jnp.concatenate([free, jnp.zeros((*free.shape[:-1], 1))], -1))

    def is_bounded(self, direction: Array) -> Array:
        return jnp.ones(direction.shape, bool)


class Increasing(Support):
    """Entries that increase along the last axis: the first and the log gaps, mapped `within`."""

    within: Interval

    def __init__(self, within: Interval) -> None:
        self.within, self.shape = within, within.shape

    def _is_gap(self, like: Array) -> Array:
        return np.broadcast_to(np.arange(self.shape[-1]) > 0, like.shape)

    def _accumulate(self, free: Array) -> Array:
        gaps = jnp.exp(free[..., 1:])
        return jnp.cumsum(jnp.concatenate([free[..., :1], gaps], -1), -1)

    def constrain(self, free: Array) -> Array:
        return self.within.constrain(self._accumulate(free))

    def unconstrain(self, value: Array) -> Array:
        line = self.within.unconstrain(value)
        return jnp.concatenate([line[..., :1], jnp.log(jnp.diff(line))], -1)

    def log_slope(self, free: Array) -> Array:
        gaps = jnp.where(self._is_gap(free), free, 0.0)
        return gaps + self.within.log_slope(self._accumulate(free))

    def is_bounded(self, direction: Array) -> Array:
        return (self._is_gap(direction) & (direction < 0)) | self.within.is_bounded(direction)


def _shape(sizes: tuple[Any, ...], shape: Any) -> tuple[int, ...]:
    return as_shape(shape if not sizes else sizes[0] if len(sizes) == 1 else sizes)


def _vector_shape(sizes: tuple[Any, ...], shape: Any, name: str) -> tuple[int, ...]:
    shape = _shape(sizes, shape)
    if not shape or shape[-1] < 1:
        raise ValueError(f"{name} needs the number of entries, as in {name}(3).")
    return shape


def real(*sizes: Any, shape: Any = ()) -> Interval:
    """Any real numbers: `real()` is a scalar, `real(3)` a vector, `real(2, 3)` a matrix."""
    return Interval(None, None, shape=_shape(sizes, shape))


def positive(*sizes: Any, shape: Any = ()) -> Interval:
    """Positive numbers, explored on the log scale."""
    return bounded(0.0, None, *sizes, shape=shape)


def bounded(lower: ArrayLike, upper: ArrayLike, *sizes: Any, shape: Any = ()) -> Interval:
    """Numbers between two bounds, explored on the logit scale.

    The bounds may be arrays. One that is None or infinite throughout leaves that side open.
    """
    bounds = {"shape": np.broadcast_to(0.0, _shape(sizes, shape))}
    for name, bound, infinity in [("lower", lower, -np.inf), ("upper", upper, np.inf)]:
        bound = np.array(infinity) if bound is None else checked(bound, name, NUMBER)
        if is_traced(bound) or np.isfinite(on_host(bound)).all():
            bounds[name] = bound
        elif not (on_host(bound) == infinity).all():
            raise ValueError(f"{name} must be finite throughout, or {infinity} throughout.")
    bounds = dict(zip(bounds, broadcast(**bounds), strict=True))
    lower, upper = bounds.get("lower"), bounds.get("upper")
    if lower is not None and upper is not None:
        upper = require(on_host(lower) < on_host(upper), upper, "upper must be above lower")
    return Interval(lower, upper, shape=bounds["shape"].shape)


def simplex(*sizes: Any, shape: Any = ()) -> Simplex:
    """Probabilities that sum to 1 along the last axis."""
    return Simplex(shape=_vector_shape(sizes, shape, "simplex"))


def ordered(*sizes: Any, shape: Any = (), lower: Any = None, upper: Any = None) -> Increasing:
    """Numbers that increase along the last axis, between optional scalar bounds."""
    if np.ndim(lower) or np.ndim(upper):
        raise ValueError("The bounds of an ordered support must be scalars.")
    return Increasing(bounded(lower, upper, _vector_shape(sizes, shape, "ordered")))


def is_whole_line(support: Support) -> bool:
    """Whether the unconstrained coordinates are the values themselves."""
    return isinstance(support, Interval) and support.lower is None and support.upper is None
