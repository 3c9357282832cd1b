"""Small jobs: whole scripts in a new process, and repeated calls on single numbers."""

import subprocess
import sys
import timeit

from scipy import optimize, stats

import bayesjax as bj

from .timing import timed

_DATA = """import numpy as np
rng = np.random.default_rng(0)
x = np.column_stack([np.ones(200), rng.normal(size=(200, 2))])
y = 1.0 * (rng.logistic(size=200) < x.sum(1))
"""
_MODEL = f"""{_DATA}import jax, bayesjax as bj
model = bj.Model({{"b": bj.Normal(np.zeros(3), 5)}}, lambda p: bj.Bernoulli(logits=x @ p["b"]))
"""
SCRIPTS = {
    "import, against JAX's": ("import bayesjax", "import jax"),
    "a Beta interval, against SciPy": (
        "import bayesjax as bj\n"
        "print(bj.conjugate.binomial(bj.Beta(7, 4), 23, 30).posterior.interval())",
        "from scipy import stats\nprint(stats.beta(30, 11).interval(0.95))",
    ),
    "a logistic fit, against statsmodels": (
        _MODEL + "print(bj.laplace(model, {'y': y}))",
        _DATA + "import statsmodels.api as sm\nprint(sm.Logit(y, x).fit().summary())",
    ),
    "mcmc, against NumPyro": (
        _MODEL + "print(bj.mcmc(jax.random.key(0), model, {'y': y}))",
        _DATA
        + """import jax, numpyro, numpyro.distributions as dist
numpyro.set_host_device_count(4)
numpyro.enable_x64()
def model():
    b = numpyro.sample("b", dist.Normal(np.zeros(3), 5))
    numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)
options = dict(num_warmup=1000, num_samples=1000, num_chains=4, progress_bar=False)
mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), **options)
mcmc.run(jax.random.key(0))
mcmc.print_summary()""",
    ),
}


def scripts(_):
    def run(code):
        command = [sys.executable, "-c", code]
        return timed(lambda: subprocess.check_output(command, stderr=subprocess.DEVNULL))[0]

    for name, pair in SCRIPTS.items():
        ours, theirs = map(min, zip(*([run(x) for x in pair] for _ in range(3)), strict=True))
        print(
            f"  {name}: {ours:.2f} s and {theirs:.2f} s, {ours / theirs:.2f}× as long", flush=True
        )


def _scipy_hpd():
    def imbalance(p):
        lower, upper = stats.beta.pdf(stats.beta.ppf([p, p + 0.95], 30, 11), 30, 11)
        return lower - upper

    p = optimize.brentq(imbalance, 0, 0.05)
    return stats.beta.ppf([p, p + 0.95], 30, 11)


def scalars(_):
    pairs = {
        "hpd": (lambda: bj.Beta(30, 11).hpd(0.95), _scipy_hpd),
        "interval": (lambda: bj.Beta(30, 11).interval(), lambda: stats.beta(30, 11).interval(0.95)),
        "cdf": (lambda: bj.Beta(30, 11).cdf(0.6), lambda: stats.beta(30, 11).cdf(0.6)),
        "mean": (lambda: bj.Gamma(3, 2).mean(), lambda: stats.gamma(3, scale=0.5).mean()),
    }
    for name, pair in pairs.items():
        ours, theirs = (min(timeit.repeat(x, number=200, repeat=3)) * 5e3 for x in pair)
        print(f"  {name}: {ours:.0f} µs, SciPy {theirs:.0f} µs: {theirs / ours:.1f}×")
