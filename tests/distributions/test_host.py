"""SciPy's shortcuts for small concrete calls agree with the compiled methods."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import bayesjax as bj

FAMILIES = {
    "Beta": lambda a, b: bj.Beta(a, b),
    "Gamma": lambda a, b: bj.Gamma(a, b),
    "t": lambda a, b: bj.StudentT(a, 0, b),
    "Normal": lambda a, b: bj.Normal(0, b),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_plain_equals_compiled(name):
    rng, family = np.random.default_rng(0), FAMILIES[name]
    a, b = 10 ** (rng.uniform(-0.7, 5.2, (2, 400)) * rng.choice([0.3, 1], (2, 400)))
    p, mass = 10 ** rng.uniform(-11, 0, 400), rng.uniform(0.01, 0.999, 400)
    p = np.where(rng.random(400) < 0.5, p, 1 - p)

    def answers(law, p, mass, x):
        return law.quantile(p), law.log_sf(x), law.cdf(x), law.interval(mass), law.hpd(mass)

    def from_host(law, p, mass, x):
        calls = [
            ("_lower_quantile", p),
            ("_tail", x),
            ("_tail", x),
            ("_interval", mass),
            ("_hpd", mass),
        ]
        return [law._from_host(*c, upper=i == 1, log=i == 1) for i, c in enumerate(calls)]

    x = np.asarray(family(a, b).quantile(np.clip(p, 1e-6, 1 - 1e-6)))
    compiled, taken = jax.device_get(jax.jit(answers)(family(a, b), p, mass, x)), []
    for i in range(400):
        for found, want in zip(
            from_host(family(a[i], b[i]), p[i], mass[i], x[i]), compiled, strict=True
        ):
            taken.append(found is not None)
            if isinstance(found, bj.Region):
                assert_allclose(found.pieces, want.pieces[i], 2e-9)
                assert_allclose(found.level, want.level[i], 2e-9)
            elif found is not None:
                assert_allclose(found, want[i], 1e-10)
    assert np.mean(taken) > 0.85


def test_a_small_call_compiles_nothing(no_compilation):
    with no_compilation():
        assert_allclose(
            [*bj.Beta([30] * 13, 11).hpd(0.95)[0]], [0.596431281520, 0.860687094476], 1e-10
        )


@pytest.mark.parametrize(
    ("law", "peer"),
    [
        (bj.Poisson(3.0), stats.poisson(3)),
        (bj.Binomial(300, logits=0), stats.binom(300, 0.5)),
        (bj.NegativeBinomial(2.5, 0.1), stats.nbinom(2.5, 0.1)),
        (bj.BetaBinomial(40, 0.7, 3), stats.betabinom(40, 0.7, 3)),
    ],
)
def test_counts_from_a_table(law, peer, no_compilation):
    p, k = np.linspace(0.011, 0.991, 50), np.arange(1000)
    with no_compilation():
        counts, region = np.asarray(law.quantile(p)), law.hpd(0.9)
        assert_allclose(law.quantile(law.cdf(counts)), peer.ppf(p))
        assert_allclose(law.log_sf(counts), peer.logsf(counts), 1e-11)
    inside, masses = region.contains(k), peer.pmf(k)
    assert masses[inside].min() > masses[~inside].max() and masses[inside].sum() >= 0.9
    assert masses[masses > 1.000001 * float(region.level)].sum() < 0.9
