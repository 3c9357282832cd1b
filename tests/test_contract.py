"""Every public function keeps one contract under transformations.

Each case is a function of one positive number, which reaches the entry point as data or as a prior.
"""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesjax as bj
from bayesjax import conjugate

KEY = jax.random.key(0)
Y = np.array([1.2, 0.3, 2.5, 3.1, 4.4, 3.6, 0.9, 1.8, 0.2])
DATA, X = {"y": Y}, np.column_stack([np.ones(9), np.cos(np.arange(9))])
GROUPS = bj.mixed_arrays(Y, np.ones(9), {"g": np.arange(9) // 3})


def model(t):
    return bj.Model({"m": bj.Normal(0, t)}, lambda p: bj.Normal(p["m"], 1 + t))


def coin(t):
    return conjugate.binomial(bj.Beta(2 * t, 3), 4, 9)


def general(t):
    return bj.MarginalLikelihood(X, lambda p: p["v"] * np.eye(9), {"v": bj.positive()}).fit(Y**t)


def grouped(t):
    prior = {"m": bj.Flat(), "sd": bj.HalfNormal(3), "u": bj.Normal(np.zeros(3), 1)}

    def law(p):
        return bj.Normal(p["m"] + p["sd"] * p["u"][np.arange(9) // 3], t)

    return bj.Model(prior, law, latent="u", coefficients="m")


def fitted(t):
    return bj.laplace(model(t), DATA)


def mean(post):
    return post["m"].mean()


# The call, and the number to take from its result.
SMOOTH = {
    "binomial": (coin, lambda x: x.log_evidence),
    "poisson": (lambda t: conjugate.poisson(bj.Gamma(t), [1, 4]), lambda x: x.log_evidence),
    "exponential": (lambda t: conjugate.exponential(bj.Gamma(t), Y), lambda x: x.log_evidence),
    "multinomial": (
        lambda t: conjugate.multinomial(bj.Dirichlet([t, 1, 2]), [1, 0, 4]),
        lambda x: x.log_evidence,
    ),
    "normal": (lambda t: conjugate.normal(bj.Normal(0, t), Y, sd=1), lambda x: x.log_evidence),
    "normal_unknown_variance": (
        lambda t: conjugate.normal_unknown_variance(None, t * Y),
        lambda x: x.predictive().sd(),
    ),
    "regression": (
        lambda t: conjugate.regression(None, X, Y**t),
        lambda x: x.posterior.variance.mean(),
    ),
    "autoregression": (lambda t: conjugate.autoregression(Y**t), lambda x: x.predictive().mean()),
    "weighted_rating": (lambda t: conjugate.weighted_rating(8, 10, 7, t), jnp.asarray),
    "fit_prior": (
        lambda t: conjugate.fit_prior(conjugate.normal, mean=t * Y, n=1, sd=0.3),
        lambda x: x.prior.scale,
    ),
    "map_estimate": (lambda t: bj.map_estimate(model(t), DATA), lambda x: x.params["m"]),
    "mle": (lambda t: bj.mle(model(t), DATA), lambda x: x.log_density),
    "reml": (lambda t: bj.reml(grouped(t), DATA), lambda x: x.params["sd"]),
    "marginalize": (
        lambda t: bj.map_estimate(bj.marginalize(grouped(t), "u", nodes=3), DATA),
        lambda x: x.log_likelihood,
    ),
    "laplace": (fitted, lambda x: x.log_evidence),
    "quadrature": (lambda t: bj.quadrature(model(t), DATA), lambda x: x.log_evidence),
    "infer": (lambda t: bj.infer(KEY, model(t), DATA), lambda x: x.log_evidence),
    "fisher_information": (lambda t: bj.fisher_information(model(t), {"m": 0}, DATA), jnp.sum),
    "log_prior": (lambda t: bj.log_prior(model(t), {"m": 2}), jnp.asarray),
    "predict": (lambda t: bj.predict(KEY, model(t), fitted(t)), lambda x: x.var()),
    "simulate": (lambda t: bj.simulate(KEY, model(t), draws=5), lambda x: x.y.sum()),
    "loo": (lambda t: bj.loo(model(t), fitted(t), DATA), lambda x: x.elpd),
    "bayes_factor": (lambda t: bj.bayes_factor(coin(t), coin(5.0)), lambda x: x.log),
    "test": (
        lambda t: bj.test(bj.Normal(0, 3), bj.Normal(t), null=(None, 1)),
        lambda x: x.log_bayes_factor,
    ),
    "bayes_estimate": (
        lambda t: bj.bayes_estimate(bj.Normal(1, t), bj.LinearLoss(3, 1)),
        lambda x: x.expected_loss,
    ),
    "bayes_risk": (
        lambda t: bj.bayes_risk(conjugate.normal, bj.Normal(0, t), n=3, sd=1),
        jnp.asarray,
    ),
    "prob_greater": (lambda t: bj.prob_greater(bj.Normal(t), bj.Normal()), jnp.asarray),
    "expected_loss": (lambda t: bj.expected_loss(bj.Normal(t), bj.Normal()), jnp.asarray),
    "mixed_arrays": (lambda t: GROUPS.fit(Y**t), lambda x: x.criterion),
    "MarginalLikelihood": (general, lambda x: x.criterion),
    "smooth": (
        lambda t: bj.smooth(Y, bj.RandomWalk(1, t), noise_sd=1),
        lambda x: x.latent.var()[3],
    ),
}
# Plain calls of these escalate, so they agree with transformed ones only within their error.
RANDOM = {
    "importance": (lambda t: bj.importance(KEY, model(t), DATA), mean),
    "mcmc": (lambda t: bj.mcmc(KEY, model(t), DATA, method="hmc"), mean),
    "gibbs": (lambda t: bj.gibbs(KEY, model(t), DATA, blocks={"m": "metropolis"}), mean),
}
PLAIN = {
    "glm",
    "mixed_model",
    "compare",
    "profile",
    "bootstrap",
    "sensitivity",
    "study",
    "coverage",
    "calibration",
    "asymptotic_normality",
}
SUPPORTS = {"real", "positive", "bounded", "simplex", "ordered"}


def test_every_function_has_a_case():
    public = [(bj, bj.__all__), (conjugate, conjugate.__all__)]
    names = {x for module, names in public for x in names if inspect.isfunction(getattr(module, x))}
    assert names <= {*SMOOTH, *RANDOM, *PLAIN, *SUPPORTS}


LONG = {"reml", "marginalize", "MarginalLikelihood", "importance", "expected_loss"}


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x in LONG)) for x in SMOOTH | RANDOM]
)
def test_contract(name, no_compilation):
    call, read = (SMOOTH | RANDOM)[name]

    def function(t):
        return read(call(t))

    result = pickle.loads(pickle.dumps(call(np.float64(1.0))))
    assert 0 < len(repr(result)) < 1500 and " object at " not in repr(result)
    plain = [read(result)]
    with no_compilation():
        plain += [function(t) for t in np.array([1.3, 1 - 1e-4, 1 + 1e-4])]
    batched = jax.jit(jax.vmap(jax.value_and_grad(function) if name in SMOOTH else function))
    found = np.atleast_2d(batched(points := np.array([1.0, np.nan, 1.3])))
    assert_allclose(found[0], [plain[0], np.nan, plain[1]], 1e-7 if name in SMOOTH else 0.05)
    if name in SMOOTH:
        assert_allclose(found[1, 0], (plain[3] - plain[2]) / 2e-4, 1e-5)
    assert jax.export.export(batched, platforms=["cuda"])(points).platforms == ("cuda",)
