"""The distribution of a label among 0, 1, ..., k - 1."""

import jax
import jax.numpy as jnp
import numpy as np

from ...numerics.special import safe_log
from ...tracing.inputs import Array, ArrayLike, checked, on_host, require
from ..region import Region, union
from ..supports import Interval
from .counts import Count, one_of


def normalised(probs: Array, name: str) -> Array:
    """Probabilities on the last axis, required to sum to 1 up to rounding, then exactly."""
    if probs.ndim == 0:
        raise ValueError(f"{name} must have one entry for each category, but is a scalar.")
    total = on_host(probs).sum(-1)
    total = require(abs(total - 1) < 1e-6, total, f"The sum of {name} must be 1")
    return on_host(probs) / total[..., None]


def pick(table: Array, index: Array) -> Array:
    """`table[..., index]`, with the index broadcast against the leading axes."""
    shape = np.broadcast_shapes(table.shape[:-1], index.shape)
    table = table.reshape((1,) * (len(shape) + 1 - table.ndim) + table.shape)
    index = jnp.broadcast_to(index.astype(int), shape)[..., None]
    return jnp.take_along_axis(table, index, -1, mode="clip")[..., 0]


class Categorical(Count):
    """A label from 0 to k - 1, with `probs` or unnormalised `logits` on the last axis."""

    logits: Array

    def __init__(self, probs: ArrayLike = None, *, logits: ArrayLike = None) -> None:
        ((name, (value, domain)),) = one_of("Categorical", probs, logits).items()
        value = checked(value, f"Categorical's {name}", domain)
        if logits is None or value.ndim == 0:
            value = safe_log(normalised(value, f"Categorical's {name}"))
        self.logits = value

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return self.logits.shape[:-1]

    @property
    def probs(self) -> Array:
        return jax.nn.softmax(self.logits)

    @property
    def support(self) -> Interval:
        return Interval(0.0, self.logits.shape[-1] - 1.0, shape=self.batch_shape)

    def _labels(self) -> Array:
        return jnp.arange(self.logits.shape[-1], dtype=float)

    def _log_density(self, x: Array) -> Array:
        return pick(jax.nn.log_softmax(self.logits), x) + 0 * x

    def _inner_tails(self, x: Array) -> tuple[Array, Array]:
        below, above = jnp.cumsum(self.probs, -1), jnp.cumsum(self.probs[..., ::-1], -1)[..., ::-1]
        return safe_log(pick(below, x)), safe_log(pick(above, x + 1))

    def _hpd(self, mass: Array) -> Region:
        ranked = jnp.sort(self.probs, -1, descending=True)
        level = pick(ranked, jnp.sum(jnp.cumsum(ranked, -1) < mass[..., None] - 1e-14, -1))
        used = jnp.moveaxis(self.probs >= level[..., None], -1, 0)
        labels = self._labels().reshape(-1, *[1] * level.ndim)
        return Region(union(labels, labels, used, True, (len(labels) + 1) // 2), level)

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        return jax.random.categorical(key, self.logits, shape=shape).astype(float)

    def _mean(self) -> Array:
        return jnp.sum(self.probs * self._labels(), -1)

    def _var(self) -> Array:
        return jnp.sum(self.probs * (self._labels() - self._mean()[..., None]) ** 2, -1)

    def _mode(self) -> Array:
        return jnp.argmax(self.logits, -1).astype(float)
