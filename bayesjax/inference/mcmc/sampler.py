"""From a plan to a checked posterior, and on to more careful plans while the checks fail."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ...models.problem import Problem
from ...models.target import Target
from ...numerics.newton import Status
from ...tracing.inputs import MASS, Array, as_size, checked, namespace, refuse_too_many
from ...tracing.loops import transforming
from ..convergence import convergence
from ..integration import finish
from ..survey import Survey, are_modes_covered, look_around, screen, survey, unsurveyed
from .bridge import bridge
from .chains import Host, Plan, Run, run_chains
from .kernels import Block
from .sampled import MAX_PARETO_K, MIN_ESS, ChainDiagnostics, SampledPosterior

# For a model this small, a second transition for each draw costs little beside the checks.
_CHEAP = 4096
_WINDOWS = np.array([25, 25, 50, 100, 150, 100])


class Request(NamedTuple):
    """What the caller asked for, whichever kernel runs."""

    chains: int = 4
    draws: int = 1000
    warmup: int | None = None
    target_accept: Any = None
    evidence: bool = False
    progress: bool = True
    ess: float = MIN_ESS

    def checked(self, target: Target) -> Request:
        chains, draws = as_size(self.chains, "chains"), as_size(self.draws, "draws", 10)
        refuse_too_many(chains * draws, target.free.size, "mcmc")
        rate = self.target_accept
        return self._replace(
            chains=chains,
            draws=draws,
            warmup=None if self.warmup is None else as_size(self.warmup, "warmup", 50),
            target_accept=None if rate is None else checked(rate, "target_accept", MASS),
        )

    def plan(self, name: str, target: Target, blocks: tuple[Block, ...] = ()) -> Plan:
        blocks, total = blocks or (Block(name),), self.warmup or _WINDOWS.sum()
        windows = tuple(np.diff(np.cumsum([0, *_WINDOWS]) * total // _WINDOWS.sum()))
        rates, thin = [], 2 if target.program.code.work <= _CHEAP else 1
        for block in blocks:
            size, rate = len(block.positions or range(target.free.size)), 0.95
            if not block.is_hamiltonian:
                rate = 0.234 + 0.206 / size
            # A random walk needs about 4 steps for each dimension to forget where it was.
            if block.kind == "metropolis" or (block.kind == "proposal" and name != "gibbs"):
                thin = max(thin, min(4 * size, 200))
            rates.append(rate if self.target_accept is None else self.target_accept)
        windows = (self.warmup or 60,) if name == "hmc" else windows
        return Plan(name, blocks, windows, tuple(rates), self.draws, thin)


@jax.custom_jvp
def _refuse_gradient(inputs: Any) -> Any:
    return inputs


@_refuse_gradient.defjvp
def _raise(*_: Any) -> Any:
    raise TypeError(
        "mcmc has no derivative, since it accepts and rejects. Use bj.sensitivity, or "
        "bj.quadrature, bj.importance or bj.laplace."
    )


def _is_near_normal(run: Run, pareto_k: Array) -> Array:
    """The screen before HMC, and a second look at the tails that its own draws reached."""
    xp = namespace(run.z)
    log_weights = run.statistics["lp"] + (run.z**2).sum(-1) / 2
    weights = xp.exp(log_weights - log_weights.mean())
    return (pareto_k < MAX_PARETO_K) & (weights.mean() * (1 / weights).mean() < 10)


def _nears_funnel(target: Target, found: Survey, points: Array) -> Array:
    """Whether the draws approach zero in a scale at which the density grows without limit.

    No step size reaches into that neck, and small ones only hide the divergences.
    """
    xp, main = namespace(points, found), found.main
    outward = np.repeat(target.outward, list(map(math.prod, target.free.shapes)))
    centre, logs = points.mean(0), outward[None] * points
    is_neck = outward * (centre - main.top) > 10
    is_near = logs.mean(0) - logs.min(0) > np.log(4)
    return xp.any(is_neck & is_near) & xp.asarray(main.search.status != Status.CONVERGED)


def _sample(
    plan: Plan,
    key: Array,
    target: Target,
    found: Survey,
    pareto_k: Array,
    mark: Array,
    chains: int,
    host: Host | None,
) -> tuple[SampledPosterior, Run]:
    xp, whitening, size, count = (
        np if host else jnp,
        found.main.whitening,
        target.free.size,
        found.count,
    )
    # A dense matrix has to be small, or cheap beside the model itself.
    if plan.name != "hmc" and size**2 > max(4096, 4 * target.program.code.work):
        whitening = whitening.diagonal()
    offsets = np.random.default_rng(0).uniform(-2, 2, (chains, size))
    starts = whitening.to_free(offsets) - whitening.loc[None]
    starts = starts + found.modes[xp.arange(chains) % xp.maximum(count, 1)]
    if not plan.has_gradients:  # a short step cannot leave a region of no density
        inside = target.heights(starts) > -np.inf
        starts = xp.where(inside[:, None], starts, found.main.top[None])
    modes = found.modes[:count] if host and count > 1 else None
    run = run_chains(plan, key, target, whitening, starts, modes, host)

    points, energy = run.whitening.to_free(run.z).reshape(-1, size), run.statistics["energy"]
    values = target.constrain(points).reshape(chains, plan.draws, -1)
    if not host:
        values = jnp.where(found.main.search.status == Status.NOT_FINITE, jnp.nan, values)
    diagnostics = ChainDiagnostics(
        **convergence(values)._asdict(),
        divergences=(run.statistics["diverging"] > 0).sum(),
        bfmi=((xp.diff(energy) ** 2).mean(1) / energy.var(1)).min(),
        pareto_k=pareto_k,
        near_normal=_is_near_normal(run, pareto_k)
        if plan.name == "hmc"
        else ~(_nears_funnel(target, found, points) & plan.has_gradients),
        modes=count,
        modes_mixed=are_modes_covered(
            found, run.whitening, points, np.full(len(points), 1 / len(points))
        ),
        step_size=run.step_size,
        search=found.main.search,
    )
    posterior = SampledPosterior(
        ok=functools.reduce(xp.logical_and, diagnostics.checks().values()),
        diagnostics=diagnostics,
        log_evidence=np.float64(np.nan),
        log_evidence_error=np.float64(np.nan),
        method=plan.name,
        **target.identity(mark),
        values=values,
        statistics=run.statistics,
    )
    return posterior, run


def _with_evidence(
    key: Array, target: Target, post: SampledPosterior, run: Run
) -> SampledPosterior:
    value, error = bridge(jax.random.fold_in(key, 1), target, run)
    valid = namespace(post.ok, error).where(post.diagnostics.search.is_improper, np.nan, 1.0)
    return dataclasses.replace(post, log_evidence=valid * value, log_evidence_error=valid * error)


def _escalate(plan: Plan, found: ChainDiagnostics, request: Request, first: Plan) -> Plan | None:
    """A more careful plan, if one could mend what failed."""
    passed, total = found.checks(), request.chains * plan.draws
    if not (
        passed["modes"] and passed["propriety"] and passed["normality"] and found.r_hat.max() < 1.2
    ):
        return None
    if found.divergences:
        is_worthwhile = found.divergences < total / 20
        pairs = zip(plan.blocks, plan.acceptance, strict=True)
        rates = tuple(max(rate, 0.99) if block.is_hamiltonian else rate for block, rate in pairs)
        return (
            plan._replace(acceptance=rates) if is_worthwhile and rates != plan.acceptance else None
        )
    if plan.thin == first.thin and total >= 2 * MIN_ESS and passed["bfmi"]:
        wanted = np.ceil(max(3 * MIN_ESS, 1.3 * request.ess) * plan.thin / found.ess)
        unit = plan.thin if plan.thin > 2 or not plan.has_gradients else 1
        return plan._replace(
            thin=int(np.clip(wanted, 4 * unit, (8 if plan.has_gradients else 16) * unit))
        )
    return None


def run_plans(
    key: Array, problem: Problem, found: Survey, plans: list[Plan], request: Request
) -> SampledPosterior:
    """In a plain call: HMC if it is first among the plans and safe, then the last, escalating."""
    target, key_data = problem.target, np.asarray(jax.random.key_data(key))
    pareto_k = screen(target, found.main, False) if plans[0].name == "hmc" else np.float64(np.nan)
    is_safe = pareto_k < MAX_PARETO_K and found.count == 1 and not found.main.search.is_improper
    plan: Plan | None = plans[0 if is_safe else -1]
    with Host(request.chains, request.progress) as host:
        while plan is not None:
            post, run = _sample(
                plan, key_data, target, found, pareto_k, problem.fingerprint, request.chains, host
            )
            if (post.ok and post.diagnostics.ess >= request.ess) or plans[-1].name == "hmc":
                break
            plan = (
                plans[-1]
                if plan.name == "hmc"
                else _escalate(plan, post.diagnostics, request, plans[-1])
            )
    return _with_evidence(key, target, post, run) if request.evidence else post


@jax.jit(static_argnums=(0, 1, 2, 3))
def _run_traced(
    shell: Plan,
    chains: int,
    evidence: bool,
    smooth: bool,
    rest: Any,
    key: Array,
    target: Target,
    start: Array,
    mark: Array,
) -> SampledPosterior:
    plan = shell._replace(blocks=rest[0], acceptance=rest[1])
    found = survey(target, start, traced=True) if smooth else unsurveyed(target, start)
    pareto_k = screen(target, found.main, True) if plan.name == "hmc" else jnp.nan
    post, run = _sample(plan, jax.random.key_data(key), target, found, pareto_k, mark, chains, None)
    return _with_evidence(key, target, post, run) if evidence else post


def run_traced(
    key: Array, problem: Problem, plan: Plan, request: Request, smooth: bool = True
) -> SampledPosterior:
    """Under a transformation: one plan, once."""
    rest, target, start = _refuse_gradient(
        ((plan.blocks, plan.acceptance), problem.target, problem.start)
    )
    shell = plan._replace(blocks=(), acceptance=())
    return _run_traced(
        shell,
        request.chains,
        request.evidence,
        smooth,
        rest,
        key,
        target,
        start,
        problem.fingerprint,
    )


@jax.jit
def _curvature_shape(target: Target, x: Array) -> Array:
    return jax.jvp(jax.grad(target.prepare()), (x,), (x,))[1]


def _is_differentiable(problem: Problem) -> bool:
    try:
        jax.eval_shape(_curvature_shape, problem.target, problem.start)
    except ValueError, TypeError, NotImplementedError:
        return False
    return True


def sample(key: Array, problem: Problem, plans: list[Plan], request: Request) -> SampledPosterior:
    """Run the plans, and warn if the result is not `ok`."""
    plan, target = plans[-1], problem.target
    smooth = any(block.is_hamiltonian for block in plan.blocks) or _is_differentiable(problem)
    with np.errstate(all="ignore"):
        if transforming(key, target, problem.start, plan.blocks):
            post = run_traced(key, problem, plan, request, smooth)
        else:
            found = look_around(problem) if smooth else unsurveyed(target, problem.start)
            post = run_plans(key, problem, found, plans, request)
        if request.evidence:
            post = dataclasses.replace(post, ok=post.ok & (post.log_evidence_error < np.inf))
    return finish(problem, post)
