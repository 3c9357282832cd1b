"""Adaptive quadrature of a posterior with few parameters."""

from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..distributions.base import Distribution
from ..distributions.gridded import Gridded
from ..distributions.mixture import Mixture
from ..distributions.supports import Interval, Support
from ..models.binding import Layout
from ..models.model import AbstractModel
from ..models.problem import Problem
from ..models.target import Target
from ..numerics.newton import Status
from ..numerics.weights import keep_weighty, log_sum, normalise
from ..tracing.inputs import POSITIVE, Array, as_size, checked, namespace, on_host, refuse_too_many
from ..tracing.loops import transforming
from ..tracing.rows import map_rows
from .grids import (
    MAX_POINTS,
    Heights,
    Integral,
    first_grid,
    integrate,
    integrate_traced,
    scatter_points,
)
from .integration import finish
from .peaks import Peak
from .posterior import Posterior
from .search import Search
from .survey import MAX_MODES, Survey, look_around, separate_peaks, survey
from .weighted import WeightedPosterior
from .whitening import Whitening

MAX_DIMENSION = 6
GOAL, MAX_ERROR, DRAWS = 1e-6, 1e-3, 8192
_LADDER = 2.0 ** np.arange(-40, 41)


class QuadratureDiagnostics(eqx.Module):
    """Attributes:
    tolerance: The greatest error in the log evidence that counts as `ok`.
    roughness: A rough error of the marginals' probabilities, which has to stay under 0.001.
    points: How many nodes were evaluated.
    ess: What the draws behind `map`, `prob` and `sample` would be worth if they were random.
    modes: The number of modes found that have real mass.
    modes_mixed: Whether each has its own grid.
    search: How the search for the main mode ended.
    """

    tolerance: Array
    roughness: Array
    points: Array
    ess: Array
    modes: Array
    modes_mixed: Array
    search: Search


class QuadraturePosterior(WeightedPosterior):
    """Smooth marginals from grids, and evenly spread weighted draws for everything else."""

    marginals: Gridded | None  # of the unconstrained coordinates, batched as (coordinates, modes)
    shares: Array  # of the modes
    supports: tuple[Support | None, ...]  # None where a grid does not give the marginal
    free: Layout = eqx.field(static=True)

    def _marginal(self, name: str) -> Distribution:
        support: Any = self.supports[self.names.index(name)]
        if support is None:
            return self._from_draws(name)
        rows = self.free.split(np.arange(self.free.size))[name]
        return _constrained(
            jax.tree.map(lambda x: on_host(x)[rows], self.marginals), support, self.shares
        )

    _statistics = Posterior._statistics

    def _describe(self) -> str:
        modes = f" around {self.diagnostics.modes} modes" if self.diagnostics.modes > 1 else ""
        evidence = f"log evidence {self.log_evidence:.6f} ± {self.log_evidence_error:.1g}"
        return f"Quadrature{modes}" + f", {evidence}" * (self.proper is not False)

    def _problems(self) -> list[str]:
        found = self.diagnostics
        if found.search.is_conclusive:
            return found.search.problems()
        if not found.modes_mixed:
            return [
                f"The posterior has {found.modes} or more separate modes. quadrature takes "
                f"{MAX_MODES - 1} in a plain call, and one under jit, vmap or grad."
            ]
        if self.log_evidence_error <= found.tolerance and found.roughness <= MAX_ERROR:
            return self._short_of_accuracy()
        return [
            f"The grids did not settle: the error is about {self.log_evidence_error:.1g} in the "
            f"log evidence and {found.roughness:.1g} in the marginals. The posterior may "
            "be improper, "
            "or have a sharp bend, a hard limit that its supports do not declare, or mass within "
            "rounding of a bound. Use bj.mcmc, or under a transformation raise nodes."
        ]


@jax.jit
def _constrained(free: Gridded, support: Interval, shares: Array) -> Distribution:
    def fill(bound: Array) -> Array:
        return (
            None
            if bound is None
            else jnp.broadcast_to(jnp.asarray(bound)[..., None], free.batch_shape)
        )

    parts = free.centre, free.scale, free.start, free.step, free.table
    each = Gridded(*parts, fill(support.lower), fill(support.upper))
    return each[..., 0] if len(shares) == 1 else Mixture(shares, each)


def _frame(target: Target, peak: Peak) -> Whitening:
    """The peak's whitening, rescaled where the curvature says little, as at a kink or a cliff."""
    xp, (_, matrix, inverse) = namespace(peak), peak.whitening
    offsets = (np.stack([-_LADDER, _LADDER])[..., None, None] * matrix[None, None]).reshape(
        -1, len(matrix)
    )
    drops = peak.height - target.heights(peak.top[None] + offsets).reshape(2, len(_LADDER), -1)
    # A normal density has first fallen by 3 at the rung of 4 standard deviations.
    factor = xp.asarray(_LADDER)[xp.argmax(drops > 3, 1)].max(0) / 4
    factor = xp.where(peak.log_mass > -np.inf, xp.minimum(factor, 1.0), factor)
    return Whitening(peak.top, matrix * factor[:, None], inverse / factor[None])


def _share_of(target: Target, peaks: list[Peak], index: int) -> Heights:
    """One mode's part of the density, in proportion to normal laws at them all."""
    if len(peaks) == 1:
        return target.heights

    def heights(points: Array) -> Array:
        near = [p.height - (p.whitening.from_free(points) ** 2).sum(1) / 2 for p in peaks]
        return target.heights(points) + (near[index] - log_sum(np.stack(near), 0))

    return heights


def _tabulate(integral: Integral, axis: Array) -> tuple[Array, ...]:
    grid = integral.sweep.grid
    return grid.loc[axis], grid.matrix[0, axis], *integral.span, integral.table


def _around(
    heights: Heights,
    fixed: Heights | None,
    frame: Whitening,
    goal: float,
    nodes: int | None,
    frugal: bool,
) -> tuple[Integral, tuple[Array, ...]]:
    """One mode's first grid with the error of them all, and the marginal that each grid gives."""
    size = len(frame.loc)
    if fixed is None:
        first = integrate(heights, first_grid(frame, 0), goal, None, frugal)
        rest = (first_grid(frame, axis) for axis in range(1, size))
        each = [first, *(integrate(heights, x, goal, first.sweep.log_total, frugal) for x in rest)]
        parts = [
            (x.sweep.log_total, x.roughness, x.points, _tabulate(x, i)) for i, x in enumerate(each)
        ]
        totals, roughness, points, tables = jax.tree.map(lambda *x: np.stack(x), *parts)
    else:
        every = jax.lax.map(
            lambda axis: integrate_traced(heights, fixed, first_grid(frame, axis), nodes),
            jnp.arange(size),
        )
        first, tables = (
            jax.tree.map(lambda x: x[0], every),
            jax.vmap(_tabulate)(every, jnp.arange(size)),
        )
        totals, roughness, points = every.sweep.log_total, every.roughness, every.points
    roughness = (roughness + abs(totals - totals[0])).max()
    return first._replace(roughness=roughness, points=points.sum()), tables


def integrate_near_modes(
    target: Target,
    found: Survey,
    fingerprint: Array,
    tolerance: float | None = None,
    draws: int = DRAWS,
    nodes: int | None = None,
    frugal: bool = False,
) -> QuadraturePosterior:
    """With `frugal`, for a density that is costly but known to be smooth, it takes few points."""
    aim = 3e-4 if frugal else GOAL
    traced = transforming(target, found)
    xp, search, (peaks, _) = jnp if traced else np, found.main.search, separate_peaks(target, found)
    fixed = jax.lax.stop_gradient(target) if traced else target
    # There is nothing to refine toward if the integral is infinite.
    goal = np.inf if not traced and search.is_conclusive else min(tolerance or aim, aim)
    integrals, tables, points, log_weights = [], [], [], []
    for index, peak in enumerate(peaks):
        heights = _share_of(target, peaks, index)
        is_trusted = frugal and not traced and peak.log_mass > -np.inf
        frame = peak.whitening if is_trusted else _frame(fixed, peak)
        integral, table = _around(
            heights, fixed.heights if traced else None, frame, goal, nodes, frugal
        )
        sweep = jax.lax.stop_gradient(integral.sweep) if traced else integral.sweep
        is_costly = (
            not traced
            and target.width > 2000
            and integral.error < GOAL
            and np.isfinite(sweep.logs).all()
        )
        spread, ratios = scatter_points(
            sweep._replace(logs=integral.sweep.logs),
            -(-draws // len(peaks)),
            None if frugal or is_costly else heights,
        )
        log_weights.append(ratios - log_sum(ratios) + integral.sweep.log_total)
        integrals.append(
            (integral.sweep.log_total, integral.error, integral.roughness, integral.points)
        )
        tables.append(table)
        points.append(spread)

    valid = xp.where(search.is_improper | (search.status == Status.NOT_FINITE), np.nan, 1.0)
    totals, errors, roughness, evaluated = map(xp.stack, zip(*integrals, strict=True))
    shares, weights = valid * normalise(totals), valid * normalise(xp.concatenate(log_weights))
    spread = keep_weighty(xp.concatenate(points), weights)
    values = target.constrain(spread)
    # Where a value rounds to its bound, the density is lost; and about as much mass lies beyond.
    rounded = ((target.constrain(spread + 0.3) == values) & (abs(values) < 1e14)).any(1)
    error = shares @ errors + weights @ rounded + 1e-15 * abs(totals).max()
    roughness = shares @ roughness
    mixed, limit = (
        (found.count <= len(peaks)) & found.is_complete,
        np.float64(tolerance or MAX_ERROR),
    )
    ess = 1 / (weights**2).sum()
    supports = _supports(target.program, found.main.top)
    return QuadraturePosterior(
        ok=mixed & (error <= limit) & (roughness <= MAX_ERROR),
        diagnostics=QuadratureDiagnostics(
            limit, roughness, evaluated.sum(), ess, found.count, mixed, search
        ),
        log_evidence=valid * log_sum(totals),
        log_evidence_error=error,
        method="quadrature",
        **target.identity(fingerprint),
        points=valid * values,
        masses=weights,
        marginals=Gridded(
            *[valid * xp.stack(x, 1) for x in zip(*tables, strict=True)] + [None] * 2
        ),
        shares=shares,
        supports=supports,
        free=target.free,
    )


def _supports(program: Any, point: Array) -> tuple[Support | None, ...]:
    """The supports that are fixed intervals, and None for the others."""
    moving = program.code.varies.supports
    found = _all_supports(program, point) if jax.tree.leaves(moving) else moving
    is_box = (isinstance(x, Interval) and not any(jax.tree.leaves(x)) for x in moving)
    return tuple(support if keep else None for support, keep in zip(found, is_box, strict=True))


@jax.jit
def _all_supports(program: Any, point: Array) -> tuple[Support, ...]:
    return program.prepare()(point).supports


@jax.jit(static_argnums=(3, 4, 5))
def integrate_traced_target(
    target: Target, start: Array, mark: Array, *options: Any
) -> QuadraturePosterior:
    found = survey(*jax.lax.stop_gradient((target, start)), traced=True)
    return integrate_near_modes(target, found, mark, *options)


def without_parameters(problem: Problem) -> QuadraturePosterior:
    """The evidence of a model with nothing to integrate, such as a point null."""
    target, nothing, zero = problem.target, np.zeros((1, 0)), np.float64(0)
    log_evidence = map_rows(target, nothing)[0]
    status = namespace(log_evidence).where(log_evidence == log_evidence, 1, Status.NOT_FINITE)
    search = Search.ended(status, target.free)
    return QuadraturePosterior(
        ok=status == Status.CONVERGED,
        diagnostics=QuadratureDiagnostics(
            zero, zero, zero + 1, zero + np.inf, zero, np.True_, search
        ),
        log_evidence=log_evidence,
        log_evidence_error=zero,
        method="quadrature",
        **target.identity(problem.fingerprint),
        points=nothing,
        masses=np.ones(1),
        marginals=None,
        shares=np.ones(1),
        supports=(None,) * len(target.layout.names),
        free=target.free,
    )


def quadrature(
    model: AbstractModel,
    data: Any = None,
    *,
    tolerance: float | None = None,
    draws: int = DRAWS,
    nodes: int | None = None,
    init: Mapping[str, Any] | None = None,
) -> QuadraturePosterior:
    """Integrate a posterior with up to six parameters, on grids centred and scaled at its modes.

    A plain call fits each grid's extent and adds nodes until the evidence settles. The marginals
    are smooth. The result is differentiable in the data and hyperparameters.

    Args:
        tolerance: The error in the log evidence to reach. By default the aim is 1e-6, and `ok`
            needs 1e-3.
        draws: The number of evenly spread points behind `map`, `prob` and `sample`.
        nodes: Under a transformation, the fixed number of nodes on an axis.
        init: Where the search for the modes begins.

    >>> model = bj.Model({"p": bj.Beta(1, 1)}, lambda params: bj.Binomial(20, params["p"]))
    >>> print(f"{bj.quadrature(model, {'y': 4}).log_evidence:.6f}")
    -3.044522
    """
    problem = Problem(model, data, init, allow_empty=True)
    target, size = problem.target, problem.target.free.size
    if size > MAX_DIMENSION:
        raise ValueError(
            f"quadrature takes at most {MAX_DIMENSION} parameters, but this model has {size}. "
            "Use bj.infer."
        )
    tolerance = None if tolerance is None else float(checked(tolerance, "tolerance", POSITIVE))
    refuse_too_many(4 * as_size(draws, "draws", 100), size, "quadrature")
    if nodes is not None and as_size(nodes, "nodes", 8) ** size > 4 * MAX_POINTS:
        raise ValueError(f"{nodes} nodes on {size} axes are more than {4 * MAX_POINTS:,} points.")
    if size == 0:
        return finish(problem, without_parameters(problem))
    if transforming(target, problem.start):
        post = integrate_traced_target(
            target, problem.start, problem.fingerprint, tolerance, draws, nodes
        )
        return finish(problem, post)
    with np.errstate(all="ignore"):
        found = look_around(problem)
        return finish(
            problem, integrate_near_modes(target, found, problem.fingerprint, tolerance, draws)
        )
