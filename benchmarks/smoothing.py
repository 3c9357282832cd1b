"""Smoothing beside statsmodels and NumPyro."""

import os

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from statsmodels.tsa.api import UnobservedComponents

import bayesjax as bj

from .libraries import compiled_nuts, least_ess
from .timing import first_and_repeat, report, timed

POINTS = 10**6


def walk(seed):
    steps, noise = np.random.default_rng(seed).normal(size=(2, POINTS))
    return [0.3 * steps.cumsum() + noise]


def smoothing(_):
    """A million points of a first-order walk: means and variances, then with unknown scales."""

    def peer(y):
        return UnobservedComponents(y, "llevel", use_exact_diffuse=True)

    def given(y):
        latent = bj.smooth(y, bj.RandomWalk(1, 0.3), noise_sd=1).latent
        return latent.mean(), latent.var()

    first, ours, (mean, var) = first_and_repeat(given, walk, 7)
    seconds, (found,) = timed(lambda y: [peer(y).smooth([1, 0.09], return_ssm=True)], *walk(7))
    np.testing.assert_allclose(mean, found.smoothed_state[0], atol=1e-6)
    np.testing.assert_allclose(var, found.smoothed_state_cov[0, 0], 1e-6)
    report(first, ours, {"statsmodels": seconds})

    first, ours, fit = first_and_repeat(
        lambda y: bj.smooth(y, bj.RandomWalk(), scales="fixed"), walk
    )
    seconds, (found,) = timed(lambda y: [peer(y).fit(disp=0, cov_type="none")], *walk(3))
    assert fit.log_evidence - np.log(2 * np.pi) / 2 > found.llf - 1e-4
    report(first, ours, {"statsmodels, estimating": seconds})


def poisson_smoother(_):
    """1,000 counts, with the walk's sd integrated out. NumPyro's time is for an ESS of 400."""

    def program(y):
        sd = numpyro.sample("sd", dist.HalfNormal(0.5))
        f = numpyro.sample("f", dist.ImproperUniform(dist.constraints.real, (), (1000,)))
        numpyro.factor("walk", dist.Normal(0, sd).log_prob(jnp.diff(f)).sum())
        numpyro.sample("y", dist.Poisson(jnp.exp(f)), obs=y)

    def ours(_, y):
        return bj.smooth(y, bj.RandomWalk(1, bj.HalfNormal(0.5)), family="poisson")

    def arguments(seed):
        rate = np.exp(2 + np.sin(np.arange(1000) / 15))
        return jax.random.key(seed), np.random.default_rng(seed).poisson(rate)

    first, seconds, fit = first_and_repeat(ours, arguments)
    _, theirs, draws = first_and_repeat(compiled_nuts(program, 500, 3000), arguments, 1)
    errors = abs(ours(*arguments(1)).latent.mean() - draws["f"].mean(0)) / draws["f"].std(0)
    print(f"  means within {errors.max():.3f} sd of NUTS")
    assert fit.ok and errors.max() < 0.1
    # Each core warms up a chain of its own, and they share the draws.
    needed = 500 + 3000 * 400 / least_ess(draws) / os.cpu_count()
    report(first, seconds, {"NumPyro": theirs * needed / 3500})
