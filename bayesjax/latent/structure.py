"""The structure of a log density in its latent values, read from its traced program.

The program's point is the other parameters θ followed by the latent values u. Structure is found on
the host from the constants that serve as indices, and is passed on as arrays.
"""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
lazy from scipy import sparse

from ..numerics.linalg.elimination import Elimination, plan_elimination
from ..numerics.linalg.graphs import Graph, as_graph, colour, connected_blocks
from ..tracing.dependence import Node, follow, propagate
from ..tracing.inputs import AnyArray, is_traced
from ..tracing.program import Program, Slot

MAX_BLOCK, MAX_PRODUCTS = 3, 2**26
_REMEMBERED = 16
_LINEAR = """
    add broadcast_in_dim concatenate convert_element_type copy neg reduce_sum reshape scatter-add
    select_n slice squeeze stack sub transpose
"""


class Blocks(eqx.Module):
    """Latent values that fall into small independent blocks, and the terms of each block.

    Attributes:
        block: The block of each latent value; `place` is its position in there.
        owners: For each array of terms, the block of each entry, or `count` for none.
        terms: Where those arrays are in the program: a step, and one of its operands.
        size: The most values in one block.
    """

    block: AnyArray
    place: AnyArray
    owners: tuple[AnyArray, ...]
    terms: tuple[tuple[int, int], ...] = eqx.field(static=True)
    count: int = eqx.field(static=True)
    size: int = eqx.field(static=True)


class Structure(eqx.Module):
    """How to compute and factor the Hessian in the latent values.

    Attributes:
        colours: Of its columns. One Hessian-vector product gives the sum of those of each colour.
        sources: For each place of the plan's storage, its entry among those products, after which
            come a 0 and a 1.
    """

    plan: Elimination
    colours: AnyArray
    sources: AnyArray
    blocks: Blocks | None
    products: int = eqx.field(static=True)

    @property
    def size(self) -> int:
        return len(self.colours)

    @property
    def is_diagonal(self) -> AnyArray:
        """Which places of the plan's storage hold the diagonal."""
        return self.plan.weights == 1


class _Known(NamedTuple):
    """A structure, with the constants that it was read from. A traced one is None."""

    structure: Structure
    constants: dict[int, np.ndarray | None]


_known: collections.OrderedDict[Hashable, _Known] = collections.OrderedDict()


def _point(program: Program, columns: np.ndarray) -> Node:
    """The point, whose last entries each depend on one of the `columns`."""
    size = program.code.size
    links = np.ones(len(columns), bool), (np.arange(size - len(columns), size), columns)
    return Node((size,), sparse.csr_array(links, (size, columns.max() + 1)))


def _hessian_graph(program: Program, count: int, constants: list[Node]) -> Graph:
    """The Hessian's pattern is that of the gradient's Jacobian."""
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), x.dtype), program.constants)
    gradient = jax.make_jaxpr(
        lambda constants, x: jax.grad(Program(program.code, constants).prepare())(x)[-count:]
    )(shapes, jax.ShapeDtypeStruct((program.code.size,), np.float64))
    [result] = propagate(gradient, [*constants, _point(program, np.arange(count))])
    empty = sparse.csr_array((count, count), dtype=bool)
    return as_graph(empty if result.pattern is None else result.pattern)


def _is_linear(name: str, operands: list[Node]) -> bool:
    varying = [i for i, node in enumerate(operands) if node.pattern is not None]
    if name in ("mul", "dot_general"):
        return len(varying) == 1
    return varying == [0] if name == "div" else name in _LINEAR.split()


def _find_blocks(program: Program, graph: Graph, constants: list[Node]) -> Blocks | None:
    """A term is an array in which no entry mixes blocks, where it joins a sum that does.

    From there on the program has to be linear in it.
    """
    block, place = connected_blocks(graph)
    if place.max() >= MAX_BLOCK:
        return None

    def mixes(node: Node) -> bool:
        return node.pattern is not None and np.diff(node.pattern.indptr).max(initial=0) > 1

    (arguments, steps, results), count = program.code.flat, int(block.max()) + 1
    nodes = dict(zip(arguments, [_point(program, block), *constants], strict=True))
    terms, owners, sums = [], [], set[Slot]()
    for position, operands, outputs in follow(steps, nodes, results):
        eqn, inputs, made = steps[position]
        if not sums.intersection(inputs) and not any(map(mixes, outputs)):
            continue
        pure = [
            i for i, x in enumerate(operands) if x.pattern is not None and inputs[i] not in sums
        ]
        sums.update(x for x, node in zip(made, outputs, strict=True) if node.pattern is not None)
        if eqn.primitive.name == "dot_general" and len(pure) == 2:
            pure = pure[:1]  # a sum of products, as in u @ u
        elif sums.intersection(made) and not _is_linear(eqn.primitive.name, operands):
            return None
        for i in pure if sums.intersection(made) else ():
            rows, columns = operands[i].pattern.nonzero()  # type: ignore[union-attr]
            owners.append(np.full(operands[i].size, count, np.int32))
            owners[-1][rows] = columns
            terms.append((position, i))
    return Blocks(block, place, tuple(owners), tuple(terms), count, int(place.max()) + 1)


def _analyse(program: Program, count: int, constants: list[Node]) -> Structure:
    graph = _hessian_graph(program, count, constants)
    plan, entries = plan_elimination(graph)
    colours, is_dense = colour(graph)
    if (products := int(colours.max()) + 1) * count > MAX_PRODUCTS:
        raise ValueError(
            f"The Hessian of the {count:,} latent values needs {products:,} products with a "
            f"vector, which is more than {MAX_PRODUCTS:,} numbers. Integrate out fewer."
        )
    rows, columns = np.where(is_dense[entries.row], entries.coords[::-1], entries.coords)
    sources = np.full(len(plan.weights), products * count, np.int32)
    sources[: count + 1] += 1
    sources[entries.data] = colours[columns] * count + rows
    blocks = _find_blocks(program, graph, constants)
    return jax.device_put(Structure(plan, colours, sources, blocks, products))


def _concrete(value: jax.Array) -> np.ndarray | None:
    return None if is_traced(value) else np.asarray(value)


def _agree(stored: np.ndarray | None, value: np.ndarray | None) -> bool:
    return stored is value if stored is None or value is None else np.array_equal(stored, value)


def find_structure(program: Program, count: int) -> Structure:
    """The structure in the last `count` entries of the point.

    It is found again only if the code has changed, or one of the constants that it was read from.
    """
    known = _known.pop(key := (program.code, count), None)
    if known is None or not all(
        _agree(stored, _concrete(program.constants[i])) for i, stored in known.constants.items()
    ):
        used: dict[int, np.ndarray | None] = {}

        def read(i: int) -> np.ndarray | None:
            value = _concrete(program.constants[i])
            used[i] = None if value is None else value.copy()
            return value

        getters: list[Callable[[], np.ndarray | None]] = [
            functools.partial(read, i) for i in range(len(program.constants))
        ]
        constants = [
            Node(np.shape(x), None, get) for x, get in zip(program.constants, getters, strict=True)
        ]
        with jax.core.eval_context():
            known = _Known(_analyse(program, count, constants), used)
    _known[key] = known
    while len(_known) > _REMEMBERED:
        _known.popitem(last=False)
    return known.structure
