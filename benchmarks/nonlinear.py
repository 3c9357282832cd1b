"""Ordinary nonlinear fits in awkward units under wide priors, against a brute-force grid.

The grid covers the nonlinear parameters over the whole of their priors, in NumPy, and is polished
by SciPy. It shares no code with bayesjax.
"""

import collections
import time
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize, special, stats

import bayesjax as bj

ROWS = 40


class Case(NamedTuple):
    """y ~ Normal(amplitude × shape(x, *theta), sigma), with the priors of theta by name."""

    shape: Any
    x: np.ndarray
    theta: list[float]
    priors: dict[str, tuple[Any, ...]]


def _curve(kind, rng, unit):
    x, width = unit * np.sort(rng.uniform(0.02, 1, ROWS)), 10 ** rng.uniform(0.5, 2)
    location, rate = ("HalfNormal", width * unit), ("HalfNormal", width * 5 / unit)
    if kind == "decay":
        return Case(lambda xp, x, k: xp.exp(-k * x), x, [rng.uniform(2, 6) / unit], {"k": rate})
    if kind == "logistic growth":
        return Case(
            lambda xp, x, r, m: (1 + xp.tanh(r * (x - m) / 2)) / 2,
            x,
            [rng.uniform(8, 16) / unit, rng.uniform(0.3, 0.6) * unit],
            {"r": rate, "m": ("Normal", 0, width * unit)},
        )
    if kind == "Michaelis-Menten":
        theta = [rng.uniform(0.05, 0.3) * unit]
        return Case(lambda xp, x, k: x / (k + x), x, theta, {"k": location})
    if kind == "Hill":
        return Case(
            lambda xp, x, c, n: 1 / (1 + (x / c) ** n),
            np.append(0, x[1:]),
            [rng.uniform(0.15, 0.5) * unit, rng.uniform(0.7, 3)],
            {"c": location, "n": ("HalfNormal", 5)},
        )
    return Case(
        lambda xp, x, period, phase: xp.sin(2 * np.pi * x / period + phase),
        x,
        [unit * 10 ** rng.uniform(-1.6, -0.4), rng.uniform(1, 5)],
        {"period": ("Uniform", unit / 50, 2 * unit), "phase": ("Uniform", 0, 2 * np.pi)},
    )


def _scipy_law(family, *args):
    if family == "Uniform":
        return stats.uniform(args[0], args[1] - args[0])
    return stats.halfnorm(0, *args) if family == "HalfNormal" else stats.norm(*args)


def _axis(name, prior, count):
    """Points over the whole prior, and over eight orders of magnitude within it."""
    law = _scipy_law(*prior)
    if name == "period":
        return 1 / np.linspace(1 / prior[2], 1 / prior[1], 4 * count)
    if prior[0] == "Uniform":
        return law.ppf((np.arange(count // 4) + 0.5) / (count // 4))
    sizes = law.ppf(1 - 1e-6) * np.geomspace(1e-6, 1, count)
    return sizes if prior[0] == "HalfNormal" else np.concatenate([-sizes[::-4], sizes])


def _on_grid(case, y, scale, axes):
    """For each theta: the best log likelihood, and the log posterior with the rest integrated.

    The amplitude is integrated exactly, and sigma on a grid. Both have a HalfNormal(scale) prior.
    """
    theta = np.stack(np.meshgrid(*axes, indexing="ij"), -1).reshape(-1, len(axes))
    basis = case.shape(np, case.x, *theta.T[..., None])
    bb, by = (basis**2).sum(1) + 1e-300, basis @ y
    squares = y @ y - np.maximum(by, 0) ** 2 / bb
    profile = -ROWS / 2 * (np.log(2 * np.pi * squares / ROWS) + 1)
    sigma = np.sqrt(squares / ROWS)[:, None] * np.exp(np.linspace(-0.6, 0.8, 15))
    precision, pull = bb[:, None] / sigma**2 + scale**-2, by[:, None] / sigma**2
    logs = (pull**2 / precision - y @ y / sigma**2 - (sigma / scale) ** 2 - np.log(precision)) / 2
    logs += special.log_ndtr(pull / np.sqrt(precision)) - (ROWS - 1) * np.log(sigma)
    laws = [_scipy_law(*prior) for prior in case.priors.values()]
    prior = sum(law.logpdf(values) for law, values in zip(laws, theta.T, strict=True))
    return theta, profile, special.logsumexp(logs, 1) + prior


def _zoom(axis, heavy):
    """A third of the points, and new ones that fill the stretch with the mass."""
    first, last = np.searchsorted(axis, [heavy.min(), heavy.max()])
    ends = axis[max(first - 1, 0)], axis[min(last + 1, len(axis) - 1)]
    return np.union1d(axis[::3], np.linspace(*ends, 160))


def _brute_force(axes, evaluate):
    """The greatest log likelihood, and the posterior quartiles of the first parameter."""
    best = None
    for depth in (16, 8, None):
        theta, profile, logs = evaluate(axes)
        best = theta[np.nanargmax(profile)] if best is None else best
        cells = np.prod(np.meshgrid(*(np.gradient(x) for x in axes), indexing="ij"), 0)
        logs = np.nan_to_num(logs, nan=-np.inf)
        if depth:
            axes = list(map(_zoom, axes, theta[logs > logs.max() - depth].T, strict=True))
    logs += np.log(cells.ravel())
    polished = optimize.minimize(
        lambda u: -evaluate([[x] for x in best * np.exp(u)])[1][0], 0 * best, method="Nelder-Mead"
    )
    masses = np.exp(logs - logs.max()).reshape(len(axes[0]), -1).sum(1)
    cdf = (np.cumsum(masses) - masses / 2) / masses.sum()
    return -polished.fun, np.interp([0.25, 0.5, 0.75], cdf, axes[0])


def _regression(kind, rng, unit, y_unit):
    case, scale = _curve(kind, rng, unit), y_unit * 10 ** rng.uniform(0.5, 2)
    noise = 0.3 if kind == "sinusoid" else 0.04
    y = y_unit * (case.shape(np, case.x, *case.theta) + noise * rng.normal(size=ROWS))
    prior = {name: getattr(bj, family)(*args) for name, (family, *args) in case.priors.items()}
    model = bj.Model(
        prior | {"amplitude": bj.HalfNormal(scale), "sigma": bj.HalfNormal(scale)},
        lambda p, d: bj.Normal(
            p["amplitude"] * case.shape(jnp, d["x"], *(p[name] for name in prior)), p["sigma"]
        ),
    )
    axes = [np.sort(_axis(name, prior, 240)) for name, prior in case.priors.items()]
    return model, {"x": case.x, "y": y}, _brute_force(axes, lambda x: _on_grid(case, y, scale, x))


def _cauchy(rng, unit):
    """Two clusters, with the larger one away from the start."""
    far, sd = rng.choice([-1, 1]) * rng.uniform(8, 60), unit * 10 ** rng.uniform(2, 3)
    y = unit * (np.repeat([0, far], [2, 3]) + 0.4 * rng.normal(size=5))

    def evaluate(axes):
        m = np.asarray(axes[0])
        fit = stats.cauchy.logpdf(y, m[:, None], unit).sum(1)
        return m[:, None], fit, fit + stats.norm.logpdf(m, 0, sd)

    model = bj.Model({"m": bj.Normal(0, sd)}, lambda p: bj.Cauchy(p["m"], unit))
    return model, {"y": y}, _brute_force([unit * np.linspace(-200, 200, 60_001)], evaluate)


KINDS = ["decay", "logistic growth", "Michaelis-Menten", "Hill", "sinusoid", "Cauchy location"]


def trial(seed):
    """The kind of model, and for `mle` and `infer` one of "right", "not ok" and "WRONG"."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    unit, y_unit = 10 ** rng.uniform(-3, 4, 2)
    with np.errstate(all="ignore"):
        made = _cauchy(rng, unit) if kind == KINDS[-1] else _regression(kind, rng, unit, y_unit)
    model, data, (greatest, quartiles) = made
    with warnings.catch_warnings(action="ignore", category=bj.InferenceWarning):
        fit, post = bj.mle(model, data), bj.infer(jax.random.key(seed), model, data, progress=False)
    shares = post[post.names[0]].cdf(quartiles)
    is_right = (
        fit.log_density > greatest - 1e-3,
        abs(shares - np.array([0.25, 0.5, 0.75])).max() < 0.05,
    )
    pairs = zip([fit.ok, post.ok], is_right, strict=True)
    return kind, *("not ok" if not ok else "right" if right else "WRONG" for ok, right in pairs)


def nonlinear(_, seeds=range(240)):
    began, counts = time.perf_counter(), collections.defaultdict(collections.Counter)
    for seed in seeds:
        kind, *verdicts = trial(seed)
        for route, verdict in zip(["mle", "infer"], verdicts, strict=True):
            counts[kind, route][verdict] += 1
            counts["all", route][verdict] += 1
            if verdict != "right":
                print(f"  seed {seed}, {kind}, {route}: {verdict}", flush=True)
    for (kind, route), count in sorted(counts.items()):
        print(f"  {kind}, {route}: {', '.join(f'{n} {verdict}' for verdict, n in count.items())}")
    print(f"  {time.perf_counter() - began:.0f} s, with the grids")
