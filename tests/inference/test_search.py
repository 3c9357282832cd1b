"""The highest mode is found from the default start, or the result is not `ok`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesjax as bj
from benchmarks import nonlinear

KEY = jax.random.key(0)
DECAY = bj.Model(
    {"A": bj.HalfNormal(100), "k": bj.HalfNormal(1)},
    lambda p, d: bj.Normal(p["A"] * jnp.exp(-p["k"] * d["t"]), 1),
)
T = np.arange(50, 1201, 50.0)
DAYS = 365 * (0.6180339887 * np.arange(60) ** 2 % 1)
WAVE = {"y": np.sin(2 * np.pi * DAYS / 2.3)}


def periodic(prior):
    return bj.Model({"P": prior}, lambda p: bj.Normal(jnp.sin(2 * np.pi * DAYS / p["P"]), 0.5))


@pytest.mark.slow
def test_a_start_on_a_plateau():
    data = {"t": T, "y": 50 * np.exp(-T / 400) + np.sin(np.arange(24) ** 2)}
    assert_allclose(bj.mle(DECAY, data).values, [50.22543, 0.002536843], 2e-7)
    assert_allclose([*bj.laplace(DECAY, data).mode.values()], [50.22543, 0.002536843], 1e-3)


def test_a_local_search_does_not_take_a_plateau_for_a_boundary():
    y = 50 * np.exp(-T / 400) + np.random.default_rng(0).normal(size=(12, 24))
    fits = jax.vmap(lambda y: bj.mle(DECAY, {"t": T, "y": y}))(y)
    assert np.all(~fits.ok | (abs(fits.params["k"] - 0.0025) < 3e-4))


@pytest.mark.slow
def test_a_higher_mode_far_from_the_start():
    model = bj.Model({"m": bj.Flat()}, lambda p: bj.Cauchy(p["m"], 1))
    data = {"y": [-0.3, 0.4, 14, 14.2, 14.5]}
    for estimate in (bj.mle, bj.map_estimate):
        assert estimate(model, data).params["m"] == pytest.approx(14.178, abs=5e-4)
    with pytest.warns(bj.InferenceWarning, match="holds only about 8"):
        assert bj.laplace(model, data).mode["m"] == pytest.approx(14.178, abs=5e-4)


def test_laplace_owns_up_to_a_second_mode():
    twins = bj.Mixture([0.7, 0.3], bj.Normal([0, 30], 1))
    with pytest.warns(bj.InferenceWarning, match="2 or more separate modes"):
        post = bj.laplace(bj.LogDensity(lambda p: twins.log_prob(p["x"]), {"x": bj.real()}))
    assert post.diagnostics.coverage == pytest.approx(0.7 * 0.95, abs=0.01)


@pytest.mark.slow
def test_a_period_is_found_by_the_scan():
    model = periodic(bj.Uniform(1, 100))
    assert bj.mle(model, WAVE).params["P"] == pytest.approx(2.3)
    for route in (bj.infer, bj.mcmc):
        assert route(KEY, model, WAVE)["P"].mean() == pytest.approx(2.3, abs=1e-4)
    with pytest.warns(bj.InferenceWarning, match="too rough in P"):
        assert not bj.infer(KEY, periodic(bj.Uniform(1e-9, 1e-2)), WAVE).ok


@pytest.mark.slow
def test_under_jit_a_wavy_density_is_not_ok():
    assert not jax.jit(lambda data: bj.infer(KEY, periodic(bj.Uniform(1, 100)), data).ok)(WAVE)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesjax.InferenceWarning")
def test_a_change_point_ends_soon():
    x = np.linspace(0, 10, 100)
    data = {"y": 2.0 * (x > 6.3) + np.random.default_rng(0).normal(size=100) / 2}
    prior = {"at": bj.Uniform(0, 10), "level": bj.Normal(0, 5)}
    model = bj.Model(prior, lambda p: bj.Normal(p["level"] * (x > p["at"]), 0.5))
    assert bj.quadrature(model, data).diagnostics.points < 5e6
    post = bj.infer(KEY, model, data)
    assert not post.ok or post["at"].mean() == pytest.approx(6.31, abs=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("kind", nonlinear.KINDS)
def test_nonlinear_fits_against_a_grid(kind):
    for seed in range(nonlinear.KINDS.index(kind), 30, len(nonlinear.KINDS)):
        assert nonlinear.trial(seed) == (kind, "right", "right")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::bayesjax.InferenceWarning")
@pytest.mark.parametrize("y", [[1, 2, 4, 7], [1, 2, 4, 7, 3, 5], [1, 2, 4, 7, 3, 5] * 3])
def test_laplace_is_ok_only_if_its_intervals_hold_their_mass(y):
    prior = {"m": bj.Flat(), "s": bj.Jeffreys(bj.positive())}
    post = bj.laplace(bj.Model(prior, lambda p: bj.Normal(p["m"], p["s"])), {"y": y})
    n, sd = len(y), np.std(y, ddof=1)
    mean = np.diff(stats.t(n - 1, np.mean(y), sd / n**0.5).cdf([*post["m"].interval()]))
    spread = np.diff(stats.chi2(n - 1).sf((n - 1) * sd**2 / np.square([*post["s"].interval()])))
    assert post.diagnostics.coverage == pytest.approx(held := min(*mean, *spread), abs=0.035)
    assert post.ok == (held > 0.9)


@pytest.mark.slow
def test_a_shape_can_be_infinite():
    fit = bj.mle(*bj.glm("y ~ 1", {"y": [4, 5, 5, 4, 6, 5]}, "negative_binomial"))
    assert fit.ok and fit.on_boundary
    assert_allclose(fit.values, [1.575536, np.inf], 1e-6)
    separated = {"y": [4, 5, 5, 0, 0, 0], "x": [0, 0, 0, 1, 1, 1]}
    with pytest.warns(bj.InferenceWarning):
        assert not bj.mle(*bj.glm("y ~ x", separated, "negative_binomial")).ok


def hill(curve):
    prior = {"c": bj.HalfNormal(10), "n": bj.HalfNormal(3)}
    dose = np.array([0, 0.5, 1, 2, 4, 8, 16])
    model = bj.Model(prior, lambda p, d: bj.Normal(curve(d["dose"], p["c"], p["n"]), 0.05))
    return model, {"dose": dose, "y": 1 / (1 + (dose / 2) ** 0.8)}


@pytest.mark.slow
def test_a_dose_of_zero():
    assert_allclose(bj.mle(*hill(lambda x, c, n: 1 / (1 + (x / c) ** n))).values, [2, 0.8])
    with pytest.raises(ValueError, match=r"gradient is NaN: div.*index 0.*data\['dose'\] has 0"):
        bj.mcmc(KEY, *hill(lambda x, c, n: 1 - 1 / (1 + (c / x) ** n)))


@pytest.mark.slow
def test_an_observation_on_an_open_end_of_the_support():
    prior = {"a": bj.HalfNormal(5), "b": bj.HalfNormal(5)}
    with pytest.raises(ValueError, match="1 at index 4, but the support of Beta is from 0 to 1"):
        bj.mle(bj.Model(prior, lambda p: bj.Beta(p["a"], p["b"])), {"y": [0.2, 0.5, 0.7, 0.9, 1]})
    closed = bj.Model({"a": bj.HalfNormal(5)}, lambda p: bj.Beta(p["a"], 1))
    assert_allclose(bj.mle(closed, {"y": [0.5, 1]}).values, 2 / np.log(2))


def test_faults_in_integer_data():
    model = bj.Model({"m": bj.Normal(np.zeros(2))}, lambda p, d: bj.Normal(p["m"][d["g"]]))
    fits = jax.vmap(lambda g: bj.map_estimate(model, {"g": g, "y": np.ones(2)}))
    assert fits(np.array([[0, 1], [1, 2]])).ok.tolist() == [True, False]
    cubic = bj.Model({"b": bj.Flat()}, lambda p, d: bj.Normal(p["b"] * d["x"] ** 3))
    with pytest.raises(OverflowError, match="as floats"):
        bj.mle(cubic, {"x": [10**7, 1], "y": [1, 2]})


@pytest.mark.parametrize("seed", [4, 5, 14])
def test_a_narrow_dip_beside_a_broad_bump(seed):
    def bump(x, centre, width):
        return jnp.exp(-(((x - centre) / width) ** 2) / 2)

    model = bj.Model(
        {"c": bj.Uniform(0, 100), "w": bj.HalfNormal(10), "A": bj.Normal(0, 10)},
        lambda p, d: bj.Normal(p["A"] * bump(d["x"], p["c"], p["w"]), 1),
    )
    x, rng = np.linspace(0, 100, 500), np.random.default_rng(seed)
    centre = rng.uniform(50, 95)
    y = bump(x, 25, 8) - 8 * bump(x, centre, 0.3) + rng.normal(size=500)
    assert abs(bj.mle(model, {"x": x, "y": y}).params["c"] - centre) < 0.2
