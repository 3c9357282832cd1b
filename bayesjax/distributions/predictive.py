"""The law of a new observation, averaged over draws of the parameters."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ..tracing.inputs import Array
from .families.categorical import pick
from .mixture import Mixture
from .univariate import normal_score


class Predictive(Mixture):
    """A mixture with a component for each posterior draw, too many to be searched one by one."""

    _pieces: ClassVar[int] = 3
    _block: ClassVar[int] = 16

    def __repr__(self) -> str:
        family, batch = type(self.components).__name__, self.batch_shape
        shape = f", shape {batch}" if batch else ""
        return f"Predictive({self.weights.shape[-1]} draws of {family}{shape})"

    def _guess(self, p: Array, q: Array) -> tuple[Array, Array]:
        half = jnp.full(self.weights.shape, 0.5)
        centres, scales = self.components._guess(half, half)
        centres = self._own_coordinate(centres)
        scales = self.components._sd() if self.is_discrete else scales
        centre = self._average(centres)
        scale = jnp.sqrt(self._average((centres - centre[..., None]) ** 2 + scales**2))
        return centre + scale * normal_score(p, q), 1.0 if self.is_discrete else scale

    def _landmarks(self, tails: Array) -> Array:
        p = np.concatenate([tails, [0.5], 1 - tails[::-1]]).reshape(
            -1, *[1] * len(self.batch_shape)
        )
        return self._free_quantile(jnp.asarray(p), jnp.asarray(1 - p))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        """One draw of the parameters serves the whole batch, which keeps its dependence."""
        label_key, key = jax.random.split(key)
        count = shape[: len(shape) - len(self.batch_shape)] + (1,) * len(self.batch_shape)
        search = jnp.vectorize(jnp.searchsorted, signature="(n),()->()")
        labels = search(jnp.cumsum(self.weights, -1), 1 - jax.random.uniform(label_key, count))
        return jax.tree.map(lambda x: pick(x, labels), self.components)._sample(key, shape)
