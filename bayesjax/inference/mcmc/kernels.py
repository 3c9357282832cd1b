"""Transitions in whitened coordinates, built from BlackJAX's kernels.

Each takes a key, a BlackJAX `HMCState`, the log density and a step size, and returns the next state
and BlackJAX's record of the transition.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ...numerics.inputs import Array

LogDensityFn = Callable[[Array], Array]
Kernel = Callable[[Array, Any, LogDensityFn, Array], tuple[Any, Any]]


def _rotating_integrator(log_density: LogDensityFn, _: Any) -> Callable[[Any, Array], Any]:
    """Split HMC: follow the standard normal's flow exactly, and kick with what is left over.

    Leapfrog needs more steps as the dimension grows, even for a normal posterior. This needs one.
    """

    def step(state: Any, angle: Array) -> Any:
        z, momentum, _, gradient = state
        momentum = momentum + angle / 2 * (gradient + z)
        cos, sin = jnp.cos(angle), jnp.sin(angle)
        z, momentum = cos * z + sin * momentum, cos * momentum - sin * z
        height, gradient = jax.value_and_grad(log_density)(z)
        return type(state)(z, momentum + angle / 2 * (gradient + z), height, gradient)

    return step


def hmc(key: Array, state: Any, log_density: LogDensityFn, step_size: Array) -> tuple[Any, Any]:
    """About a quarter turn, after which a draw from a normal law is independent of the last."""
    import blackjax

    length_key, key = jax.random.split(key)
    jitter, rounding = jax.random.uniform(length_key, (2,))
    angle = jnp.pi * (0.42 + 0.16 * jitter)
    steps = jnp.clip(jnp.floor(angle / step_size + rounding), 1, 32).astype(int)
    kernel = blackjax.hmc.build_kernel(_rotating_integrator)
    return kernel(key, state, log_density, angle / steps, jnp.ones_like(state.position), steps)


def nuts(key: Array, state: Any, log_density: LogDensityFn, step_size: Array) -> tuple[Any, Any]:
    import blackjax

    kernel = blackjax.nuts.build_kernel()
    return kernel(key, state, log_density, step_size, jnp.ones_like(state.position))


def jump(key: Array, state: Any, log_density: LogDensityFn, modes: Array, count: Array) -> Any:
    """A Metropolis step by the difference of two of the first `count` modes.

    The pair is drawn without regard to the state, so the proposal is symmetric, and the chain
    spends time in each mode by its true mass, not by an estimate of it.
    """
    import blackjax
    from blackjax.mcmc.proposal import safe_energy_diff, static_binomial_sampling

    pair_key, key = jax.random.split(key)
    first, second = jax.random.uniform(pair_key, (2,))
    origin = (first * count).astype(int)
    goal = (origin + 1 + (second * (count - 1)).astype(int)) % count
    proposal = blackjax.hmc.init(state.position + modes[goal] - modes[origin], log_density)
    log_ratio = safe_energy_diff(-state.logdensity, -proposal.logdensity)
    return static_binomial_sampling(key, log_ratio, state, proposal)[0]
