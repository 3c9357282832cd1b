"""The sparse factor and the colouring, against dense algebra."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import sparse

from bayesjax.numerics.linalg.elimination import plan_elimination
from bayesjax.numerics.linalg.graphs import as_graph, colour
from bayesjax.numerics.linalg.sparse import SparseFactor, log_determinant


def linking(rows, columns, size):
    return as_graph(sparse.csr_array((np.ones(len(rows), bool), (rows, columns)), (size, size)))


def band(size, width):
    return as_graph(sum(sparse.eye_array(size, k=k + 1, dtype=bool) for k in range(width)).tocsr())


def random_graph(seed, size, links):
    return linking(*np.random.default_rng(seed).integers(size, size=(2, links)), size)


N = np.arange(120)
GRAPHS = {
    "diagonal": linking([], [], 40),
    "dense": band(9, 8),
    "blocks": linking(N, N // 3 * 3, 120),
    "bordered": linking([*N, *N, *N], [*(N // 2 * 2), *[120] * 120, *[121] * 120], 122),
    "chain": band(200, 1),
    "second-order chain": band(150, 2),
    "lattice": linking([*N, *N], [*(N + 12), *np.where(N % 12 < 11, N + 1, N)], 132),
    "crossed": linking(np.tile(N, 4), 120 + np.arange(480) * 7 // 11 % 25, 145),
    "random": random_graph(0, 150, 260),
}


def matrix_on(graph, seed=0):
    rng = np.random.default_rng(seed)
    lower = np.tril(graph.toarray() * rng.normal(size=graph.shape))
    matrix = lower + lower.T
    scale = 10 ** rng.uniform(-3, 3, len(matrix))
    return (matrix + np.diag(abs(matrix).sum(1) + 0.1)) * np.outer(scale, scale)


def stored(graph, matrix):
    plan, entries = plan_elimination(graph)
    values = np.zeros(len(plan.weights))
    values[: len(matrix) + 1] = 1
    values[entries.data] = matrix[entries.coords]
    return plan, entries, values


@jax.jit(static_argnums=2)
def everything(plan, values, size):
    factor, eye = SparseFactor.of(plan, values, size), np.eye(size)
    slopes = jax.grad(log_determinant)(values, factor)
    matrices = jax.vmap(factor.solve)(eye), jax.vmap(factor.unwhiten)(eye)
    return factor.log_determinant(), factor.variances(), slopes, *matrices


@pytest.mark.parametrize("name", GRAPHS)
def test_against_the_dense_inverse(name):
    matrix = matrix_on(graph := GRAPHS[name])
    plan, entries, values = stored(graph, matrix)
    log_det, variances, slopes, solved, half = everything(plan, values, len(matrix))
    units = np.outer(*[np.sqrt(np.diagonal(matrix))] * 2)
    inverse = np.linalg.inv(matrix / units)
    assert_allclose(log_det, np.linalg.slogdet(matrix)[1], 1e-10)
    assert_allclose(variances * np.diagonal(units), np.diagonal(inverse), 1e-10)
    assert_allclose([solved * units, half.T @ half * units], [inverse] * 2, atol=1e-10)
    doubled = (inverse * (2 - np.eye(len(matrix))))[entries.coords]
    assert_allclose(slopes[entries.data] * units[entries.coords], doubled, atol=1e-10)


@pytest.mark.parametrize("name", ["chain", "dense"])
def test_an_indefinite_matrix_has_no_determinant(name):
    matrix = matrix_on(graph := GRAPHS[name])
    # Two negative pivots leave the determinant itself positive.
    matrix[[2, 6], [2, 6]] *= -1
    plan, _, values = stored(graph, matrix)
    assert np.isnan(SparseFactor.of(plan, values, len(matrix)).log_determinant())


@given(st.integers(0, 1000), st.integers(1, 60), st.integers(0, 150))
def test_a_colouring_gives_every_entry(seed, size, links):
    matrix = matrix_on(graph := random_graph(seed, size, links))
    colours, is_dense = colour(graph)
    sums = matrix @ (colours[:, None] == np.arange(colours.max() + 1))
    rows, columns = np.nonzero(matrix)
    rows, columns = np.where(is_dense[rows], [columns, rows], [rows, columns])
    assert_allclose(sums[rows, colours[columns]], matrix[rows, columns])


def test_the_usual_patterns_take_few_colours_and_steps():
    fewest = {"diagonal": 1, "blocks": 3, "bordered": 4, "chain": 3, "second-order chain": 5}
    assert {name: colour(GRAPHS[name])[0].max() + 1 for name in fewest} == fewest
    updates = plan_elimination(band(20_000, 1))[0].updates
    assert len(updates) < 30 and updates[:, 0].size < 6 * 20_000


def test_a_factor_that_would_not_fit_is_refused():
    with pytest.raises(ValueError, match="would not fit"):
        plan_elimination(random_graph(0, 20_000, 400_000))
