import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import bayesjax as bj

X, Y = [0, 1, 2, 3, 4, 5], [0, 0, 1, 0, 1, 1]
LOGISTIC = bj.Model(
    {"b": bj.Normal(np.zeros(2), 3)},
    lambda p, d: bj.Bernoulli(logits=p["b"][0] + p["b"][1] * d["dose (µg)"]),
)


def fit(data, model=LOGISTIC):
    return bj.map_estimate(model, data).values


@pytest.mark.parametrize(
    "data",
    [
        {"dose (µg)": X, "y": Y},
        {"dose (µg)": np.array(X, np.int8), "y": np.array(Y, bool)},
        {"dose (µg)": np.array(X, np.float32), "y": tuple(Y)},
        pl.DataFrame({"dose (µg)": X, "y": Y, "note": list("abcdef")}),
        pd.DataFrame({"dose (µg)": pd.Categorical(X), "y": Y, "unused": np.nan}, index=X[::-1]),
        pd.DataFrame({"dose (µg)": pd.array(X, "Int64"), "y": pd.array(Y, "boolean")}),
    ],
)
def test_data_as_users_hold_them(data):
    clean = {"dose (µg)": np.array(X, float), "y": np.array(Y, float)}
    np.testing.assert_allclose(fit(data), fit(clean), rtol=1e-12)


def test_booleans_serve_as_masks_and_integers_as_indices():
    def log_density(p, d):
        return -jnp.sum(jnp.where(~d["skip"], (d["y"] - p["m"][d["group"]]) ** 2, 0))

    data = {"y": [1.0, 9.0, 3.0], "skip": [False, True, False], "group": [0, 0, 1]}
    np.testing.assert_allclose(fit(data, bj.LogDensity(log_density, {"m": bj.real(2)})), [1, 3])


def density(function):
    return bj.LogDensity(function, {"beta": bj.real()})


NORMAL = bj.Model({"mu": bj.Normal()}, lambda p, d: bj.Normal(p["mu"] * d["x"], 1))
ONES = np.ones(4)


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (density(lambda p: jnp.log(-1 - p["beta"] ** 2)), None, "log density is NaN"),
        (density(lambda p: p["beta"] - jnp.inf), None, "log density is -inf"),
        (density(lambda p: p["beta"] * ONES), None, r"scalar, but returned shape \(4,\)"),
        (density(lambda p: -(p["bta"] ** 2)), None, "'bta'.*Did you mean 'beta'"),
        (
            density(lambda p, d: -jnp.sum((d["y"] - d["x"] * p["beta"]) ** 2)),
            {"x": ONES, "y": ONES[:, None]},
            r"\(4,\) and \(4, 1\)",
        ),
        (NORMAL, {"x": ONES[:, None], "y": ONES}, r"shape \(4, 1\).*shape \(4,\)"),
        (NORMAL, {"x": ONES, "y": ONES[:, None]}, r"shape \(4,\).*shape \(4, 1\)"),
        (NORMAL, {"x": ONES, "y": ONES[:3]}, r"shape \(4,\).*shape \(3,\)"),
        (NORMAL, {"x": [1, None, 1, 1], "y": ONES}, r"data\['x'\] has NaN.* at index 1"),
        (NORMAL, {"x": [1, np.inf, 1, 1], "y": ONES}, r"data\['x'\] has inf at index 1"),
        (NORMAL, {"x": ONES, "y": np.ma.array(ONES, mask=[0, 0, 1, 0])}, r"data\['y'\] has NaN"),
        (NORMAL, pd.DataFrame({"x": list("abcd"), "y": ONES}), r"data\['x'\].*holds text"),
        (NORMAL, {"x": ONES}, r'data\["y"\]'),
        (LOGISTIC, {"dose (µg)": X, "y": X}, "2 at index 2, which Bernoulli cannot produce"),
        (
            bj.Model({"a": lambda p: bj.Normal(p["b"]), "b": bj.Normal()}, NORMAL.likelihood),
            {"y": ONES},
            "'b' is used before it is defined",
        ),
        (bj.Model({"mu": bj.Normal()}, lambda p: p["mu"]), {"y": 1}, "must return a distribution"),
    ],
)
def test_mistakes_name_their_cause(model, data, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bj.laplace(model, data)


def test_names_keep_their_order_through_jit():
    model = bj.Model(
        {"z": bj.Normal(1, 1), "a": lambda p: bj.Normal(p["z"], 1)},
        lambda p, d: bj.Normal(p["a"], 1),
    )
    post = jax.jit(bj.laplace)(model, {"y": 4.0})
    assert post.summary().labels == list(post.sample(jax.random.key(0), 2)) == ["z", "a"]
    np.testing.assert_allclose(post.loc, [2, 3])


def test_a_support_may_depend_on_an_earlier_parameter():
    supports = {"a": bj.bounded(0, 1), "b": lambda p: bj.bounded(0, 1 - p["a"])}
    triangle = bj.LogDensity(lambda p: 0.0 * p["a"], supports)
    post = bj.mcmc(jax.random.key(0), triangle)
    np.testing.assert_allclose(post.summary()["mean"], 1 / 3, atol=0.02)
    with pytest.raises(ValueError, match="support of one parameter depends on another"):
        bj.laplace(triangle)


def test_flat_priors_on_bounded_sets_are_normalised():
    assert bj.Flat(bj.bounded(0, 4, 2)).log_prob(None) == pytest.approx(-np.log(16))
    assert bj.Flat(bj.simplex(3)).log_prob(None) == pytest.approx(np.log(2))
    assert bj.Flat(bj.ordered(3, lower=0, upper=1)).log_prob(None) == pytest.approx(np.log(6))
    assert not bj.Flat(bj.positive()).is_proper


def test_a_numpyro_potential_is_a_log_density():
    import numpyro
    import numpyro.distributions as dist

    def program():
        numpyro.sample("y", dist.Normal(numpyro.sample("mu", dist.Normal(0, 1)), 1), obs=3.0)

    potential = numpyro.infer.util.initialize_model(jax.random.key(0), program).potential_fn
    post = bj.laplace(bj.LogDensity(lambda p: -potential(p), {"mu": bj.real()}))
    np.testing.assert_allclose([post["mu"].mean(), post["mu"].var()], [1.5, 0.5])


@pytest.mark.slow
def test_float32_is_refused_when_the_user_has_chosen_it():
    code, env = "import bayesjax; bayesjax.Normal()", {**os.environ, "JAX_ENABLE_X64": "0"}
    run = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert "bayesjax needs float64" in run.stderr


@pytest.mark.parametrize("pick", [lambda p, d: p["a"][d["g"]], lambda p, d: p["a"][3]])
def test_an_index_out_of_range_is_refused(pick):
    model = bj.Model({"a": bj.Normal(np.zeros(3))}, lambda p, d: bj.Normal(pick(p, d)))
    with pytest.raises(IndexError, match=r"index 3 .*3"):
        bj.map_estimate(model, {"g": [1, 2, 3], "y": [0.0, 1, 2]})


def test_the_missing_value_named_is_one_that_the_model_uses():
    frame = pd.DataFrame({"unused": [np.nan, 1, 1, 1], "x": [1, 1, np.nan, 1], "y": ONES})
    with pytest.raises(ValueError, match=r"data\['x'\] has NaN.*index 2"):
        bj.laplace(NORMAL, frame)
