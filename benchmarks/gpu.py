"""The main routes beside NumPyro on the same device, in one process. Meant for a GPU."""

import jax
import numpy as np

import bayesjax as bj

from . import libraries, posteriors
from .samplers import is_accurate, least_ess, logistic_reference
from .timing import first_and_repeat, timed

SCHOOLS = {
    "y": np.array([28.0, 8, -3, 7, -1, 1, 18, 12]),
    "sigma": np.array([15.0, 10, 16, 11, 9, 11, 10, 18]),
}


def _rates(sample, make_data, make_reference):
    """Effective draws per second in the first call and in the next, and the seconds of each."""
    cells = []
    for seed in range(2):
        data = make_data(seed)
        seconds, draws = timed(sample, seed, data)
        draws = posteriors.reported(draws)
        assert is_accurate(draws, make_reference(data))
        cells.append((least_ess(draws) / seconds, seconds))
    return np.array(cells)


def _beside_numpyro(title, model, make_data, make_reference, dense_mass):
    data = make_data(0)
    ours = _rates(libraries.bayesjax_sampler(model, data), make_data, make_reference)
    peer = _rates(libraries.numpyro_sampler(model, data, dense_mass), make_data, make_reference)
    for call, (rate, seconds), (peer_rate, peer_seconds) in zip(
        ["first", "repeat"], ours, peer, strict=True
    ):
        print(
            f"  mcmc, {title}, {call}: {rate:,.0f} ESS/s in {seconds:.2f} s; "
            f"NumPyro {peer_rate:,.0f} in {peer_seconds:.1f} s; {rate / peer_rate:.1f}×",
            flush=True,
        )


def _schools_reference(data):
    """The posterior of tau on a grid, with the mean and the effects integrated out on paper."""
    tau = np.linspace(0, 400, 400_001)
    weights = 1 / (data["sigma"] ** 2 + tau[:, None] ** 2)
    precision = weights.sum(1) + 1 / 25
    misfit = weights @ data["y"] ** 2 - (weights @ data["y"]) ** 2 / precision
    density = np.sqrt(weights.prod(1) / precision) * np.exp(-misfit / 2) / (25 + tau**2)
    mean = np.average(tau, weights=density)
    sd = np.average((tau - mean) ** 2, weights=density) ** 0.5
    return {"tau": {"mean": mean, "sd": sd, "mcse_mean": 0.0}}


def _infer_and_loo(rows):
    model = libraries.bayesjax_model(posteriors.logistic, posteriors.logistic_data(0, rows))
    *seconds, post = first_and_repeat(
        lambda key, data: bj.infer(key, model, data),
        lambda seed: (jax.random.key(seed), posteriors.logistic_data(seed, rows)),
    )
    assert post.ok
    print(f"  infer, logistic {rows:,} × 25: first {seconds[0]:.2f} s, repeat {seconds[1]:.3f} s")
    data = posteriors.logistic_data(3, rows)
    *seconds, loo = first_and_repeat(lambda: bj.loo(model, post, data), lambda _: (), repeats=1)
    assert loo.ok
    print(f"  loo of that: first {seconds[0]:.2f} s, repeat {seconds[1]:.3f} s", flush=True)


def gpu(_):
    for rows in [10_000, 50_000]:
        _infer_and_loo(rows)
        _beside_numpyro(
            f"logistic {rows:,} × 25",
            posteriors.logistic,
            lambda seed, rows=rows: posteriors.logistic_data(seed, rows),
            logistic_reference,
            dense_mass=True,
        )
    _beside_numpyro(
        "eight schools", posteriors.eight_schools, lambda _: SCHOOLS, _schools_reference, False
    )
