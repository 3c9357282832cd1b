import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj

KEY = jax.random.key(0)
ROUTES = {
    "laplace": bj.laplace,
    "quadrature": bj.quadrature,
    "importance": lambda *args: bj.importance(KEY, *args),
    "mcmc": lambda *args: bj.mcmc(KEY, *args, method="metropolis", draws=50, warmup=50),
    "infer": lambda *args: bj.infer(KEY, *args),
}
SEPARATED = {"x": [0, 0, 0, 0, 1, 1, 1, 1], "y": [0, 0, 0, 0, 1, 1, 1, 1]}
SAMPLE = bj.Model(
    {"mu": bj.Flat(), "sd": bj.Flat(bj.positive())}, lambda p: bj.Normal(p["mu"], p["sd"])
)
IMPROPER = {
    "separation": bj.glm("y ~ x", SEPARATED, "binomial", prior="flat"),
    "two observations": (SAMPLE, {"y": [1.0, 2.0]}),
    "only a sum": (
        bj.Model({"a": bj.Flat(), "b": bj.Flat()}, lambda p: bj.Normal(p["a"] + p["b"], 1)),
        {"y": [1, 2, 3]},
    ),
}


@pytest.mark.parametrize("case", IMPROPER)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_reports_it(route, case):
    with pytest.warns(bj.InferenceWarning, match="posterior is improper"):
        post = ROUTES[route](*IMPROPER[case])
    assert not post.ok and np.isnan(post.log_evidence) and "improper" in repr(post)


@pytest.mark.slow
def test_one_more_observation_is_enough():
    post = bj.quadrature(SAMPLE, {"y": [1.0, 2.0, 4.0]})
    assert post.ok and post["mu"].median() == pytest.approx(7 / 3, abs=1e-5)
    assert post["sd"].mean() == np.inf


def groups(scale):
    prior = {"mu": bj.Flat(), "t": scale, "z": lambda p, d: bj.Normal(0 * d["y"], 1)}
    return lambda tau: bj.Model(prior, lambda p: bj.Normal(p["mu"] + tau(p["t"]) * p["z"], 1))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesjax.InferenceWarning")
def test_a_group_scale():
    y = np.array([-6.0, 5.0, 1.0, 9.0, -3.0])
    flat = groups(bj.Flat(bj.positive()))(lambda t: t)
    assert bj.importance(KEY, flat, {"y": y[:2]}).diagnostics.search.is_improper
    assert not bj.importance(KEY, flat, {"y": y}).diagnostics.search.is_improper
    # A flat prior on its logarithm has infinite mass near zero, whatever the data.
    assert bj.importance(KEY, groups(bj.Flat())(jnp.exp), {"y": y}).diagnostics.search.is_improper


def test_a_level_top_is_not_improper():
    model = bj.Model({"m": bj.Flat()}, lambda p: bj.Uniform(p["m"] - 1, p["m"] + 1))
    post = bj.quadrature(model, {"y": [-0.2, 0.3]})
    assert post.log_evidence == pytest.approx(np.log(1.5 / 4), abs=1e-3)


def test_under_vmap_it_stays_in_its_element():
    model, data = IMPROPER["separation"]
    y = np.array([SEPARATED["y"], [0, 1, 0, 0, 1, 1, 0, 1]])
    batch = jax.vmap(lambda y: bj.laplace(model, data | {"y": y}))(y)
    assert list(batch.diagnostics.search.is_improper) == [True, False]
