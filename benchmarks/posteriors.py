"""Eight posteriors of posteriordb and a badly scaled logistic regression.

Each is written once, against a small vocabulary that every library implements, so that all of them
sample the same model. `m.param` declares a parameter and `m.observe` the likelihood.
"""

import json
from pathlib import Path

import numpy as np


def eight_schools(m, d):
    mu, tau = m.param("mu", "Normal", 0.0, 5.0), m.param("tau", "HalfCauchy", 5.0)
    z = m.param("z", "Normal", 0.0, 1.0, size=8)
    m.observe("Normal", mu + tau * z, d["sigma"])


def kidiq(m, d):
    beta, sigma = m.param("beta", "Flat", size=2), m.param("sigma", "HalfCauchy", 2.5)
    m.observe("Normal", beta[0] + beta[1] * d["mom_iq"], sigma)


def mesquite(m, d):
    beta, sigma = m.param("beta", "Flat", size=7), m.param("sigma", "HalfFlat")
    m.observe("Normal", d["x"] @ beta, sigma)


def ark(m, d):
    alpha, beta = (
        m.param("alpha", "Normal", 0.0, 10.0),
        m.param("beta", "Normal", 0.0, 10.0, size=5),
    )
    m.observe("Normal", alpha + d["x"] @ beta, m.param("sigma", "HalfCauchy", 2.5))


def garch(m, d):
    mu, alpha0 = m.param("mu", "Flat"), m.param("alpha0", "HalfFlat")
    # Uniform on the triangle: alpha1 ~ Beta(1, 2), and beta1 a uniform share of what is left.
    alpha1, share = m.param("alpha1", "Beta", 1.0, 2.0), m.param("share", "Beta", 1.0, 1.0)
    shocks = alpha0 + alpha1 * (d["y"][:-1] - mu) ** 2
    m.observe("Normal", mu, m.recurse(shocks, share * (1 - alpha1), 0.25) ** 0.5)


def sblrc(m, d):
    beta = m.param("beta", "Normal", 0.0, 10.0, size=5)
    m.observe("Normal", d["x"] @ beta, m.param("sigma", "HalfNormal", 10.0))


def gauss_mix(m, d):
    mu = m.param("mu", "OrderedNormal", 0.0, 2.0, size=2)
    sigma, theta = m.param("sigma", "HalfNormal", 2.0, size=2), m.param("theta", "Beta", 5.0, 5.0)
    m.observe("NormalMixture", theta, mu, sigma)


def diamonds(m, d):
    b = m.param("b", "Normal", 0.0, 1.0, size=24)
    intercept = m.param("Intercept", "StudentT", 3.0, 8.0, 10.0)
    m.observe("Normal", intercept + d["x"] @ b, m.param("sigma", "HalfStudentT", 3.0, 10.0))


def logistic(m, d):
    m.observe("Logit", d["x"] @ m.param("beta", "Normal", 0.0, 5.0, size=25))


def logistic_data(seed, rows=10_000):
    """25 columns: neighbours correlated 0.9, uncentred, on scales from 0.1 to 10."""
    design, rng = np.random.default_rng(0), np.random.default_rng(seed + 1)
    lags = np.abs(np.subtract.outer(np.arange(24), np.arange(24)))
    z = rng.multivariate_normal(np.zeros(24), 0.9**lags, rows)
    scales = design.permutation(np.geomspace(0.1, 10, 24))
    x = np.column_stack([np.ones(rows), (z + design.uniform(0.5, 2, 24)) * scales])
    chance = 1 / (1 + np.exp(-z @ design.normal(0, 0.3, 24)))
    return {"x": x, "y": (rng.random(rows) < chance).astype(float)}


def _mesquite_data(d):
    logs = ["diam1", "diam2", "canopy_height", "total_height", "density"]
    x = np.column_stack([np.ones(46), *(np.log(d[name]) for name in logs), d["group"]])
    return {"x": x, "y": np.log(d["weight"])}


def _ark_data(d):
    return {"x": np.column_stack([d["y"][5 - k : -k] for k in range(1, 6)]), "y": d["y"][5:]}


# By the stem of the data file: the model, and the arrays that it takes.
POSTERIORDB = {
    "eight_schools": (eight_schools, lambda d: {"y": d["y"], "sigma": d["sigma"]}),
    "kidiq": (kidiq, lambda d: {"y": d["kid_score"], "mom_iq": d["mom_iq"]}),
    "mesquite": (mesquite, _mesquite_data),
    "arK": (ark, _ark_data),
    "garch": (garch, lambda d: {"y": d["y"]}),
    "sblrc": (sblrc, lambda d: {"x": d["X"], "y": d["y"]}),
    "low_dim_gauss_mix": (gauss_mix, lambda d: {"y": d["y"]}),
    "diamonds": (diamonds, lambda d: {"x": (d["X"] - d["X"].mean(0))[:, 1:], "y": d["Y"]}),
}


def load(folder, name):
    """The data of one posterior, and its reference rows by parameter."""
    cases = json.loads((Path(folder) / "posteriordb.json").read_text())
    (case,) = (case for case in cases if Path(case["data"]).stem == name)
    raw = json.loads((Path(folder) / case["data"]).read_text())
    data = POSTERIORDB[name][1]({key: np.asarray(value, float) for key, value in raw.items()})
    return data, {row["name"]: row for row in case["answers"]["parameters"]}


def reported(draws):
    """Draws of shape (chains, draws) for each quantity, named as posteriordb names them."""
    draws = {name: np.asarray(value) for name, value in draws.items()}
    if "z" in draws:
        draws["theta"] = draws["mu"][..., None] + draws["tau"][..., None] * draws.pop("z")
    if "share" in draws:
        draws["beta1"] = draws.pop("share") * (1 - draws["alpha1"])
    flat = {name: value for name, value in draws.items() if value.ndim == 2}
    for name in draws.keys() - flat.keys():
        flat |= {f"{name}[{i + 1}]": draws[name][..., i] for i in range(draws[name].shape[-1])}
    return flat
