"""`mcmc`: the cheapest sampler that is safe, and more careful ones while the checks fail."""

import functools
from collections.abc import Mapping
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ...models.model import AbstractModel
from ...models.target import Problem, Target
from ...numerics.compiling import Compiled
from ...numerics.inputs import MASS, Array, as_key, as_size, checked, namespace
from ...numerics.loops import transforming
from ...numerics.maximise import DENSE_LIMIT
from ...numerics.newton import Status
from ..convergence import convergence
from ..modes import check_finite
from . import kernels
from .chains import Host, Plan, Run, run_chains
from .sampled import MAX_PARETO_K, MIN_ESS, ChainDiagnostics, SampledPosterior
from .survey import Survey, survey

MAX_STORED = 2**28
# For a model this small, a second transition for each draw costs little beside the checks.
_CHEAP = 4096
_WINDOWS = np.array([25, 25, 50, 100, 150, 100])


@Compiled
def _constrain(target: Target, x: Array) -> Array:
    evaluate = target.program.prepare()
    return jax.vmap(jax.vmap(lambda x: evaluate(x).values))(x)


@jax.custom_jvp
def _refuse_gradient(inputs: Any) -> Any:
    return inputs


@_refuse_gradient.defjvp
def _raise(*_: Any) -> Any:
    raise TypeError("mcmc has no derivative, since it accepts and rejects. Use bj.laplace.")


def _is_near_normal(run: Run, found: Survey) -> Array:
    """The screen before HMC, and a second look at the tails that its own draws reached."""
    xp = namespace(run.z)
    log_weights = run.statistics["lp"] + (run.z**2).sum(-1) / 2
    weights = xp.exp(log_weights - log_weights.mean())
    return (found.pareto_k < MAX_PARETO_K) & (weights.mean() * (1 / weights).mean() < 10)


def _are_modes_mixed(run: Run, found: Survey) -> Array:
    """Whether each mode with an estimated 1% of the mass has a tenth of that share of the draws."""
    xp = namespace(run.z)
    if xp is np and found.shares[1] == 0:
        return np.True_
    modes = run.whitening.from_free(found.modes)
    closeness = run.z @ modes.T - (modes**2).sum(1)[None, None] / 2
    nearest = xp.argmax(xp.where(found.shares[None, None] > 0, closeness, -np.inf), -1)
    visits = (nearest[..., None] == xp.arange(len(modes))[None, None]).mean((0, 1))
    return ((visits >= found.shares / 10) | (found.shares < 0.01)).all()


def _sample(
    plan: Plan, key: Array, problem: Problem, found: Survey, chains: int, host: Host | None
) -> SampledPosterior:
    xp, target, whitening = np if host else jnp, problem.target, found.main.whitening
    size, count = target.free.size, (found.shares > 0).sum()
    # A dense matrix has to be small, or cheap beside the model itself.
    if plan.kernel is kernels.nuts and size**2 > max(4096, 4 * target.program.code.work):
        whitening = whitening.diagonal()
    offsets = np.random.default_rng(0).uniform(-2, 2, (chains, size))
    starts = whitening.to_free(offsets) - whitening.loc[None]
    starts = starts + found.modes[xp.arange(chains) % xp.maximum(count, 1)]
    modes = found.modes[:count] if host and count > 1 else None
    run = run_chains(plan, key, target, whitening, starts, modes, host)

    values = _constrain(target, run.whitening.to_free(run.z))
    if not host:
        values = jnp.where(found.main.search.status == Status.NOT_FINITE, jnp.nan, values)
    energy = run.statistics["energy"]
    diagnostics = ChainDiagnostics(
        **convergence(values)._asdict(),
        divergences=(run.statistics["diverging"] > 0).sum(),
        bfmi=((xp.diff(energy) ** 2).mean(1) / energy.var(1)).min(),
        pareto_k=found.pareto_k,
        near_normal=_is_near_normal(run, found) if plan.kernel is kernels.hmc else np.True_,
        modes=count,
        modes_mixed=_are_modes_mixed(run, found),
        step_size=run.step_size,
        search=found.main.search,
    )
    return SampledPosterior(
        ok=functools.reduce(xp.logical_and, diagnostics.checks().values()),
        diagnostics=diagnostics,
        log_evidence=np.float64(np.nan),
        log_evidence_error=np.float64(np.nan),
        fingerprint=problem.fingerprint,
        proper=problem.proper,
        method=plan.kernel.__name__,
        layout=target.layout,
        values=values,
        statistics=run.statistics,
    )


def _escalate(plan: Plan, found: ChainDiagnostics, total: int) -> Plan | None:
    """A more careful plan for NUTS, if one could mend what failed."""
    if not found.checks()["modes"] or not found.r_hat.max() < 1.2:
        return None
    if found.divergences:
        is_worthwhile = plan.acceptance < 0.99 and found.divergences < total / 20
        return plan._replace(acceptance=0.99) if is_worthwhile else None
    if plan.thin <= 2 and total >= 2 * MIN_ESS and found.checks()["bfmi"]:
        return plan._replace(thin=int(np.clip(np.ceil(3 * MIN_ESS * plan.thin / found.ess), 4, 8)))
    return None


def mcmc(
    key: Array,
    model: AbstractModel,
    data: Any = None,
    *,
    method: Literal["auto", "hmc", "nuts"] = "auto",
    chains: int = 4,
    draws: int = 1000,
    warmup: int | None = None,
    target_accept: float | None = None,
    init: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> SampledPosterior:
    """Sample the posterior with BlackJAX, with nothing to tune.

    A plain call finds the modes and tests the Laplace approximation. If there is one mode and it
    is nearly normal, HMC runs in the coordinates that the Hessian whitens. Otherwise, or if a check
    fails, adapted NUTS runs, with jumps between any separate modes; then with smaller steps after
    divergences, or for longer if it mixed slowly. Under `jit` or `vmap`, "auto" is one run of NUTS.

    Args:
        method: "hmc" or "nuts" forces that kernel. `ok` still reports the checks.
        chains: The number of chains.
        draws: The number kept from each chain.
        warmup: The number discarded from each: by default 60 for HMC and 450 for NUTS.
        target_accept: The acceptance rate to adapt to: by default 0.95.
        init: Where the search for the modes begins.
        progress: Whether a plain call that takes over two seconds shows a bar.
    """
    key_data, problem = jax.random.key_data(as_key(key)), Problem(model, data, init)
    chains, draws = as_size(chains, "chains"), as_size(draws, "draws", 10)
    target, size = problem.target, problem.target.free.size
    if method not in ("auto", "hmc", "nuts"):
        raise ValueError(f"method must be 'auto', 'hmc' or 'nuts', but is {method!r}.")
    if method == "hmc" and size > DENSE_LIMIT:
        raise ValueError(
            f"method='hmc' needs the dense Hessian, and takes at most {DENSE_LIMIT} parameters, "
            f"but this model has {size}. Use 'auto' or 'nuts'."
        )
    if chains * draws * size > MAX_STORED:
        raise ValueError(
            f"{chains} chains × {draws} draws × {size} parameters is more than the {MAX_STORED:,} "
            "numbers that mcmc stores. Ask for fewer draws."
        )
    hmc, nuts = (
        Plan(kernels.hmc, (60,), 0.95, draws),
        Plan(kernels.nuts, tuple(_WINDOWS), 0.95, draws),
    )
    if target.program.code.work <= _CHEAP:
        hmc, nuts = hmc._replace(thin=2), nuts._replace(thin=2)
    if warmup is not None:
        warmup = as_size(warmup, "warmup", 50)
        windows = tuple(np.diff(np.cumsum([0, *_WINDOWS]) * warmup // _WINDOWS.sum()))
        hmc, nuts = hmc._replace(windows=(warmup,)), nuts._replace(windows=windows)
    if target_accept is not None:
        acceptance = checked(target_accept, "target_accept", MASS)
        hmc, nuts = hmc._replace(acceptance=acceptance), nuts._replace(acceptance=acceptance)

    if transforming(key_data, target, problem.start):
        problem.target, start = _refuse_gradient((target, problem.start))
        found = survey(problem.target, start, traced=True, screen=method == "hmc")
        return _sample(hmc if method == "hmc" else nuts, key_data, problem, found, chains, None)

    with np.errstate(all="ignore"), Host(chains, progress) as host:
        found = survey(target, problem.start, False, method != "nuts" and size <= DENSE_LIMIT)
        check_finite(problem, found.main.search.status)
        is_safe = found.pareto_k < MAX_PARETO_K and found.shares[1] == 0
        plan: Plan | None = hmc if method == "hmc" or is_safe else nuts
        while plan is not None:
            posterior = _sample(plan, np.asarray(key_data), problem, found, chains, host)
            if posterior.ok or method == "hmc":
                break
            plan = nuts if plan is hmc else _escalate(plan, posterior.diagnostics, chains * draws)
    return posterior._warn()
