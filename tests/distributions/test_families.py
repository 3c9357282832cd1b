"""Every scalar family against SciPy, at parameters where SciPy is reliable."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import bayesjax as bj

FAMILIES = {
    "normal": (bj.Normal(1, 2), stats.norm(1, 2)),
    "cauchy": (bj.Cauchy(1, 2), stats.cauchy(1, 2)),
    "t": (bj.StudentT(6.5, 1, 2), stats.t(6.5, 1, 2)),
    "lognormal": (bj.LogNormal(0.3, 0.5), stats.lognorm(0.5, scale=np.exp(0.3))),
    "halfnormal": (bj.HalfNormal(2), stats.halfnorm(scale=2)),
    "halfcauchy": (bj.HalfCauchy(2), stats.halfcauchy(scale=2)),
    "exponential": (bj.Exponential(2), stats.expon(scale=0.5)),
    "gamma": (bj.Gamma(2.5, 3), stats.gamma(2.5, scale=1 / 3)),
    "invgamma": (bj.InverseGamma(6.5, 3), stats.invgamma(6.5, scale=3)),
    "uniform": (bj.Uniform(-1, 3), stats.uniform(-1, 4)),
    "beta": (bj.Beta(2.5, 7), stats.beta(2.5, 7)),
    "bernoulli": (bj.Bernoulli(logits=np.log(3 / 7)), stats.bernoulli(0.3)),
    "binomial": (bj.Binomial(40, 0.3), stats.binom(40, 0.3)),
    "poisson": (bj.Poisson(6.5), stats.poisson(6.5)),
    "negbinomial": (bj.NegativeBinomial(3.5, 0.3), stats.nbinom(3.5, 0.3)),
    "betabinomial": (bj.BetaBinomial(40, 2.5, 4), stats.betabinom(40, 2.5, 4)),
    "lomax": (bj.Lomax(6.5, 2), stats.lomax(6.5, scale=2)),
    "categorical": (bj.Categorical([0.25, 0.5, 0.25]), stats.binom(2, 0.5)),
}
each_family = pytest.mark.parametrize(("ours", "theirs"), FAMILIES.values(), ids=FAMILIES)
LEVELS = np.array([1e-6, 0.01, 0.2, 0.5, 0.8, 0.99, 1 - 1e-6])


@each_family
def test_density_tails_and_quantiles(ours, theirs):
    np.testing.assert_allclose(ours.quantile(LEVELS), theirs.ppf(LEVELS), rtol=1e-9)
    x = np.append(theirs.ppf(LEVELS), [-7.0, 0.25])
    density = theirs.logpmf if ours.is_discrete else theirs.logpdf
    np.testing.assert_allclose(ours.log_prob(x), density(x), rtol=1e-12)
    np.testing.assert_allclose(ours.cdf(x), theirs.cdf(x), rtol=1e-10)
    np.testing.assert_allclose(ours.sf(x), theirs.sf(x), rtol=1e-9)


@pytest.mark.slow
@each_family
def test_moments_and_draws(ours, theirs):
    np.testing.assert_allclose([ours.mean(), ours.var()], theirs.stats(), rtol=1e-12)
    draws = np.asarray(ours.sample(jax.random.key(0), 20_000))
    x = theirs.ppf(LEVELS)
    np.testing.assert_allclose((draws[:, None] <= x).mean(0), theirs.cdf(x), atol=0.012)


def test_half_t_is_a_folded_t():
    half, full, x = bj.HalfStudentT(4.5, 2), stats.t(4.5, scale=2), np.array([0.1, 3, 50])
    np.testing.assert_allclose(half.prob(x), 2 * full.pdf(x), rtol=1e-12)
    np.testing.assert_allclose(half.sf(x), 2 * full.sf(x), rtol=1e-12)
    np.testing.assert_allclose(half.quantile(1 - 2 * full.sf(x)), x, rtol=1e-9)
    assert half.mean() == pytest.approx(full.expect(abs))


def test_vector_families():
    covariance, x = np.array([[2, 0.6], [0.6, 1]]), np.array([[0.3, 0.7], [0.9, 0.1]])
    normal, dirichlet = bj.MultivariateNormal([1, 2], covariance), bj.Dirichlet([2.5, 400])
    theirs = stats.multivariate_normal([1, 2], covariance)
    np.testing.assert_allclose(normal.log_prob(x), theirs.logpdf(x), rtol=1e-12)
    np.testing.assert_allclose(dirichlet.log_prob(x), stats.dirichlet([2.5, 400]).logpdf(x.T))
    draws = normal.sample(jax.random.key(0), 50_000)
    np.testing.assert_allclose(np.cov(draws.T), covariance, atol=0.04)
    np.testing.assert_allclose(dirichlet.var(), stats.dirichlet([2.5, 400]).var())
    assert dirichlet.sample(jax.random.key(0), 5000)[:, 0].mean() == pytest.approx(1 / 161, 0.03)
    assert normal[0].sd() == pytest.approx(2**0.5)


def test_ordered_is_the_law_of_sorted_draws():
    law = bj.Ordered(bj.Normal(0, 2), 3)
    assert law.log_prob([-1, 0, 2]) == pytest.approx(
        np.log(6 * stats.norm(0, 2).pdf([-1, 0, 2]).prod())
    )
    assert law.log_prob([0, -1, 2]) == -np.inf


def test_large_counts_and_legal_edges():
    count = bj.Binomial(np.int32(10_000_000), 0.25).log_prob(np.int32(2_500_000))
    assert count == pytest.approx(-8.140998, abs=1e-6)
    assert bj.Beta(1, 3).prob(0) == pytest.approx(3)
    assert jax.grad(bj.Beta(1, 3).log_prob)(0.0) == pytest.approx(-2)
    assert jax.grad(lambda p: bj.Binomial(5, p).log_prob(0))(0.0) == pytest.approx(-5)
    assert jax.grad(lambda rate: bj.Poisson(rate).log_prob(0))(0.0) == pytest.approx(-1)
    assert bj.Binomial(0, 0.3).log_prob(0) == 0
    assert bj.Binomial(3, logits=-900.0).log_prob(3) == pytest.approx(-2700)


def test_logistic_derivatives_at_exactly_zero():
    x, y = np.random.default_rng(0).normal(size=(9, 2)), np.arange(9) % 2
    for law in [lambda eta: bj.Bernoulli(logits=eta), lambda eta: bj.Binomial(1, logits=eta)]:

        def log_likelihood(beta, law=law):
            return law(x @ beta).log_prob(y).sum()

        np.testing.assert_allclose(jax.grad(log_likelihood)(jnp.zeros(2)), x.T @ (y - 0.5))
        np.testing.assert_allclose(jax.hessian(log_likelihood)(jnp.zeros(2)), -x.T @ x / 4)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: bj.Gamma(-0.5, 1), "Gamma's shape must be positive"),
        (lambda: bj.Normal(0, [1, 0]), "scale must be positive.*index 1"),
        (lambda: bj.Normal(np.zeros(3), np.ones(2)), "do not broadcast"),
        (lambda: bj.Binomial(2.5, 0.5), "trials must be a whole number"),
        (lambda: bj.Bernoulli(0.5, logits=0), "exactly one"),
        (lambda: bj.Categorical([0.5, 0.6]), "sum of .* must be 1"),
        (lambda: bj.Uniform(1, 1), "above its lower"),
        (lambda: bj.MultivariateNormal([0, 0], [[1, 2], [2, 1]]), "positive definite"),
        (lambda: bj.Beta(2, 3).interval(95), "mass must be .*0.95 for 95%"),
        (lambda: bj.Beta(2, 3).quantile(95), "q must be between 0 and 1"),
        (lambda: bj.Normal("3", 1), "holds text"),
        (lambda: bj.Normal().sample(0), "random key"),
    ],
)
def test_bad_input_names_its_cause(build, message):
    with pytest.raises((TypeError, ValueError), match=message):
        build()


def test_batches_index_pickle_and_commute_with_vmap():
    def build(loc):
        return bj.Normal(loc, jnp.array([1.0, 2.0, 3.0]))

    locs = jnp.arange(5.0)
    batch = pickle.loads(pickle.dumps(jax.vmap(build)(locs)))
    expected = jax.vmap(lambda loc: build(loc).hpd(0.9).pieces)(locs)
    np.testing.assert_allclose(batch.hpd(0.9).pieces, expected)
    assert batch[4, 1].sd() == 2 and batch[..., 2].batch_shape == (5,)
    with pytest.raises(IndexError):
        batch[5]


def test_one_bad_element_spoils_no_other():
    medians = jax.vmap(lambda a: bj.Beta(a, a).median())(jnp.array([2.0, -1.0, 7.0]))
    np.testing.assert_allclose(medians, [0.5, np.nan, 0.5], rtol=1e-12)


def test_a_large_batch_in_blocks_equals_scipy():
    a = np.geomspace(0.5, 1e5, 6001)[:, None]
    found = bj.Gamma(a, 2).quantile([0.01, 0.5, 0.9])
    np.testing.assert_allclose(found, stats.gamma(a, scale=0.5).ppf([0.01, 0.5, 0.9]), rtol=1e-11)
