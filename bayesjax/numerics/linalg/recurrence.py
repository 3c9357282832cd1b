"""Linear recurrences of a few numbers: step by step on a CPU, and in log n rounds on a GPU."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ...tracing.inputs import Array
from ...tracing.loops import on_cpu
from .blocks import product

type State = tuple[Array, ...]
# (state, inputs, is_first) -> the next state and then a divisor of it, all affine in the state.
type Step = Callable[[State, Any, Array], State]


def is_parallel() -> bool:
    return not on_cpu()


def _in_sequence(step: Step, size: int, inputs: Any, length: int, backward: bool) -> State:
    leaves, tree = jax.tree.flatten(inputs)

    def advance(carry: tuple[Array, Array], moving: list[Array]) -> tuple[Any, Array]:
        index, state = carry
        own = [x if y is None else y for x, y in zip(leaves, moving, strict=True)]
        *parts, divisor = step(tuple(state), jax.tree.unflatten(tree, own), index == 0)
        after = jnp.stack(parts) / divisor
        return (index + 1 - 2 * backward, after), state if backward else after

    start = jnp.int32((length - 1) * backward), jnp.zeros(size)
    moving = [x if jnp.ndim(x) else None for x in leaves]
    return tuple(lax.scan(advance, start, moving, length, backward)[1].T)


def _in_parallel(step: Step, size: int, inputs: Any, length: int, backward: bool) -> State:
    """Each step is a matrix that acts on (state, 1), and products of matrices associate."""

    def compose(earlier: Array, later: Array) -> Array:
        both = product(later, earlier)
        return both / both[-1:, -1:]

    def each(state: State) -> Array:
        return jnp.stack(
            [jnp.broadcast_to(x, length) for x in step(state, inputs, jnp.arange(length) == 0)]
        )

    offset, linear = jax.linearize(each, (jnp.zeros(length),) * size)
    columns = [linear(tuple(jnp.full(length, x) for x in unit)) for unit in np.eye(size)]
    matrices = jnp.stack([*columns, offset], 1) / offset[None, -1:]
    states = lax.associative_scan(compose, matrices, backward, axis=2)[:-1, -1]
    return tuple(jnp.pad(states[:, 1:], [(0, 0), (0, 1)]) if backward else states)


def recur(step: Step, size: int, inputs: Any, length: int, backward: bool = False) -> State:
    """The `size` numbers of the state after each step, or if `backward` before it, from zeros.

    Each leaf of `inputs` is one number, or has one for each step.
    """
    return (_in_parallel if is_parallel() else _in_sequence)(step, size, inputs, length, backward)
