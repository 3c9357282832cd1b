"""Data as users hold them give the clean answer or an error that names the cause, at every door."""

import gc
import tracemalloc
import warnings

import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose

import bayesjax as bj

X = np.array([0, 100, 20, 120, 50, 90, 110, 10, 70, 30, 127, 60])
Y = np.array([5, 70, 9, 88, 49, 83, 62, 6, 37, 60, 120, 76])
G = np.arange(12) // 3
LINE = bj.Model(
    {"b": bj.Flat(bj.real(2))}, lambda p, d: bj.Normal(p["b"][0] + p["b"][1] * d["x"], d["sd"])
)


def formula(x, y, rest=""):
    return f"`ré sultat` ~ `la dose`{rest}", {"ré sultat": y, "la dose": x, "g": G[: len(y)]}


def glm(x, y):
    return bj.mle(*bj.glm(*formula(x, y))).params["la dose"]


def smooth(x, y):
    return bj.smooth(y, bj.RandomWalk()).latent.mean()[1] / np.mean(np.asarray(x, float))


def regression(x, y):
    design = np.column_stack([np.ones(len(x)), np.asarray(x, float)])
    return bj.conjugate.regression(None, design, y).posterior.coefficients.mean()[1]


# Each gives a number in units of y over x.
DOORS = {
    "glm": glm,
    "mixed_model": lambda x, y: bj.mixed_model(*formula(x, y, " + (1 | g)")).fit().coef[1],
    "Model": lambda x, y: bj.mle(LINE, {"x": x, "y": y, "sd": 1.0}).params["b"][1],
    "smooth": smooth,
    "regression": regression,
}
FORMS = {
    "list": lambda v: v.tolist(),
    "int8": lambda v: v.astype(np.int8),
    "uint8": lambda v: v.astype(np.uint8),
    "float32": lambda v: v.astype(np.float32),
    "nullable": lambda v: pd.Series(v, dtype="Int8"),
    "object": lambda v: pd.Series(v, dtype=object),
    "shuffled": lambda v: pd.Series(v, np.random.default_rng(v[0]).permutation(12), "Float32"),
    "polars": lambda v: pl.Series(v, dtype=pl.Int8),
    "jax": lambda v: jax.numpy.asarray(v, np.int8),
}


@pytest.mark.parametrize("name", DOORS)
def test_forms_and_units(name):
    door = DOORS[name]
    clean = door(1.0 * X, 1.0 * Y)
    for kind, form in FORMS.items():
        assert_allclose(door(form(X), form(Y)), clean, 1e-9, err_msg=kind)
    assert_allclose(door(X > 55, Y > 40), door(1.0 * (X > 55), 1.0 * (Y > 40)), 1e-9)
    for x_unit, y_unit in [(1e-8, 1), (1e8, 1), (1, 1e-8), (1e8, 1e8)]:
        assert_allclose(door(X * x_unit, Y * y_unit) * x_unit / y_unit, clean, 1e-6)


@pytest.mark.parametrize("name", DOORS)
def test_bad_data_are_named(name):
    def spoil(value):
        return pd.Series([value, *Y[1:]], dtype="Float64" if value is pd.NA else None)

    cases = [
        (X[:0], Y[:0], "no complete row|identified|1 to|n must be above"),
        (X[:1], Y[:1], "only 1 rows|one level|identified|too few|n must be above"),
        (X, spoil(np.inf), "inf"),
        (X, spoil("five"), "text|numbers"),
    ]
    if name != "smooth":
        cases += [
            (0 * X + 3, Y, "collinear|identified|combination"),
            (X, spoil(np.nan), "missing"),
            (X, spoil(pd.NA), "missing"),
        ]
    for x, y, cause in cases:
        with (
            warnings.catch_warnings(),
            pytest.raises((ValueError, TypeError, bj.InferenceWarning), match=cause),
        ):
            warnings.simplefilter("ignore", RuntimeWarning)
            DOORS[name](x, y)


@pytest.mark.slow
def test_repeated_fits_keep_nothing():
    def fit(seed):
        for door in DOORS.values():
            door(X + seed, Y + np.random.default_rng(seed).normal(size=12))
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    fit(0)
    tracemalloc.start()
    try:
        sizes = np.array([fit(seed) for seed in range(6)])
    finally:
        tracemalloc.stop()
    assert sizes[-1, 0] - sizes[2, 0] < 100_000 and sizes[-1, 1] == sizes[2, 1]
