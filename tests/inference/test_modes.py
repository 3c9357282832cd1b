import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesjax as bj

BINOMIAL = bj.Model({"p": bj.Beta(1, 1)}, lambda p, d: bj.Binomial(20, p["p"]))
REGRESSION = bj.Model(
    {"beta": bj.Flat(bj.real(3)), "sigma": bj.Flat(bj.positive())},
    lambda p, d: bj.Normal(d["x"] @ p["beta"], p["sigma"]),
)


def linear(law):
    return bj.Model({"b": bj.Flat(bj.real(2))}, lambda p, d: law(p["b"][0] + p["b"][1] * d["x"]))


@pytest.mark.slow
def test_the_mode_has_no_jacobian():
    assert bj.map_estimate(BINOMIAL, {"y": 4}).params["p"] == pytest.approx(0.2, rel=1e-8)


@pytest.mark.parametrize("y", [0, 20])
def test_a_maximum_on_the_boundary_is_an_answer(y):
    fit = bj.mle(BINOMIAL, {"y": y})
    assert fit.ok and fit.on_boundary and fit.params["p"] == pytest.approx(y / 20, abs=1e-10)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
def test_poisson_regression_on_unscaled_covariates(unit):
    data = {"x": np.array([0, 0, 1000.0, 1000]) * unit, "y": [3, 5, 30, 50]}
    fit = bj.mle(linear(lambda eta: bj.Poisson(jnp.exp(eta))), data)
    np.testing.assert_allclose(fit.params["b"], [np.log(4), np.log(10) / 1000 / unit], rtol=1e-8)


@pytest.mark.slow
@given(st.integers(0, 10**6), st.lists(st.integers(-8, 8), min_size=3, max_size=3))
def test_least_squares_in_any_units(seed, powers):
    rng, (y_unit, *units) = np.random.default_rng(seed), 10.0 ** np.array(powers)
    x = np.column_stack([np.ones(30), rng.normal(3, 1, (30, 2))])
    y = x @ [50, 1, -2] + rng.normal(size=30)
    beta, (squares,), *_ = np.linalg.lstsq(x, y)
    fit = bj.mle(REGRESSION, {"x": x * [1, *units], "y": y * y_unit})
    expected = np.append(beta / [1, *units], (squares / 30) ** 0.5) * y_unit
    np.testing.assert_allclose(fit.values, expected, rtol=1e-7)


@pytest.mark.parametrize("x", [[0, 0, 0, 0, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1, 1, 1]])
def test_separation_does_not_converge(x):
    model = linear(lambda eta: bj.Bernoulli(logits=eta))
    with pytest.warns(bj.InferenceWarning, match=r"no finite maximum.*b\[1\]"):
        fit = bj.mle(model, {"x": x, "y": [0, 0, 0, 0, 1, 1, 1, 1]})
    assert not fit.ok and np.isnan(fit.params["b"]).all()


def test_a_saddle_at_the_start_is_left():
    wells = bj.LogDensity(lambda p: -((p["x"] ** 2 - 4) ** 2), {"x": bj.real()})
    assert abs(bj.map_estimate(wells).params["x"]) == pytest.approx(2)
    assert bj.map_estimate(wells, init={"x": -1}).params["x"] == pytest.approx(-2)


@pytest.mark.slow
@pytest.mark.parametrize("size", [3, 2000])
def test_ridge_and_its_derivative_by_newton_and_by_lbfgs(size):
    rng = np.random.default_rng(0)
    y, units = rng.normal(size=size), 10 ** rng.uniform(-5, 5, size)

    def estimate(weight):
        def log_density(p):
            x = p["x"] * units
            return -jnp.sum((y - x) ** 2) - weight * jnp.sum(jnp.diff(x) ** 2)

        return bj.map_estimate(bj.LogDensity(log_density, {"x": bj.real(size)})).values * units

    difference = np.diff(np.eye(size), axis=0)
    system = np.eye(size) + 2 * (penalty := difference.T @ difference)
    np.testing.assert_allclose(estimate(2.0), exact := np.linalg.solve(system, y), atol=1e-8)
    slope = jax.grad(lambda weight: estimate(weight)[0])(2.0)
    assert slope == pytest.approx(-np.linalg.solve(system, penalty @ exact)[0], rel=1e-6)
