import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.test_util import check_grads
from scipy import special, stats

import bayesjax as bj

BINOMIAL = bj.Model({"p": bj.Beta(1, 1)}, lambda p, d: bj.Binomial(20, p["p"]))


def logistic(sd=2.0):
    prior = {"beta": bj.Normal(np.zeros(3), sd)}
    return bj.Model(prior, lambda p, d: bj.Bernoulli(logits=d["x"] @ p["beta"]))


def simulate(seed, *batch):
    rng = np.random.default_rng(seed)
    return {"x": rng.normal(size=(*batch, 60, 3)), "y": rng.integers(0, 2, (*batch, 60)) * 1.0}


@pytest.mark.slow
def test_both_scales_of_a_proportion():
    post, natural = bj.laplace(BINOMIAL, {"y": 4}), bj.laplace(BINOMIAL, {"y": 4}, scale="natural")
    assert (post.scale, natural.scale) == ("unconstrained", "natural")
    found = [post.mode["p"], post.covariance[0, 0] ** 0.5, post.log_evidence]
    np.testing.assert_allclose(found, [5 / 22, 0.508747, -3.062281], rtol=1e-6)
    found = [natural["p"].mean(), natural["p"].sd(), natural.log_evidence]
    np.testing.assert_allclose(found, [0.2, 0.0894427, -3.017564], rtol=1e-6)
    assert abs(post.log_evidence + np.log(21)) < 2 * post.log_evidence_error < 0.1

    logit = stats.norm(special.logit(5 / 22), 0.508747)
    assert post["p"].mean() == pytest.approx(logit.expect(special.expit), rel=1e-6)
    lower, upper = post["p"].hpd(0.9)
    assert np.diff(logit.cdf(special.logit([lower, upper]))) == pytest.approx(0.9, rel=1e-5)
    assert post["p"].prob(lower) == pytest.approx(post["p"].prob(upper))


@pytest.mark.slow
def test_one_coefficient_of_three_successes_in_ten():
    model = bj.Model({"b": bj.Normal(0, 2)}, lambda p: bj.Binomial(10, logits=p["b"]))
    post = bj.laplace(model, {"y": 3})
    found = [post["b"].mean(), post["b"].var(), post.log_evidence - np.log(120)]
    np.testing.assert_allclose(found, [-0.758539306, 0.412837974, -7.324431384], rtol=1e-8)


@pytest.mark.slow
def test_unidentified_parameters_are_named():
    def model(prior):
        priors = {"a": prior, "b": prior, "c": bj.Normal()}
        return bj.Model(priors, lambda p: bj.Normal(p["a"] + p["b"], 1))

    with pytest.warns(bj.InferenceWarning, match="definite: a, b are not identified") as caught:
        flat = bj.laplace(model(bj.Flat()), {"y": [1, 2, 3]})
    assert len(caught) == 1 and not flat.ok and np.isnan(flat["a"].sd()) and flat.proper is False
    table = bj.laplace(model(bj.Normal(0, 10)), {"y": [1, 2, 3]}).summary()
    np.testing.assert_allclose([table["mean"][0], table["sd"][1]], [0.998336, 7.076948], rtol=1e-6)


def test_the_covariance_is_exact_when_started_at_the_mode():
    precision = np.array([[100.0, 9], [9, 1]])
    post = bj.laplace(bj.LogDensity(lambda p: -p["x"] @ precision @ p["x"] / 2, {"x": bj.real(2)}))
    np.testing.assert_allclose(post["x"].sd(), [0.229416, 2.294157], rtol=2e-6)
    assert post.diagnostics.distance < 1e-12


def test_a_poor_approximation_is_not_ok():
    def banana(p):
        return -(p["x"][0] ** 2) / 2 - 8 * (p["x"][1] - p["x"][0] ** 2) ** 2

    with pytest.warns(bj.InferenceWarning, match="far from normal"):
        assert not bj.laplace(bj.LogDensity(banana, {"x": bj.real(2)})).ok


@pytest.mark.slow
def test_vmap_equals_a_loop_and_confines_a_failure():
    data = simulate(0, 400)
    data["x"][1, 0, 0] = np.nan
    batch = jax.vmap(lambda d: bj.laplace(logistic(), d))(data)
    assert list(np.flatnonzero(~batch.ok)) == [1] and np.isnan(batch.log_evidence[1])
    last, key = bj.laplace(logistic(), jax.tree.map(lambda x: x[-1], data)), jax.random.key(0)
    np.testing.assert_allclose(batch["beta"].hpd().pieces[-1], last["beta"].hpd().pieces)
    np.testing.assert_allclose(batch.sample(key, 2)["beta"][-1], last.sample(key, 2)["beta"])
    assert batch.fingerprint[-1] == last.fingerprint != batch.fingerprint[0]
    with pytest.raises(ValueError, match="one concrete posterior"):
        batch.summary()


@pytest.mark.slow
def test_derivatives_in_data_and_hyperparameters():
    data = simulate(1)

    @jax.jit
    def summary(sd, stretch):
        post = bj.laplace(logistic(sd), {"x": data["x"] * stretch, "y": data["y"]})
        return post.log_evidence + post["beta"].quantile(0.9)[0]

    check_grads(summary, (jnp.array(0.7), jnp.array(1.3)), order=1, modes=["rev"], eps=1e-5)


def test_new_data_and_priors_compile_nothing(no_compilation):
    bj.laplace(logistic(), simulate(0))
    with no_compilation():
        assert bj.laplace(logistic(3.0), simulate(1)).ok


def test_results_pickle_without_the_model_and_export_for_cuda():
    post = bj.laplace(logistic(), simulate(0))
    assert max(np.size(leaf) for leaf in jax.tree.leaves(post)) <= 9
    assert repr(pickle.loads(pickle.dumps(post))) == repr(post)
    fit = jax.jit(lambda data: bj.laplace(logistic(), data).covariance)
    assert jax.export.export(fit, platforms=["cuda"])(simulate(0)).platforms == ("cuda",)


@pytest.mark.slow
def test_simplex_and_ordered_marginals():
    prior = {"w": bj.Dirichlet([200, 300, 500]), "cut": bj.Ordered(bj.Normal(0, 100), 2)}
    post = bj.laplace(bj.Model(prior, lambda p: bj.Normal(p["cut"], 0.1)), {"y": [1, 5]})
    np.testing.assert_allclose(post.summary()["mean"], [0.2, 0.3, 0.5, 1, 5], rtol=0.005)
    np.testing.assert_allclose(post["w"].sd(), prior["w"].sd(), rtol=0.03)


def test_too_many_parameters_are_refused_before_any_matrix():
    with pytest.raises(ValueError, match="at most 10000 parameters"):
        bj.laplace(bj.LogDensity(lambda p: -p["x"] @ p["x"], {"x": bj.real(10**6)}))
