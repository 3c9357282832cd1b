"""Tails, quantiles and their derivatives against mpmath, from tiny shapes to huge ones."""

import json

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import bayesjax as bj

mpmath.mp.dps = 40
SHAPES = st.floats(-3, 12).map(lambda power: 10**power)


def test_reference_points(reference):
    points = json.loads((reference / "special.json").read_text())["points"]
    for point in points:
        law = getattr(bj, point["family"])(*point["parameters"].values())
        method = point["function"].replace("logpdf", "log_prob")
        found, expected = getattr(law, method)(point["argument"]), np.array(point["value"])
        found = found.pieces[: found.count] if method == "hpd" else found
        size = np.maximum(abs(expected), method == "log_prob")
        allowed = 1e-10 * size + 4 * point.get("rounding_sensitivity", 0)
        assert found.shape == expected.shape and (abs(found - expected) <= allowed).all(), point


def test_values_that_jax_gets_wrong():
    found = [
        bj.Beta(1e9, 1e9).cdf(0.5),
        bj.Beta(5e7, 9.5e8).cdf(0.05),
        bj.Gamma(1e9).sf(1e9),
        bj.Gamma(1e16).cdf(1e16),
        bj.Beta(1e5, 1e5).log_cdf(0.4),
        bj.Gamma(3).log_sf(1000),
        bj.Beta(1e-3, 1).sf(1e-18),
    ]
    expected = [0.5, 0.5000173654, 0.4999957948, 0.5, -4087.61211, -986.875637, 0.0405993685]
    np.testing.assert_allclose(found, expected, rtol=3e-9)


def test_both_tails_across_the_seams_of_the_method():
    rng = np.random.default_rng(0)
    a, b = 10 ** rng.uniform(-3, 3, (2, 400))
    a[:100] = rng.uniform(30, 50, 100)
    spread = rng.normal(size=400) * np.sqrt(a + 1)
    z = np.maximum(a + 1.5 + spread * rng.choice([0.01, 1, 2], 400), 0.01)
    x = z / (z + b + 1.5)
    exact = [
        [
            mpmath.betainc(*shapes, 0, point, regularized=True),
            mpmath.betainc(*shapes[::-1], 0, 1 - mpmath.mpf(point), regularized=True),
            mpmath.gammainc(shapes[0], 0, value, regularized=True),
            mpmath.gammainc(shapes[0], value, regularized=True),
        ]
        for *shapes, point, value in zip(a, b, x, z, strict=True)
    ]
    found = [bj.Beta(a, b).cdf(x), bj.Beta(a, b).sf(x), bj.Gamma(a).cdf(z), bj.Gamma(a).sf(z)]
    np.testing.assert_allclose(np.transpose(found), np.array(exact, float), rtol=1e-10, atol=1e-300)


@pytest.mark.slow
@given(SHAPES, SHAPES, st.floats(-30, -0.01))
def test_quantile_inverts_cdf(a, b, log_p):
    p = np.exp(log_p)
    for law in [bj.Beta(a, b), bj.Gamma(a, b), bj.InverseGamma(a, b), bj.StudentT(a, 0, b)]:
        x = float(law.quantile(p))
        x = np.clip(x, -1e300, 1e300)
        # The true quantile lies within a few roundings, unless it is beyond the range of floats.
        below, above = x - 3e-13 * abs(x) - 1e-290, x + 3e-13 * abs(x) + 1e-290
        assert law.cdf(below) <= p * (1 + 1e-9) or x == -1e300
        assert law.cdf(above) >= p * (1 - 1e-9) or x == 1e300


@pytest.mark.slow
@given(st.integers(1, 10**9), st.floats(0.001, 0.999), st.floats(0.001, 0.999))
def test_a_count_is_the_quantile_of_its_own_cdf(n, chance, p):
    for law in [bj.Binomial(n, chance), bj.Poisson(n * chance), bj.NegativeBinomial(n, chance)]:
        k = law.quantile(p)
        assert law.cdf(k - 1) < p <= law.cdf(k) * (1 + 1e-12)
        assert law.quantile(law.cdf(k)) == k or law.sf(k) < 1e-15


@pytest.mark.slow
def test_shape_derivatives():
    slopes = jax.jit(jax.value_and_grad(lambda s: bj.Beta(*s).cdf(0.6)))(jnp.array([30.0, 11.0]))
    np.testing.assert_allclose(np.hstack(slopes), [0.0352224801, -0.0087816373, 0.0178651668], 1e-8)
    first = jax.grad(lambda a: bj.Gamma(a).cdf(2.0))
    both = jax.jit(jax.vmap(jax.value_and_grad(first)))(jnp.array([3.0]))
    np.testing.assert_allclose(np.hstack(both), [-0.2318486720, 0.0988415489], rtol=1e-9)


@pytest.mark.slow
def test_two_derivatives_of_a_quantile():
    def exact(a):
        return mpmath.findroot(
            lambda x: mpmath.gammainc(a, 0, x, regularized=True) - 0.3,
            (0.3 * a, a),
            solver="anderson",
        )

    shapes = jnp.array([1.0, 75.0])
    first = jax.grad(lambda a: bj.Gamma(a).quantile(0.3))
    found = jax.jit(jax.vmap(jax.value_and_grad(first)))(shapes)
    expected = [[mpmath.diff(exact, float(a), n, h=1e-8) for a in shapes] for n in (1, 2)]
    np.testing.assert_allclose(found, np.array(expected, float), rtol=1e-7)


@pytest.mark.slow
def test_priors_from_a_mean_or_two_quantiles():
    assert repr(bj.Beta.from_mean(0.25, 8)) == "Beta(a=2, b=6)"
    assert repr(bj.Gamma.from_mean(3, 2)) == "Gamma(shape=6, rate=2)"
    ends = np.array([[0.1, 1e-6, 0.4999, 0.001], [0.3, 1e-3, 0.5001, 0.999]])
    for family in [bj.Beta, bj.Gamma]:
        law = family.from_quantiles(*ends, probs=(0.1, 0.95))
        np.testing.assert_allclose(law.cdf(ends), [[0.1] * 4, [0.95] * 4], rtol=1e-9)
