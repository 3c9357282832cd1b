"""R-hat and effective sample sizes, after Vehtari, Gelman, Simpson, Carpenter and Bürkner (2021).

The same code runs in NumPy on concrete draws and in JAX on traced ones. BlackJAX's versions, which
the tests compare against, take longer to compile and run than a small model takes to sample.
Series have the shape (..., chains, draws).
"""

import functools
from typing import NamedTuple

import jax
import numpy as np
lazy from scipy.special import ndtri

from ..tracing.inputs import Array, namespace


class Convergence(NamedTuple):
    mcse: Array  # of the mean
    ess_bulk: Array
    ess_tail: Array
    r_hat: Array


@functools.lru_cache(maxsize=8)
def _normal_scores(count: int) -> np.ndarray:
    """Blom's scores for the ranks 1, 1.5, 2, ..., count."""
    return ndtri((np.arange(2 * count - 1) / 2 + 0.625) / (count + 0.25))


def _rank_normalise(series: Array) -> tuple[Array, Array]:
    """Normal scores of the pooled ranks, ties sharing their mean rank; and the sorted values."""
    xp = namespace(series)
    pooled = series.reshape(*series.shape[:-2], -1)
    count, order = pooled.shape[-1], xp.argsort(pooled, axis=-1)
    ordered, position = xp.take_along_axis(pooled, order, -1), xp.arange(count)
    edge = xp.ones_like(ordered[..., :1], bool)
    steps = xp.concatenate([edge, ordered[..., 1:] != ordered[..., :-1], edge], -1)
    first = xp.maximum.accumulate(steps[..., :-1] * position[None], axis=-1)
    from_end = xp.maximum.accumulate(steps[..., :0:-1] * position[None], axis=-1)[..., ::-1]
    scores = xp.asarray(_normal_scores(count))[first + (count - 1 - from_end)]
    if xp is np:
        np.put_along_axis(placed := np.empty_like(scores), order, scores, -1)
    else:
        placed = xp.put_along_axis(scores, order, scores, -1, inplace=False)
    return placed.reshape(series.shape), ordered


def _variances(series: Array) -> tuple[Array, Array, Array]:
    """The centred series, the variance within chains, and the estimate of the total variance."""
    means, length = series.mean(-1, keepdims=True), series.shape[-1]
    centred = series - means
    within = namespace(series).einsum("...n,...n->...", centred, centred).mean(-1) / (length - 1)
    between = means[..., 0].var(-1, ddof=1) if series.shape[-2] > 1 else 0.0
    return centred, within, within * (length - 1) / length + between


def effective_size(series: Array) -> Array:
    """The effective sample size by Geyer's initial monotone sequence; NaN for a constant."""
    xp, (chains, length) = namespace(series), series.shape[-2:]
    centred, within, total = _variances(series)
    size = 1 << (2 * length - 1).bit_length()
    spectrum = xp.fft.rfft(centred, size)
    power = (spectrum.real**2 + spectrum.imag**2).mean(-2)
    autocovariance = xp.fft.irfft(power, size)[..., : 2 * ((length - 1) // 2)] / length
    rho = 1 - (within[..., None] - autocovariance) / total[..., None]
    even = xp.concatenate([xp.ones_like(rho[..., :1]), rho[..., 2::2]], -1)
    pairs = xp.maximum(xp.minimum.accumulate(even + rho[..., 1::2], axis=-1), 0.0)
    stop = xp.minimum((pairs > 0).sum(-1, keepdims=True), even.shape[-1] - 1)
    last = xp.maximum(xp.take_along_axis(even, stop, -1)[..., 0], 0.0)
    time = 2 * pairs[..., :-1].sum(-1) - 1 + last
    return chains * length / xp.maximum(time, 1 / np.log10(chains * length))


def _assess(series: Array) -> Convergence:
    xp, (entries, chains, length) = namespace(series), series.shape
    half = length // 2
    halves = xp.stack([series[..., :half], series[..., length - half :]], -2)
    halves = halves.reshape(entries, 2 * chains, half)
    scores, ordered = _rank_normalise(halves)

    def quantile(p: float) -> Array:
        index, part = divmod(p * (ordered.shape[-1] - 1), 1)
        below, above = ordered[:, int(index), None, None], ordered[:, int(index) + 1, None, None]
        return below + part * (above - below)

    folded, _ = _rank_normalise(abs(halves - quantile(0.5)))
    _, within, total = _variances(xp.stack([scores, folded]))
    tails = [(halves <= quantile(0.05)).astype(float), (halves >= quantile(0.95)).astype(float)]
    mean, bulk, lower, upper = effective_size(xp.stack([halves, scores, *tails]))
    mcse = ordered.std(-1, ddof=1) / xp.sqrt(mean)
    return Convergence(mcse, bulk, xp.minimum(lower, upper), xp.sqrt(total / within).max(0))


def convergence(draws: Array) -> Convergence:
    """The diagnostics of each entry of draws with shape (chains, draws, entries)."""
    xp = namespace(draws)
    series = xp.moveaxis(xp.asarray(draws), -1, 0)
    if xp is not np:
        return _assess(series)
    size = max(1, 2**15 // series[0].size)  # a block that stays in the cache
    with np.errstate(all="ignore"):
        blocks = [_assess(series[i : i + size].copy()) for i in range(0, len(series), size)]
    return jax.tree.map(lambda *parts: np.concatenate(parts), *blocks)
