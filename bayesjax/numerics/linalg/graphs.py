"""The graph of a sparse symmetric matrix: independent sets, connected blocks and colouring."""

import numpy as np
lazy from scipy import sparse
lazy from scipy.sparse import csgraph

type Graph = sparse.csr_array  # symmetric, boolean, with nothing on its diagonal

MAX_LINKS = 2**25


def as_graph(pattern: sparse.csr_array) -> Graph:
    lower = sparse.tril(pattern + pattern.T, -1, "csr")
    return lower + lower.T


def degrees(graph: Graph) -> np.ndarray:
    return np.diff(graph.indptr).astype(np.int64)


def independent_set(graph: Graph, candidates: np.ndarray) -> np.ndarray:
    """A maximal set of candidates of which no two are neighbours, by Luby's rounds.

    Those of low degree come first, and then every other one, which halves a chain.
    """
    size, waiting = len(candidates), candidates.copy()
    shuffled = np.random.default_rng(0).permutation(size)
    priority = (2 * degrees(graph) + np.arange(size) % 2) * size + shuffled
    chosen, (rows, columns) = np.zeros(size, bool), graph.nonzero()
    while waiting.any():
        live = waiting[rows] & waiting[columns]
        rows, columns, best = rows[live], columns[live], waiting.copy()
        best[rows[priority[columns] < priority[rows]]] = False
        chosen |= best
        waiting &= ~best
        waiting[columns[best[rows]]] = False
    return chosen


def connected_blocks(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """The block of each node, and its place within that block."""
    block = csgraph.connected_components(graph, directed=False)[1]
    order, place = np.argsort(block, kind="stable"), np.empty(len(block), int)
    place[order] = np.arange(len(block)) - np.searchsorted(block[order], block[order])
    return block, place


def _dense_nodes(graph: Graph) -> np.ndarray:
    """The nodes of high degree whose removal saves more colours than they need themselves."""
    degree = degrees(graph)

    def least_colours(is_dense: np.ndarray) -> int:
        return is_dense.sum() + (graph @ (~is_dense).astype(int))[~is_dense].max(initial=-1) + 1

    limits = np.unique(np.geomspace(1, degree.max() + 2, 24).astype(int))
    return min((degree >= limit for limit in limits[::-1]), key=least_colours)


def _colour_at_distance_two(graph: Graph) -> np.ndarray:
    size, degree = graph.shape[0], degrees(graph)
    near = (graph + sparse.eye_array(size, dtype=bool)).tocsr()
    rows, columns = near.nonzero()
    # Small blocks and bands have a best colouring that needs no search.
    for colours in (connected_blocks(graph)[1], np.arange(size) % (degree.max() + 1)):
        count = int(colours.max()) + 1
        if count <= degree.max() + 1:
            seen = np.sort(rows.astype(np.int64) * count + colours[columns])
            if (np.diff(seen) > 0).all():
                return colours
    if min((degree**2).sum(), size**2) > MAX_LINKS:
        return np.arange(size)
    conflicts, colours = as_graph(near @ near), np.full(size, -1)
    while (colours < 0).any():
        colours[independent_set(conflicts, colours < 0)] = colours.max() + 1
    return colours


def colour(graph: Graph) -> tuple[np.ndarray, np.ndarray]:
    """Colours for the columns, such that their sums by colour give every entry of the matrix.

    Also returns which nodes are dense. Each of those has a colour to itself, so its column gives
    its row. No two of the others with one colour share a neighbour that is not dense.
    """
    is_dense = _dense_nodes(graph)
    colours, rest = np.cumsum(is_dense) - 1, np.flatnonzero(~is_dense)
    if len(rest):
        colours[rest] = is_dense.sum() + _colour_at_distance_two(graph[rest][:, rest])
    return colours, is_dense
