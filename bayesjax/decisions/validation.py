"""Leave-one-out cross-validation by Pareto-smoothed importance sampling."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..inference.pareto import MAX_SHAPE, smooth
from ..inference.posterior import Posterior, bind, refuse_too_many
from ..inference.result import Result
from ..models.densities import log_likelihoods
from ..numerics.devices import in_blocks
from ..numerics.inputs import Array, is_traced, namespace
from ..numerics.loops import map_in_batches, on_cpu, transforming
from ..numerics.rows import map_rows

_BLOCK = 32


class Loo(Result):
    """How well each observation is predicted from the others.

    Attributes:
        elpd: The sum of their log predictive densities. Higher is better.
        error: Its standard error over data sets.
        pointwise: Its terms, in the shape of the observations.
        parameters: The effective number of parameters.
        pareto_k: For each observation. Above 0.7 its term is unreliable, and `ok` is false.
    """

    pointwise: Array
    pareto_k: Array
    elpd: Array
    error: Array
    parameters: Array
    fingerprint: Array

    def _problems(self) -> list[str]:
        rows = np.flatnonzero(~(self.pareto_k <= MAX_SHAPE))
        if not len(rows):
            return ["The posterior itself failed its checks."]
        return [
            f"{len(rows)} of the observations, first at index {rows[0]}, sway the posterior too "
            f"much to be left out by reweighting (Pareto k up to {np.max(self.pareto_k):.2f}). "
            "Refit without each, or use a likelihood with heavier tails."
        ]

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.ok):
            return f"Loo({self._status()})"
        found = f"elpd={self.elpd:.2f} ± {self.error:.2f}, parameters={self.parameters:.1f}"
        return f"Loo({found}; {self._status()})"


@jax.jit
def _leave_out(log_weights: Array, fits: Array) -> tuple[Array, Array, Array]:
    """For each row of log likelihoods: the left-out and the fitted log density, and Pareto k."""

    def one(fit: Array) -> tuple[Array, Array, Array]:
        smoothed, shape = smooth(jnp.where(log_weights > -jnp.inf, log_weights - fit, -jnp.inf))
        left_out = jax.nn.logsumexp(jax.nn.log_softmax(smoothed) + fit)
        return left_out, jax.nn.logsumexp(log_weights + fit), shape

    return map_in_batches(one, fits, 1 if on_cpu() else _BLOCK)  # even weights then skip a sort


def loo(model: Any, post: Posterior, data: Any, *, draws: int | None = None) -> Loo:
    """Estimate leave-one-out predictive accuracy from one fit (Vehtari, Gelman and Gabry 2017).

    Unlike the evidence, it is defined under an improper prior. Rank several with `compare`.

    Args:
        draws: Use only so many of the draws, to save time and memory.
    """
    program = log_likelihoods(bind(post, model, data, "loo", same_observations=True))
    shape, (values, weights) = program.code.shapes.shape, post._thinned(draws)
    refuse_too_many(len(values), int(np.prod(shape)), "loo")
    fits = map_rows(program, values).reshape(len(values), -1).T
    with np.errstate(divide="ignore"):
        log_weights = namespace(weights).log(weights)
    if transforming(fits, weights) or len(fits) < 2 * _BLOCK:
        found = _leave_out(log_weights, fits)
    else:
        found = in_blocks(lambda rows: _leave_out(log_weights, rows), fits.shape[:1], _BLOCK, fits)
    each, fitted, pareto_k = found if is_traced(found) else jax.device_get(found)
    return Loo(
        ok=post.ok & (pareto_k <= MAX_SHAPE).all(),
        pointwise=each.reshape(shape),
        pareto_k=pareto_k.reshape(shape),
        elpd=each.sum(),
        error=(len(each) * each.var()) ** 0.5,
        parameters=(fitted - each).sum(),
        fingerprint=post.fingerprint,
    )._warn()
