"""Asymptotic normality, coverage and calibration against closed forms and known faults."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesjax as bj
from bayesjax.studies.calibration import simultaneous_band

KEY = jax.random.key(0)
SIZES = np.array([2, 6, 12, 24, 1000, 10**6])
TABLE = [0.354578511, 0.216253577, 0.157558771, 0.114845806, 0.018885062, 0.000598412201]
COIN = bj.Model({"p": bj.Beta(1.5, 3)}, lambda p: bj.Bernoulli(p["p"]))
LOGISTIC = bj.Model(
    {"b": bj.Normal(jnp.zeros(3), 1)}, lambda p, d: bj.Bernoulli(logits=d["x"] @ p["b"])
)
SPREAD = bj.Model(
    {"mu": bj.Normal(0, 1), "tau": bj.Gamma(4, 4)}, lambda p: bj.Normal(p["mu"], p["tau"] ** -0.5)
)


@pytest.mark.slow
def test_the_total_variation_table():
    half = {"successes": SIZES // 2}
    found = bj.asymptotic_normality(
        KEY, bj.conjugate.binomial, half, sizes=SIZES, prior=bj.Beta(1.5, 3)
    )
    assert_allclose(found.distance, TABLE, 0, 2e-9)
    assert abs(found.rate.value + 0.5) < 0.02
    found = bj.asymptotic_normality(KEY, COIN, {"y": np.arange(1000) % 2}, sizes=SIZES[:5])
    assert_allclose(found.distance, TABLE[:5], 0, 2e-9)


@pytest.mark.slow
def test_the_map_as_centre_and_a_boundary():
    options = {"sizes": [3, 8], "prior": bj.Gamma(3, 2)}
    y, x = [0, 0, 0, 2, 1, 0, 4, 1], np.linspace(-3, 9, 10**6)
    found = bj.asymptotic_normality(KEY, bj.conjugate.poisson, y, **options)
    assert found.on_boundary.tolist() == [1, 0] and found.distance[0] == 1
    found = bj.asymptotic_normality(KEY, bj.conjugate.poisson, y, centre="map", **options)
    gap = stats.gamma(11, scale=0.1).pdf(x) - stats.norm(1, 8**-0.5).pdf(x)
    assert_allclose(found.distance[1], np.trapezoid(abs(gap), x) / 2, 1e-8)


def test_importance_sampling_gives_a_known_distance():
    model = bj.Model(
        {"m": bj.Normal(jnp.zeros(2), 1)}, lambda p: bj.MultivariateNormal(p["m"], np.eye(2))
    )
    found = bj.asymptotic_normality(KEY, model, {"y": np.zeros((4, 2))}, sizes=[1, 4])
    ratio = np.array([2, 5 / 4])  # of the precisions, in two dimensions
    exact = ratio ** (-1 / (ratio - 1)) - ratio ** (-ratio / (ratio - 1))
    assert (abs(found.distance - exact) < 4 * found.error).all() and found.error.max() < 0.003


@pytest.mark.slow
def test_logistic_regression_converges_and_the_uniform_does_not():
    def inputs(key):
        return {"x": jax.random.normal(key, (1600, 3))}

    truth, vague = {"b": [0.5, -1, 0]}, bj.Model({"b": bj.Flat(bj.real(3))}, LOGISTIC.likelihood)
    found = bj.asymptotic_normality(
        KEY, vague, inputs, truth=truth, sizes=[100, 400, 1600], replicates=100
    )
    assert abs(found.rate.value + 0.5) < 0.06 and found.mle_distance[-1] < 0.17
    uniform = bj.Model({"top": bj.LogNormal(0, 1)}, lambda p: bj.Uniform(0, p["top"]))
    with pytest.warns(bj.InferenceWarning, match="boundary"):
        found = bj.asymptotic_normality(
            KEY, uniform, truth={"top": 2}, sizes=[20, 200], replicates=20
        )
    assert found.on_boundary.all() and not found.failures.any()
    assert 0.5 < found.distance[0] < found.distance[1] and found.mle_distance.min() > 0.49


@pytest.mark.slow
def test_coverage_is_the_exact_sum():
    truths, y = np.array([0.05, 0.4]), np.arange(21)
    options = {"truth": truths, "sizes": [5, 20], "region": "interval", "replicates": 10**5}
    found = bj.coverage(KEY, bj.conjugate.binomial, prior=bj.Beta(1.5, 3), **options)
    (lower, upper), p = stats.beta(1.5 + y, 23 - y).interval(0.95), truths[:, None]
    exact = {
        ("coverage", "interval"): (lower <= p) & (p <= upper),
        ("coverage", "wald"): abs(y / 20 - p) <= 1.959964 * np.sqrt(y * (20 - y) / 8000),
        ("width", "interval"): upper - lower,
        ("risk", "mean"): ((1.5 + y) / 24.5 - p) ** 2,
        ("risk", "mle"): (y / 20 - p) ** 2,
    }
    options |= {"truth": [{"p": x} for x in truths], "replicates": 300}
    modelled = bj.coverage(KEY, COIN, **options)
    for (kind, name), values in exact.items():
        want = (stats.binom.pmf(y, 20, p) * values).sum(1)
        assert (
            abs(getattr(found, kind)[name][:, 1] - want) < 4 * found.mcse[kind][name][:, 1]
        ).all()
        error = found.mcse[kind][name][:, 1] * (10**5 / 300) ** 0.5
        assert (abs(getattr(modelled, kind)[name][:, 1, 0] - want) < 4 * error).all()
    assert len(found.to_pandas()) == 4 and "wald coverage" in repr(modelled)


def test_the_band_has_its_level():
    lower, upper = simultaneous_band(200, 20, 0.05)
    counts = np.random.default_rng(0).multinomial(200, np.full(20, 0.05), 10**5).cumsum(1)
    assert 0.04 < 1 - ((counts >= lower) & (counts <= upper)).all(1).mean() < 0.052


def gibbs(key, model, data):
    def tau(p, d):
        return bj.Gamma(6.5, 4 + jnp.sum((d["y"] - p["mu"]) ** 2) / 2)

    return bj.gibbs(key, model, data, blocks={"tau": tau, "mu": "metropolis"})


@pytest.mark.slow
@pytest.mark.parametrize("route", [bj.infer, bj.mcmc, bj.importance, bj.quadrature, gibbs])
def test_routes_are_calibrated(route):
    model, data = SPREAD, {"y": np.zeros(5)}
    if route is bj.infer:
        model, data = LOGISTIC, {"x": np.random.default_rng(0).normal(size=(30, 3))}
    found = bj.calibration(KEY, model, data, route=route, replicates=64)
    assert found.ok and found.failures < 4


def test_wrong_samplers_fail():
    def exact(weight):
        return lambda key, model, d: bj.Beta(
            1.5 + weight * d["y"].sum(), 3 + weight * (1 - d["y"]).sum()
        )

    data = {"y": np.zeros(20)}
    assert bj.calibration(KEY, COIN, data, route=exact(1)).ok
    with pytest.warns(bj.InferenceWarning, match="not uniform"):
        assert not bj.calibration(KEY, COIN, data, route=exact(3)).passed[0]
    with pytest.warns(bj.InferenceWarning, match="log likelihood"):  # the prior itself
        assert bj.calibration(KEY, COIN, data, route=exact(0)).passed.tolist() == [True, False]


@pytest.mark.slow
def test_the_mixed_model_is_calibrated():
    """A flat prior's ranks are the same at every intercept, so that is held at 0."""
    g, prior = np.arange(18) // 3, {"sd(Intercept|g)": bj.HalfNormal(1), "sigma": bj.Gamma(4, 4)}
    model = bj.mixed_model("y ~ 1 + (1 | g)", {"y": np.sin(np.arange(18)), "g": g})

    def simulate(key):
        keys = jax.random.split(key, 3)
        sd, sigma = (law.sample(k) for law, k in zip(prior.values(), keys, strict=False))
        z = jax.random.normal(keys[2], (24,))
        truth = {"Intercept": 0.0, "sd(Intercept|g)": sd, "sigma": sigma, "g": sd * z[:6, None]}
        return truth, sd * z[g] + sigma * z[6:]

    found = bj.calibration(
        KEY, simulate, route=lambda key, y: model.posterior(key, y, prior=prior), replicates=64
    )
    assert found.ok and found.failures < 4


@pytest.mark.slow
def test_rows_that_identify_nothing_are_failures():
    model, data = bj.glm("y ~ x", {"x": np.arange(12) // 6, "y": np.arange(12)}, "poisson")
    options = {"truth": {"Intercept": 2, "x": 1}, "sizes": [6, 12], "replicates": 4}
    with pytest.warns(bj.InferenceWarning, match="identify"):
        found = bj.coverage(KEY, model, data, region="interval", route=bj.laplace, **options)
    assert found.failures.tolist() == [[4, 0]]
