"""Every entry point, through each of its interfaces, at three sizes that change from run to run.

Each entry has a process of its own. A cell is the first call in seconds and a repeat in
milliseconds; under `vmap`, that is for each of 8. Later cells reuse what earlier ones traced.
"""

import functools
import resource
import subprocess
import sys
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import statsmodels.api as sm
from scipy import special, stats

import bayesjax as bj
from bayesjax import conjugate

from .timing import first_and_repeat

KEY, SIZES, BATCH = jax.random.key(0), (100, 2000, 20_000), 8


def simulate(seed, n):
    rng = np.random.default_rng([seed, n])
    x, g = rng.normal(size=(n, 3)), np.arange(n) // 10
    z = x[:, 0] + rng.normal(size=n)[g] + rng.normal(size=n)
    counts = 1.0 * rng.poisson(20, n)
    return {"x": x, "y": 1.0 * (rng.logistic(size=n) < x[:, 0]), "z": z, "k": counts, "g": g}


def frame(d):
    return pd.DataFrame(
        {"a": d["x"][:, 0], "b": d["x"][:, 1], "y": d["y"], "z": d["z"], "g": d["g"]}
    )


def logistic(t, size=3):
    prior = {"b": bj.Normal(np.zeros(size), t)}
    return bj.Model(prior, lambda p, d: bj.Bernoulli(logits=d["x"][:, :size] @ p["b"]))


def beta(t, d):
    return bj.Beta(d["k"] + t, 30)


def logit(d):
    return sm.Logit(d["y"], d["x"]).fit(disp=0).bse


def mixed(d):
    return bj.mixed_model("z ~ a + (1 | g)", frame(d))


def with_fit(method):
    return lambda t, d: method(model := mixed(d), model.fit())


def lme(d):
    import mixedlm_rs

    return mixedlm_rs.mixedlm("z ~ a", frame(d), groups="g").fit().llf


def local_level(d):
    return sm.tsa.UnobservedComponents(d["z"], "llevel").fit(disp=0, cov_type="none").llf


class Entry(NamedTuple):
    call: object  # of a number to differentiate in, and the data
    peer: object = None
    ways: tuple = ("plain", "jit", "vmap", "grad")


DRAWN, PLAIN = ("plain", "jit", "vmap"), ("plain",)
ENTRIES = {
    "log_prob": Entry(
        lambda t, d: beta(t, d).log_prob(0.4), lambda d: stats.beta.logpdf(0.4, d["k"] + 2, 30)
    ),
    "cdf": Entry(lambda t, d: beta(t, d).cdf(0.4), lambda d: special.betainc(d["k"] + 2, 30, 0.4)),
    "quantile": Entry(
        lambda t, d: beta(t, d).quantile(0.1), lambda d: special.betaincinv(d["k"] + 2, 30, 0.1)
    ),
    "hpd": Entry(lambda t, d: beta(t, d).hpd().width, ways=DRAWN),
    "sample": Entry(
        lambda t, d: beta(t, d).sample(KEY), lambda d: stats.beta.rvs(d["k"] + 2, 30), DRAWN
    ),
    "Draws.hpd": Entry(lambda t, d: bj.Draws(d["z"]).hpd().width, ways=DRAWN),
    "binomial": Entry(
        lambda t, d: conjugate.binomial(bj.Beta(t, 2), d["k"], 99).log_evidence,
        lambda d: stats.betabinom.logpmf(d["k"], 99, 2, 2),
    ),
    "poisson": Entry(lambda t, d: conjugate.poisson(bj.Gamma(t), d["k"]).log_evidence),
    "exponential": Entry(lambda t, d: conjugate.exponential(bj.Gamma(t), d["k"]).log_evidence),
    "multinomial": Entry(
        lambda t, d: conjugate.multinomial(bj.Dirichlet([t, 1]), y=d["y"]).log_evidence
    ),
    "normal": Entry(lambda t, d: conjugate.normal(bj.Normal(0, t), d["z"], sd=1).log_evidence),
    "normal_unknown_variance": Entry(
        lambda t, d: conjugate.normal_unknown_variance(None, t * d["z"]).predictive().sd()
    ),
    "regression": Entry(
        lambda t, d: conjugate.regression(None, d["x"], t * d["z"]).posterior.variance.mean(),
        lambda d: sm.OLS(d["z"], d["x"]).fit().scale,
    ),
    "autoregression": Entry(
        lambda t, d: conjugate.autoregression(t * d["z"]).predictive().sd(),
        lambda d: sm.tsa.AutoReg(d["z"], 1, "n").fit().sigma2,
    ),
    "fit_prior": Entry(
        lambda t, d: conjugate.fit_prior(conjugate.normal, mean=t * d["z"], n=1, sd=1).prior.scale
    ),
    "prob_greater": Entry(lambda t, d: bj.prob_greater(beta(t, d)[::20], bj.Beta(20, 30))),
    "expected_loss": Entry(
        lambda t, d: bj.expected_loss(beta(t, d)[::20], bj.Beta(20, 30)), ways=DRAWN
    ),
    "bayes_estimate": Entry(
        lambda t, d: bj.bayes_estimate(beta(t, d)[::20], "absolute").expected_loss, ways=DRAWN
    ),
    "bayes_risk": Entry(
        lambda t, d: bj.bayes_risk(conjugate.binomial, bj.Beta(t, 2), trials=len(d["y"]) // 10)
    ),
    "test": Entry(
        lambda t, d: bj.test(bj.Beta(2, 2), beta(t, d), null=(None, 0.4)).log_bayes_factor
    ),
    "mle": Entry(lambda t, d: bj.mle(logistic(t), d).values, logit, DRAWN),
    "map_estimate": Entry(lambda t, d: bj.map_estimate(logistic(t), d).values, logit),
    "laplace": Entry(lambda t, d: bj.laplace(logistic(t), d).log_evidence, logit),
    "fisher_information": Entry(lambda t, d: bj.fisher_information(logistic(t), {"b": t}, d)),
    "quadrature": Entry(lambda t, d: bj.quadrature(logistic(t, 1), d).log_evidence),
    "importance": Entry(lambda t, d: bj.importance(KEY, logistic(t), d).log_evidence),
    "infer": Entry(
        lambda t, d: bj.infer(KEY, logistic(t, 2), d).log_evidence, ways=("plain", "jit")
    ),
    "mcmc": Entry(
        lambda t, d: bj.mcmc(KEY, logistic(t), d, progress=False).values, ways=("plain", "jit")
    ),
    "gibbs": Entry(
        lambda t, d: (
            bj.gibbs(KEY, logistic(t), d, blocks={"b": "metropolis"}, progress=False).values
        ),
        ways=PLAIN,
    ),
    "predict": Entry(
        lambda t, d: bj.predict(KEY, m := logistic(t), bj.laplace(m, d), {"x": d["x"][::20]}).mean()
    ),
    "simulate": Entry(lambda t, d: bj.simulate(KEY, logistic(t), d, draws=100).y, ways=DRAWN),
    "loo": Entry(lambda t, d: bj.loo(m := logistic(t), bj.laplace(m, d), d).elpd, ways=PLAIN),
    "sensitivity": Entry(
        lambda t, d: bj.sensitivity(KEY, logistic, d, lambda p: p["b"].mean(), at={"t": t}).value,
        ways=PLAIN,
    ),
    "glm, frame": Entry(
        lambda t, d: bj.laplace(*bj.glm("y ~ a + b", frame(d), "binomial")).loc,
        lambda d: sm.formula.logit("y ~ a + b", frame(d)).fit(disp=0).bse,
        PLAIN,
    ),
    "mixed_model, frame": Entry(lambda t, d: mixed(d).fit().coef, lme, PLAIN),
    "mixed fit": Entry(lambda t, d: _design(len(d["z"])).fit(t * d["z"]).criterion, lme),
    "mixed predict": Entry(with_fit(lambda model, fit: model.predict(fit).sd()), ways=PLAIN),
    "mixed bootstrap": Entry(
        with_fit(lambda model, fit: model.bootstrap(KEY, fit).failed), ways=PLAIN
    ),
    "mixed profile": Entry(lambda t, d: mixed(d).profile()["sigma"].width, ways=PLAIN),
    "mixed posterior": Entry(lambda t, d: mixed(d).posterior(KEY).log_evidence, ways=PLAIN),
    "smooth": Entry(lambda t, d: bj.smooth(t * d["z"], bj.RandomWalk()).latent.mean(), local_level),
    "smooth, counts": Entry(
        lambda t, d: bj.smooth(d["k"], bj.RandomWalk(1, t / 20), family="poisson").latent.mean()
    ),
    "study": Entry(
        lambda t, d: bj.study(KEY, lambda key: jax.random.normal(key, d["z"].shape) @ d["z"]).mean,
        ways=PLAIN,
    ),
}


@functools.cache
def _design(n):
    return mixed(simulate(0, n))


def _measure(name):
    entry, stretch = ENTRIES[name], np.random.default_rng().uniform(1, 1.1)
    functions = {
        "plain": entry.call,
        "jit": jax.jit(entry.call),
        "vmap": jax.jit(jax.vmap(entry.call)),
        "grad": jax.jit(jax.grad(lambda t, d: jnp.sum(entry.call(t, d)))),
    }

    def arguments(seed, n, batched):
        rows = [(2.0, simulate(BATCH * seed + i, n)) for i in range(BATCH if batched else 1)]
        return jax.tree.map(lambda *x: np.stack(x), *rows) if batched else rows[0]

    for n in (int(stretch * size) for size in SIZES):
        cells = []
        for way in entry.ways:
            if name == "mixed fit":
                _design(n)
            make = functools.partial(arguments, n=n, batched=way == "vmap")
            first, repeat, _ = first_and_repeat(functions[way], make, 2)
            cells.append(f"{way} {first:.1f}, {1e3 * repeat / (BATCH if way == 'vmap' else 1):.3g}")
        if entry.peer:
            peer = first_and_repeat(entry.peer, lambda seed, n=n: [simulate(seed, n)], 2)[1]
            cells.append(f"peer {1e3 * peer:.3g}")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"  {name:24}{n:6} | {' | '.join(cells)} | {peak:.1f} GiB", flush=True)


def sweep(options):
    for name in options.entries or ENTRIES:
        subprocess.run([sys.executable, "-m", "benchmarks.sweep", name], check=False)


if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        _measure(sys.argv[1])
