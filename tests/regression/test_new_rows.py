"""What a mixed model or a smoother used in its fit is not forgotten afterwards."""

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import bayesjax as bj

FRAME = {
    "y": [5, 7, 9, 8, 9, 13, 2, 6, 7, 10, 11, 16],
    "g": np.repeat([1, 2, 3, 4], 3),
    "w": [1, 2, 4] * 4,
}


def test_a_dropped_row_keeps_its_place_in_time():
    y = np.full((4, 8), np.nan)
    y[:, [0, 1, 2, 6, 7]] = [[1, 2, 4, 2, 1], [8, 9, 9, 5, 6], [3, 2, 2, 6, 7], [12, 11, 9, 10, 12]]
    frame = {"y": y.ravel(), "g": np.repeat(list("abcd"), 8)}
    days = np.tile(pd.date_range("2020-01-01", periods=8), 4)
    unweighted = frame | {"y": np.nan_to_num(frame["y"]), "w": ~np.isnan(frame["y"])}
    for rows, options in [
        (frame, {"missing": "drop"}),
        (frame, {"missing": "drop", "time": days}),
        (unweighted, {"weights": "w"}),
    ]:
        fit = bj.mixed_model("y ~ 1 + (1 | g)", rows, ar1="g", **options).fit()
        assert_allclose([fit.phi, fit.criterion], [0.815080, 77.88325], 2e-6)


def test_a_logical_bar_and_a_weight_of_zero():
    a, b = np.arange(12) % 3 == 0, np.arange(12) > 8
    frame = FRAME | {"a": a, "b": b, "either": 1.0 * (a | b), "w": [0, *FRAME["w"][1:]]}
    fit = bj.mixed_model("y ~ I(a | b) + (1 | g)", frame, weights="w").fit()
    same = bj.mixed_model("y ~ either + (1 | g)", pd.DataFrame(frame)[1:], weights="w").fit()
    assert_allclose([*fit.coef, fit.criterion], [*same.coef, same.criterion])


def test_new_groups():
    model = bj.mixed_model("y ~ 1 + (1 | g)", FRAME)
    fit = model.fit()
    variance = fit.se[0] ** 2 + fit.covariances["g"].item()
    for label in ["new", 99]:
        assert_allclose(
            model.predict(fit, {"g": label}, kind="mean", scales="fixed").var(), variance
        )
    with pytest.raises(KeyError, match=r"no column 'g'.*For a new group"):
        model.predict(fit, {"G": [1]})
    named = bj.mixed_model("y ~ 1 + (1 | g)", FRAME | {"g": np.repeat(["a", "b", "c", "d"], 3)})
    fit = named.fit()
    centre = named.predict(fit, scales="fixed").loc[0]
    assert named.predict(fit, {"g": " a"}, scales="fixed").loc == centre
    with pytest.raises(ValueError, match="both 'a' and 'A'"):
        named.predict(fit, {"g": "A"})


def test_weights_are_asked_for_where_they_matter():
    arrays = bj.mixed_arrays(FRAME["y"], np.ones(12), {"g": FRAME["g"]}, weights=FRAME["w"])
    for model, bare, weighted in [
        (bj.mixed_model("y ~ 1 + (1 | g)", FRAME, weights="w"), {"g": 1}, {"g": 1, "w": 4}),
        (arrays, ([1], {"g": [1]}), ([1], {"g": [1]}, {"weights": 4})),
    ]:
        fit = model.fit()
        with pytest.raises(ValueError, match="weights varied in the fit"):
            model.predict(fit, bare)
        mean = model.predict(fit, bare, kind="mean", scales="fixed")
        noise = model.predict(fit, weighted, scales="fixed").var() - mean.var()
        assert_allclose(noise, fit.residual_sd**2 / 4)


@pytest.mark.slow
def test_a_summary_says_which_label_is_success():
    frame = FRAME | {"y": ["dead", "alive", "alive", "dead", "dead", "alive"] * 2}
    coding = "1 (success) for 'dead', and 0 for 'alive'"
    assert coding in repr(bj.mixed_model("y ~ 1 + (1 | g)", frame, "binomial").fit())
    model, data = bj.glm("y ~ 1", frame, "binomial")
    assert coding in repr(bj.infer(jax.random.key(0), model, data).summary())
    assert coding in repr(bj.mle(model, data))


def walk(times):
    return bj.smooth([1.0, 3, 2, 4, 3], bj.RandomWalk(sd=0.5), noise_sd=1, times=times)


@pytest.mark.parametrize("frequency", ["W", "h", "MS", "ME", "YS", "B", pd.DateOffset(months=1)])
def test_a_forecast_goes_on_by_the_step_of_the_series(frequency):
    dates = pd.date_range("2021-01-13", periods=7, freq=frequency)
    fit = walk(dates[:5])
    days = (dates[5:] - dates[4]) / pd.Timedelta(days=1)
    assert_allclose(fit.forecast(2).var(), fit.latent.var()[-1] + 1 + 0.25 * days, 1e-9)


def test_uneven_times_have_no_step():
    assert_allclose(np.diff(walk(np.arange(5) * 10).forecast(2).var()), 2.5)
    for times in [[0, 1, 3, 4, 9], np.array([0, 1, 3, 4, 9], "M8[D]")]:
        with pytest.raises(ValueError, match=r"uneven.*times="):
            walk(times).forecast(2)
    with pytest.raises(ValueError, match="forecast stores"):
        walk(None).forecast(10**10)


def test_a_forecast_of_counts_needs_their_exposure():
    def fit(y, **options):
        return bj.smooth(y, bj.RandomWalk(sd=1e-4), **options)

    counts = fit([2, 9, 4, 15], family="poisson", offset=np.log([1, 4, 2, 8]))
    with pytest.raises(ValueError, match="give offset="):
        counts.forecast(1)
    assert_allclose(counts.forecast(1, offset=np.log(10)).mean(), 20, 1e-3)
    assert_allclose(
        fit([18, 22] * 2, family="poisson", offset=[3] * 4).forecast(1).mean(), 20, 1e-3
    )
    assert_allclose(fit([18, 22] * 2, family="binomial", trials=40).forecast(1).mean(), 20, 1e-3)
    with pytest.raises(ValueError, match="give trials="):
        fit([18, 22] * 2, family="binomial", trials=[40, 40, 40, 50]).forecast(1)


def test_a_row_with_no_group_leaves_the_times_unknown():
    frame = FRAME | {"g": [1, None, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4]}
    with pytest.raises(ValueError, match="Give time="):
        bj.mixed_model("y ~ 1 + (1 | g)", frame, ar1="g", missing="drop")


def test_days_across_a_change_of_the_clocks_and_periods():
    def spread(times):
        return bj.smooth(FRAME["y"], bj.RandomWalk(1, 1), noise_sd=1, times=times).forecast(2).sd()

    days = pd.date_range("2021-03-22", periods=12, tz="Europe/London")
    assert_allclose(spread(days), spread(None))
    months = pd.period_range("2021-01", periods=12, freq="M")
    assert_allclose(spread(months), spread(pd.date_range("2021-01", periods=12, freq="MS")))
