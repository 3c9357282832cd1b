"""Leave-one-out cross-validation by Pareto-smoothed importance sampling."""

import functools
import warnings
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..inference.infer import infer
from ..inference.pareto import MAX_SHAPE, smooth
from ..inference.posterior import Posterior, bind
from ..inference.result import InferenceWarning, Result
from ..models.densities import log_likelihoods
from ..models.model import Model
from ..numerics.splitmix import hash_each, mix
from ..numerics.weights import log_sum
from ..tracing.devices import in_blocks
from ..tracing.inputs import Array, as_size, is_traced, namespace, refuse_too_many
from ..tracing.loops import map_in_batches, on_cpu, transforming
from ..tracing.program import Program
from ..tracing.rows import map_rows

_BLOCK = 32


class Loo(Result):
    """How well each observation is predicted from the others.

    Attributes:
        elpd: The sum of their log predictive densities. Higher is better.
        error: Its standard error over data sets.
        pointwise: Its terms, in the shape of the observations. A row counts as often as its weight.
        parameters: The effective number of parameters.
        pareto_k: For each observation. Above 0.7 reweighting is unreliable.
        refitted: Which of those were left out by a new fit instead. If any other is, `ok` is false.
        counts: The weight of each observation.
        order: A hash of the observations in their order.
    """

    pointwise: Array
    pareto_k: Array
    elpd: Array
    error: Array
    parameters: Array
    refitted: Array
    counts: Array
    fingerprint: Array
    order: Array
    is_discrete: bool | None = eqx.field(static=True)

    def _problems(self) -> list[str]:
        rows = np.flatnonzero(~(self.pareto_k <= MAX_SHAPE) & ~self.refitted)
        if not len(rows):
            return ["The posterior itself failed its checks."]
        return [
            f"{len(rows)} of the observations, first at index {rows[0]}, sway the posterior too "
            f"much to be left out by reweighting (Pareto k up to {np.max(self.pareto_k):.2f}). "
            "A plain call refits up to `refits` of them, which needs a posterior without each. "
            "Raise refits=, or use a likelihood with heavier tails."
        ]

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.ok):
            return f"Loo({self._status()})"
        found = f"elpd={self.elpd:.2f} ± {self.error:.2f}, parameters={self.parameters:.1f}"
        return f"Loo({found}; {self._status()})"


def error_of_sum(terms: Array, counts: Array) -> Array:
    """The standard error of a sum over the last axis, whose terms each pool `counts` rows."""
    xp = namespace(terms, counts)
    mean = terms.sum(-1, keepdims=True) / counts.sum()
    return xp.sqrt(((terms - counts * mean) ** 2 / xp.where(counts > 0, counts, 1.0)).sum(-1))


@jax.jit
def _leave_out(log_weights: Array, fits: Array, portions: Array) -> tuple[Array, Array, Array]:
    """For each row of log likelihoods: the left-out and the fitted log density, and Pareto k.

    A row's portion is how much of it leaves: one copy, or all of a weight that is under 1.
    """

    def one(row: tuple[Array, Array]) -> tuple[Array, Array, Array]:
        fit = jnp.where(row[1] > 0, row[0], 0.0)
        ratios = jnp.where(log_weights > -jnp.inf, log_weights - row[1] * fit, -jnp.inf)
        smoothed, shape = smooth(ratios)
        left_out = jax.nn.logsumexp(jax.nn.log_softmax(smoothed) + fit)
        return left_out, jax.nn.logsumexp(log_weights + fit), jnp.where(row[1] > 0, shape, 0.0)

    # One by one, even weights skip a sort.
    return map_in_batches(one, (fits, portions), 1 if on_cpu() else _BLOCK)


def _in_order(values: Array) -> Array:
    values = namespace(values).ravel(values)
    return hash_each(values, mix(np.arange(len(values), dtype=np.uint64))).sum()


def _refit(model: Model, data: Any, program: Program, rows: Array, portions: Array) -> Array:
    """Each row's log density given the others, from a fit without it; NaN if that fails.

    It is the ratio of the evidences with and without the row. An average over the new draws would
    rest on the few that come near an outlier, so it serves only where there is no evidence.
    """

    def without(removed: Array) -> Posterior:
        with warnings.catch_warnings(action="ignore", category=InferenceWarning):
            return infer(jax.random.key(0), model._without(removed), data, progress=False)

    shape, densities = program.code.shapes.shape, []
    whole = without(np.zeros(shape))
    for row in rows:
        post = without(portions[row] * (np.arange(len(portions)) == row).reshape(shape))
        ratio = whole.log_evidence - post.log_evidence
        if portions[row] < 1 or not (whole.ok and np.isfinite(ratio)):
            values, weights = post._thinned(None)
            fits = map_rows(program, values).reshape(len(values), -1)[:, row]
            ratio = log_sum(np.log(weights[weights > 0]) + fits[weights > 0]) if post.ok else np.nan
        densities.append(ratio if post.ok else np.nan)
    return np.array(densities)


def loo(
    model: Any, post: Posterior, data: Any, *, draws: int | None = None, refits: int = 20
) -> Loo:
    """Estimate leave-one-out predictive accuracy from one fit (Vehtari, Gelman and Gabry 2017).

    Unlike the evidence, it is defined under an improper prior. Rank several with `compare`. A row
    with a weight is left out one copy at a time.

    Args:
        draws: Use only so many of the draws, to save time and memory.
        refits: If at most so many rows are too influential to reweight, a plain call fits the model
            again without each, by `infer`.
    """
    binding, refits = bind(post, model, data, "loo", True), as_size(refits, "refits", 0)
    program, (values, weights) = log_likelihoods(binding), post._thinned(draws)
    shape = program.code.shapes.shape
    refuse_too_many(len(values), int(np.prod(shape)), "loo")
    fits = map_rows(program, values).reshape(len(values), -1).T
    counts = model.weigh(np.ones(shape)).reshape(-1)
    portions = namespace(counts).minimum(counts, 1.0)
    with np.errstate(divide="ignore"):
        reweight = functools.partial(_leave_out, namespace(weights).log(weights))
    if transforming(fits, weights) or len(fits) < 2 * _BLOCK:
        parts = reweight(fits, portions)
    else:
        parts = in_blocks(reweight, fits.shape[:1], _BLOCK, fits, portions)
    left_out, fitted, pareto_k = parts if is_traced(parts) else map(np.array, parts)
    is_reliable, refitted = pareto_k <= MAX_SHAPE, np.zeros(len(fits), bool)
    if not is_traced(parts) and post.ok and 0 < np.sum(~is_reliable) <= refits:
        exact = _refit(model, data, program, rows := np.flatnonzero(~is_reliable), portions)
        refitted[rows] = np.isfinite(exact)
        left_out[refitted] = exact[np.isfinite(exact)]
    each = counts * left_out
    return Loo(
        ok=post.ok & (is_reliable | refitted).all(),
        pointwise=each.reshape(shape),
        pareto_k=pareto_k.reshape(shape),
        elpd=each.sum(),
        error=error_of_sum(each, counts),
        parameters=counts @ (fitted - left_out),
        refitted=refitted.reshape(shape),
        counts=counts.reshape(shape),
        fingerprint=post.fingerprint,
        order=_in_order(binding.data.observations) ^ _in_order(counts),
        is_discrete=post.is_discrete,
    )._warn()
