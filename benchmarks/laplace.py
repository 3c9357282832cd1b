"""10,000 Laplace fits of a 200 × 5 logistic regression, beside a statsmodels loop."""

import jax
import numpy as np
import statsmodels.api as sm

import bayesjax as bj

from .timing import first_and_repeat, timed

FITS, PEER_FITS = 10_000, 1000


def simulate(seed):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(FITS, 200, 5))
    x[..., 0] = 1
    chance = 1 / (1 + np.exp(-x @ [0.3, 0.5, -0.5, 0.2, 0]))
    return {"x": x, "y": (rng.random(chance.shape) < chance).astype(float)}


def laplace(_):
    # A flat prior, so that both libraries compute the same numbers.
    model = bj.Model({"b": bj.Flat(bj.real(5))}, lambda p, d: bj.Bernoulli(logits=d["x"] @ p["b"]))
    fit = jax.jit(jax.vmap(lambda data: bj.laplace(model, data)))
    first, repeat, post = first_and_repeat(fit, lambda seed: [jax.device_put(simulate(seed))])

    def loop(data):
        fits = (sm.Logit(data["y"][i], data["x"][i]).fit(disp=0) for i in range(PEER_FITS))
        return np.array([[fit.params, fit.bse] for fit in fits])

    peer, answers = timed(loop, simulate(3))
    assert post.ok.all()
    np.testing.assert_allclose(post["b"].mean()[:PEER_FITS], answers[:, 0], atol=1e-7)
    np.testing.assert_allclose(post["b"].sd()[:PEER_FITS], answers[:, 1], rtol=1e-6)
    ours, peer = repeat / FITS * 1e6, peer / PEER_FITS * 1e6
    print(f"  first call {first:.1f} s; then {ours:.1f} µs a fit, statsmodels {peer:.0f} µs")
    print(f"  repeat call: {peer / ours:.1f}×")
