import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import bayesjax as bj

SHAPES = st.floats(-0.7, 8).map(lambda power: 10**power)
MASSES = st.floats(0.05, 0.995)


def test_the_seed_example():
    law = bj.Beta(30, 11)
    found = [law.mean(), law.median(), law.mode(), law.sd(), *law.interval(), *law.hpd()]
    expected = [0.731707317073, 0.735504854906, 0.743589743590, 0.068367306168]
    expected += [0.588038019849, 0.853991008036, 0.596431281520, 0.860687094476]
    np.testing.assert_allclose([*found, law.hpd().level], [*expected, 0.903171353791], rtol=1e-10)


@pytest.mark.slow
def test_boundaries_gaps_and_plateaus():
    regions = bj.Beta([8, 0.5, 1], [1, 0.5, 1]).hpd(0.9)
    assert repr(regions) == "([0.749894, 1], [0, 0.421783] ∪ [0.578217, 1], [0.05, 0.95])"
    assert list(regions.contains(0.5)) == [False, False, True]
    with pytest.raises(ValueError, match="has gaps"):
        tuple(regions[1])


@pytest.mark.slow
@given(SHAPES, SHAPES, MASSES)
def test_a_region_has_its_mass_and_is_shortest(a, b, mass):
    for law in [bj.Beta(a, b), bj.Gamma(a, b), bj.InverseGamma(a, b), bj.LogNormal(0, 1 / a)]:
        region = law.hpd(mass)
        pieces = np.asarray(region.pieces)[: region.count]
        slack = np.spacing(pieces) * [-2, 2]  # near 1, a rounding can hold real mass
        least, most = (np.diff(law.cdf(pieces + s * slack)).sum() for s in (-1, 1))
        assert least - 1e-8 <= mass <= most + 1e-8
        assert region.width <= law.interval(mass).width * (1 + 1e-8) + 1e-15


@pytest.mark.slow
@given(st.integers(0, 10**6), MASSES)
def test_mixtures_against_a_fine_grid(seed, mass):
    rng = np.random.default_rng(seed)
    weights, locs, scales = rng.dirichlet([2] * 3), rng.normal(0, 5, 3), rng.uniform(0.2, 2, 3)
    law, x = bj.Mixture(weights, bj.Normal(locs, scales)), np.linspace(-30, 30, 60_001)
    density = stats.norm(locs, scales).pdf(x[:, None]) @ weights
    cells = np.searchsorted(np.cumsum(np.sort(density)[::-1]) * 1e-3, mass)
    assert law.hpd(mass).width == pytest.approx(cells * 1e-3, abs=3e-3)
    assert law.mode() == pytest.approx(x[density.argmax()], abs=1e-3)
    assert stats.norm(locs, scales).cdf(law.quantile(mass)) @ weights == pytest.approx(mass)


@pytest.mark.slow
@given(st.integers(1, 60), st.floats(0.02, 0.98), MASSES)
def test_counts_against_enumeration(n, p, mass):
    k = np.arange(400)
    laws = [bj.Binomial(n, p), bj.Poisson(n * p), bj.BetaBinomial(n, 2 * p, 0.7)]
    for law in [*laws, bj.Mixture([p, 1 - p], bj.Poisson([n, 150]))]:
        pmf, inside = np.asarray(law.prob(k)), law.hpd(mass).contains(k)
        assert pmf[inside].sum() >= mass - 1e-12
        assert pmf[inside].min() >= pmf[~inside].max() * (1 - 1e-12)
        assert pmf[pmf > pmf[inside].min() * (1 + 1e-12)].sum() < mass + 1e-12
        assert pmf[int(law.mode())] == pytest.approx(pmf.max())


def test_labels_need_not_be_neighbours():
    assert repr(bj.Categorical([0.4, 0.05, 0.3, 0.25]).hpd(0.9)) == "[0, 0] ∪ [2, 3]"


@pytest.mark.slow
def test_a_region_is_differentiable():
    def width(a):
        return bj.Gamma(a, 2).hpd(0.9).width

    expected = (width(5.0001) - width(4.9999)) / 0.0002
    assert jax.grad(width)(5.0) == pytest.approx(expected, rel=1e-7)
