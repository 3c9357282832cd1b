"""The evidence from Markov chains, by the optimal bridge of Meng and Wong (1996).

The first third of each chain fits a normal law, and the rest is bridged to fresh draws from it. The
error is that of Frühwirth-Schnatter (2004), with the chains' own effective sample size.
"""

import jax
import numpy as np

from ...models.target import Target
from ...numerics.special import LOG_2PI
from ...numerics.weights import log_sum
from ...tracing.inputs import Array, namespace, on_host
from ...tracing.loops import while_loop
from ..convergence import effective_size
from ..whitening import Whitening
from .chains import Run

# Beyond this the two samples hardly overlap, and the error is itself unreliable.
_MAX_ERROR = 0.3


def _fit_normal(z: Array, is_dense: bool) -> tuple[Whitening, Array]:
    """The map from standard draws to those of a normal law like `z`, and its log determinant."""
    xp, (count, size) = namespace(z), z.shape
    mean, sd = z.mean(0), z.std(0)
    if not is_dense:
        return Whitening(mean, sd, 1 / sd), xp.log(sd).sum()
    unit = xp.nan_to_num((z - mean[None]) / sd[None])
    excess = (unit.T @ unit / count) * (1 - np.eye(size))
    # Correlations count for as much of their size as noise does not explain.
    trust = xp.clip(1 - 1.5 * size * (size - 1) / count / ((excess**2).sum() + 1e-300), 0, 0.999)
    matrix = xp.linalg.cholesky(np.eye(size) + trust * excess).T * xp.where(sd > 0, sd, 1.0)[None]
    return Whitening(mean, matrix, xp.linalg.inv(matrix)), xp.log(xp.diagonal(matrix)).sum()


def bridge(key: Array, target: Target, run: Run) -> tuple[Array, Array]:
    """The log evidence and its standard error; NaN if they cannot be trusted."""
    xp, (chains, draws, size), matrix = namespace(run), run.z.shape, run.whitening.matrix
    start = draws // 3
    normal, log_volume = _fit_normal(run.z[:, :start].reshape(-1, size), matrix.ndim == 2)
    log_volume += xp.linalg.slogdet(matrix)[1] if matrix.ndim == 2 else xp.log(matrix).sum()

    def log_ratios(heights: Array, standard: Array) -> Array:
        return heights + (standard**2).sum(-1) / 2 + size * LOG_2PI / 2 + log_volume

    noise = on_host(jax.random.normal(key, (chains * draws, size)))
    fresh = log_ratios(target.heights(run.whitening.to_free(normal.to_free(noise))), noise)
    own = log_ratios(run.statistics["lp"][:, start:], normal.from_free(run.z[:, start:]))
    log_odds = xp.log(xp.nan_to_num(effective_size(own), nan=own.size) / len(fresh))

    def terms(log_evidence: Array) -> tuple[Array, Array]:
        """The logs of the two series whose means are equal at the solution."""
        gaps = fresh - log_evidence, own - log_evidence
        return -xp.logaddexp(log_odds, -gaps[0]), -xp.logaddexp(log_odds + gaps[1], 0.0)

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        above, below = (log_sum(x) - np.log(x.size) for x in terms(state[1]))
        return state[0] + 1, state[1] + above - below, abs(above - below)

    state = 0, xp.median(own), np.inf
    _, value, change = while_loop(
        lambda s: (s[2] > 1e-9) & (s[0] < 500), improve, state, xp is not np
    )
    above, below = (xp.exp(x - log_sum(x)) * x.size for x in terms(value))
    variance = above.var() / above.size + below.var() / xp.nan_to_num(
        effective_size(below), nan=1.0
    )
    valid = xp.where((variance < _MAX_ERROR**2) & (change < 1e-6), 1.0, np.nan)
    return valid * value, valid * xp.sqrt(variance)
