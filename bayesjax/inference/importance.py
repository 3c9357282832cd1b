"""Pareto-smoothed importance sampling."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..models.model import AbstractModel
from ..models.problem import Problem
from ..models.proposals import independent_proposal, random_words
from ..models.target import Target
from ..numerics.maximise import DENSE_LIMIT
from ..numerics.weights import keep_weighty, log_sum, normalise
from ..tracing.inputs import Array, as_key, as_size, namespace, on_host, refuse_too_many
from ..tracing.loops import transforming
from ..tracing.rows import map_rows
from .integration import finish
from .pareto import MAX_SHAPE, smooth
from .peaks import Peak
from .search import Search
from .survey import Survey, are_modes_covered, look_around, separate_peaks, survey
from .weighted import WeightedPosterior
from .whitening import Whitening

MIN_ESS = 400
# One draw in seven is from a wide t with few degrees of freedom, which bounds most weights.
_WIDE_SHARE, _WIDE_DF, _WIDE_SCALE = 1 / 7, 3, 1.5


class ImportanceDiagnostics(eqx.Module):
    """Attributes:
    pareto_k: The tail shape of the weights. Under 0.5 is good, and above 0.7 `ok` is false.
    ess: The effective number of draws, which has to reach 400.
    modes: The number of modes found that have real mass.
    modes_mixed: Whether the weight is spread over all of those.
    search: How the search for the main mode ended.
    """

    pareto_k: Array
    ess: Array
    modes: Array
    modes_mixed: Array
    search: Search


class ImportancePosterior(WeightedPosterior):
    """Weighted draws from a proposal."""

    def _describe(self) -> str:
        found, count = self.diagnostics, len(self.masses)
        worth = f"{count} draws worth {found.ess:.0f}, Pareto k {found.pareto_k:.2f}"
        return f"Importance sampling, {worth}"

    def _problems(self) -> list[str]:
        found = self.diagnostics
        if found.search.is_conclusive or np.isnan(found.ess):
            return found.search.problems() or ["No draw has a finite log density."]
        failed = {
            f"The posterior has {found.modes} or more separate modes, and the proposal does not "
            "cover them.": not found.modes_mixed,
            f"The weights are heavy-tailed (Pareto k {found.pareto_k:.2f}): the proposal misses "
            "part of the posterior.": not found.pareto_k < MAX_SHAPE,
            f"The draws are worth only {found.ess:.0f}, under {MIN_ESS}.": found.ess < MIN_ESS,
        }
        if not any(failed.values()):
            return self._short_of_accuracy()
        return [*filter(failed.get, failed), "Use bj.infer or bj.mcmc, or a wider proposal."]


class _Proposal(NamedTuple):
    """At each mode, a t that is nearly normal and a wide one."""

    frames: list[Whitening]
    shares: Array
    df: Array

    def sample(self, key: Array, count: int) -> Array:
        z, place = map(on_host, _standard_draws(key, self.df, count, len(self.frames[0].loc)))
        xp, points = namespace(z), self.frames[0].to_free(z)
        for frame, start in zip(self.frames[1:], np.cumsum(self.shares), strict=False):
            points = xp.where(place[:, None] > start, frame.to_free(z), points)
        return points

    def log_prob(self, points: Array) -> Array:
        xp, terms = namespace(points, self), []
        for frame, share in zip(self.frames, self.shares, strict=True):
            squares, size = (frame.from_free(points) ** 2).sum(1), points.shape[1]
            constant = np.log(share) + xp.log(xp.abs(xp.diagonal(frame.inverse))).sum()
            terms.append(constant + on_host(_standard_log_prob(squares, self.df, size)))
        return log_sum(xp.stack(terms), 0)

    def refit(self, points: Array, weights: Array) -> _Proposal:
        """Move a single mode's t toward the weighted mean and covariance, with heavier tails."""
        xp, (frame,) = namespace(points, weights), self.frames
        z, size = frame.from_free(points), points.shape[1]
        trust = 1 / (1 + 2 * size * (weights**2).sum())
        mean = weights @ z
        spread = (weights[:, None] * (z - mean[None])).T @ (z - mean[None])
        spread = xp.nan_to_num(trust * spread + (1 - trust) * xp.eye(size))
        # Upper times upper, which keeps the determinant on the diagonal.
        root = xp.linalg.cholesky(xp.where(trust > 0, spread, xp.eye(size)))
        matrix = xp.linalg.qr(root.T @ frame.matrix, mode="r")
        moved = Whitening(frame.to_free(xp.nan_to_num(trust * mean)), matrix, xp.linalg.inv(matrix))
        return _Proposal([moved], self.shares, np.float64(4 + size))


@jax.jit(static_argnums=(2, 3))
def _standard_draws(key: Array, df: Array, count: int, size: int) -> tuple[Array, Array]:
    """Draws of the two t's about 0, and uniform numbers to share them among modes."""
    normal_key, uniform_key = jax.random.split(key)
    kind, place, u = jax.random.uniform(uniform_key, (3, count))
    z, is_wide = jax.random.normal(normal_key, (count, size + _WIDE_DF)), kind < _WIDE_SHARE
    # Gamma draws take long to compile. The narrow part's radii need not be exactly a t's.
    wide = _WIDE_SCALE / jnp.sqrt(jnp.mean(z[:, size:] ** 2, 1))
    narrow = jnp.asarray(_stretches(df))[(u * len(_SCORES)).astype(int)]
    return z[:, :size] * jnp.where(is_wide, wide, narrow)[:, None], place


# The middles of five equally likely parts of a normal law.
_SCORES = np.array([-1.4, -0.53, 0, 0.53, 1.4])


def _stretches(df: Array) -> Array:
    """Equally likely scales, whose mixture of normals has the body of a t."""
    return jnp.exp((_SCORES + 1 / jnp.sqrt(2 * df)) / jnp.sqrt(2 * df))


@jax.jit(static_argnums=2)
def _standard_log_prob(squares: Array, df: Array, size: int) -> Array:
    scales = _stretches(df)[:, None]
    normals = -squares[None] / scales**2 / 2 - size * jnp.log(scales * np.sqrt(2 * np.pi))
    half, unit = (_WIDE_DF + size) / 2, _WIDE_DF * _WIDE_SCALE**2
    wide = jax.lax.lgamma(half) - jax.lax.lgamma(_WIDE_DF / 2) - size / 2 * np.log(unit * np.pi)
    wide += np.log(_WIDE_SHARE) - half * jnp.log1p(squares / unit)
    narrow = normals + np.log((1 - _WIDE_SHARE) / len(_SCORES))
    return jax.nn.logsumexp(jnp.concatenate([narrow, wide[None]]), 0)


def _from_peaks(peaks: list[Peak], shares: Array) -> _Proposal:
    size = len(peaks[0].top)
    # A small mode gets more than its share of the draws, since that share is only an estimate.
    shares = (shares + 1 / len(shares)) / (shares.sum() + 1)
    return _Proposal([peak.whitening for peak in peaks], shares, np.float64(4 + 8 * size))


def weigh(
    target: Target, found: Survey, points: Array, log_ratios: Array, fingerprint: Array
) -> ImportancePosterior:
    """The posterior from unconstrained points and the logs of their importance ratios."""
    xp, search, count = namespace(log_ratios, found), found.main.search, len(points)
    log_weights, pareto_k = smooth(log_ratios)
    valid = xp.where(search.is_improper | ~(log_weights.max() > -np.inf), np.nan, 1.0)
    weights = valid * normalise(log_weights)
    points, ess, modes = keep_weighty(points, weights), 1 / (weights**2).sum(), found.count
    mixed = are_modes_covered(found, found.main.whitening, points, weights) & found.is_complete
    return ImportancePosterior(
        ok=mixed & (pareto_k < MAX_SHAPE) & (ess >= MIN_ESS),
        diagnostics=ImportanceDiagnostics(pareto_k, ess, modes, mixed, search),
        log_evidence=valid * log_sum(log_weights) - np.log(count),
        log_evidence_error=xp.sqrt(xp.maximum(1 / ess - 1 / count, 0.0)),
        method="importance",
        **target.identity(fingerprint),
        points=valid * target.constrain(points),
        masses=weights,
    )


def sample_near_modes(
    key: Array, target: Target, found: Survey, fingerprint: Array, draws: int, ess: float = 0
) -> ImportancePosterior:
    """Draw from the proposal at the modes; from a refitted one if that was poor; more, to `ess`."""
    traced = transforming(key, target, found)
    xp, fixed = jnp if traced else np, jax.lax.stop_gradient(target) if traced else target
    proposal = _from_peaks(*separate_peaks(target, found))

    def draw(number: int, proposal: _Proposal, target: Target) -> tuple[Array, Array]:
        points = proposal.sample(jax.random.fold_in(key, number), draws)
        return points, target.heights(points) - proposal.log_prob(points)

    points, log_ratios = draw(0, proposal, fixed)
    if traced:
        proposal = proposal.refit(points, normalise(log_ratios))
        return weigh(target, found, *draw(1, proposal, target), fingerprint)
    post = weigh(target, found, points, log_ratios, fingerprint)
    for number in range(1, 3 if len(proposal.frames) == 1 else 0):
        checks = post.diagnostics
        if not checks.ess > 2 * len(points[0]) or (
            checks.pareto_k < 0.5 and checks.ess > draws / 3
        ):
            break
        proposal = proposal.refit(points, post.masses)
        points, log_ratios = draw(number, proposal, target)
        post = weigh(target, found, points, log_ratios, fingerprint)
    # Up to 16 times the draws cost less than a chain's gradients would.
    while post.ok and post.diagnostics.ess < ess and len(points) < 16 * draws:
        more = [
            draw(i + 3, proposal, target)
            for i in range(len(points) // draws, 2 * len(points) // draws)
        ]
        points, log_ratios = map(xp.concatenate, zip((points, log_ratios), *more, strict=True))
        post = weigh(target, found, points, log_ratios, fingerprint)
    return post


@jax.jit(static_argnums=4)
def _traced(key: Array, target: Target, start: Array, mark: Array, draws: int) -> Any:
    found = survey(*jax.lax.stop_gradient((target, start)), traced=True)
    return sample_near_modes(key, target, found, mark, draws)


def importance(
    key: Array,
    model: AbstractModel,
    data: Any = None,
    *,
    draws: int = 4000,
    proposal: Mapping[str, Any] | None = None,
    init: Mapping[str, Any] | None = None,
) -> ImportancePosterior:
    """Weigh independent draws by Pareto-smoothed importance sampling, and estimate the evidence.

    The proposal is the Laplace approximation at each mode, with heavier tails. If its weights are
    uneven it is refitted to them, and drawn from afresh. For a fixed key the result is
    differentiable in the data and hyperparameters.

    Args:
        proposal: Your own instead: a distribution for each parameter, written as a prior is.
        init: Where the search for the modes begins.
    """
    key, problem = as_key(key), Problem(model, data, init)
    target, draws, mark = problem.target, as_size(draws, "draws", 100), problem.fingerprint
    refuse_too_many(4 * draws, target.free.size, "importance")
    if proposal is None and target.free.size > DENSE_LIMIT:
        raise ValueError(
            f"importance takes at most {DENSE_LIMIT} parameters without a proposal of your own, "
            f"but this model has {target.free.size}. Use bj.mcmc."
        )
    traced = transforming(key, target, problem.start)
    if traced and proposal is None:
        return finish(problem, _traced(key, target, problem.start, mark, draws))
    fixed = jax.lax.stop_gradient((target, problem.start)) if traced else None
    found = survey(*fixed, traced=True) if fixed else look_around(problem)
    with np.errstate(all="ignore"):
        if proposal is None:
            return finish(problem, sample_near_modes(key, target, found, mark, draws))
        points, log_density = map_rows(
            independent_proposal(problem, proposal), random_words(key, draws)
        )
        xp, inside = namespace(points, target), (abs(points) < np.inf).all(1)
        points = xp.where(inside[:, None], points, found.main.top[None])
        log_ratios = xp.where(inside, target.heights(points) - log_density, -np.inf)
        return finish(problem, weigh(target, found, points, log_ratios, mark))
