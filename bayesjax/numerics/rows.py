"""A traced function at many points, with one compilation whatever their number."""

import concurrent.futures
import functools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .compiling import Compiled
from .inputs import Array
from .loops import batch_size, map_in_batches, on_cpu, transforming

Pick = Callable[[Any], Any] | None


def _one_row(problem: Any, pick: Pick) -> Callable[[Array], Any]:
    function = problem.prepare()
    return function if pick is None else lambda row: pick(function(row))


@functools.partial(jax.jit, static_argnums=0)
def _all_rows(pick: Pick, problem: Any, rows: Array) -> Any:
    # Recomputed for a gradient, which would otherwise keep every working array of every row.
    return map_in_batches(jax.checkpoint(_one_row(problem, pick)), rows, batch_size(problem.width))


@functools.partial(Compiled, static_argnums=0)
def _first_rows(pick: Pick, problem: Any, batches: Array, count: Array) -> Any:
    """The results for the first `count` batches, in buffers for all of them."""
    function = jax.vmap(_one_row(problem, pick))
    shapes = jax.eval_shape(function, batches[0])
    buffers = jax.tree.map(lambda x: jnp.zeros((len(batches), *x.shape), x.dtype), shapes)

    def fill(i: Array, buffers: Any) -> Any:
        put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
        return jax.tree.map(put, buffers, function(lax.dynamic_index_in_dim(batches, i, 0, False)))

    return lax.fori_loop(0, count, fill, buffers)


def _block(problem: Any, columns: int) -> tuple[int, int]:
    """How many batches go into one call, and how many rows into a batch."""
    size = min(batch_size(4 * problem.width), 2**11 if on_cpu() else 2**16)
    return int(np.clip(2**16 // (size * columns), 1, 8)), size


def compile_rows(problem: Any, columns: int) -> None:
    """Compile `map_rows(problem, rows)` without running it."""
    _first_rows.prepare(None, problem, np.zeros((*_block(problem, columns), columns)), 0)


def map_rows(problem: Any, rows: Array, pick: Pick = None) -> Any:
    """`problem.prepare()` at each row, or the part of its result that `pick` selects.

    Concrete rows go through in blocks of one size, on every core, and come back as NumPy arrays.
    `pick` is compared by identity, so it must be a module's own function.
    """
    if transforming(problem, rows):
        return _all_rows(pick, problem, rows)
    rows, (batches, size) = np.asarray(rows), _block(problem, max(rows.shape[1], 1))

    def run(start: int) -> Any:
        part = rows[start : start + batches * size]
        padded = np.empty((batches, size, rows.shape[1]))
        flat = padded.reshape(batches * size, rows.shape[1])
        flat[: len(part)], flat[len(part) :] = part, part[0]
        found = _first_rows(pick, problem, padded, -(-len(part) // size))
        return jax.tree.map(
            lambda x: np.asarray(x).reshape(batches * size, *x.shape[2:])[: len(part)], found
        )

    blocks = [run(0)]  # compiles, before the threads need it
    if starts := range(batches * size, len(rows), batches * size):
        with concurrent.futures.ThreadPoolExecutor(os.cpu_count()) as pool:
            blocks += pool.map(run, starts)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
