"""Each picture shows the numbers that it is given. Set PICTURES to a folder to look at them."""

import os
import sys

import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from scipy import stats

import bayesjax as bj

KEY = jax.random.key(0)
ODD = "_cost in $\\nope{$"
COIN = bj.Model({ODD: bj.Beta(1, 1)}, lambda p: bj.Binomial(10, p[ODD]))


@pytest.fixture
def ax(request):
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    yield figure.subplots()
    figure.draw_without_rendering()  # which fails if a label is read as mathematics
    if folder := os.environ.get("PICTURES"):
        figure.savefig(f"{folder}/{request.node.name}.png")


def line(ax, label):
    (found,) = (x for x in ax.lines if x.get_label() == label)
    return found.get_data()


def test_update(ax):
    found = bj.conjugate.binomial(bj.Beta(7, 4), 3, 12)
    assert bj.plot.update(bj.Beta(7, 4), found, name=ODD, ax=ax) is ax
    x, y = line(ax, "likelihood")
    assert_allclose(y, stats.beta(4, 10).pdf(x), 0.03)


@pytest.mark.slow
def test_disjoint_region(ax):
    bj.plot.density(bj.Beta(0.5, 0.5), 0.9, label=ODD, ax=ax)
    spans = [
        (x.vertices[:, 0].min(), x.vertices[:, 0].max()) for x in ax.collections[0].get_paths()
    ]
    assert_allclose(spans, [[0, 0.421783], [0.578217, 1]], atol=1e-6)
    assert ax.get_ylim()[1] < 10 and len(ax.get_legend().texts) == 1


def test_region_of_counts(ax):
    bj.plot.density(bj.Binomial(10, 0.3), 0.9, region="interval", ax=ax)
    assert_allclose([x.get_center()[0] for x in ax.patches], [1, 2, 3, 4, 5])


@pytest.mark.slow
def test_laplace(ax):
    with pytest.warns(bj.InferenceWarning, match="far from normal"):
        post = bj.laplace(COIN, {"y": 1}, scale="natural")
    bj.plot.laplace(post[ODD], bj.Beta(2, 10), ax=ax)
    x, y = line(ax, "Laplace")
    assert_allclose(y, stats.norm(0.1, 0.009**0.5).pdf(x), 1e-6)


def test_predictive(ax):
    bj.plot.predictive(bj.BetaBinomial(20, 3, 2), bj.Binomial(20, 0.6), ax=ax)
    x, y = line(ax, "predictive")
    assert_allclose(y, stats.betabinom(20, 3, 2).pmf(x))


def test_series(ax):
    y = np.random.default_rng(0).poisson(np.exp(2 + np.sin(np.arange(60) / 8)))
    fit = bj.smooth(y, bj.RandomWalk(1, 0.1), family="poisson")
    bj.plot.series(fit, y, times=1900 + 2 * np.arange(60), steps=10, ax=ax)
    assert_allclose(line(ax, "smoothed")[1], np.exp(fit.latent.mean()))
    assert line(ax, "forecast")[0][-1] == 2038


def test_effects(ax):
    frame = {"y": [5, 7, 9, 8, 9, 13, 2, 6, 7, 10, 11, 16], "g": np.repeat([ODD, "b", "c", "d"], 3)}
    bj.plot.effects(bj.mixed_model("y ~ 1 + (1 | g)", frame).fit(), ax=ax)
    assert [x.get_text() for x in ax.get_yticklabels()][::2] == ["c", "b"]


@pytest.mark.slow
def test_sensitivity(ax):
    def model(a, b):
        return bj.Model({ODD: bj.Beta(a, b)}, COIN.likelihood)

    options = {"at": {"a": 2, "b": 2}, "over": {"a": [1, 2, 4, 8], "b": [2, 5]}}
    bj.plot.sensitivity(
        bj.sensitivity(KEY, model, {"y": 3}, lambda p: p[ODD].mean(), **options), ax=ax
    )
    x, y = line(ax, "b = 5")
    assert_allclose(y, (x + 3) / (x + 15), 1e-5)


def test_normality(ax):
    options = {"prior": bj.Beta(1.5, 3), "truth": 0.3, "sizes": [10, 100, 1000]}
    bj.plot.normality(
        found := bj.asymptotic_normality(KEY, bj.conjugate.binomial, **options), ax=ax
    )
    assert_allclose(np.array(ax.lines[0].get_ydata(), float), found.distance)


def test_coverage(ax):
    options = {"prior": bj.Beta(1, 1), "truth": np.linspace(0.01, 0.5, 50), "sizes": [20, 100]}
    bj.plot.coverage(found := bj.coverage(KEY, bj.conjugate.binomial, **options), ax=ax)
    assert_allclose(line(ax, "Wald, n = 100")[1], found.coverage["wald"][:, 1])


@pytest.mark.slow
def test_calibration(ax):
    with pytest.warns(bj.InferenceWarning):
        found = bj.calibration(
            KEY,
            COIN,
            route=lambda key, _, d: bj.Normal(d["y"] / 10, 0.06),
            quantities={"odds": lambda p: p[ODD] ** 2},
        )
    assert_allclose(
        bj.plot.calibration(found, ax=ax).lines[0].get_ydata()[1:],
        found.ecdf[0] - np.arange(1, 101) / 100,
    )


def test_errors_name_the_cure(monkeypatch):
    with pytest.raises(TypeError, match="one number"):
        bj.plot.density(bj.Normal([0, 1]))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        bj.plot.density(bj.Normal())
