"""The distribution of a sample, weighted or not."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtr, ndtri

from ..numerics.special import LOG_2PI, safe_log
from ..tracing.inputs import (
    NONNEGATIVE,
    NUMBER,
    Array,
    ArrayLike,
    checked,
    namespace,
    on_host,
    require,
)
from .base import Distribution
from .families.categorical import pick
from .region import Region, union
from .supports import Interval

_PIECES = 6
_CELLS = 1024


class Draws(Distribution):
    """The distribution of the draws `x`, whose first axis runs over draws and the rest is batch.

    Moments and tails are those of the sample. Quantiles interpolate between draws, as NumPy's do.
    The density, the mode and the gaps of a highest-density region are estimates from its spacing.

    Args:
        x: Shape (n, ...).
        weights: Shape (n,), or that of `x`. They need not sum to 1.
    """

    # Draws go last, so that the axis which `vmap` adds in front is a batch axis like the others.
    values: Array
    weights: Array

    def __init__(self, x: ArrayLike, weights: ArrayLike = None) -> None:
        x = on_host(checked(x, "Each of the draws", NUMBER))
        if x.shape[:1] in [(), (0,)]:
            raise ValueError(f"Draws needs at least one draw on the first axis of shape {x.shape}.")
        self.values, self.weights = namespace(x).moveaxis(x, 0, -1), None
        if weights is not None:
            weights = on_host(checked(weights, "weights", NONNEGATIVE))
            if weights.shape not in [x.shape[:1], x.shape]:
                raise ValueError(
                    f"weights has shape {weights.shape}, but there are {len(x)} draws."
                )
            total = require(
                weights.sum(0) > 0, weights.sum(0), "The sum of weights must be above 0"
            )
            xp = namespace(weights)
            self.weights = xp.broadcast_to(xp.moveaxis(weights / total, 0, -1), self.values.shape)

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return self.values.shape[:-1]

    @property
    def support(self) -> Interval:
        return Interval(self.values.min(-1), self.values.max(-1), shape=self.batch_shape)

    def __repr__(self) -> str:
        batch = f" of shape {self.batch_shape}" if self.batch_shape else ""
        return f"Draws({self.values.shape[-1]} draws{batch})"

    def _weights(self) -> Array:
        equal = jnp.full_like(self.values, 1 / self.values.shape[-1])
        return equal if self.weights is None else self.weights

    def _sorted(self) -> tuple[Array, Array]:
        """Values and weights in order. Draws of no weight go last, as copies of the largest."""
        if self.weights is None:
            return jnp.sort(self.values), self._weights()
        used = self.weights > 0
        keys = jnp.where(used, self.values, jnp.inf)
        values, weights = lax.sort((keys, self.weights), num_keys=1)
        largest = jnp.max(jnp.where(used, self.values, -jnp.inf), -1, keepdims=True)
        return jnp.where(weights > 0, values, largest), weights

    def _each(self, function: Callable[..., Any], argument: Array, outputs: str = "()") -> Any:
        """Apply a function of one sorted sample and one number across both batches."""
        return jnp.vectorize(function, signature=f"(n),(n),()->{outputs}")(
            *self._sorted(), argument
        )

    def _log_prob(self, x: Array) -> Array:
        return self._each(_log_kernel_density, x)

    def _log_tails(self, x: Array) -> tuple[Array, Array]:
        def tails(values: Array, weights: Array, x: Array) -> tuple[Array, Array]:
            count, zero = jnp.searchsorted(values, x, side="right"), jnp.zeros(1)
            below = jnp.concatenate([zero, jnp.cumsum(weights)])
            above = jnp.concatenate([jnp.cumsum(weights[::-1])[::-1], zero])
            return safe_log(below[count] / below[-1]), safe_log(above[count] / above[0])

        return self._each(tails, x, "(),()")

    def _quantile(self, p: Array, q: Array) -> Array:
        if self.weights is None:
            return self._each(_interpolate, p)
        return self._each(_weighted_quantile, p)

    def _hpd(self, mass: Array) -> Region:
        return Region(*self._each(_shortest_region, mass, "(k,two),()"))

    def _sample(self, key: Array, shape: tuple[int, ...]) -> Array:
        """Whole draws, so that the dependence between batch elements is kept."""
        count = shape[: len(shape) - len(self.batch_shape)] + (1,) * len(self.batch_shape)
        search = jnp.vectorize(jnp.searchsorted, signature="(n),()->()")
        chosen = search(jnp.cumsum(self._weights(), -1), 1 - jax.random.uniform(key, count))
        return pick(self.values, chosen)

    def _average(self, values: Array) -> Array:
        return jnp.sum(jnp.where(self._weights() > 0, self._weights() * values, 0.0), -1)

    def _mean(self) -> Array:
        return self._average(self.values)

    def _var(self) -> Array:
        return self._average((self.values - self._mean()[..., None]) ** 2)

    def _mode(self) -> Array:
        def peak(values: Array, weights: Array, _: Array) -> Array:
            grid = _quantile_of(values, weights, np.linspace(0, 1, 257))
            heights = lax.map(lambda x: _log_kernel_density(values, weights, x), grid)
            return grid[jnp.argmax(heights)]

        return self._each(peak, jnp.zeros(()))


def unchecked_draws(x: Array, weights: Array) -> Draws:
    """`Draws` around the constructor, which would refuse the NaN of a failed run."""
    values = namespace(x).moveaxis(on_host(x), 0, -1)
    if weights is not None:
        weights = namespace(weights).broadcast_to(on_host(weights), values.shape)
    return eqx.tree_at(lambda d: (d.values, d.weights), Draws([0.0], [1.0]), (values, weights))


def _interpolate(values: Array, weights: Array, p: Array) -> Array:
    """Each draw sits at the middle of its weight, stretched so that the extremes are at 0 and 1."""
    middles = jnp.minimum(jnp.cumsum(weights) - weights / 2, _last_middle(weights)) - weights[0] / 2
    return jnp.interp(p * middles[-1], middles, values)


def _weighted_quantile(values: Array, weights: Array, p: Array) -> Array:
    """`_interpolate`, with a derivative in the weights that does not rest on a single gap."""
    fixed = lax.stop_gradient(weights)
    # The slope of the quantiles is nearly constant against normal scores, so it is taken there.
    z, reach = ndtri(jnp.clip(lax.stop_gradient(p), 1e-9, 1 - 1e-9)), jnp.sum(fixed**2) ** 0.2
    below, middle, above = _interpolate(
        values, fixed, jnp.stack([ndtr(z - reach), p, ndtr(z + reach)])
    )
    slope = (above - below) / (2 * reach) * jnp.exp((z * z + LOG_2PI) / 2)
    slope = jnp.nan_to_num(lax.stop_gradient(slope), posinf=0.0)
    return middle - slope * jnp.sum(jnp.where(values <= middle, weights - fixed, 0.0))


def _last_middle(weights: Array) -> Array:
    return jnp.max(jnp.where(weights > 0, jnp.cumsum(weights) - weights / 2, 0.0))


def _quantile_of(values: Array, weights: Array, p: Array) -> Array:
    """The least draw whose cdf reaches p."""
    return values.at[jnp.searchsorted(jnp.cumsum(weights), p - 1e-12)].get(mode="clip")


def _log_spacings(values: Array, weights: Array) -> tuple[Array, Array]:
    """-log density in cells of equal mass, from the quantiles around each; and its noise."""
    count = 1 / jnp.sum(weights**2)
    reach = jnp.clip(0.5 * count**-0.42, 1 / _CELLS, 0.25)
    centres = (np.arange(_CELLS) + 0.5) / _CELLS
    ends = jnp.clip(jnp.stack([centres - reach, centres + reach]), 0, 1)
    lower, upper = _quantile_of(values, weights, ends)
    # Ties are no spikes: whole numbers are a unit apart, and other values at least a rounding.
    least = jnp.where((values == jnp.round(values)).all(), 1.0, 1e-16 * jnp.abs(upper) + 1e-300)
    spacings = jnp.log(jnp.maximum(upper - lower, least) / (ends[1] - ends[0]))
    return spacings, 1 / jnp.sqrt(2 * reach * count)


def _log_kernel_density(values: Array, weights: Array, x: Array) -> Array:
    """A Gaussian kernel estimate. Spacings set its width, since far modes inflate an sd."""
    spread = 0.32 * jnp.exp(jnp.median(_log_spacings(values, weights)[0]))
    width = 1.06 * spread * jnp.sum(weights**2) ** 0.2
    exponents = -(((x - values) / width) ** 2) / 2
    return jax.nn.logsumexp(exponents, b=weights) - jnp.log(width) - LOG_2PI / 2


def _basins(spacings: Array, noise: Array) -> Array:
    """Number the cells by mode, cutting at the valleys that noise cannot explain, deepest first."""

    def cut(_: Array, basin: Array) -> Array:
        # The offset restarts the running minimum in each basin.
        left = lax.cummin(spacings - 1e4 * basin) + 1e4 * basin
        right = lax.cummin(spacings + 1e4 * basin, reverse=True) - 1e4 * basin
        depth = spacings - jnp.maximum(left, right)
        return basin + ((depth.max() > 7 * noise) & (jnp.arange(_CELLS) > jnp.argmax(depth)))

    return lax.fori_loop(1, _PIECES, cut, jnp.zeros(_CELLS, int))


def _shortest_region(values: Array, weights: Array, mass: Array) -> tuple[Array, Array]:
    """Share the mass among the modes by density, then take the shortest interval in each."""
    spacings, noise = _log_spacings(*lax.stop_gradient((values, weights)))
    basin, numbers = _basins(spacings, noise), jnp.arange(_PIECES)[:, None]
    order = jnp.argsort(spacings)
    taken = jnp.clip(mass * _CELLS - jnp.arange(_CELLS), 0, 1)
    shares = jnp.sum(jnp.where(basin[order] == numbers, taken, 0.0), 1) / _CELLS

    # A basin ends at the widest gap between draws near its valley.
    through = jnp.cumsum(weights)
    valleys = jnp.sum(basin <= numbers, 1, keepdims=True) / _CELLS
    near = jnp.abs(through[:-1] - valleys) <= 0.5 * jnp.sum(weights**2) ** 0.42
    gaps = jnp.concatenate([jnp.where(near, jnp.diff(values), -1.0), jnp.full((_PIECES, 1), -2)], 1)
    lasts = jnp.where(valleys[:, 0] == 1, len(values) - 1, jnp.argmax(gaps, 1))
    firsts = jnp.concatenate([jnp.zeros(1, int), lasts[:-1] + 1])

    def shortest(owed: Array, basin: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        first, last, share = basin
        held = through[last] - (through - weights)[first]
        wanted = jnp.where(share > 0, jnp.minimum(share + owed, held), 0.0)
        ends = jnp.searchsorted(through, through - weights + wanted - 1e-12)
        fits = (jnp.arange(len(values)) >= first) & (ends <= last)
        start = jnp.argmin(jnp.where(fits, values[ends] - values, jnp.inf))
        return owed + share - wanted, jnp.stack([start, ends[start]])

    _, indices = lax.scan(shortest, 0.0, (firsts, lasts, shares))
    starts, ends = indices.T
    used = (shares > 0) & (firsts <= lasts)
    pieces = union(values[starts], values[ends], used, ends[:-1] + 1 >= starts[1:], _PIECES)
    return pieces, jnp.exp(-jnp.max(jnp.where(taken > 0, spacings[order], -jnp.inf)))
