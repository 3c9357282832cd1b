import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, special, stats

import bayesjax as bj
from bayesjax import conjugate

SEEDS, THEIRS = bj.Beta(30, 11), stats.beta(30, 11)


@pytest.mark.slow
def test_named_losses():
    np.testing.assert_allclose(tuple(bj.bayes_estimate(SEEDS)), [0.731707317073, 0.004674088553])
    assert bj.bayes_estimate(SEEDS, "zero_one").estimate == pytest.approx(29 / 39)
    for loss, under, level in [("absolute", 1, 0.5), (bj.LinearLoss(3, 1), 3, 0.75)]:
        at = THEIRS.ppf(level)
        expected = THEIRS.expect(lambda x, at=at: at - x, ub=at)
        expected += under * THEIRS.expect(lambda x, at=at: x - at, lb=at)
        np.testing.assert_allclose(tuple(bj.bayes_estimate(SEEDS, loss)), [at, expected], rtol=1e-8)
    counts = stats.poisson(3.5)
    found = tuple(bj.bayes_estimate(bj.Poisson(3.5), "absolute"))
    np.testing.assert_allclose(found, [3, counts.expect(lambda k: abs(k - 3))])


@pytest.mark.slow
def test_losses_written_by_the_user():
    def linex(value, action):
        return jnp.expm1(action - value) - (action - value)

    np.testing.assert_allclose(tuple(bj.bayes_estimate(bj.Normal(1, 2), linex)), [-1, 2], rtol=1e-6)
    kinked = bj.bayes_estimate(SEEDS, lambda value, action: jnp.abs(value - action))
    assert kinked.estimate == pytest.approx(THEIRS.median(), rel=1e-6)
    window = bj.bayes_estimate(bj.Gamma(3), lambda value, action: jnp.abs(value - action) > 0.5)
    assert window.estimate == pytest.approx(0.5 + 1 / np.expm1(0.5), rel=1e-4)
    squared = bj.bayes_estimate(
        bj.StudentT([1.5, 5], 1), lambda value, action: (value - action) ** 2
    )
    np.testing.assert_allclose(tuple(squared), [[np.nan, 1], [np.inf, 5 / 3]], rtol=1e-7)


@pytest.mark.slow
def test_bayes_risk():
    risks = [
        bj.bayes_risk(conjugate.binomial, bj.Beta(7, 4), trials=30),
        bj.bayes_risk(conjugate.poisson, bj.Gamma(3, 2), exposure=5),
        bj.bayes_risk(conjugate.normal, bj.Normal(0, 1), "absolute", n=3, sd=1),
    ]
    np.testing.assert_allclose(risks, [0.005173688101, 3 / 14, (0.5 / np.pi) ** 0.5], rtol=1e-9)


def test_interval_hypotheses():
    result = bj.test(bj.Beta(7, 4), SEEDS, null=(0.6, 0.8))
    before, after = (np.diff(law.cdf([0.6, 0.8]))[0] for law in (stats.beta(7, 4), THEIRS))
    found = [result.prior_odds, result.prob_null, result.bayes_factor]
    odds = before / (1 - before)
    np.testing.assert_allclose(found, [odds, after, after / (1 - after) / odds])
    overwhelming = bj.test(bj.Beta(1, 1), bj.Beta(1901, 101), null=(None, 0.5))
    assert overwhelming.log_bayes_factor == pytest.approx(-993.048491, abs=1e-6)


def test_point_nulls_need_a_proper_prior_and_an_exact_posterior():
    prior = bj.Normal(0, [1, 100])
    update = conjugate.normal(prior, mean=0.5, n=16, sd=1)
    np.testing.assert_allclose(bj.test(prior, update, 0).bayes_factor, [0.627667, 54.13496], 1e-6)
    flat = conjugate.normal(bj.Flat(), mean=0.5, n=16, sd=1)
    assert repr(flat.posterior) == "Normal(loc=0.5, scale=0.25)"
    for refused in [lambda: bj.test(bj.Flat(), flat, 0), lambda: bj.bayes_factor(update, flat)]:
        with pytest.raises(ValueError, match="needs proper priors"):
            refused()
    with pytest.raises(ValueError, match="exact densities"):
        bj.test(bj.Normal(), bj.Draws([1.0, 2.0]), 0)


def test_bayes_factors_need_the_same_observations():
    uniform, peaked = (conjugate.binomial(bj.Beta(a, a), 4, 20) for a in (1, 10))
    expected = stats.betabinom(20, 10, 10).pmf(4) * 21
    assert bj.bayes_factor(peaked, uniform).value == pytest.approx(expected)
    with pytest.raises(ValueError, match="different observations"):
        bj.bayes_factor(uniform, conjugate.binomial(bj.Beta(1, 1), 4, 19))


@pytest.mark.slow
@given(st.lists(st.floats(-3, 6), min_size=3, max_size=3), st.integers(1, 3000))
def test_prob_greater_against_the_finite_sum(powers, whole):
    a, b, d = 10 ** np.array(powers)
    i = np.arange(whole)
    terms = special.betaln(a + i, b + d) - np.log(d + i) - special.betaln(1 + i, d)
    expected = np.exp(special.logsumexp(terms) - special.betaln(a, b))
    # The sum's own log-beta terms cancel to about 1e-8 at these sizes.
    found = bj.prob_greater(bj.Beta(whole, d), bj.Beta(a, b))
    assert found == pytest.approx(expected, rel=1e-7, abs=1e-290)


@pytest.mark.slow
def test_prob_greater_in_far_tails_and_across_kinds():
    far = bj.prob_greater(bj.Normal([0, 0], [1, 1e-6]), bj.Normal([40, 1], 1))
    np.testing.assert_allclose(far, stats.norm.sf([40 / 2**0.5, 1]), rtol=1e-10)
    assert bj.prob_greater(bj.Exponential(2), bj.Uniform(0, 1)) == pytest.approx(-np.expm1(-2) / 2)
    assert bj.prob_greater(bj.Poisson(3), bj.Poisson(2)) == pytest.approx(stats.skellam(3, 2).sf(0))
    slope = jax.grad(lambda loc: bj.prob_greater(bj.Normal(loc, 0.6), bj.Normal(0, 0.8)))(0.5)
    assert slope == pytest.approx(stats.norm.pdf(0.5))


@pytest.mark.slow
def test_expected_loss():
    a, b = stats.beta(30, 11), stats.beta(20, 5)
    expected = integrate.quad(lambda x: a.cdf(x) * b.sf(x), 0, 1, epsabs=0)[0]
    assert bj.expected_loss(SEEDS, bj.Beta(20, 5)) == pytest.approx(expected, rel=1e-9)
    assert bj.expected_loss(bj.Uniform(0, 1), bj.Uniform(0, 2)) == pytest.approx(7 / 12)
    counts = stats.skellam(3, 2).expect(lambda k: np.maximum(k, 0))
    assert bj.expected_loss(bj.Poisson(2), bj.Poisson(3)) == pytest.approx(counts)
    assert bj.expected_loss(bj.Gamma(2), bj.InverseGamma(0.9)) == np.inf


@pytest.mark.slow
def test_differences_and_ratios():
    gap, x = bj.Difference(bj.Gamma(1), bj.Gamma(1)), np.array([-30, -0.3, 2])
    np.testing.assert_allclose(gap.cdf(x), stats.laplace.cdf(x), rtol=1e-8)
    ratio, prime = bj.Ratio(bj.Gamma(5, 2), bj.Gamma(7, 2)), stats.betaprime(5, 7)
    np.testing.assert_allclose(tuple(ratio.interval()), prime.interval(0.95), rtol=1e-9)
    np.testing.assert_allclose([ratio.mean(), ratio.var()], prime.stats())
    region = bj.Difference(bj.Normal(1, 0.6), bj.Normal(0, 0.8)).hpd()
    np.testing.assert_allclose(tuple(region), stats.norm(1).interval(0.95), rtol=1e-8)


def test_an_infinite_expected_loss_is_infinite():
    lift = bj.Ratio(bj.Beta(5, 20), bj.Beta([0.5, 1], 20))
    assert np.isposinf([lift.mean(), bj.bayes_estimate(lift).expected_loss]).all()
