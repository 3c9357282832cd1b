"""How much a conclusion moves when the prior does."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..inference.importance import ImportanceDiagnostics, ImportancePosterior, importance
from ..inference.infer import infer
from ..inference.mcmc.route import mcmc
from ..inference.posterior import Posterior
from ..inference.quadrature import quadrature
from ..inference.result import Result
from ..models.problem import Problem
from ..numerics.weights import log_sum, normalise
from ..tracing.inputs import FINITE, Array, checked, is_traced
from ..tracing.rows import map_rows

# The sd of the change in log weights for a difference: a bias under 1%, and quantiles that move.
_TILT = 0.15


class Sensitivity(Result):
    """A posterior summary as a function of hyperparameters.

    Attributes:
        value: The summary at the given hyperparameters.
        gradient: For each of them, the derivative: the summary's shape, then its own.
        grid: The summary at each combination in `over`, which has an axis for each name; or None.
        grid_ok: Whether the fit at each passed its checks.
        post: The posterior at the given hyperparameters.
    """

    value: Any
    gradient: dict[str, Any]
    grid: Any
    grid_ok: Array
    post: Posterior
    at: dict[str, Array]
    over: dict[str, Array]

    def _problems(self) -> list[str]:
        failed = (
            f"{np.sum(~self.grid_ok)} of the fits on the grid failed their checks: see grid_ok."
        )
        return self.post.problems + [failed] * (not self.grid_ok.all())

    def __repr__(self) -> str:
        with np.printoptions(precision=5, threshold=12):
            shown = jax.tree.map(
                lambda x: np.array2string(np.asarray(x)), (self.value, self.gradient)
            )
            slopes = ", ".join(f"d/d {name} = {x}" for name, x in shown[1].items())
            return f"Sensitivity(value = {shown[0]}, {slopes}; {self._status()})"


def _by_reweighting(
    post: Posterior, bind: Callable[..., Problem], summary: Callable[..., Any], at: dict[str, Array]
) -> tuple[Any, dict[str, Any]]:
    """Central differences on one set of draws, reweighted for each nearby prior."""
    base, (values, weights) = bind(at), post._thinned(None)
    points = map_rows(base.trace(base.unconstrain), values)
    heights, used = base.target.heights(points), weights > 0

    def shifted(name: str, change: Array) -> tuple[Any, Array]:
        target = bind({**at, name: at[name] + change}).target
        return target, np.where(used, target.heights(points) - heights, 0.0)

    def summarise(name: str, change: Array) -> Any:
        target, gains = shifted(name, change)
        log_weights, found = np.log(weights) + gains, post.diagnostics
        checks = ImportanceDiagnostics(
            np.nan, found.ess, found.modes, found.modes_mixed, found.search
        )
        common = {x.name: getattr(post, x.name) for x in dataclasses.fields(Posterior)}
        common |= {"diagnostics": checks, "log_evidence": post.log_evidence + log_sum(log_weights)}
        return summary(
            ImportancePosterior(
                **common, points=target.constrain(points), masses=normalise(log_weights)
            )
        )

    def slope(name: str, unit: Array) -> Any:
        size = float(np.sum(unit * abs(at[name]))) or 1.0
        rates = shifted(name, 1e-6 * size * unit)[1] / (1e-6 * size)
        step = _TILT / np.sqrt(weights @ (rates - weights @ rates) ** 2 + 1e-300)
        step = min(step, 0.05 * size) if np.sum(unit * at[name]) or step > 1e100 else step
        ends = summarise(name, step * unit), summarise(name, -step * unit)
        return jax.tree.map(lambda a, b: (np.asarray(a) - np.asarray(b)) / (2 * step), *ends)

    def derivative(name: str, x: Array) -> Any:
        slopes = [slope(name, unit.reshape(x.shape)) for unit in np.eye(x.size)]
        return jax.tree.map(lambda *s: np.stack(s, -1).reshape(s[0].shape + x.shape), *slopes)

    return summary(post), {name: derivative(name, np.asarray(x)) for name, x in at.items()}


def sensitivity(
    key: Array,
    make_model: Callable[..., Any],
    data: Any,
    summary: Callable[[Posterior], Any],
    *,
    at: Mapping[str, Any],
    over: Mapping[str, Any] | None = None,
    accuracy: float = 0.01,
) -> Sensitivity:
    """The derivative of a posterior summary in the prior's hyperparameters, and its values nearby.

    The route is the one that `infer` takes at `at`. Under quadrature the derivative is by autodiff,
    and otherwise from reweighting the draws. The grid is one compiled call of the same route.

    Args:
        make_model: From hyperparameters, as keywords, to a model.
        summary: From a posterior to an array, or a pytree of them, such as
            `lambda post: post["beta"].quantile(0.975)`.
        at: The hyperparameters at which to differentiate.
        over: For some of them, values to try in all combinations.
        accuracy: As for `infer`.
    """
    if not isinstance(at, Mapping) or not at or not set(over or ()) <= set(at):
        raise ValueError("at must be a dict of hyperparameters that includes every name in over.")
    at = {name: checked(value, f"at[{name!r}]", FINITE) for name, value in at.items()}
    if is_traced(at, data):
        raise TypeError("sensitivity is a plain call. Under a transformation, use jax.grad itself.")
    post = infer(key, make_model(**at), data, accuracy=accuracy)

    def fit(given: dict[str, Array]) -> tuple[Any, Array]:
        model = make_model(**given)
        if post.method == "quadrature" and post.diagnostics.modes < 2:
            found: Posterior = quadrature(model, data)
        elif post.method == "importance" and post.diagnostics.modes < 2:
            found = importance(key, model, data, draws=len(post._pooled()))
        else:
            found = mcmc(key, model, data, evidence=post.proper is not False)
        return summary(found), found.ok

    is_exact = post.method == "quadrature" and post.diagnostics.modes < 2
    if is_exact:
        # Each hyperparameter's derivative as a whole summary, and not the other way round.
        slopes, is_exact = jax.jacfwd(fit, has_aux=True)(at)
        value = summary(post)
        gradient = jax.tree.transpose(jax.tree.structure(value), jax.tree.structure(at), slopes)
    if not is_exact:
        with np.errstate(divide="ignore", invalid="ignore"):
            value, gradient = _by_reweighting(
                post, lambda h: Problem(make_model(**h), data), summary, at
            )

    grid, grid_ok, axes = None, np.ones(0, bool), {}
    if over:
        axes = {name: checked(values, f"over[{name!r}]", FINITE) for name, values in over.items()}
        shape = tuple(map(len, axes.values()))
        indices = np.indices(shape).reshape(len(shape), -1)
        rows = {name: jnp.asarray(x)[i] for (name, x), i in zip(axes.items(), indices, strict=True)}
        found = jax.vmap(lambda row: fit(at | row))(rows)
        grid, grid_ok = jax.tree.map(lambda x: np.asarray(x).reshape(shape + x.shape[1:]), found)
    result = Sensitivity(post.ok & grid_ok.all(), value, gradient, grid, grid_ok, post, at, axes)
    return result._warn() if post.ok else result
