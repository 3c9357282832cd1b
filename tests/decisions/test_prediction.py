"""Prediction, cross-validation, comparison and sensitivity, against conjugate answers."""

import arviz
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj

KEY = jax.random.key(0)
Y = np.random.default_rng(0).normal(1, 1, 70)


def level(sd=2.0, centre=0.0):
    return bj.Model({"mu": bj.Normal(centre, sd)}, lambda p: bj.Normal(p["mu"], 1))


@pytest.mark.slow
def test_the_predictive_of_a_proportion():
    model = bj.Model({"p": bj.Beta(7, 4)}, lambda p, d: bj.Binomial(d["n"], p["p"]))
    post, new = bj.quadrature(model, {"n": 30, "y": 23}), {"n": [10, 100]}
    found, exact = bj.predict(KEY, model, post, new), stats.betabinom([10, 100], 30, 11)
    np.testing.assert_allclose(found.log_prob([8, 60]), exact.logpmf([8, 60]), atol=1e-3)
    np.testing.assert_allclose(found.var(), exact.var(), rtol=1e-3)
    np.testing.assert_array_equal(found.quantile(0.1), exact.ppf(0.1))
    mean = bj.predict(KEY, model, post, new, kind="mean")
    np.testing.assert_allclose(mean.sd(), [0.68367, 6.8367], rtol=1e-3)
    plug_in = bj.predict(KEY, model, post, new, kind="plug-in")
    np.testing.assert_allclose(plug_in.var(), np.array([10, 100]) * 330 / 41**2, rtol=1e-3)


def test_simulation_shares_each_draw_across_its_data_set():
    prior = bj.simulate(KEY, level(), {"y": np.zeros(2)}, draws=4000)
    np.testing.assert_allclose(np.cov(prior.y.T), [[5, 4], [4, 5]], rtol=0.07)
    post = bj.quadrature(level(), {"y": [3.0]})
    later = bj.simulate(KEY, level(), {"y": np.zeros(2)}, post=post, draws=4000)
    assert later.params["mu"].mean() == pytest.approx(2.4, abs=0.05)
    joint = bj.predict(KEY, level(), post, {"y": np.zeros(2)}).sample(KEY, 4000)
    for draws in later.y, joint:
        np.testing.assert_allclose(np.cov(draws.T), [[1.8, 0.8], [0.8, 1.8]], rtol=0.1)
    with pytest.raises(ValueError, match="improper"):
        bj.simulate(KEY, bj.Model({"mu": bj.Flat()}, level().likelihood))


@pytest.mark.parametrize("route", [bj.infer, bj.mcmc])
def test_loo_against_exact_refits_and_arviz(route):
    post, precision = route(KEY, level(), {"y": Y}), len(Y) - 1 + 0.25
    exact = stats.norm.logpdf(Y, (Y.sum() - Y) / precision, np.sqrt(1 + 1 / precision))
    found = bj.loo(level(), post, {"y": Y})
    np.testing.assert_allclose(found.pointwise, exact, atol=0.02)
    exported = post.to_arviz(level(), {"y": Y})
    theirs = arviz.loo(exported)
    assert found.elpd == pytest.approx(getattr(theirs, "elpd_loo", None) or theirs.elpd, abs=0.05)
    logs = stats.norm.logpdf(exported.posterior["mu"], 0, 2)
    np.testing.assert_allclose(exported.log_prior["mu"], logs)
    with pytest.raises(ValueError, match="that the fit was made to"):
        bj.loo(level(), post, {"y": Y + 1})


def test_loo_flags_an_outlier_and_ranks_models():
    with pytest.warns(bj.InferenceWarning, match="2 of the observations"):
        bj.loo(level(), bj.mcmc(KEY, level(), data := {"y": [0.0, 12.0]}), data, refits=0)
    models = {"wide": level(), "tight": level(0.1)}
    fits = {k: bj.loo(m, bj.infer(KEY, m, {"y": Y}), {"y": Y}) for k, m in models.items()}
    table = bj.compare(fits)
    assert table["wide"]["gap"] == 0 and table["tight"]["gap"] < -2 * table["tight"]["gap_error"]


def test_compare_mixes_routes():
    data, sds = {"y": Y}, {"exact": 0.5, "grid": 1.0, "<chains>": 4.0}
    fits = {
        "exact": bj.conjugate.normal(bj.Normal(0, 0.5), Y, sd=1),
        "grid": bj.quadrature(level(1.0), data),
        "<chains>": bj.mcmc(KEY, level(4.0), data, evidence=True),
    }
    table = bj.compare(fits, prior={"exact": 2, "grid": 1, "<chains>": 1})
    odds = stats.norm.pdf(Y.mean(), 0, np.hypot([*sds.values()], len(Y) ** -0.5)) * [2, 1, 1]
    assert np.all(abs(table.prob - odds / odds.sum()) < 4 * table.prob_error)
    assert "<chains>" in repr(table) and "&lt;chains&gt;" in table._repr_html_()
    with pytest.raises(ValueError, match="evidence=True"):
        bj.bayes_factor(fits["grid"], bj.mcmc(KEY, level(), data))


@pytest.mark.slow
@pytest.mark.parametrize(("size", "tolerance"), [(1, 1e-6), (3, 0.04)])
def test_sensitivity(size, tolerance):
    def model(sd, centre):
        return bj.Model({"m": bj.Normal(centre * jnp.ones(size), sd)}, lambda p: bj.Normal(p["m"]))

    def exact(sd, centre):
        weight = sd**2 / (1 + sd**2)
        return centre + weight * (2 - centre) + jnp.array([0, 0.841621234]) * weight**0.5

    def summary(post):
        return jnp.stack([post["m"].mean()[0], post["m"].quantile(0.8)[0]])

    at, sds = {"sd": 1.0, "centre": 0.0}, np.array([0.5, 2.0])
    data = {"y": np.full(size, 2.0)}
    found = bj.sensitivity(KEY, model, data, summary, at=at, over={"sd": sds}, accuracy=0.004)
    slopes = [found.gradient["sd"], found.gradient["centre"]]
    np.testing.assert_allclose(slopes, jax.jacfwd(exact, (0, 1))(1.0, 0.0), rtol=tolerance)
    np.testing.assert_allclose(found.grid, [exact(sd, 0) for sd in sds], rtol=tolerance)
