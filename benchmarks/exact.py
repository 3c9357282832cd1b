"""Quantiles, highest-density regions and two-arm comparisons in bulk, beside SciPy."""

import resource

import numpy as np
from scipy import integrate, special, stats
from scipy.optimize import elementwise

import bayesjax as bj

from .timing import first_and_repeat, timed


def posteriors(seed, size=200_000):
    """Beta shapes after 10 to 100,000 trials under a uniform prior."""
    rng = np.random.default_rng(seed)
    trials = (10 ** rng.uniform(1, 5, size)).astype(int)
    successes = rng.binomial(trials, rng.uniform(0.02, 0.98, size))
    return successes + 1.0, trials - successes + 1.0


def _report(label, count, first, ours, peer):
    each = f"{ours / count * 1e6:.3g} µs each, SciPy {peer / count * 1e6:.3g} µs"
    print(f"  {label}: first call {first:.1f} s; then {each}: {peer / ours:.1f}×", flush=True)


def quantiles(_):
    cases = {
        "Beta": (lambda a, b: bj.Beta(a, b), lambda a, b: special.betaincinv(a, b, 0.025)),
        "Gamma": (lambda a, b: bj.Gamma(a, b), lambda a, b: special.gammaincinv(a, 0.025) / b),
        "t": (lambda a, b: bj.StudentT(a + b), lambda a, b: special.stdtrit(a + b, 0.025)),
    }
    for label, (build, theirs) in cases.items():
        first, ours, found = first_and_repeat(lambda *s, f=build: f(*s).quantile(0.025), posteriors)
        _, peer, expected = first_and_repeat(theirs, posteriors)
        np.testing.assert_allclose(found, expected, rtol=1e-10)
        _report(label, 200_000, first, ours, peer)


def scipy_hpd(a, b):
    def imbalance(p, a, b):
        return stats.beta.pdf(special.betaincinv(a, b, p), a, b) - stats.beta.pdf(
            special.betaincinv(a, b, p + 0.95), a, b
        )

    found = elementwise.find_root(imbalance, (0.0, 0.05), args=(a, b), tolerances={"xatol": 1e-12})
    p = np.where(a == 1, 0, np.where(b == 1, 0.05, found.x))
    return np.column_stack([special.betaincinv(a, b, p), special.betaincinv(a, b, p + 0.95)])


def regions(_):
    def ours(a, b):
        return bj.Beta(a, b).hpd(0.95).pieces[:, 0]

    first, repeat, found = first_and_repeat(ours, posteriors)
    peer, expected = timed(scipy_hpd, *posteriors(3))
    np.testing.assert_allclose(found, expected, atol=1e-8)
    _report("Beta HPD", 200_000, first, repeat, peer)
    for size in [10**6, 4 * 10**6]:
        _, repeat, _ = first_and_repeat(ours, lambda seed, size=size: posteriors(seed, size), 1)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"  {size:,} regions: {repeat:.1f} s; peak memory of the process {peak:.2f} GiB")


def arms(_):
    def pairs(seed):
        a, b = posteriors(seed, 5000)
        successes = np.random.default_rng(seed).binomial((a + b - 2).astype(int), a / (a + b))
        return a, b, successes + 1.0, a + b - successes - 1

    def one(a, b, c, d):
        def integrand(x):
            log_density = (a - 1) * np.log(x) + (b - 1) * np.log1p(-x) - special.betaln(a, b)
            return np.exp(log_density) * special.betainc(d, c, 1 - x)

        return integrate.quad(integrand, *special.betaincinv(a, b, [1e-12, 1 - 1e-12]))[0]

    first, ours, found = first_and_repeat(
        lambda a, b, c, d: bj.prob_greater(bj.Beta(c, d), bj.Beta(a, b)), pairs
    )
    peer, expected = timed(np.vectorize(one), *pairs(3))
    np.testing.assert_allclose(found, expected, atol=1e-8)
    _report("prob_greater, 5,000 pairs", 5000, first, ours, peer)
