import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj
from bayesjax.numerics.splitmix import fast_key
from bayesjax.tracing.jaxprs import equations
from bayesjax.tracing.loops import map_in_batches
from bayesjax.tracing.program import trace
from bayesjax.tracing.rows import map_rows

SETTINGS = {}


def reads_globals(params):
    inside_scan = jax.lax.scan(lambda c, _: (c + SETTINGS["step"], None), 0.0, length=2)[0]
    centre = SETTINGS["scalar"] + jnp.sum(SETTINGS["array"]) + inside_scan
    return -((params["x"] - centre) ** 2) + SETTINGS["sign"] * params["x"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [({"scalar": 5.0}, 8), ({"array": np.full(2, 3.0)}, 8), ({"step": 2.0}, 7), ({"sign": 2}, 5)],
)
def test_a_changed_global_is_never_stale(change, expected):
    model = bj.LogDensity(reads_globals, {"x": bj.real()})
    SETTINGS.update(scalar=1.0, array=np.ones(2), step=0.5, sign=0)
    assert bj.map_estimate(model).params["x"] == pytest.approx(4)
    SETTINGS.update(change)
    assert bj.map_estimate(model).params["x"] == pytest.approx(expected)


def test_a_new_lambda_with_new_constants_compiles_nothing(no_compilation):
    def fit(centre):
        return bj.laplace(bj.LogDensity(lambda p: -((p["x"] - centre) ** 2), {"x": bj.real()}))

    fit(1.0)
    with no_compilation():
        moved = fit(2.5)
    np.testing.assert_allclose(moved.loc, [2.5])


def test_a_changed_custom_derivative_is_different_code():
    def code(slope):
        double = jax.custom_jvp(lambda x: 2 * x)
        double.defjvps(lambda t, *_: slope * t)
        return trace(lambda x: double(x).sum(), 1).code

    assert code(2.0) == code(2.0) != code(3.0)


def test_work_on_the_data_alone_leaves_the_loop():
    counts = jnp.arange(100.0)
    function = trace(lambda x: jnp.sum(x * jax.lax.lgamma(counts + 1)), 1).prepare()
    names = {eqn.primitive.name for eqn in equations(jax.make_jaxpr(function)(jnp.ones(1)))}
    assert "lgamma" not in names
    assert function(jnp.ones(1)) == pytest.approx(jax.lax.lgamma(counts + 1).sum())


@pytest.mark.parametrize(("count", "size"), [(10, 3), (7, 7), (9, 1), (11, 10)])
def test_batches_cover_every_element_once(count, size):
    x = jnp.arange(count)
    np.testing.assert_array_equal(map_in_batches(lambda i: i * i, x, size), x * x)


def test_splitmix_streams_are_uniform_and_unrelated():
    key = fast_key(jnp.array([0, 1]))
    keys = jax.vmap(lambda i: jax.random.split(jax.random.fold_in(key, i)))(jnp.arange(20_000))
    u = np.array(jax.vmap(jax.vmap(lambda k: jax.random.uniform(k, (2,))))(keys)).reshape(-1, 4)
    assert stats.kstest(u.ravel(), "uniform").pvalue > 0.001
    assert np.abs(np.corrcoef(np.hstack([u[1:], u[:-1]]).T) - np.eye(8)).max() < 0.03


def test_a_long_product_is_summed_rightly():
    rng = np.random.default_rng(0)
    x, points = rng.normal(size=(20_000, 3)), rng.normal(size=(6, 3))
    found = map_rows(trace(lambda b: jnp.sum(jnp.matmul(x, b) ** 2), 3), points)
    np.testing.assert_allclose(found, ((x @ points.T) ** 2).sum(0), 1e-12)
