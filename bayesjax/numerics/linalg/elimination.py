"""The order in which to factor a sparse symmetric matrix, found on the host from its graph.

Each level eliminates an independent set of nodes of low degree, so that all of its updates can run
at once. Groups take a level or two, and a chain of n nodes log n, as in cyclic reduction. What is
left when the graph has filled in is one dense block.
"""

from typing import NamedTuple

import numpy as np
lazy from scipy import sparse

from ...tracing.inputs import AnyArray
from .graphs import Graph, as_graph, degrees, independent_set

MAX_DENSE, MAX_UPDATES = 4000, 2**25
_SMALL = 16


class Elimination(NamedTuple):
    """Where the entries of the factor are stored, and the order of the work on them.

    The storage is one vector: a pivot for each of the n nodes, a 1, the entries below the pivots,
    the dense block by rows, and a 0. The 1 and the 0 serve as padding. The first axis of `columns`
    and `updates` runs over the steps, whose parts are independent of each other.

    Attributes:
        columns: (steps, 3, width): the place, the row and the pivot of each entry below a pivot.
        updates: (steps, 4, width): the places a, b, k and t of each update t -= a b / k.
        dense: The nodes of the dense block.
        weights: How often each place stands in the matrix: 1 on the diagonal, 2 below it, else 0.
    """

    columns: AnyArray
    updates: AnyArray
    dense: AnyArray
    weights: AnyArray


def _refuse(cause: str) -> ValueError:
    return ValueError(
        f"The Cholesky factor of the latent values' Hessian would not fit: {cause}. Integrate out "
        "fewer of them, such as one of two crossed factors, or use bj.mcmc."
    )


def _levels(graph: Graph) -> tuple[list[tuple[np.ndarray, np.ndarray]], np.ndarray]:
    """For each level, its pivots' neighbours in turn, with the pivot of each; and the rest."""
    nodes, levels, work = np.arange(graph.shape[0]), [], 0
    while len(nodes):
        degree = degrees(graph)
        is_filled = len(nodes) <= _SMALL or graph.nnz > len(nodes) ** 2 / 4
        if is_filled and degree.min() > 0:
            break
        limit = 0 if is_filled else max(2 * degree.min(), np.median(degree))
        chosen = independent_set(graph, degree <= limit)
        updates = (degree[chosen] * (degree[chosen] + 1) // 2).sum()
        # A dense factor does about 100 multiplications in the time of one scattered update.
        if len(nodes) <= MAX_DENSE and updates > len(nodes) ** 2 * chosen.sum() / 100 + 1000:
            break
        # Even in cliques, the nodes that the dense block has no room for will need this many more.
        ahead = max(len(nodes) - MAX_DENSE - chosen.sum(), 0) * degree.min() ** 2 // 6
        if (work := work + updates) + ahead > MAX_UPDATES:
            raise _refuse(f"it needs over {MAX_UPDATES:,} scattered updates")
        below = graph[chosen]
        levels.append((nodes[below.indices], np.repeat(nodes[chosen], degree[chosen])))
        below, nodes = below[:, ~chosen], nodes[~chosen]
        graph = as_graph(graph[~chosen][:, ~chosen] + below.T @ below)
    if len(nodes) > MAX_DENSE:
        raise _refuse(f"it has a dense block of {len(nodes):,}, and the limit is {MAX_DENSE:,}")
    return levels, nodes


def _pairs(pivots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """All pairs a >= b of positions that have the same pivot, for pivots in sorted order."""
    starts = np.searchsorted(pivots, pivots)
    counts = np.arange(len(pivots)) - starts + 1
    first = np.repeat(np.arange(len(pivots)), counts)
    return first, starts[first] + np.arange(len(first)) - (np.cumsum(counts) - counts)[first]


def _in_steps(levels: list[np.ndarray], padding: list[int]) -> np.ndarray:
    """The work of each level, cut into steps of one width so that one loop runs them all."""
    sizes = [level.shape[1] for level in levels]
    width = max(-(-sum(sizes) // max(int(np.count_nonzero(sizes)), 1)), 1)
    steps = [x[:, start : start + width] for x in levels for start in range(0, x.shape[1], width)]
    padded = np.tile(np.array(padding, np.int32)[None, :, None], (len(steps), 1, width))
    for room, step in zip(padded, steps, strict=True):
        room[:, : step.shape[1]] = step
    return padded


def plan_elimination(graph: Graph) -> tuple[Elimination, sparse.coo_array]:
    """The plan, and the place in its storage of each entry on or below the matrix's diagonal."""
    size, (levels, dense) = graph.shape[0], _levels(graph)

    def key(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return np.maximum(rows, columns).astype(np.int64) * size + np.minimum(rows, columns)

    keys = np.concatenate([np.zeros(0, int), *(key(*level) for level in levels)])
    order, corner = np.argsort(keys), size + 1 + len(keys)
    within, sorted_keys = np.full(size, -1), keys[order]
    within[dense] = np.arange(len(dense))

    def place(rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        a, b = within[rows], within[columns]
        is_dense = (a >= 0) & (b >= 0)
        places = np.where(is_dense, corner + np.maximum(a, b) * len(dense) + np.minimum(a, b), rows)
        below = ~is_dense & (rows != columns)
        places[below] = size + 1 + order[np.searchsorted(sorted_keys, key(rows, columns)[below])]
        return places

    columns, updates, start = [], [], size + 1
    for rows, pivots in levels:
        a, b = _pairs(pivots)
        columns.append(np.stack([start + np.arange(len(rows)), rows, pivots]))
        updates.append(np.stack([start + a, start + b, pivots[a], place(rows[a], rows[b])]))
        start += len(rows)
    zero = corner + len(dense) ** 2
    rows, others = sparse.tril(graph + sparse.eye_array(size, dtype=bool)).nonzero()
    places, weights = place(rows, others), np.zeros(zero + 1)
    weights[places] = 1 + (rows != others)
    steps = _in_steps(columns, [zero, size, size]), _in_steps(updates, [zero, zero, size, zero])
    plan = Elimination(*steps, dense, weights)
    return plan, sparse.coo_array((places, (rows, others)), graph.shape)
