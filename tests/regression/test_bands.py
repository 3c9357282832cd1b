"""Bands and predictions carry the uncertainty of estimated scales."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import bayesjax as bj


def inside(law, truth):
    return np.mean(abs(law.cdf(truth) - 0.5) < 0.475)


@pytest.mark.slow
def test_the_band_of_a_short_walk_holds_it():
    rng, shares = np.random.default_rng(1), []
    for _ in range(120):
        walk = rng.normal(0, 0.2, 30).cumsum()
        y = walk + rng.normal(size=30)
        fit, plug_in = (bj.smooth(y, bj.RandomWalk(), scales=x) for x in ["integrated", "fixed"])
        assert (fit.prior.sd, fit.log_evidence) == (plug_in.prior.sd, plug_in.log_evidence)
        shares.append([inside(fit.latent, walk), inside(plug_in.latent, walk)])
    integrated, fixed = np.mean(shares, 0)
    assert 0.93 < integrated < 0.98 and fixed < 0.9


@pytest.mark.slow
def test_the_predictions_for_four_groups_hold_their_means():
    rng, g, shares = np.random.default_rng(1), np.arange(24) // 6, []
    model = bj.mixed_model("y ~ 1 + (1 | g)", {"y": rng.normal(size=24), "g": g})
    for _ in range(200):
        means = rng.normal(0, 0.5, 4)
        fit = model.fit(means[g] + rng.normal(size=24))
        laws = [
            model.predict(fit, {"g": range(4)}, kind="mean", scales=x)
            for x in ["integrated", "fixed"]
        ]
        shares.append([inside(law, means) for law in laws])
    integrated, fixed = np.mean(shares, 0)
    assert 0.925 < integrated < 0.975 and fixed < 0.9


@pytest.mark.slow
def test_precise_scales_are_not_integrated():
    rng, g = np.random.default_rng(0), np.arange(3000) // 6
    y = rng.normal(size=500)[g] + rng.normal(size=3000)
    fit = (model := bj.mixed_model("y ~ 1 + (1 | g)", {"y": y, "g": g})).fit()
    assert_allclose(model.predict(fit).scale, model.predict(fit, scales="fixed").scale)
    y = rng.normal(size=3000).cumsum() + rng.normal(size=3000)
    assert len(bj.smooth(y, bj.RandomWalk()).latent.weights) == 1


@pytest.mark.slow
def test_a_row_is_predicted_alike_whatever_rows_come_with_it():
    g = np.arange(24) // 6
    model = bj.mixed_model("y ~ 1 + (1 | g)", {"y": g + np.sin(np.arange(24) ** 2), "g": g})
    together = model.predict(fit := model.fit(), {"g": [2, 9, 0]}).sd()
    assert_allclose([model.predict(fit, {"g": [x]}).sd()[0] for x in [2, 9, 0]], together)
