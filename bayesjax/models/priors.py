"""The priors that are not distributions: flat, and Jeffreys'."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.families.multivariate import Dirichlet
from ..distributions.families.unit import Uniform
from ..distributions.supports import Interval, Simplex, Support, real
from ..tracing.inputs import (
    Array,
)


class Flat(eqx.Module):
    """A prior of constant density on a support: uniform if that is bounded, else improper."""

    support: Support

    def __init__(self, support: Support | None = None) -> None:
        if not isinstance(support, Support | None):
            raise TypeError(f"Flat takes a support, such as bj.real(3), but got {support!r}.")
        self.support = real() if support is None else support

    @property
    def is_proper(self) -> bool:
        box: Any = getattr(self.support, "within", self.support)
        return isinstance(box, Simplex) or not (box.lower is None or box.upper is None)

    def sample(self, key: Array) -> Array:
        """One draw, if the support is bounded."""
        box: Any = getattr(self.support, "within", self.support)
        if isinstance(box, Simplex):
            gaps = jax.random.exponential(key, box.shape)
            return gaps / gaps.sum(-1, keepdims=True)
        draw = jax.random.uniform(key, box.shape, float, box.lower, box.upper)
        return draw if box is self.support else jnp.sort(draw)

    def log_prob(self, value: Array) -> Array:
        """Minus the log volume of the support if that is finite, and else 0."""
        if not self.is_proper:
            return jnp.zeros(())
        box: Any = getattr(self.support, "within", self.support)
        rows, length = np.prod(box.shape[:-1]), float(box.shape[-1] if box.shape else 1)
        if isinstance(box, Simplex):
            return rows * jax.lax.lgamma(length)
        log_volume = jnp.sum(jnp.broadcast_to(jnp.log(box.upper - box.lower), box.shape))
        orderings = 0.0 if isinstance(self.support, Interval) else jax.lax.lgamma(length + 1)
        return rows * orderings - log_volume


def as_distribution(prior: Any) -> Any:
    """A flat prior on a bounded interval or a simplex as the distribution that it is."""
    if not isinstance(prior, Flat) or not prior.is_proper:
        return prior
    if isinstance(support := prior.support, Simplex):
        return Dirichlet(np.ones(support.shape))
    return Uniform(support.lower, support.upper) if isinstance(support, Interval) else prior


class Jeffreys(eqx.Module):
    """Jeffreys' prior: √det I, with I the expected Fisher information of the model's likelihood.

    It is invariant to reparametrisation. It has no normalising constant, so counts as improper.

    Args:
        supports: A dict of supports, for the whole prior of a `Model`; or one support, for one
            entry in a dict of priors.
        blocks: For the independence form, lists of names, or "each". The prior is the product of
            each block's own, with the other parameters held fixed.
        at: Where to hold them. It is needed only if the shape of a block's prior depends on that.

    >>> model = bj.Model(bj.Jeffreys({"p": bj.bounded(0, 1)}), lambda p: bj.Binomial(20, p["p"]))
    >>> print(f"{bj.map_estimate(model, {'y': 4}).params['p']:.6f}")  # of Beta(4.5, 16.5)
    0.184211
    """

    supports: Any
    at: Any
    names: tuple[str, ...] = eqx.field(static=True)
    blocks: tuple[tuple[str, ...], ...] = eqx.field(static=True)

    def __init__(self, supports: Any, blocks: Any = None, at: Any = None) -> None:
        self.names = tuple(supports) if isinstance(supports, Mapping) else ()
        self.supports, self.at = tuple(supports.values()) if self.names else (supports,), at
        if not all(isinstance(each, Support) for each in self.supports):
            raise TypeError(f"Jeffreys takes supports, such as bj.real(3), but got {supports!r}.")
        blocks = [self.names] if blocks is None else self.names if blocks == "each" else blocks
        self.blocks = tuple((b,) if isinstance(b, str) else tuple(b) for b in blocks)
        if sorted(sum(self.blocks, ())) != sorted(self.names):
            raise ValueError(f"blocks must hold each of {list(self.names)} once, not {blocks!r}.")


class JeffreysPlace(Flat):
    """The place of a parameter under Jeffreys' prior, whose density the `Target` adds."""

    @property
    def is_proper(self) -> bool:
        return False


def support_of(entry: Any) -> Support:
    """The support of a prior, or the support itself."""
    return getattr(entry, "support", entry)
