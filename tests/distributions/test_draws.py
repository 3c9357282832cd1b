import jax
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj

RNG = np.random.default_rng(0)
SKEWED = RNG.gamma(3, size=(4000, 2))


def test_summaries_match_numpy():
    draws = bj.Draws(SKEWED)
    np.testing.assert_allclose(draws.mean(), SKEWED.mean(0))
    np.testing.assert_allclose(draws.sd(), SKEWED.std(0))
    np.testing.assert_allclose(draws.quantile(0.3), np.quantile(SKEWED, 0.3, axis=0))
    np.testing.assert_allclose(draws.cdf(2.0), (SKEWED <= 2).mean(0))
    np.testing.assert_allclose(draws.prob(3.0), stats.gamma(3).pdf(3), rtol=0.1)
    np.testing.assert_allclose(draws.mode(), 2, atol=0.5)
    resampled = np.asarray(draws.sample(jax.random.key(0), 5))
    assert (resampled[:, None] == SKEWED).all(-1).any(1).all()


def test_one_mode_gives_the_shortest_interval():
    ordered = np.sort(SKEWED[:, 0])
    start = np.argmin(ordered[3599:] - ordered[:401])
    assert tuple(bj.Draws(SKEWED[:, 0]).hpd(0.9)) == (ordered[start], ordered[start + 3599])


@pytest.mark.slow
def test_regions_have_gaps_where_the_density_does():
    apart = bj.Draws(RNG.normal(size=200_000) + 200 * (np.arange(200_000) % 2)).hpd(0.95)
    np.testing.assert_allclose(apart.pieces[:2], [[-1.96, 1.96], [198.04, 201.96]], atol=0.15)
    u_shaped = bj.Draws(RNG.beta(0.5, 0.5, 20_000)).hpd(0.7)
    assert u_shaped.count == 2 and not u_shaped.contains(0.5)
    assert (bj.Draws(RNG.uniform(size=(4000, 50))).hpd(0.9).count == 1).all()


def test_weights_reshape_the_sample():
    x = RNG.normal(0, 3, 20_000)
    draws = bj.Draws(x, stats.norm(1, 1).pdf(x) / stats.norm(0, 3).pdf(x) * (x < 6))
    np.testing.assert_allclose([draws.mean(), draws.sd(), draws.median()], 1, atol=0.03)
    np.testing.assert_allclose(tuple(draws.hpd(0.95)), [-0.96, 2.96], atol=0.12)
    assert draws.quantile(1.0) < 6


def test_bad_draws_are_refused():
    with pytest.raises(ValueError, match="NaN"):
        bj.Draws([1.0, np.nan])
    with pytest.raises(ValueError, match="weights has shape"):
        bj.Draws([1.0, 2.0], [1.0])
