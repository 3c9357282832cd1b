"""Sharing the leading axis of some arrays among devices."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .inputs import is_key
from .loops import in_threads, on_cpu

_SHARED, _SPLIT = PartitionSpec(), PartitionSpec("device")


def mesh_of(devices: Any) -> Mesh | None:
    return Mesh(np.array(devices), ("device",)) if len(devices) > 1 else None


def _are_separate() -> bool:
    """A CPU's devices share its cores, which threads already fill."""
    return not on_cpu()


def accelerators(dividing: int = 0) -> Mesh | None:
    """This host's devices if it has several: the most that can share `dividing` tasks evenly."""
    if not _are_separate():
        return None
    devices = jax.local_devices()
    return mesh_of(devices[: max(k + 1 for k in range(len(devices)) if dividing % (k + 1) == 0)])


def place(mesh: Mesh | None, shared: Any, parts: Any) -> tuple[Any, Any]:
    """The arguments of `on_each`, from values that every host holds in full."""

    def put(tree: Any, spec: PartitionSpec) -> Any:
        def one(x: Any) -> jax.Array:
            if is_key(x):
                return jax.random.wrap_key_data(
                    one(jax.random.key_data(x)), impl=jax.random.key_impl(x)
                )
            if isinstance(x, jax.Array) and x.sharding == sharding:
                return x
            return jax.make_array_from_callback(np.shape(x), sharding, np.asarray(x).__getitem__)

        sharding = NamedSharding(mesh, spec)  # type: ignore[arg-type]
        return jax.tree.map(one, tree)

    return (shared, parts) if mesh is None else (put(shared, _SHARED), put(parts, _SPLIT))


def on_each(mesh: Mesh | None, function: Callable[[Any, Any], Any], shared: Any, parts: Any) -> Any:
    """Inside `jit`: `function` on each device's slice of `parts`, joined for all to read."""
    if mesh is None:
        return function(shared, parts)
    each = jax.shard_map(
        function, mesh=mesh, in_specs=(_SHARED, _SPLIT), out_specs=_SPLIT, check_vma=False
    )
    found = each(shared, parts)
    if not mesh.is_multi_process:
        return found
    return jax.lax.with_sharding_constraint(found, NamedSharding(mesh, _SHARED))


@jax.jit(static_argnums=(0, 1))
def _split_call(mesh: Mesh, function: Any, parts: Any) -> Any:
    return on_each(mesh, lambda _, parts: function(*parts), None, parts)


def in_blocks(function: Callable[..., Any], shape: tuple[int, ...], size: int, *args: Any) -> Any:
    """Apply a compiled elementwise function to concrete pytrees whose leaves begin with `shape`.

    On a CPU, blocks of `size` stay in the cache, run on every core, stop iterating as soon as they
    are done, and share one compilation whatever the `shape`. Accelerators take an equal share each.
    """
    count, mesh = math.prod(shape), accelerators()
    size = size if mesh is None else count // mesh.size * mesh.size
    flat = jax.tree.map(lambda x: np.asarray(x).reshape(count, *x.shape[len(shape) :]), args)

    def run(start: int) -> Any:
        first = min(start, count - size)
        parts = jax.tree.map(lambda x: x[first : first + size], flat)
        result = function(*parts) if mesh is None else _split_call(mesh, function, parts)
        return jax.tree.map(lambda x: np.asarray(x)[start - first :], result)

    blocks = in_threads(run, range(0, count, size), mesh is None)
    whole = jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
    return jax.device_put(jax.tree.map(lambda x: x.reshape(shape + x.shape[1:]), whole))
