"""Densities with two peaks, a vanishing component, a remote moment or a point mass."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import bayesjax as bj


def by_quadrature(log_density):
    return bj.quadrature(bj.LogDensity(lambda p: log_density(p["x"]), {"x": bj.positive()}))["x"]


def test_the_slope_in_a_weight_of_zero():
    def mixture(w):
        return bj.Mixture(jnp.stack([1 - w, w]), bj.Normal([0, 2], 1))

    assert jax.grad(lambda w: mixture(w).log_prob(0.5))(0.0) == pytest.approx(np.exp(-1) - 1)
    assert jax.grad(lambda w: mixture(w).mean())(0.0) == pytest.approx(2)


def two_peaks(x):
    return jnp.logaddexp(np.log(3) - 5 * x, np.log(0.4) + jax.scipy.stats.norm.logpdf(x, 4, 0.25))


@pytest.mark.slow
@pytest.mark.parametrize("make", [by_quadrature, lambda f: bj.Custom(f, support=bj.positive())])
def test_a_region_with_one_piece_at_the_edge(make):
    law = make(two_peaks)
    assert_allclose(law.hpd(0.9).pieces[:2], [[0, 0.525528], [3.632560, 4.367440]], atol=2e-6)
    assert_allclose([law.mean(), law.quantile(0.8)], [1.72, 4], 1e-6)


@pytest.mark.parametrize(
    ("law", "sd"),
    [
        (bj.LogNormal(0, 3), 8102.584),
        (bj.InverseGamma(2.1, 1), 2.874798),
        (bj.InverseGamma(2, 1), np.inf),
    ],
)
def test_a_moment_that_lies_beyond_the_mass(law, sd):
    assert_allclose(by_quadrature(law.log_prob).sd(), sd, 1e-6)


@pytest.mark.parametrize(("y", "square"), [([1, 2, 4], np.inf), ([1, 2, 4, 7], 21)])
def test_remote_moments_beside_another_parameter(y, square):
    prior = {"m": bj.Flat(), "s": bj.Jeffreys(bj.positive())}
    sd = bj.quadrature(bj.Model(prior, lambda p: bj.Normal(p["m"], p["s"])), {"y": y})["s"]
    mean = np.sqrt(np.var(y) * len(y) / 2) / special.poch(len(y) / 2 - 1, 0.5)
    assert_allclose([sd.mean(), sd.var() + mean**2], [mean, square], 1e-4)


@pytest.mark.slow
def test_a_point_mass_cannot_be_drawn_from_quantiles():
    def censored(y, rate):
        return jnp.where(y < 2, jnp.log(rate), 0.0) - rate * jnp.minimum(y, 2)

    model = bj.Model(
        {"rate": bj.Uniform(0.5, 1)},
        lambda p: bj.Custom(censored, p["rate"], support=bj.bounded(0, 2)),
    )
    with pytest.raises(ValueError, match="point mass"):
        bj.simulate(jax.random.key(0), model, draws=3)
