"""The expected value of a function under one scalar distribution, without sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.draws import Draws
from ..distributions.pairs import OUTLINE
from ..models.priors import as_distribution
from ..numerics.quadrature import log_integral
from ..numerics.special import safe_log
from ..tracing.inputs import Array, is_traced

_TAIL = 1e-15
_TRACED_TERMS, _MAX_TERMS = 4096, 2**22


def scalar(law: Any, name: str) -> Distribution:
    """`law`, or the marginals of a vector's."""
    if not isinstance(law := as_distribution(law), Distribution):
        raise TypeError(
            f"{name} must be a distribution, such as update.posterior or post['beta'], but is a "
            f"{type(law).__name__}."
        )
    return law.marginals() if law.event_ndim else law  # type: ignore[attr-defined]


@jax.jit
def _span(law: Any) -> tuple[Array, Array]:
    tails = np.array([_TAIL, 1 - _TAIL]).reshape(2, *[1] * len(law.batch_shape))
    lowest, highest = jax.lax.stop_gradient(law)._quantile(tails, tails[::-1])
    return lowest, highest - lowest + 1


def as_atoms(law: Any) -> Any:
    """A distribution of counts as weighted draws, one for each count with any mass; others as is.

    Under a transformation the number of terms is fixed, and a wider distribution gives NaN.
    """
    if not law.is_discrete:
        return law
    lowest, needed = _span(law)
    terms = _TRACED_TERMS
    if not is_traced(needed):
        terms = 1 << int(np.nanmax(np.append(needed, 64)) - 1).bit_length()
        if terms * needed.size > 16 * _MAX_TERMS or terms > _MAX_TERMS:
            raise ValueError(f"{law!r} spreads over too many counts to sum: the most is 4 million.")
    return _tabulate(law, lowest, needed, np.arange(terms, dtype=float))


@jax.jit
def _tabulate(law: Any, lowest: Array, needed: Array, steps: Array) -> Draws:
    counts = lowest[None] + jnp.minimum(steps.reshape(-1, *[1] * lowest.ndim), needed[None] - 1)
    weights = jnp.exp(law._log_prob(counts)) * (
        steps.reshape(-1, *[1] * lowest.ndim) < needed[None]
    )
    return Draws(counts, weights * jnp.where(needed <= len(steps), 1.0, jnp.nan)[None])


def expect(law: Any, function: Callable[[Any, Array], Array], args: Any, kink: Array) -> Array:
    """E[function(args, X)] for one continuous distribution or `Draws`; `inf` if it diverges.

    `kink` is a value at which the function may have one.
    """
    if isinstance(law, Draws):
        return law._average(function(args, law.values))

    def parts(given: tuple[Any, Any, Array], free: Array) -> Array:
        law, args, kink = given
        point = law._locator()(free)
        log_weight = point.log_density + point.log_slope
        # Far out, a function may overflow where there is no mass for it to weigh.
        matters = log_weight > -700
        x = jnp.clip(law._from_free(jnp.where(matters, free, 0.0)), -1e150, 1e150)
        values = function(args, jnp.where(matters, x, jax.lax.stop_gradient(kink)))
        signed = jnp.minimum(jnp.stack([values, -values]), 1e308)
        return jnp.where(matters, log_weight + safe_log(jnp.where(signed < 0, 0, signed)), -jnp.inf)

    breaks = jnp.append(law._landmarks(OUTLINE), law.support.unconstrain(kink))
    gain, loss = jnp.exp(log_integral(parts, (law, args, kink), breaks))

    # The integral diverges if, per order of magnitude, the integrand does not fall far out.
    is_line = law.support.lower is None and law.support.upper is None
    logs = np.array([[40.0, 60.0], [-40.0, -60.0]])
    far = np.sign(logs) * np.exp(np.abs(logs)) if is_line else logs
    centre, scale = law._guess(jnp.array(0.5), jnp.array(0.5))
    far = jax.lax.stop_gradient(centre + (scale if is_line else 1.0) * far.ravel())
    heights = parts(jax.lax.stop_gradient((law, args, kink)), far).reshape(2, 2, 2)
    heights += np.abs(logs) * is_line
    endless = ((heights[..., 1] > -jnp.inf) & (heights[..., 1] > heights[..., 0] - 1e-6)).any(1)
    return jnp.where(endless[0], jnp.inf, gain) - jnp.where(endless[1], jnp.inf, loss)
