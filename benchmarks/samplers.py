"""Effective draws per second of bayesjax, NumPyro and nutpie, each in a process of its own.

A rate is the least bulk or tail ESS (by ArviZ) over the seconds taken, warm-up included. "First"
includes building and compiling the model, and "repeat" is the median of later calls on new data.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import numpy as np

from .processes import NO_PYMC, in_process

SETTINGS = ["bayesjax", "numpyro", "numpyro dense", "nutpie", "nutpie low-rank"]
DEFAULTS = ["numpyro", "nutpie"]


def is_accurate(draws, reference):
    """Whether every mean and sd is within five Monte Carlo errors of the reference."""
    import arviz

    for name, row in reference.items():
        x = draws[name]
        error = np.hypot(arviz.mcse(x), row["mcse_mean"])
        sd_error = arviz.mcse((x - x.mean()) ** 2) / (2 * x.std())
        sd_error = np.hypot(sd_error, 1.5 * row["mcse_mean"])
        if abs(x.mean() - row["mean"]) > 5 * error or abs(x.std() - row["sd"]) > 5 * sd_error:
            return False
    return True


def least_ess(draws):
    """Over quantities of shape (chains, draws), in the bulk and the tails."""
    import arviz

    tails = {"method": "tail", "prob": (0.05, 0.95)}
    return float(min(min(arviz.ess(x), arviz.ess(x, **tails)) for x in draws.values()))


def logistic_reference(data):
    """Posterior moments by importance sampling in NumPy, which shares nothing with the samplers."""
    x, y, beta = data["x"], data["y"], np.zeros(25)
    for _ in range(20):
        p = 1 / (1 + np.exp(-x @ beta))
        precision = (x.T * (p * (1 - p))) @ x + np.eye(25) / 25
        beta += np.linalg.solve(precision, x.T @ (y - p) - beta / 25)
    z = np.random.default_rng(0).normal(size=(10_000, 25))
    draws = beta + np.linalg.solve(np.linalg.cholesky(precision).T, z.T).T
    fits = [y @ eta - np.logaddexp(0, eta).sum(0) for b in np.split(draws, 50) for eta in [x @ b.T]]
    log_weights = np.concatenate(fits) - (draws**2).sum(1) / 50 + (z**2).sum(1) / 2
    weights = np.exp(log_weights - log_weights.max())
    mean = np.average(draws, 0, weights)
    sd = np.average((draws - mean) ** 2, 0, weights) ** 0.5
    rows = enumerate(zip(mean, sd, strict=True), 1)
    return {f"beta[{i}]": {"mean": m, "sd": s, "mcse_mean": s / 90} for i, (m, s) in rows}


def _measure(setting, name, folder):
    library = setting.split()[0]
    if library == "numpyro":
        import numpyro

        numpyro.set_host_device_count(4)  # parallel chains, as its docs advise on a CPU
    import jax

    from . import libraries, posteriors

    jax.config.update("jax_enable_x64", True)
    jax.devices()
    for module in {"bayesjax": ["bayesjax", "blackjax"], "nutpie": ["nutpie", "pymc"]}.get(
        library, []
    ):
        __import__(module)
    make = getattr(libraries, f"{library}_sampler")
    options = {"numpyro dense": {"dense_mass": True}, "nutpie low-rank": {"low_rank": True}}

    rates, spent = [], 0.0
    while len(rates) < 2 or (len(rates) < 6 and spent < 15):
        seed = len(rates)
        if name == "logistic":
            model, data = posteriors.logistic, posteriors.logistic_data(seed)
            reference = logistic_reference(data)
        else:
            model, (data, reference) = (
                posteriors.POSTERIORDB[name][0],
                posteriors.load(folder, name),
            )
            # New numbers, but the same posterior to well within the reference's error.
            data["y"] = data["y"] * (1 + 1e-12 * seed)
        began = time.perf_counter()
        if seed == 0:
            sample = make(model, data, **options.get(setting, {}))
        draws = sample(seed, data)
        seconds = time.perf_counter() - began
        draws, spent = posteriors.reported(draws), spent + seconds
        rates.append(least_ess(draws) / seconds if is_accurate(draws, reference) else 0.0)
    return {"first": rates[0], "repeat": statistics.median(rates[1:])}


def measure(name, options):
    """The rates of every setting on one posterior. A failed accuracy check counts as 0."""
    rates = {}
    for setting in SETTINGS:
        if python := options.pymc if setting.startswith("nutpie") else sys.executable:
            rates[setting] = in_process(python, __name__, setting, name, options.posteriordb)
    cells = (f"{key} {r['first']:,.0f} / {r['repeat']:,.0f}" for key, r in rates.items())
    print(f"  {name}, ESS/s first / repeat: {'; '.join(cells)}", flush=True)
    return rates


def ratio(rates, call, peers=SETTINGS[1:]):
    return rates["bayesjax"][call] / max(rates[peer][call] for peer in peers if peer in rates)


def logistic(options):
    if not options.pymc:
        print(NO_PYMC.format("nutpie"))
    rates = measure("logistic", options)
    print(f"  first call, against the better default: {ratio(rates, 'first', DEFAULTS):.1f}×")
    print(f"  first call, against the best setting: {ratio(rates, 'first'):.1f}×")
    print(f"  repeat call, against the best setting: {ratio(rates, 'repeat'):.1f}×")
    best = max(rates[peer]["repeat"] for peer in SETTINGS[1:] if peer in rates)
    first, repeat = _infer_seconds()
    print(f"  infer to 2,000 effective draws: first {first:.2f} s, repeat {repeat:.3f} s, ", end="")
    print(f"{2000 / best / repeat:.0f}× the best setting")


def _infer_seconds():
    import jax

    import bayesjax as bj

    from . import libraries, posteriors
    from .timing import first_and_repeat

    model = libraries.bayesjax_model(posteriors.logistic, posteriors.logistic_data(0))
    *seconds, post = first_and_repeat(
        lambda key, data: bj.infer(key, model, data, accuracy=2000**-0.5),
        lambda seed: (jax.random.key(seed), posteriors.logistic_data(seed)),
    )
    reference = logistic_reference(posteriors.logistic_data(3)).values()
    mean, sd = np.array([[row["mean"], row["sd"]] for row in reference]).T
    assert post.ok and np.all(abs(post["beta"].mean() - mean) < 0.12 * sd)
    np.testing.assert_allclose(post["beta"].sd(), sd, rtol=0.08)
    return seconds


def posteriordb(options):
    from .posteriors import POSTERIORDB

    if not Path(options.posteriordb).is_dir():
        print("  skipped: give the folder of reference posteriors with --posteriordb")
        return
    if not options.pymc:
        print(NO_PYMC.format("nutpie"))
    rates = {name: measure(name, options) for name in POSTERIORDB}
    for call in ["first", "repeat"]:
        ratios = {name: ratio(rates[name], call) for name in rates}
        each = ", ".join(f"{name} {value:.1f}×" for name, value in ratios.items())
        mean = np.prod(list(ratios.values())) ** (1 / len(ratios))
        print(f"  {call} call, against the best setting: geometric mean {mean:.1f}× ({each})")


if __name__ == "__main__":
    print(json.dumps(_measure(*sys.argv[1:])))
