import jax
import jax.numpy as jnp
import numpy as np
import pytest

import bayesjax as bj

KEY = jax.random.key(0)
Y = np.array([0.3, 2.5, 1.1, 1.9, -0.4, 0.8])
MODEL = bj.Model(
    {"mu": bj.Normal(0, 2), "tau": bj.Gamma(3, 2)}, lambda p: bj.Normal(p["mu"], p["tau"] ** -0.5)
)


def mu_given_tau(p, d):
    return bj.conjugate.normal(bj.Normal(0, 2), d["y"], sd=p["tau"] ** -0.5)


def tau_given_mu(p, d):
    return bj.Gamma(3 + len(Y) / 2, 2 + jnp.sum((d["y"] - p["mu"]) ** 2) / 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("blocks", "exact"),
    [
        ({"mu": mu_given_tau, "tau": tau_given_mu}, [True, True]),
        ({"tau": lambda p: bj.Gamma(3, 2), "mu": "hmc"}, [False, False]),
        ({"mu": "metropolis"}, [False, False]),
    ],
    ids=["conditionals", "a wrong conditional", "metropolis and nuts"],
)
def test_gibbs_agrees_with_quadrature(blocks, exact):
    post, truth = bj.gibbs(KEY, MODEL, {"y": Y}, blocks=blocks), bj.quadrature(MODEL, {"y": Y})
    table = post.summary()
    assert np.all(abs(table["mean"] - truth.summary()["mean"]) < 4 * table["mcse"])
    np.testing.assert_allclose(table["sd"], truth.summary()["sd"], rtol=0.07)
    assert list(post.statistics["acceptance_rate"].min((0, 1)) > 1 - 1e-9) == exact


def test_multiplicative_steps_get_their_hastings_ratio():
    model = bj.LogDensity(lambda p: bj.Gamma(3, 1).log_prob(p["x"]), {"x": bj.positive()})
    post = bj.mcmc(KEY, model, proposal=lambda p: bj.LogNormal(jnp.log(p["x"]), 1.0))
    assert post.method == "metropolis"
    assert abs(post["x"].mean() - 3) < 4 * post.diagnostics.mcse[0] < 0.2


@pytest.mark.slow
def test_a_random_walk_adapts_without_derivatives():
    covariance = np.array([[1e4, 0.95], [0.95, 1e-4]])

    def looped(p):
        exact = bj.MultivariateNormal([0, 0], covariance).log_prob(p["x"])
        return jax.lax.while_loop(lambda x: x > 1e9, lambda x: x / 2, exact)

    post = bj.mcmc(KEY, bj.LogDensity(looped, {"x": bj.real(2)}), method="metropolis")
    np.testing.assert_allclose(np.cov(post.values.reshape(-1, 2).T), covariance, rtol=0.1)


@pytest.mark.slow
def test_gibbs_under_vmap():
    blocks = {"mu": mu_given_tau, "tau": "metropolis"}
    run = jax.vmap(lambda y: bj.gibbs(KEY, MODEL, {"y": y}, blocks=blocks))
    batch = run(np.stack([Y, -Y]))
    assert batch.ok.all()
    truth = bj.quadrature(MODEL, {"y": Y})["mu"].mean()
    np.testing.assert_allclose(batch["mu"].mean(), [truth, -truth], atol=0.04)


def test_bad_blocks_are_named():
    with pytest.raises(KeyError, match="Did you mean 'tau'"):
        bj.gibbs(KEY, MODEL, {"y": Y}, blocks={"taus": "hmc"})
    with pytest.raises(TypeError, match="needs a continuous distribution"):
        bj.gibbs(KEY, MODEL, {"y": Y}, blocks={"mu": lambda p: 1.0})
