"""The interface that every distribution, and every marginal of a posterior, offers."""

import abc
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.devices import accelerators, in_blocks
from ..tracing.inputs import (
    MASS,
    NUMBER,
    PROBABILITY,
    Array,
    ArrayLike,
    Domain,
    as_key,
    as_shape,
    broadcast,
    checked,
    is_traced,
    namespace,
    require_float64,
)
from ..tracing.loops import on_cpu, transforming
from .host import Counts, Standard
from .region import Region, single
from .supports import Support

_ON_HOST = ("_tail", "_lower_quantile", "_interval", "_hpd")


class Distribution(eqx.Module):
    """An immutable pytree of distributions, batched by broadcasting and indexable as `d[i]`.

    Arguments broadcast against the batch. Every method but `sample` is differentiable in the
    continuous parameters. A bad concrete parameter raises an error; a bad traced one gives NaN in
    its own batch element. A moment that does not exist is `inf` or NaN.

    Subclasses write the underscored methods, which run compiled, on checked float64 input.
    """

    event_ndim: ClassVar[int] = 0
    # How many elements of a large batch a CPU takes at once, or 0 for all.
    _block: ClassVar[int] = 0

    def _checked(self, **parameters: tuple[ArrayLike, Domain]) -> list[Array]:
        """The parameters, checked and in one shape, so that `vmap` can add an axis to each."""
        arrays = {}
        for name, (value, domain) in parameters.items():
            label = f"{type(self).__name__}'s {name.lstrip('_')}"
            arrays[label] = checked(value, label, domain)
        return broadcast(**arrays)

    def _set(self, **parameters: tuple[ArrayLike, Domain]) -> None:
        for name, array in zip(parameters, self._checked(**parameters), strict=True):
            setattr(self, name, array)

    @property
    def draw_shape(self) -> tuple[int, ...]:
        """The shape of one draw: the batch shape, then the event shape."""
        return jax.tree.leaves(self)[0].shape

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self.draw_shape[: len(self.draw_shape) - self.event_ndim]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.draw_shape[len(self.batch_shape) :]

    @property
    def is_discrete(self) -> bool:
        return False

    @property
    @abc.abstractmethod
    def support(self) -> Support:
        """The set that draws lie in; for counts, the interval that spans them."""

    def log_prob(self, x: ArrayLike) -> Array:
        """The log density, or log probability of a count; -inf outside the support."""
        return self._call("_log_prob", self._argument(x, "x", NUMBER, self.event_ndim))

    def prob(self, x: ArrayLike) -> Array:
        """The density, or probability of a count."""
        return jnp.exp(self.log_prob(x))

    def cdf(self, x: ArrayLike) -> Array:
        """P(X <= x)."""
        return self._call("_tail", self._argument(x, "x", NUMBER), upper=False, log=False)

    def sf(self, x: ArrayLike) -> Array:
        """P(X > x), accurate where 1 - cdf has no digits left."""
        return self._call("_tail", self._argument(x, "x", NUMBER), upper=True, log=False)

    def log_cdf(self, x: ArrayLike) -> Array:
        """log P(X <= x), finite far beyond where the cdf underflows."""
        return self._call("_tail", self._argument(x, "x", NUMBER), upper=False, log=True)

    def log_sf(self, x: ArrayLike) -> Array:
        """log P(X > x)."""
        return self._call("_tail", self._argument(x, "x", NUMBER), upper=True, log=True)

    def quantile(self, q: ArrayLike) -> Array:
        """The least x with cdf(x) >= q. At 0 and 1, the ends of the support."""
        return self._call("_lower_quantile", self._argument(q, "q", PROBABILITY))

    def median(self) -> Array:
        return self.quantile(0.5)

    def mean(self) -> Array:
        return self._call("_mean")

    def var(self) -> Array:
        return self._call("_var")

    def sd(self) -> Array:
        return self._call("_sd")

    def mode(self) -> Array:
        """A point of highest density; the middle of a flat one."""
        return self._call("_mode")

    def interval(self, mass: ArrayLike = 0.95) -> Region:
        """The equal-tailed credible interval."""
        return self._call("_interval", self._argument(mass, "mass", MASS))

    def hpd(self, mass: ArrayLike = 0.95) -> Region:
        """The highest-density region: the shortest set with this mass, in pieces if need be."""
        return self._call("_hpd", self._argument(mass, "mass", MASS))

    def sample(self, key: Array, shape: Any = ()) -> Array:
        """Draws of shape `shape + draw_shape`. Counts come as floats, so that one can be NaN."""
        return self._call("_sample", as_key(key), shape=as_shape(shape) + self.batch_shape)

    def __getitem__(self, index: Any) -> Distribution:
        batch = self.batch_shape
        index = tuple(
            np.asarray(i) if isinstance(i, list) else i
            for i in (index if isinstance(index, tuple) else (index,))
        )
        if not is_traced(index):
            np.broadcast_to(0, batch)[index]  # JAX would clamp an index that is out of range

        def take(leaf: Array) -> Array:
            rest = leaf.ndim - len(batch) if any(i is Ellipsis for i in index) else 0
            return (jnp.asarray(leaf) if is_traced(index) else leaf)[index + (slice(None),) * rest]

        return jax.tree.map(take, self)

    def __iter__(self) -> Iterator[Distribution]:
        if not self.draw_shape:
            raise TypeError(f"{self} is a single distribution, not a batch.")
        return (self[i] for i in range(self.draw_shape[0]))

    def __repr__(self) -> str:
        def show(value: Any) -> str:
            if is_traced(value) or not isinstance(value, np.ndarray | np.generic | jax.Array):
                return repr(value)
            digits: Any = {"float_kind": "{:.6g}".format}
            return np.array2string(np.asarray(value), separator=", ", threshold=8, formatter=digits)

        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        shown = [f"{k.lstrip('_')}={show(v)}" for k, v in fields.items() if v is not None]
        return f"{type(self).__name__}({', '.join(shown)})"

    def _argument(self, value: ArrayLike, name: str, domain: Domain, event_ndim: int = 0) -> Array:
        array = checked(value, name, domain)
        if (
            array.shape[array.ndim - event_ndim :]
            != self.draw_shape[len(self.draw_shape) - event_ndim :]
        ):
            raise ValueError(f"{name} has shape {array.shape}, not (..., {self.draw_shape[-1]}).")
        if array.ndim and self.draw_shape:
            views = {name: array.shape, type(self).__name__: self.draw_shape}
            broadcast(**{key: np.broadcast_to(0, shape) for key, shape in views.items()})
        return array

    def _call(self, method: str, *args: Array, **options: Any) -> Any:
        require_float64()
        if method in _ON_HOST and (found := self._from_host(method, *args, **options)) is not None:
            return jax.device_put(found)
        function = _method(method, tuple(options.items()))
        if self._block and args and method not in ("_sample", "_log_prob"):
            return elementwise(function, self._block, self, *args)
        return function(self, *args)

    def _standard(self) -> Standard | Counts | None:
        """The family as `host` has it."""
        return None

    def _from_host(self, method: str, x: Array, **options: Any) -> Any:
        if type(self)._standard is Distribution._standard or is_traced(self, x):
            return None
        size = math.prod(np.broadcast_shapes(self.draw_shape, np.shape(x)))
        if not 0 < size < 2 * self._block or not np.isfinite(jax.tree.leaves(self)).all():
            return None
        found: Any = (host := self._standard()) and host.answer(method, np.asarray(x), **options)
        if method != "_hpd" or found is None or (spare := getattr(self, "_pieces", 1) - 1) == 0:
            return found
        blanks = np.full((*found.level.shape, spare, 2), np.nan)
        return Region(np.concatenate([found.pieces, blanks], -2), found.level)

    def _broadcast(self, batch: tuple[int, ...]) -> Self:
        """The same distribution with a larger batch shape."""
        axes = len(self.batch_shape)
        return jax.tree.map(lambda x: namespace(x).broadcast_to(x, batch + x.shape[axes:]), self)

    def _is_at_limit(self) -> Array:
        """Whether a shape is so large that the family has become a simpler one."""
        return False

    def _is_undefined(self) -> Array:
        """Which batch elements have a NaN parameter."""
        axes, flags = len(self.batch_shape), jnp.array(False)
        for leaf in jax.tree.leaves(self):
            flags |= jnp.isnan(leaf).any(tuple(range(axes, leaf.ndim)))
        return flags

    @abc.abstractmethod
    def _log_prob(self, x: Array) -> Array: ...

    @abc.abstractmethod
    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        """log cdf and log sf."""

    @abc.abstractmethod
    def _quantile(self, p: Array, q: Array) -> Array:
        """The point with mass p below and q above. The smaller of the two is the exact one."""

    @abc.abstractmethod
    def _hpd(self, mass: Array) -> Region: ...

    @abc.abstractmethod
    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Draws of `shape`, which includes the batch shape and not the event shape."""

    @abc.abstractmethod
    def _mean(self) -> Array: ...

    @abc.abstractmethod
    def _var(self) -> Array: ...

    @abc.abstractmethod
    def _mode(self) -> Array: ...

    def _sd(self) -> Array:
        return jnp.sqrt(self._var())

    def _tail(self, x: Array, upper: bool, log: bool) -> Array:
        log_tail = self._log_tails(x)[upper]
        return log_tail if log else jnp.exp(log_tail)

    def _lower_quantile(self, p: Array) -> Array:
        return self._quantile(p, 1 - p)

    def _interval(self, mass: Array) -> Region:
        mass = jnp.broadcast_to(mass, np.broadcast_shapes(mass.shape, self.draw_shape))
        tails = jnp.stack([(1 - mass) / 2, (1 + mass) / 2])
        return single(*self._quantile(tails, tails[::-1]))


def elementwise(function: Callable[..., Any], block: int, *args: Any) -> Any:
    """Call a compiled function of distributions and arrays, in blocks if their batch is large."""
    shapes = [x.batch_shape if isinstance(x, Distribution) else x.shape for x in args]
    shape = np.broadcast_shapes(*shapes)
    if math.prod(shape) < 2 * block or not (on_cpu() or accelerators()) or transforming(args):
        return function(*args)
    full = [
        x._broadcast(shape) if isinstance(x, Distribution) else np.broadcast_to(x, shape)
        for x in args
    ]
    return in_blocks(function, shape, block, *full)


@functools.lru_cache(maxsize=256)
def _method(name: str, options: Any) -> Callable[..., Any]:
    return functools.partial(_compiled, name, options)


@jax.jit(static_argnums=(0, 1))
def _compiled(method: str, options: Any, distribution: Distribution, *args: Array) -> Any:
    """Run a method, and make sure that no branch in it has hidden a NaN input."""
    with jax.numpy_rank_promotion("allow"):
        result = getattr(distribution, method)(*args, **dict(options))
        if method == "_log_prob":  # the hot path of samplers, where NaN gets through by itself
            return result
        undefined = distribution._is_undefined()
        undefined = undefined.reshape(undefined.shape + (1,) * distribution.event_ndim)
        if args and method != "_sample":
            undefined |= jnp.isnan(args[0])
        poison = jnp.where(undefined, jnp.nan, 1.0)
        if isinstance(result, Region):
            return Region(result.pieces * poison[..., None, None], result.level * poison)
        return result * poison
