"""Profile-likelihood intervals.

The profile of a coordinate is the log likelihood maximised over all the others. An interval holds
the values at which twice its fall from the maximum is under the quantile of χ² with one degree of
freedom.
"""

import functools
from collections.abc import Callable, Iterable
from statistics import NormalDist
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy import optimize

from ..distributions.region import Region, single
from ..distributions.supports import Interval
from ..models.problem import Problem
from ..models.target import Target
from ..numerics.maximise import maximise
from ..numerics.newton import Status
from ..tracing.inputs import MASS, AnyArray, checked, is_traced
from .fit import Fit
from .modes import as_fitted

# How far from its estimate a logarithm or a logit goes before the interval counts as reaching its
# bound, and how often a step doubles for any other coordinate.
_REACH, _DOUBLINGS = 12.0, 30


class _Held(eqx.Module):
    """A target with one coordinate held at a value."""

    target: Target
    is_held: AnyArray
    value: AnyArray

    def prepare(self) -> Callable[[jax.Array], jax.Array]:
        log_density = self.target.prepare()
        return lambda x: log_density(jnp.where(self.is_held, self.value, x)) - self.is_held @ x**2

    @property
    def width(self) -> int:
        return self.target.width


def refit_problem(model: Any, fit: Fit, data: Any, function: str) -> tuple[Problem, np.ndarray]:
    """The problem that the fit solved, and its solution, moved off any boundary to search from."""
    if not isinstance(fit, Fit):
        raise TypeError(f"{function} needs a fit, as from bj.mle, not a {type(fit).__name__}.")
    if is_traced(fit, data) or np.ndim(fit.ok):
        raise TypeError(f"{function} needs one concrete fit. Call it outside jit and vmap.")
    if not fit.ok:
        raise ValueError(f"The fit failed its checks. {' '.join(fit.problems)}")
    fitted = as_fitted(model, fit.method, fit.nodes)
    problem = Problem(fitted, data, jacobian=False, prior=fit.method == "map")
    mismatch = ValueError(f"{function} needs the model and the data that the fit was made to.")
    if problem.free != fit.diagnostics.free or problem.fingerprint != fit.fingerprint:
        raise mismatch
    if problem.target.has_moving_supports:
        raise ValueError(f"{function} needs supports that do not depend on other parameters.")
    law, rows = fit._law(), fit._own_rows()
    point = np.array(law.loc)[rows]
    if not np.isclose(problem.target.heights(point[None])[0], fit.log_density, 1e-9, 1e-6):
        raise mismatch
    # The likelihood is level near a boundary, so a search starts where it has begun to fall.
    steps = np.outer(np.arange(0, 150, 0.25), [1, -1]).ravel()
    for axis in np.flatnonzero(~np.asarray(law.is_known)[rows]):
        line = np.tile(point, (len(steps), 1))
        line[:, axis] += steps
        falls = fit.log_density - problem.target.heights(line)
        point = line[np.argmax((falls > 0.02) & (falls < 0.2))]
    return problem, point


def _end(target: Target, axis: int, start: np.ndarray, step: float, level: float) -> float:
    """Where the profile falls to `level`, in the direction of `step`; infinite if it does not."""
    is_held = np.arange(len(start)) == axis

    @functools.cache
    def excess(value: float) -> float:
        held = _Held(target, is_held, np.array(value))
        best = maximise(held, ~is_held * start)
        if best.status in (Status.STALLED, Status.NOT_FINITE) and best.value < level:
            return -1e3 if best.status == Status.NOT_FINITE else np.nan
        return float(best.value) - level

    inner = start[axis]
    for _ in range(_DOUBLINGS):
        if np.isnan(gap := excess(outer := inner + step)):
            return np.nan
        if gap < 0:
            return optimize.brentq(excess, inner, outer, xtol=1e-7 * abs(step))
        if not target.is_real[axis] and abs(outer - start[axis]) > _REACH:
            break
        inner, step = outer, 2 * step if target.is_real[axis] else np.clip(2 * step, -3, 3)
    return np.sign(step) * np.inf


def profile(
    model: Any,
    fit: Fit,
    data: Any = None,
    *,
    names: Iterable[str] | None = None,
    mass: float = 0.95,
) -> dict[str, Region]:
    """Profile-likelihood intervals, which follow a skewed likelihood and may reach a boundary.

    They are for the function that the fit maximised, so under REML for the scales alone. An end is
    NaN if the search over the other parameters fails there.

    Args:
        names: Of the parameters wanted; by default all that are not on a simplex or ordered.

    >>> coin = bj.Model({"p": bj.Beta(1, 1)}, lambda params: bj.Binomial(20, params["p"]))
    >>> print(bj.profile(coin, bj.mle(coin, {"y": 0}), {"y": 0})["p"])
    [0, 0.0915691]
    """
    score = NormalDist().inv_cdf((1 + float(checked(mass, "mass", MASS))) / 2)
    problem, start = refit_problem(model, fit, data, "profile")
    law, free = fit._law(), problem.free
    supports = dict(zip(fit.layout.names, law.supports, strict=True))
    eligible = [name for name in free.names if isinstance(supports[name], Interval)]
    names = eligible if names is None else [names] if isinstance(names, str) else list(names)
    if not names or set(names) - set(eligible):
        raise ValueError(f"profile has intervals only for {eligible}, and none on a simplex.")
    steps = np.nan_to_num(np.asarray(law.sd())[fit._own_rows()], nan=0.5)
    steps = np.where(problem.target.is_real, score * steps, np.minimum(score * steps, 1.0))
    level, regions = float(fit.log_density) - score**2 / 2, {}
    for name in names:
        axes, ends = free.split(np.arange(free.size))[name], []
        for sign in (-1, 1):
            found = [_end(problem.target, i, start, sign * steps[i], level) for i in axes.ravel()]
            ends.append(supports[name].constrain(np.reshape(found, axes.shape)))
        regions[name] = single(*ends)
    return regions
