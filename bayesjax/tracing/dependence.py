"""Which entries of a function's input each entry of its intermediate arrays can depend on.

This is forward propagation of index sets.

A pattern is a sparse boolean matrix with a row for each entry of an array. It comes
from the operations and the constant indices, so it holds at every point. Comparisons and integers
have no slope, and carry no dependence. An operation that has no rule here makes every entry of its
results depend on all that its operands do, which is always safe.
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
lazy from scipy import sparse

from .jaxprs import bind, split

type Pattern = sparse.csr_array

MAX_ENTRIES = 2**25

_ELEMENTWISE = """
    abs acos acosh add add_any asin asinh atan atan2 atanh bessel_i0e bessel_i1e cbrt clamp
    convert_element_type copy cos cosh digamma div erf erf_inv erfc exp exp2 expm1 igamma
    igamma_grad_a igammac integer_pow lgamma log log1p log2 logistic max min mul name neg nextafter
    one_minus_square polygamma pow reduce_precision regularized_incomplete_beta rem rsqrt select_n
    acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2p1 sinpi
    tanpi polynomial sin sinh sqrt square stop_gradient sub tan tanh zeta
"""
_STEPWISE = "ceil floor round sign"
_COPYING = """
    broadcast_in_dim concatenate dynamic_slice dynamic_update_slice gather pad reshape rev scatter
    slice split squeeze stack tile transpose unstack
"""
_REDUCING = "reduce_max reduce_min reduce_prod reduce_sum"
_ALONG_AN_AXIS = "cumlogsumexp cummax cummin cumprod cumsum sort triangular_solve"
_CALLS = "checkpoint closed_call custom_jvp_call custom_vjp_call jit remat2"


class Node(NamedTuple):
    """An array of a program.

    Attributes:
        pattern: What it depends on, or None for nothing.
        value: Computes it, or gives None if it is not a concrete constant.
    """

    shape: tuple[int, ...]
    pattern: Pattern | None = None
    value: Callable[[], np.ndarray | None] = lambda: None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _check_size(entries: int) -> None:
    if entries > MAX_ENTRIES:
        raise ValueError(
            f"The latent values are too densely connected: an array of the model has {entries:,} "
            f"links to them, and the limit is {MAX_ENTRIES:,}. A sum or a mean over all of them "
            "has that effect, as do a scan, and indices that are traced by jit or vmap."
        )


def _rows(pattern: Pattern, chosen: np.ndarray) -> Pattern:
    chosen = chosen.ravel()
    _check_size(np.diff(pattern.indptr)[chosen].sum(dtype=np.int64))
    return pattern[chosen]


def _link(pattern: Pattern, targets: np.ndarray, sources: np.ndarray, size: int) -> Pattern:
    """The pattern of `size` entries, in which each target depends on all that its source does."""
    most = np.diff(pattern.indptr)[sources].sum(dtype=np.int64)
    _check_size(min(most, size * pattern.shape[1]))
    links = np.ones(targets.size, bool), (targets.ravel(), sources.ravel())
    return sparse.csr_array(links, (size, pattern.shape[0])) @ pattern


def _union(patterns: Sequence[Pattern | None]) -> Pattern | None:
    distinct = {id(x): x for x in patterns if x is not None}.values()
    return functools.reduce(lambda a, b: a + b, distinct) if distinct else None


def _numbered(shape: Sequence[int]) -> np.ndarray:
    return np.arange(math.prod(shape)).reshape(shape)


def _broadcast(node: Node, shape: tuple[int, ...]) -> Pattern | None:
    if node.pattern is None or node.size == math.prod(shape):
        return node.pattern
    return _rows(node.pattern, np.broadcast_to(_numbered(node.shape), shape))


def _reduce(node: Node, axes: Sequence[int]) -> Node:
    """With the axes kept, at a length of 1."""
    axes = [axis % len(node.shape) for axis in axes]
    shape = tuple(1 if axis in axes else length for axis, length in enumerate(node.shape))
    if node.pattern is None:
        return Node(shape)
    targets = np.broadcast_to(_numbered(shape), node.shape)
    return Node(shape, _link(node.pattern, targets, _numbered(node.shape), math.prod(shape)))


def _shapes(eqn: Any) -> list[tuple[int, ...]]:
    return [var.aval.shape for var in eqn.outvars]


def _is_float(var: Any) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _everything(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    whole = Node((), _union([_reduce(x, range(len(x.shape))).pattern for x in nodes]))
    pairs = zip(eqn.outvars, _shapes(eqn), strict=True)
    return [_broadcast(whole, shape) if _is_float(var) else None for var, shape in pairs]


def _elementwise(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    return [_union([_broadcast(node, shape) for node in nodes]) for shape in _shapes(eqn)]


def _along_an_axis(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    axis: Any = eqn.params.get("axis", eqn.params.get("dimension"))
    if eqn.primitive.name == "triangular_solve":
        if nodes[0].pattern is not None:
            return _everything(eqn, nodes)
        axis = -2 if eqn.params["left_side"] else -1
    return _elementwise(eqn, [_reduce(node, [axis]) for node in nodes])


def _copying(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    """Run the operation on the numbers of the rows, with 0 for an entry that has none."""
    patterns = [node.pattern for node in nodes if node.pattern is not None]
    if eqn.primitive.name in ("reshape", "squeeze") and not (
        eqn.primitive.name == "reshape" and eqn.params["dimensions"]
    ):
        return [*patterns]
    operands, start = [], 1
    for var, node in zip(eqn.invars, nodes, strict=True):
        if node.pattern is not None:
            operands.append(start + _numbered(node.shape).astype(float))
            start += node.size
        else:
            operands.append(np.zeros(node.shape) if _is_float(var) else node.value())  # type: ignore[arg-type]
    is_exact = all(var.aval.dtype == np.float64 for var in eqn.invars if _is_float(var))
    if any(x is None for x in operands) or not is_exact:
        return _everything(eqn, nodes)
    if eqn.primitive.name == "gather":
        eqn = eqn.replace(params=eqn.params | {"fill_value": 0})
    stacked = sparse.vstack([sparse.csr_array((1, patterns[0].shape[1]), dtype=bool), *patterns])
    return [_rows(stacked.tocsr(), np.asarray(x).astype(int)) for x in bind(eqn, operands)]


def _scatter_add(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    """Its transpose, run on the numbers of the results, tells where each update goes."""
    operand, indices, updates = nodes
    if updates.pattern is None:
        return [operand.pattern]
    if (where := indices.value()) is None or eqn.outvars[0].aval.dtype != np.float64:
        return _everything(eqn, nodes)
    zeros = np.zeros(operand.shape)
    _, transpose = jax.vjp(lambda x: bind(eqn, [zeros, where, x])[0], np.zeros(updates.shape))
    targets = np.asarray(transpose(1.0 + _numbered(operand.shape))[0]).astype(int).ravel() - 1
    kept = np.flatnonzero(targets >= 0)
    return [_union([operand.pattern, _link(updates.pattern, targets[kept], kept, operand.size)])]


def _product(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    """A constant factor's zeros count, so that a dense matrix of indicators stays sparse."""

    def arranged(array: np.ndarray, side: int) -> np.ndarray:
        """As (batch, free, contracted)."""
        contracted, batch = (list(axes[side]) for axes in eqn.params["dimension_numbers"])
        free = [axis for axis in range(array.ndim) if axis not in contracted + batch]
        sizes = [math.prod(array.shape[x] for x in axes) for axes in (batch, free, contracted)]
        return array.transpose(batch + free + contracted).reshape(sizes)

    numbers = [arranged(_numbered(node.shape), side) for side, node in enumerate(nodes)]
    results = _numbered((*numbers[0].shape[:2], numbers[1].shape[1]))
    patterns = []
    for side, (node, other) in enumerate([nodes, nodes[::-1]]):
        if node.pattern is None:
            continue
        sources, targets = numbers[side], results.swapaxes(1, 2) if side else results
        if (factor := other.value()) is None or factor.all():
            sums = _reduce(Node(sources.shape, _rows(node.pattern, sources)), [2])
            shape = (sums.shape[0], 1, sums.shape[1]) if side else sums.shape
            patterns.append(_broadcast(sums._replace(shape=shape), results.shape))
            continue
        batch, column, inner = np.nonzero(arranged(factor, 1 - side))
        _check_size(len(batch) * sources.shape[1])
        links = targets[batch, :, column], sources[batch, :, inner]
        patterns.append(_link(node.pattern, *links, results.size))
    return [_union(patterns)]


def _branches(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    each = [propagate(branch, nodes[1:]) for branch in eqn.params["branches"]]
    return [_union([node.pattern for node in results]) for results in zip(*each, strict=True)]


def _loop(eqn: Any, nodes: Sequence[Node]) -> list[Pattern | None]:
    """A `while_loop`, until a turn adds nothing. One that works entry by entry soon settles."""
    first, count = eqn.params["cond_nconsts"], eqn.params["body_nconsts"]
    constants, state = nodes[first : first + count], [x.pattern for x in nodes[first + count :]]
    for _ in range(len(state) + 2):
        after = propagate(
            eqn.params["body_jaxpr"], [*constants, *map(Node, _shapes(eqn), state, strict=True)]
        )
        grown = [_union([old, new.pattern]) for old, new in zip(state, after, strict=True)]
        if [x is None or x.nnz for x in grown] == [x is None or x.nnz for x in state]:
            return grown
        state = grown
    return _everything(eqn, nodes)


_RULES = frozendict(
    (name, rule)
    for names, rule in [
        (_ELEMENTWISE, _elementwise),
        (_STEPWISE, lambda eqn, nodes: [None]),
        (_COPYING, _copying),
        (_REDUCING, lambda eqn, nodes: [_reduce(nodes[0], eqn.params["axes"]).pattern]),
        (_ALONG_AN_AXIS, _along_an_axis),
        ("scatter-add", _scatter_add),
        ("dot_general", _product),
        ("cond", _branches),
        ("while", _loop),
    ]
    for name in names.split()
)


def _apply(eqn: Any, nodes: Sequence[Node]) -> list[Node]:
    getters = [node.value for node in nodes]

    @functools.cache
    def values() -> Sequence[Any]:
        operands = [get() for get in getters]
        if eqn.effects or any(x is None for x in operands):
            return [None] * len(eqn.outvars)
        return jax.device_get(bind(eqn, operands))

    if all(node.pattern is None for node in nodes):
        shapes = enumerate(_shapes(eqn))
        return [Node(shape, None, lambda i=i: values()[i]) for i, shape in shapes]  # type: ignore[misc]
    if eqn.primitive.name in _CALLS.split():
        return propagate(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], nodes)
    if not any(map(_is_float, eqn.outvars)):
        return list(map(Node, _shapes(eqn)))
    patterns = _RULES.get(eqn.primitive.name, _everything)(eqn, nodes)
    return [
        Node(var.aval.shape, pattern if pattern is not None and pattern.nnz else None)
        if _is_float(var)
        else Node(var.aval.shape)
        for var, pattern in zip(eqn.outvars, patterns, strict=True)
    ]


def constant(value: Any) -> Node:
    return Node(np.shape(value), None, lambda: np.asarray(value))


def _read(nodes: dict[Any, Node], var: Any) -> Node:
    if isinstance(var, core.Literal):
        return constant(var.val)
    return nodes[var] if var in nodes else constant(var.value)


def follow(
    steps: Sequence[Any], nodes: dict[Any, Node], results: Sequence[Any]
) -> Iterator[tuple[int, list[Node], list[Node]]]:
    """Each step that the results need, by its position, with its operands and its outputs.

    A step is an operation with its input and output variables. `nodes` starts with the arguments,
    and ends with the results: the rest are dropped after their last use.
    """
    last_use = {id(var): len(steps) for var in results}
    needed = []
    for position, (_, inputs, outputs) in reversed(list(enumerate(steps))):
        if any(id(var) in last_use for var in outputs):
            needed.append(position)
            for var in inputs:
                last_use.setdefault(id(var), position)
    for position in reversed(needed):
        eqn, inputs, outputs = steps[position]
        operands = [_read(nodes, var) for var in inputs]
        made = _apply(eqn, operands)
        nodes.update(zip(outputs, made, strict=True))
        yield position, operands, made
        for var in inputs:
            if last_use[id(var)] == position and not isinstance(var, core.Literal):
                nodes.pop(var, None)


def propagate(closed: Any, arguments: Sequence[Node]) -> list[Node]:
    """The results of a jaxpr."""
    jaxpr, constants = split(closed)
    known = [*map(constant, constants), *arguments]
    nodes = dict(zip([*jaxpr.constvars, *jaxpr.invars], known, strict=True))
    for _ in follow([(x, x.invars, x.outvars) for x in jaxpr.eqns], nodes, jaxpr.outvars):
        pass
    return [_read(nodes, var) for var in jaxpr.outvars]
