"""A traced function at many points, with one compilation whatever their number."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from .devices import accelerators, on_each, place
from .inputs import Array
from .loops import batch_size, in_threads, map_in_batches, on_cpu, transforming

type Pick = Callable[[Any], Any] | None


def _one_row(problem: Any, pick: Pick) -> Callable[[Array], Any]:
    function = problem.prepare()
    return lambda row: function(row) if pick is None else pick(function(row))


@jax.jit(static_argnums=0)
def _all_rows(pick: Pick, problem: Any, rows: Array) -> Any:
    # Recomputed for a gradient, which would otherwise keep every working array of every row.
    return map_in_batches(jax.checkpoint(_one_row(problem, pick)), rows, batch_size(problem.width))


class Block(NamedTuple):
    """What one compiled call can take: so many batches of so many rows, on each device."""

    batches: int
    size: int
    mesh: Any = None

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    @property
    def rows(self) -> int:
        return self.batches * self.devices * self.size

    def run(self, problem: Any, rows: np.ndarray, pick: Pick = None) -> Any:
        """The results at up to `self.rows` rows, as NumPy arrays."""
        padded = np.empty((self.rows, rows.shape[1]))
        padded[: len(rows)], padded[len(rows) :] = rows, rows[0]
        # Batches are dealt out in turn, so that every device has as many to do.
        dealt = padded.reshape(self.batches, self.devices, self.size, rows.shape[1]).swapaxes(0, 1)
        count = -(-len(rows) // (self.devices * self.size))
        found = _first_rows(pick, self.mesh, *place(self.mesh, (problem, count), dealt))
        return jax.tree.map(
            lambda x: np.asarray(x).swapaxes(0, 1).reshape(self.rows, *x.shape[3:])[: len(rows)],
            found,
        )

    def compile(self, problem: Any, columns: int) -> None:
        dealt = np.zeros((self.devices, self.batches, self.size, columns))
        _first_rows.lower(None, self.mesh, *place(self.mesh, (problem, 0), dealt)).compile()


@jax.jit(static_argnums=(0, 1))
def _first_rows(pick: Pick, mesh: Any, shared: tuple[Any, Array], dealt: Array) -> Any:
    """The results for the first few batches, in buffers for all of them."""

    def on_device(shared: tuple[Any, Array], dealt: Array) -> Any:
        (problem, count), batches = shared, dealt[0]
        one = jax.jit(_one_row(problem, pick))

        def fill(i: Array, buffers: Any) -> Any:
            batch = lax.dynamic_index_in_dim(batches, i, 0, False)
            # A row by itself keeps its loops free of the masks that `vmap` adds.
            found = jax.vmap(one)(batch) if len(batch) > 1 else one(batch[0])
            return jax.tree.map(
                lambda x, new: lax.dynamic_update_index_in_dim(x, new.reshape(x.shape[1:]), i, 0),
                buffers,
                found,
            )

        shapes = jax.eval_shape(one, batches[0, 0])
        buffers = jax.tree.map(lambda x: jnp.zeros(batches.shape[:2] + x.shape, x.dtype), shapes)
        return jax.tree.map(lambda x: x[None], lax.fori_loop(0, count, fill, buffers))

    return on_each(mesh, on_device, shared, dealt)


def block_for(width: int, columns: int, mesh: Any = None) -> Block:
    size = min(batch_size(4 * width), 2**11 if on_cpu() else 2**16)
    return Block(int(np.clip(2**16 // (size * max(columns, 1)), 1, 8)), size, mesh)


def compile_rows(problem: Any, columns: int) -> None:
    """Compile `map_rows(problem, rows)` without running it."""
    block_for(problem.width, columns, accelerators()).compile(problem, columns)


def map_rows(problem: Any, rows: Array, pick: Pick = None) -> Any:
    """`problem.prepare()` at each row, or the part of its result that `pick` selects.

    Concrete rows go through in blocks of one size, on every core or accelerator, and come back as
    NumPy arrays. `pick` is compared by identity, so it must be a module's own function.
    """
    if transforming(problem, rows):
        return _all_rows(pick, problem, rows)
    rows, block = np.asarray(rows), block_for(problem.width, rows.shape[1], accelerators())
    parts = [rows[start : start + block.rows] for start in range(0, len(rows), block.rows)]
    found = in_threads(lambda part: block.run(problem, part, pick), parts, block.mesh is None)
    return jax.tree.map(lambda *parts: np.concatenate(parts), *found)
