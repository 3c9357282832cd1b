"""Simulation studies beside the loops that they replace. Our times include compilation."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import statsmodels.api as sm
from scipy import special

import bayesjax as bj

from .exact import scipy_hpd
from .libraries import compiled_nuts
from .timing import first_and_repeat, report, timed

KEY = jax.random.key(0)
LOGISTIC = bj.Model(
    {"b": bj.Normal(jnp.zeros(3), 1)}, lambda p, d: bj.Bernoulli(logits=d["x"] @ p["b"])
)


def coverage(_):
    """95% HPD regions of a Beta posterior in a million samples of 50."""
    options = {"prior": bj.Beta(2, 2), "truth": 0.3, "sizes": 50, "replicates": 10**6}
    ours, found = timed(lambda: bj.coverage(KEY, bj.conjugate.binomial, **options))

    def peer():
        y = np.random.default_rng(0).binomial(50, 0.3, 10**6)
        lower, upper = scipy_hpd(2.0 + y, 52.0 - y).T
        return np.mean((lower <= 0.3) & (upper >= 0.3))

    seconds, theirs = timed(peer)
    assert abs(found.coverage["hpd"] - theirs) < 6 * found.mcse["coverage"]["hpd"]
    report(ours, ours, {"SciPy": seconds})


def normality(_):
    """Logistic regression at 8 sizes, 2,000 times each. Both take as many importance draws."""
    sizes, truth, few = 50 * 2 ** np.arange(8), np.array([0.5, -1, 0]), 100

    def inputs(key):
        return {"x": jax.random.normal(key, (sizes[-1], 3))}

    options = {"truth": {"b": truth}, "sizes": sizes, "replicates": 2000, "progress": False}
    ours, found = timed(lambda: bj.asymptotic_normality(KEY, LOGISTIC, inputs, **options))
    rng = np.random.default_rng(0)

    def distance(n):
        x, z = rng.normal(size=(n, 3)), rng.normal(size=(int(32 * (sizes[-1] / n) ** 0.5), 3))
        z = np.concatenate([z, -z])
        fit = sm.Logit(y := 1.0 * (rng.logistic(size=n) < x @ truth), x).fit(disp=0)
        b = fit.params + z @ np.linalg.cholesky(fit.cov_params()).T
        logs = y @ (eta := x @ b.T) - np.logaddexp(0, eta).sum(0) + (z**2 - b**2).sum(1) / 2
        return abs(special.softmax(logs) - 1 / len(z)).sum() / 2

    seconds, theirs = timed(lambda: np.array([[distance(n) for _ in range(few)] for n in sizes]))
    assert (abs(found.distance - theirs.mean(1)) < 4 * theirs.std(1) / few**0.5).all()
    print(f"  rate {found.rate}")
    report(ours, ours, {"statsmodels and NumPy": seconds * 2000 / few})


def calibration(_):
    """`mcmc` on 500 logistic regressions, 200 × 3. NumPyro runs the same four chains."""
    x, few = np.random.default_rng(0).normal(size=(200, 3)), 20
    ours, found = timed(
        lambda: bj.calibration(KEY, LOGISTIC, {"x": x}, route=bj.mcmc, progress=False)
    )
    assert found.ok

    def program(y):
        b = numpyro.sample("b", dist.Normal(jnp.zeros(3)))
        numpyro.sample("y", dist.Bernoulli(logits=x @ b), obs=y)

    options = {"num_warmup": 1000, "num_samples": 1000, "progress_bar": False}
    mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(program), jit_model_args=True, **options)

    def by_run(key, y):
        mcmc.run(key, y)
        return mcmc.get_samples()

    def arguments(seed):
        rng = np.random.default_rng(seed)
        return jax.random.key(seed), 1.0 * (rng.logistic(size=200) < x @ rng.normal(size=3))

    peers = {}
    for name, sample in [
        ("NumPyro, MCMC.run", by_run),
        ("NumPyro under jit", compiled_nuts(program)),
    ]:
        first, each, _ = first_and_repeat(sample, arguments, few)
        peers[name] = first + each * 500 * 4 / min(os.cpu_count(), 4)
    report(ours, ours, peers)


def memory(_):
    """The peak memory of a study with running summaries."""
    code = """import sys, resource, jax, bayesjax as bj
bj.study(jax.random.key(0), jax.random.normal, int(sys.argv[1]), keep=False, progress=False)
print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)"""
    for count in [10**5, 10**7]:
        seconds, peak = timed(subprocess.check_output, [sys.executable, "-c", code, str(count)])
        print(f"  {count:,} replicates: {int(peak)} MiB, {seconds:.1f} s")
