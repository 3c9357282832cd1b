"""Data as users hold them, turned into arrays that a traced function can use."""

import math
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any

import jax
import numpy as np
lazy import narwhals

from ..numerics.splitmix import hash_each
from ..tracing.inputs import Array, as_numbers, first_offender, is_key, is_traced, namespace


def _is_frame(value: Any) -> bool:
    if not hasattr(value, "columns"):
        return False
    return narwhals.dependencies.is_into_dataframe(value)


def _columns(frame: Any) -> dict[Any, Any]:
    return narwhals.from_native(frame, eager_only=True).to_dict()


def _is_numbers(value: Any) -> bool:
    """Whether a list or tuple is an array written out, rather than a container of arrays."""
    first = value[0] if value else 0.0
    if type(first) in (list, tuple):
        return _is_numbers(first)
    return first is None or isinstance(first, Number | str) or getattr(first, "ndim", 1) == 0


class Data:
    """The user's data with every array cast, and a record of what was found on the way.

    Floats become float64 and integers int64. Booleans become 0.0 and 1.0, unless `keep_booleans`.
    Python numbers and strings stay, so that they can serve as sizes and options.
    """

    def __init__(self, raw: Any, keep_booleans: bool = False) -> None:
        self.keep_booleans, self.has_booleans = keep_booleans, False
        self.arrays: dict[str, Array] = {}
        self.unusable: dict[Any, str] = {}
        self.edges: Any = None  # the observations on an end of their support, once a model saw them
        with jax.ensure_compile_time_eval():
            self.value = self._cast(_columns(raw) if _is_frame(raw) else raw, "data")

    def _cast(self, value: Any, path: str) -> Any:
        if isinstance(value, Mapping):
            cast = {}
            for key, item in value.items():
                try:
                    cast[key] = self._cast(item, f"{path}[{key!r}]")
                except TypeError as error:  # a column of text does no harm until it is used
                    self.unusable[key] = f"{error} Code labels as integers or 0/1 columns."
            return cast
        if isinstance(value, float) and value != value:
            raise ValueError(f"{path} is NaN.")
        # A tuple at the top, such as (successes, trials), is meant to be unpacked.
        is_sequence = type(value) is list or (type(value) is tuple and path != "data")
        is_array = isinstance(value, range) or hasattr(value, "__array__")
        if is_array or (is_sequence and _is_numbers(value)):
            return self._array(value, path)
        if jax.tree_util.all_leaves([value]):
            return value
        return jax.tree_util.tree_map_with_path(
            lambda keys, item: self._cast(item, path + jax.tree_util.keystr(keys)),
            value,
            is_leaf=lambda item: item is not value,
        )

    def _array(self, value: Any, path: str) -> Array:
        if is_key(value):
            return value
        array = as_numbers(value, path)
        self.has_booleans |= array.dtype == bool
        dtype: Any = np.int64 if array.dtype.kind in "iu" else np.float64
        if array.dtype != dtype and not (array.dtype == bool and self.keep_booleans):
            array = (array if is_traced(array) else np.asarray(array)).astype(dtype)
        self.arrays[path] = array if isinstance(array, jax.Array) else jax.device_put(array)
        return self.arrays[path]

    def require(self, test: Callable[[Array], Array], used: tuple[Array, ...], cure: str) -> None:
        """Raise if `test` fails in a concrete array that the model has `used`."""
        for path, array in self.arrays.items():
            if is_traced(array) or (valid := test(np.asarray(array))).all():
                continue
            # Recognised by where it fails, since the model may have passed it through NumPy.
            alike = (x for x in used if not is_traced(x) and np.size(x) == array.size)
            if any(np.array_equal(test(np.ravel(x)), valid.ravel()) for x in alike):
                raise ValueError(f"{path} has {first_offender(array, valid)}. {cure}")

    @property
    def observations(self) -> Array:
        """`data["y"]`, or the data themselves if they are one array, or None."""
        if isinstance(self.value, dict):
            return self.value.get("y")
        return self.value if isinstance(self.value, jax.Array | int | float) else None

    def copies(self, shape: tuple[int, ...]) -> float:
        """How many observations share each element of a law whose draws have this shape."""
        y = self.observations
        return 1.0 if y is None else np.size(y) / max(math.prod(shape), 1)


def fingerprint(observations: Array, weights: Array = None) -> Array:
    """A 64-bit hash of some numbers that ignores their order and type; 0 for None.

    A row with a whole weight counts as that many rows.
    """
    if not isinstance(observations, jax.Array | np.ndarray | int | float):
        return np.uint64(0)
    hashes = hash_each(observations)
    if weights is None:
        return hashes.sum()
    xp = namespace(observations, weights)
    weights = xp.reshape(weights, (-1,) + (1,) * (np.ndim(observations) - 1))
    weights = weights if xp is np else jax.lax.stop_gradient(weights)
    whole, part = xp.divmod(xp.nan_to_num(weights), 1)
    return (whole.astype(np.uint64) * hashes + (part > 0) * hash_each(part, hashes)).sum()
