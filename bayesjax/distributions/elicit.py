"""The member of a two-parameter family that has two given quantiles."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ..numerics.roots import find_root
from ..tracing.inputs import MASS, Array, ArrayLike, Domain, broadcast, checked, on_host, require


def match_quantiles(
    build: Callable[[Array, Array], Any],
    domain: Domain,
    lower: ArrayLike,
    upper: ArrayLike,
    probs: tuple[ArrayLike, ArrayLike],
) -> Any:
    """`build(location, log_weight)` moves up with the first and narrows with the second."""
    lower, upper, first, second = broadcast(
        lower=checked(lower, "lower", domain),
        upper=checked(upper, "upper", domain),
        first=checked(probs[0], "probs", MASS),
        second=checked(probs[1], "probs", MASS),
    )
    upper = require(on_host(lower) < on_host(upper), upper, "upper must be above lower")
    second = require(on_host(first) < on_host(second), second, "probs must increase")
    return _solve(build, lower, upper, first, second)


@jax.jit(static_argnums=0)
def _solve(build: Callable[[Array, Array], Any], *given: Array) -> Any:
    lower, upper, first, second = given
    low, high = (build(lower * 0, lower * 0).support.unconstrain(x) for x in (lower, upper))
    width = jax.lax.stop_gradient(jnp.minimum(high - low, 1.0))

    def excess(location: Array, log_weight: Array, x: Array, p: Array) -> Array:
        log_cdf, log_sf = build(location, log_weight)._log_tails(x)
        return log_cdf - log_sf - jax.scipy.special.logit(p)

    def solve(function: Callable[[Array], Array], guess: Array, scale: Array) -> Array:
        def with_secant(x: Array) -> tuple[Array, Array]:
            here, beside = function(jnp.stack([x, x + 1e-5 * scale]))
            return here, (beside - here) / (1e-5 * scale)

        return find_root(with_secant, guess, scale=scale)

    def locate(log_weight: Array) -> Array:
        guess = jnp.broadcast_to((low + high) / 2, log_weight.shape)
        return solve(lambda location: -excess(location, log_weight, lower, first), guess, width)

    with jax.numpy_rank_promotion("allow"):
        guess = jnp.log(16 / (high - low) ** 2)
        log_weight = solve(lambda w: excess(locate(w), w, upper, second), guess, 1.0)
        return build(locate(log_weight), log_weight)
