"""Comparing two independent arms, as in an A/B test, without sampling noise."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution, elementwise
from ..distributions.draws import Draws
from ..distributions.pairs import for_each_pair, locate_in, log_order, outline
from ..numerics.quadrature import log_integral
from ..tracing.inputs import Array, broadcast
from .expectation import as_atoms, expect, scalar

_PAIRS = 32


def _arms(**arms: Any) -> list[Any]:
    laws = {name: scalar(law, name) for name, law in arms.items()}
    broadcast(**{name: np.broadcast_to(0.0, law.batch_shape) for name, law in laws.items()})
    return [as_atoms(law) for law in laws.values()]


def _defined(value: Array, a: Any, b: Any) -> Array:
    return value * jnp.where(a._is_undefined() | b._is_undefined(), jnp.nan, 1.0)


@jax.jit
def _prob_greater(b: Any, a: Any) -> Array:
    def over_atoms(b: Any, a: Any) -> Array:
        if isinstance(a, Draws):
            return a._average(jnp.exp(b._log_tails(a.values)[1]))
        return b._average(jnp.exp(a._log_tails(b.values)[0]))

    if isinstance(a, Draws) or isinstance(b, Draws):
        return _defined(for_each_pair(over_atoms, b, a), a, b)
    return _defined(jnp.exp(log_order(b, a)[1]), a, b)


def prob_greater(b: Distribution, a: Distribution) -> Array:
    """P(B > A) for independent B and A, to about ten digits however small it is.

    For two parameters of one posterior, which are not independent, use `post.prob`.

    >>> print(f"{bj.prob_greater(bj.Beta(2, 1), bj.Beta(1, 1)):.10f}")
    0.6666666667
    """
    return elementwise(_prob_greater, _PAIRS, *_arms(b=b, a=a))


@jax.jit
def _expected_loss(a: Any, b: Any) -> Array:
    def integrand(laws: tuple[Any, Any], free: Array) -> Array:
        here = laws[0]._locator()(free)
        return (here.log_cdf + locate_in(laws[1], laws[0])(free).log_sf + here.log_slope)[None]

    def excess(law: Any, at: Array, sign: float) -> Array:
        return expect(law, lambda at, x: jnp.maximum(sign * (x - at), 0.0), at, at)

    def one(a: Any, b: Any) -> Array:
        if isinstance(a, Draws) and isinstance(b, Draws):
            # P(A <= x < B) is constant between neighbouring atoms.
            x = jnp.sort(jnp.concatenate([a.values, b.values]))
            return jnp.sum(jnp.diff(x) * jnp.exp(a._log_tails(x)[0] + b._log_tails(x)[1])[:-1])
        if isinstance(a, Draws):
            return a._average(jax.lax.map(lambda at: excess(b, at, 1), a.values))
        if isinstance(b, Draws):
            return b._average(jax.lax.map(lambda at: excess(a, at, -1), b.values))
        # The integral of P(A <= x < B) over the support of A, and the part of B beyond that.
        inside = jnp.exp(log_integral(integrand, (a, b), outline(b, a))[0])
        top = a.support.upper
        covers = top is None or (isinstance(top, float) and top is b.support.upper)
        return inside if covers else inside + excess(b, jnp.asarray(top), 1)

    # Only a heavy upper tail of B, or lower tail of A, makes the loss infinite.
    heavy = ~(b._mean() < jnp.inf) | ~(a._mean() > -jnp.inf)
    return _defined(jnp.where(heavy, jnp.inf, for_each_pair(one, a, b)), a, b)


def expected_loss(a: Distribution, b: Distribution) -> Array:
    """E[max(B - A, 0)]: what choosing arm A over an independent arm B is expected to forgo."""
    return elementwise(_expected_loss, _PAIRS, *_arms(a=a, b=b))
