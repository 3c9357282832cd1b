"""Casting and checking of inputs: a bad concrete value raises, a bad traced one becomes NaN."""

import difflib
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

# A JAX array, or a NumPy one where a value is known before tracing and can stay on the host.
type Array = Any
type AnyArray = jax.Array | np.ndarray  # on a device, traced, or on the host
# Whatever holds numbers: scalars, lists, arrays, pandas and Polars columns.
type ArrayLike = Any

MAX_STORED = 2**28


class UnknownNameError(KeyError, ValueError):
    """A parameter or data column was asked for by a name that does not exist."""

    def __str__(self) -> str:
        return str(self.args[0])


def suggest(name: object, known: Iterable[object]) -> str:
    """The sentence that proposes the closest of the `known` names, if one is close."""
    close = difflib.get_close_matches(str(name), [str(each) for each in known], n=1, cutoff=0.5)
    return f" Did you mean {close[0]!r}?" if close else ""


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is a placeholder of `jit`, `vmap` or `grad`."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """NumPy for concrete values, where it has nothing to compile, and `jax.numpy` otherwise."""
    return jnp if is_traced(*trees) else np


def require_float64() -> None:
    if not jax.enable_x64.value:
        raise RuntimeError(
            "bayesjax needs float64, but jax_enable_x64 is off: in float32 log-probabilities of "
            "large counts have no correct digit. Unset JAX_ENABLE_X64, or set it to 1."
        )


def on_one_device(value: Any) -> Any:
    """Gather a concrete array that is sharded over a mesh: we divide the work in our own way."""
    is_concrete = isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)
    if not is_concrete or jax.sharding.is_single_device_sharding(value.sharding):
        return value
    return value if is_key(value) else np.asarray(value)


def as_numbers(value: ArrayLike, name: str) -> Array:
    """`value` as an array of booleans, integers or floats, with NaN for missing entries."""
    require_float64()
    if isinstance(value, list | tuple) and is_traced(value):
        return jnp.asarray(value)
    if isinstance(value, np.ma.MaskedArray) and np.ma.is_masked(value):
        value = np.ma.filled(value.astype(np.float64), np.nan)
    try:
        array: Any = on_one_device(value) if isinstance(value, jax.Array) else np.asarray(value)
        if array.dtype == object and not any(isinstance(x, str | bytes) for x in array.flat):
            # pandas' NA is the one missing marker that `float` rejects.
            known = [None if type(x).__name__ == "NAType" else x for x in array.flat]
            array = np.array(known, dtype=np.float64).reshape(array.shape)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf" and not jnp.issubdtype(array.dtype, jnp.floating):
        kind = "text" if array.dtype.kind in "OUST" else f"values of type {array.dtype}"
        raise TypeError(f"{name} must hold real numbers, but holds {kind}.")
    return array


def as_float(value: ArrayLike, name: str) -> Array:
    """`value` in float64. Host data are copied, so that later edits of them change nothing."""
    array = as_numbers(value, name)
    if isinstance(array, jax.core.Tracer):
        is_ready = array.dtype == np.float64 and not array.weak_type
        return array if is_ready else jnp.asarray(array, jnp.float64)
    if isinstance(array, jax.Array) and array.dtype == np.float64 and not array.weak_type:
        return array
    return np.array(array, dtype=np.float64)


def as_size(value: Any, name: str, minimum: int = 1) -> int:
    """A static whole number, such as a length or a number of draws."""
    try:
        size = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be a Python integer, but is {value!r}.") from None
    if size < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {size}.")
    return size


def as_shape(shape: Any) -> tuple[int, ...]:
    sizes = shape if isinstance(shape, tuple | list) else (shape,)
    return tuple(as_size(size, "each entry of a shape", 0) for size in sizes)


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)


def as_key(key: Any) -> jax.Array:
    """A typed random key, from either of JAX's two kinds."""
    dtype, shape = getattr(key, "dtype", None), getattr(key, "shape", None)
    if is_key(key) and shape == ():
        return key
    if dtype == np.uint32 and shape == (2,):
        return jax.random.wrap_key_data(key)
    raise TypeError(
        "The first argument must be one random key, such as jax.random.key(0), "
        f"but is a {type(key).__name__}."
    )


class Domain(NamedTuple):
    """The values that an argument may take."""

    description: str
    contains: Callable[[Array], Array]


NUMBER = Domain("a number", lambda x: x == x)
FINITE = Domain("finite", lambda x: abs(x) < np.inf)
POSITIVE = Domain("positive and finite", lambda x: (x > 0) & (x < np.inf))
NONNEGATIVE = Domain("non-negative and finite", lambda x: (x >= 0) & (x < np.inf))
COUNT = Domain(
    "a whole number, 0 or more", lambda x: (x >= 0) & (x < np.inf) & (x == namespace(x).floor(x))
)
BINARY = Domain("0 or 1", lambda x: (x == 0) | (x == 1))
PROBABILITY = Domain("between 0 and 1 (write 0.95 for 95%)", lambda x: (x >= 0) & (x <= 1))
MASS = Domain("strictly between 0 and 1 (write 0.95 for 95%)", lambda x: (x > 0) & (x < 1))


def first_offender(value: Array, valid: Array) -> str:
    """The first element that is not `valid` with its position, as in "-1 at index 3"."""
    value, valid = np.broadcast_arrays(np.asarray(value), np.asarray(valid))
    index = np.unravel_index(np.argmin(valid), valid.shape)
    position = f" at index {', '.join(map(str, index))}" if index else ""
    return f"{value[index]:.12g}".replace("nan", "NaN (missing)") + position


def require(valid: Array, value: Array, message: str) -> Array:
    """Return `value`. Where it is not `valid`, raise if that is known, else make it NaN."""
    if is_traced(valid):
        # A product, unlike `where`, makes the derivatives NaN too.
        return value * jnp.where(valid, 1.0, jnp.nan)
    if not np.asarray(valid).all():
        found = "" if is_traced(value) else f", but is {first_offender(value, valid)}"
        raise ValueError(f"{message}{found}.")
    return value


def on_host(value: Array) -> Array:
    """A concrete value as NumPy, whose arithmetic stays concrete inside an outer `jit`."""
    return value if isinstance(value, jax.core.Tracer) else np.asarray(value)


@jax.jit(static_argnums=0)
def _nan_outside(domain: Domain, array: Array) -> Array:
    # One cached call, because models are traced afresh at every use.
    return require(domain.contains(array), array, "")


def checked(value: ArrayLike, name: str, domain: Domain) -> Array:
    """`value` in float64, required to lie in `domain`."""
    array = as_float(value, name)
    if isinstance(array, jax.core.Tracer):
        return array if domain is NUMBER else _nan_outside(domain, array)
    return require(domain.contains(on_host(array)), array, f"{name} must be {domain.description}")


def broadcast(**arrays: Array) -> list[Array]:
    """The arrays in their common shape, or an error that names them."""
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"Shapes do not broadcast: {shapes}.") from None
    xp = namespace(arrays)
    return [x if x.shape == shape else xp.broadcast_to(x, shape) for x in arrays.values()]


def refuse_too_many(draws: int, size: int, function: str) -> None:
    if draws * size > MAX_STORED:
        raise ValueError(
            f"{draws:,} draws × {size:,} values is more than the {MAX_STORED:,} numbers that "
            f"{function} stores. Ask for fewer."
        )
