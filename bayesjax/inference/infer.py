"""`infer`: the cheapest route that passes its checks."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..models.model import AbstractModel
from ..models.problem import Problem
from ..tracing.inputs import MASS, Array, as_key, checked, refuse_too_many
from ..tracing.loops import transforming
from .importance import sample_near_modes
from .integration import finish
from .mcmc.route import automatic_plans
from .mcmc.sampler import Request, run_plans, run_traced
from .posterior import Posterior
from .quadrature import DRAWS, integrate_near_modes, integrate_traced_target, without_parameters
from .survey import look_around

# Above the first, grids cost more than draws; above the second, importance weights degenerate.
_MAX_GRID, _MAX_WEIGHTED = 2, 100


def _because(post: Posterior, reason: str, ess: float) -> Posterior:
    """The result with its reason, and `ok` only if its draws are worth `ess`."""
    is_accurate = post.diagnostics.ess >= ess
    return dataclasses.replace(post, ok=post.ok & is_accurate, reason=reason)


def _try_routes(key: Array, problem: Problem, request: Request) -> Posterior:
    target, size, mark, ess = (
        problem.target,
        problem.target.free.size,
        problem.fingerprint,
        request.ess,
    )
    found, failed = look_around(problem), []
    is_hopeless = bool(found.main.search.is_conclusive or not found.is_complete)
    if size > _MAX_GRID:
        failed.append(f"quadrature is slower above {_MAX_GRID} parameters")
    elif not is_hopeless:
        draws = DRAWS * math.ceil(3 * ess / DRAWS)
        grid = integrate_near_modes(target, found, mark, None, draws)
        if (
            post := _because(grid, "Chose quadrature, the cheapest for so few parameters.", ess)
        ).ok:
            return post
        failed.append("quadrature failed its checks")
    if size > _MAX_WEIGHTED:
        failed.append(f"importance sampling degenerates above {_MAX_WEIGHTED}")
    else:
        weighted = sample_near_modes(
            key, target, found, mark, 250 * math.ceil(1.3 * ess / 250), ess
        )
        if is_hopeless:
            return _because(weighted, "No route can succeed.", ess)
        post = _because(weighted, f"Chose importance sampling: {failed[0]}.", ess)
        if post.ok and post.diagnostics.pareto_k < 0.5:
            return post
        failed.append("the importance weights were too uneven")
    chains = run_plans(key, problem, found, automatic_plans(target, request), request)
    return _because(chains, f"Chose MCMC: {', and '.join(failed)}.", ess)


def infer(
    key: Array,
    model: AbstractModel,
    data: Any = None,
    *,
    accuracy: float = 0.02,
    init: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Posterior:
    """The posterior and its evidence, by the cheapest route that passes its checks.

    A plain call tries quadrature for up to 2 parameters, importance sampling for up to 100, and
    then MCMC. Under a transformation it takes quadrature for up to 2, and else NUTS. `post.method`
    says which ran, and `post.reason` why.

    Args:
        accuracy: The greatest Monte Carlo error of a mean, in posterior standard deviations. The
            draws have to be worth 1 / accuracy² independent ones, which by default is 2,500.
        init: Where the search for the modes begins.
        progress: Whether MCMC that takes over two seconds shows a bar.
    """
    key, problem = as_key(key), Problem(model, data, init, allow_empty=True)
    target, size = problem.target, problem.target.free.size
    if size == 0:
        known = dataclasses.replace(without_parameters(problem), reason="Nothing is unknown.")
        return finish(problem, known)
    ess = max(float(checked(accuracy, "accuracy", MASS)) ** -2, 400)
    refuse_too_many(math.ceil(4 * ess), size, "infer at this accuracy")
    request = Request(
        draws=1000 * math.ceil(ess / 1500), evidence=True, progress=progress, ess=ess
    ).checked(target)
    if not transforming(key, target, problem.start):
        with np.errstate(all="ignore"):
            return finish(problem, _try_routes(key, problem, request))
    if size <= _MAX_GRID:
        options = None, DRAWS * math.ceil(3 * ess / DRAWS), None
        post = integrate_traced_target(target, problem.start, problem.fingerprint, *options)
    else:
        plan = request.plan("nuts", target)
        post = run_traced(key, problem, plan._replace(thin=plan.thin + 1), request)
    reason = "Chosen by the number of parameters, under a transformation."
    return finish(problem, _because(post, reason, ess))
