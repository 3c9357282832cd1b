"""Loops that run in Python on concrete values and in XLA under a transformation, and batching."""

import concurrent.futures
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import get_opaque_trace_state

from .inputs import Array, is_traced

with jax.ensure_compile_time_eval():
    _PLAIN = get_opaque_trace_state()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def transforming(*trees: Any) -> bool:
    """Whether results will be traced, as even those of constants are inside an outer `jit`."""
    return get_opaque_trace_state() != _PLAIN and (
        is_traced(*trees) or is_traced(jax.device_put(0))
    )


def while_loop[State](
    keep_going: Callable[[State], Array], step: Callable[[State], State], state: State, traced: bool
) -> State:
    """`lax.while_loop` if `traced`; else a Python loop, which compiles only what it reaches."""
    if traced:
        return lax.while_loop(keep_going, step, state)
    while keep_going(state):
        state = step(state)
    return state


def select[State](condition: Array, when_true: State, when_false: State) -> State:
    """`where` over two pytrees."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), when_true, when_false)


def batch_size(width: int) -> int:
    """How many tasks with arrays of `width` numbers to take at once.

    On a CPU, enough for XLA to use its threads and few enough to stay in the cache.
    """
    return max(1, (2**19 if on_cpu() else 2**25) // max(width, 1))


def map_in_batches(function: Callable[[Any], Any], inputs: Any, size: int) -> Any:
    """`vmap` over at most `size` elements at a time.

    The last batch overlaps the one before it. `lax.map` would compile a second copy of the
    function for a remainder, and padding would copy the inputs.
    """
    count = len(jax.tree.leaves(inputs)[0])
    if count <= size:
        return jax.vmap(function)(inputs)
    if size == 1:
        return lax.map(function, inputs)
    batches = -(-count // size)
    size = -(-count // batches)

    def run(start: Array) -> Any:
        batch = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, start, size), inputs)
        return jax.vmap(function)(batch)

    def join(x: Array) -> Array:
        head = x[:-1].reshape((batches - 1) * size, *x.shape[2:])
        return jnp.concatenate([head, x[-1, batches * size - count :]])

    return jax.tree.map(join, lax.map(run, jnp.minimum(jnp.arange(batches) * size, count - size)))


def vmap_in_batches(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """Make a caller's `vmap` of `function` work through its batch `size` elements at a time."""
    wrapped = jax.custom_batching.custom_vmap(function)

    @wrapped.def_vmap
    def rule(count: int, is_batched: Any, *args: Any) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(args)
        flags = jax.tree.leaves(is_batched)

        def one(moving: list[Array]) -> Any:
            merged = [
                own if flag else x for own, x, flag in zip(moving, leaves, flags, strict=True)
            ]
            return function(*jax.tree.unflatten(tree, merged))

        moving = [x if flag else None for x, flag in zip(leaves, flags, strict=True)]
        result = map_in_batches(one, moving, size)
        return result, jax.tree.map(lambda _: True, result)

    return functools.wraps(function)(wrapped)


def differentiable_in_batches(function: Callable[..., Any], size: int) -> Callable[..., Any]:
    """`vmap_in_batches`, which has no reverse derivative, with the derivatives of `function`."""
    wrapped = jax.custom_jvp(vmap_in_batches(function, size))
    wrapped.defjvp(functools.partial(jax.jvp, function))
    return wrapped


class Threads(concurrent.futures.ThreadPoolExecutor):
    """A pool whose tasks keep the caller's precision and device, which JAX holds by thread."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
        x64, device, errors = jax.enable_x64.value, jax.default_device.value, np.geterr()

        def task() -> Any:
            with jax.enable_x64(x64), jax.default_device(device), np.errstate(**errors):
                return function(*args, **options)

        return super().submit(task)


def in_threads(function: Callable[[Any], Any], items: Sequence[Any], parallel: bool) -> list[Any]:
    """The results in order. The first is found alone, so that it compiles what the rest need."""
    first = function(items[0])
    if len(items) < 3 or not parallel:
        return [first, *map(function, items[1:])]
    with Threads(os.cpu_count()) as pool:
        return [first, *pool.map(function, items[1:])]


def with_forward_slopes(function: Callable[..., Array]) -> Callable[..., Array]:
    """An elementwise function whose gradient stores its slopes, and not each step of its loops."""
    wrapped = jax.custom_jvp(function)

    @functools.partial(wrapped.defjvp, symbolic_zeros=True)
    def rule(primals: Any, tangents: Any) -> tuple[Array, Array]:
        moving = [i for i, x in enumerate(tangents) if type(x) is not SymbolicZero]

        def slope(unit: Array) -> tuple[Array, Array]:
            def of_moving(*values: Array) -> Array:
                return function(
                    *(dict(enumerate(primals)) | dict(zip(moving, values, strict=True))).values()
                )

            at = [jnp.asarray(primals[i], float) for i in moving]
            return jax.jvp(
                of_moving, at, [jnp.full_like(x, u) for x, u in zip(at, unit, strict=True)]
            )

        value, slopes = jax.vmap(slope, out_axes=(None, 0))(np.eye(len(moving)))
        return value, sum(x * tangents[i] for x, i in zip(slopes, moving, strict=True))

    return wrapped
