import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import bayesjax as bj


def proportion(a=1.0, b=1.0):
    return bj.Model({"p": bj.Beta(a, b)}, lambda p, d: bj.Binomial(d["n"], p["p"]))


def density(function, support=None):
    return bj.LogDensity(lambda p: function(p["x"]), {"x": support or bj.real()})


def normal_sample(scale=1.0):
    prior = {"v": bj.InverseGamma(2, 3), "mu": lambda p: bj.Normal(0, scale * jnp.sqrt(p["v"]))}
    return bj.Model(prior, lambda p: bj.Normal(p["mu"], jnp.sqrt(p["v"])))


@pytest.mark.slow
@given(st.floats(0.2, 50), st.floats(0.5, 50), st.integers(0, 10**6), st.floats(0, 1))
def test_a_proportion_against_its_exact_posterior(a, b, n, share):
    y = round(n * share)
    post = bj.quadrature(proportion(a, b), {"n": n, "y": y})
    exact = stats.beta(a + y, b + n - y)
    assert post.log_evidence == pytest.approx(stats.betabinom.logpmf(y, n, a, b), abs=1e-7)
    levels = np.array([0.3, 0.001, 0.02])
    np.testing.assert_allclose(post["p"].cdf(exact.ppf(levels)), levels, atol=2e-6)
    np.testing.assert_allclose(post["p"].sd(), exact.std(), rtol=1e-5)


@pytest.mark.slow
def test_regions_summaries_and_pickles():
    post = pickle.loads(pickle.dumps(bj.quadrature(proportion(7, 4), {"n": 30, "y": 23})))
    np.testing.assert_allclose([*post["p"].hpd(0.95)], [0.596431281520, 0.860687094476], atol=1e-6)
    np.testing.assert_allclose(post.summary()["97.5%"], 0.853991008036, atol=1e-7)
    assert post.prob(lambda p: p["p"] < 0.6).value == pytest.approx(0.0352224801, abs=2e-4)
    assert post.map(lambda p: p["p"] / (1 - p["p"])).mean() == pytest.approx(3, abs=1e-3)
    assert post.sample(jax.random.key(0), 4000)["p"].mean() == pytest.approx(30 / 41, abs=0.005)


@pytest.mark.slow
def test_a_funnel_of_three_observations_has_t_marginals():
    y = np.array([0.3, 2.5, 1.1])
    post = bj.quadrature(normal_sample(), {"y": y})
    marginal = stats.multivariate_t(np.zeros(3), 1.5 * (np.eye(3) + 1), df=4)
    assert post.log_evidence == pytest.approx(marginal.logpdf(y), abs=1e-7)
    rate = 3 + (y @ y - y.sum() ** 2 / 4) / 2
    mu, levels = stats.t(7, y.sum() / 4, np.sqrt(rate / 3.5 / 4)), np.array([0.001, 0.4, 0.975])
    np.testing.assert_allclose(post["mu"].quantile(levels), mu.ppf(levels), rtol=1e-5)
    np.testing.assert_allclose(post["v"].var(), stats.invgamma(3.5, scale=rate).var(), rtol=1e-3)


def test_moments_that_do_not_exist():
    laws = [bj.quadrature(density(bj.StudentT(df).log_prob))["x"] for df in (1.0, 2.0, 3.0)]
    assert np.isnan(laws[0].mean()) and laws[0].cdf(1.0) == pytest.approx(0.75, abs=1e-7)
    assert laws[1].var() == np.inf and laws[2].var() == pytest.approx(3, rel=1e-3)


def test_separate_modes_of_unequal_width():
    mixture = bj.Mixture([0.5, 0.3, 0.2], bj.Normal([0, 150, -40], [1, 2, 0.3]))
    post = bj.quadrature(density(mixture.log_prob))
    assert post.log_evidence == pytest.approx(0, abs=1e-8)
    np.testing.assert_allclose(post["x"].cdf(np.array([-20, 70])), [0.2, 0.7], atol=1e-8)


@pytest.mark.parametrize(
    ("function", "log_total"),
    [
        (lambda x: -jnp.abs(x - 0.3) * 50, np.log(2 / 50)),
        (lambda x: -((x * 1e-4) ** 4), np.log(2e4 * special.gamma(1.25))),
        (lambda x: jnp.where(x > 2, -3 * jnp.log(jnp.abs(x)), -jnp.inf), np.log(1 / 8)),
    ],
    ids=["kink", "no curvature", "cliff"],
)
def test_rough_densities_report_an_honest_error(function, log_total):
    post = bj.quadrature(density(function))
    assert abs(post.log_evidence - log_total) < max(3 * post.log_evidence_error, 1e-9) < 3e-3


@pytest.mark.slow
def test_a_simplex_has_its_evidence_and_draws():
    model = bj.Model({"w": bj.Dirichlet([1, 2, 3])}, lambda p: bj.Categorical(p["w"]))
    post = bj.quadrature(model, {"y": [0, 0, 2, 1, 0]})
    assert post.log_evidence == pytest.approx(np.log(6 * 2 * 3 / (6 * 7 * 8 * 9 * 10)), abs=1e-7)
    np.testing.assert_allclose(post["w"].mean(), np.array([4, 3, 4]) / 11, atol=5e-4)


@pytest.mark.slow
def test_it_transforms_and_confines_a_failure(no_compilation):
    def analyse(a, y):
        post = bj.quadrature(proportion(a, 4), {"n": 30, "y": y})
        return jnp.stack([post.log_evidence, post["p"].mean(), post["p"].cdf(0.6)])

    found = jax.jit(jax.vmap(jax.jacrev(analyse)))(np.array([7.0, -1.0]), np.array([23, 23]))
    slope = special.digamma([30, 11, 7, 41]) @ [1, 1, -1, -1]
    np.testing.assert_allclose(found[0], [slope, 11 / 41**2, -0.0087816373], rtol=1e-6)
    assert np.isnan(found[1]).all()
    analyse(7.0, 23)
    with no_compilation():
        analyse(2.0, 1)


def test_limits_are_named():
    with pytest.raises(ValueError, match="at most 6 parameters"):
        bj.quadrature(density(lambda x: -x @ x, bj.real(7)))
    with pytest.warns(bj.InferenceWarning, match="did not settle"):
        bj.quadrature(density(lambda x: -jnp.abs(x - 0.3) * 50), tolerance=1e-14)
    with pytest.warns(bj.InferenceWarning, match="within rounding of a bound"):
        bj.quadrature(proportion(0.01, 0.01), {"n": 5, "y": 5})
