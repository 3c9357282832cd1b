"""A mode with its curvature, and the check that the density around it has a finite integral."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ..models.target import Target
from ..numerics.linalg.dense import solve_cholesky
from ..numerics.maximise import DENSE_LIMIT, maximise
from ..numerics.newton import LEAST_DAMPING, Optimum, Status, scatter
from ..tracing.inputs import Array
from ..tracing.loops import select, while_loop
from .search import Search, assess
from .whitening import Whitening, from_curvature

_MAX_RAYS, _MAX_SCALES = 200, 8


class Peak(NamedTuple):
    whitening: Whitening
    top: Array  # where the search ended
    height: Array
    log_mass: Array  # by the Laplace approximation; -inf if this is no proper maximum
    heading: Array  # after a failed search, the direction in which the density is flattest
    is_bare: Array  # whether some coordinate has no curvature at all
    is_identified: Array  # whether those that do not run to a limit keep their curvature there
    search: Search
    cholesky: Array  # of minus the Hessian where the search ended, or its rough diagonal


class _Pinned(eqx.Module):
    """A target with stiff springs that can hold some coordinates at the start of a search."""

    target: Target
    stiffness: Array
    anchor: Array

    def _pin(self, log_density: Callable[[Array], Array]) -> Callable[[Array], Array]:
        return lambda x: log_density(x) - jnp.sum(self.stiffness * (x - self.anchor) ** 2) / 2

    def prepare(self) -> Callable[[Array], Array]:
        return self._pin(self.target.prepare())

    def prepare_rough(self) -> Callable[[Array], Array] | None:
        return (rough := self.target.prepare_rough()) and self._pin(rough)

    @property
    def width(self) -> int:
        return self.target.width


def _unless_on_plateau(target: Target, optimum: Optimum) -> Optimum:
    """Far along a logarithm or a logit the density is level, and rounding can fake a maximum."""
    root, status = optimum.root, optimum.status
    is_level = ~target.is_real & ((root**2 if root.ndim == 1 else jnp.sum(root**2, 1)) < 1e-9)
    is_adrift = is_level & (optimum.point < 0) & (abs(optimum.drift) < 0.01)
    is_false = jnp.where(
        status == Status.ESCAPING, is_adrift, is_level & (status == Status.CONVERGED)
    )
    return optimum._replace(
        status=jnp.where(is_false.any(), Status.STALLED, status),
        drift=jnp.where(is_false.any(), is_false, optimum.drift),
    )


def as_peak(target: Target, optimum: Optimum, start: Array) -> Peak:
    optimum = _unless_on_plateau(target, optimum)
    found, root = optimum.status == Status.CONVERGED, optimum.root
    log_mass = optimum.value - jnp.sum(jnp.log(root if root.ndim == 1 else jnp.diagonal(root)))
    # Without a maximum, the chains begin where the search did and learn the scales themselves.
    plain = jnp.ones(len(root)) if root.ndim == 1 else jnp.eye(len(root))
    is_singular = optimum.status == Status.SINGULAR
    fallback = jnp.where(is_singular, optimum.point, start)
    whitening = from_curvature(*select(found, (optimum.point, root), (fallback, plain)))
    heading, scale = optimum.drift, root if root.ndim == 1 else jnp.sqrt(jnp.sum(root**2, 1))
    if root.ndim == 2 and None in target.proper:
        # The inverse of the damped Hessian magnifies its null space.
        null = solve_cholesky(root, scale * scatter(0, len(root)))
        heading = jnp.where(is_singular, null / jnp.linalg.norm(scale * null), heading)
    log_mass, search = jnp.where(found, log_mass, -jnp.inf), assess(optimum, target)
    is_bare = is_singular & (jnp.abs(scale**2 / LEAST_DAMPING - 1) < 1e-3).any()
    flags = is_bare, ~optimum.idle.any()
    return Peak(whitening, optimum.point, optimum.value, log_mass, heading, *flags, search, root)


@jax.jit
def _climb(target: Target, start: Array, stiffness: Array) -> Peak:
    return as_peak(target, maximise(_Pinned(target, stiffness, start), start), start)


def climb(target: Target, start: Array) -> Peak:
    return _climb(target, start, np.zeros(len(start)))


def _suspects(target: Target) -> tuple[np.ndarray, np.ndarray]:
    """The coordinates whose prior may be improper, those of small arrays first; their `outward`."""
    parts = zip(
        target.free.split(np.arange(target.free.size)).values(), target.outward, strict=True
    )
    loose = [part for part, proper in zip(parts, target.proper, strict=True) if not proper]
    loose.sort(key=lambda part: part[0].size)
    columns = [np.stack([x.ravel(), np.full(x.size, sign)]) for x, sign in loose]
    positions, outward = np.concatenate(columns, 1)[:, :_MAX_RAYS]
    return positions, outward


def _follow_rays(
    target: Target, height: Array, base: Array, rays: Array, overflows: Array, traced: bool
) -> tuple[Array, Array]:
    """Which rays never lose mass per order of magnitude; and the height at the tip of each."""
    xp = jnp if traced else np

    def extend(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rung, level, going, endless, tips = state
        heights = target.heights(base[None] + 4.0**rung * rays)
        finite = xp.abs(heights) < np.inf
        # A logarithm's coordinate overflows long before the last rung.
        endless |= going & (rung > 1) & ~finite & overflows
        going &= finite & (heights + rung * np.log(4) > level - 0.05)
        tips = xp.where(rung == 0, heights, tips)
        return rung + 1, heights + rung * np.log(4), going, endless, tips

    # A plateau 1,000 below the mode could gather no mass within the range of a float.
    floor = xp.full(len(rays), height - 1000)
    state = 0, floor, xp.ones(len(rays), bool), xp.zeros(len(rays), bool), floor
    *_, going, endless, tips = while_loop(lambda s: (s[0] < 7) & s[2].any(), extend, state, traced)
    return endless | going, tips - floor - 1000


def _follow_scales(target: Target, peak: Peak, steps: Array, going: Array, traced: bool) -> Array:
    """Which scales have a marginal density, by Laplace's method, that does not fall far out."""
    xp = jnp if traced else np

    def extend(state: tuple[Array, ...]) -> tuple[Array, ...]:
        rung, level, going, endless = state
        chosen = xp.arange(len(steps)) == xp.argmax(going)
        step = chosen.astype(float) @ steps
        mass = _climb(target, peak.whitening.loc + (rung + 1) * step, 1e6 * (step != 0)).log_mass
        mass = mass if traced else np.asarray(mass)
        holds = mass > level - 0.2
        # In the end rounding defeats the search, which then finds no maximum.
        fails = (holds & (rung == 11)) | ((mass == -np.inf) & (rung > 1))
        done = fails | ~holds
        restart = xp.where(done, 0, rung + 1), xp.where(done, -np.inf, mass)
        return *restart, going & ~(chosen & done), endless | (chosen & fails)

    state = xp.asarray(0), xp.asarray(-np.inf), going, xp.zeros(len(steps), bool)
    return while_loop(lambda state: state[2].any(), extend, state, traced)[3]


def check_propriety(target: Target, peak: Peak, traced: bool, smooth: bool = True) -> Search:
    """The peak's search, with the status ENDLESS if the posterior is seen to be improper.

    Rays leave the mode along each coordinate whose prior may be improper. They cannot see a scale
    whose growth widens the other parameters, so such a one is followed with those integrated out.
    """
    if all(target.proper):
        return peak.search
    xp, size, search = jnp if traced else np, target.free.size, peak.search
    positions, outward = _suspects(target)
    axes = np.zeros((len(positions), size))
    axes[np.arange(len(positions)), positions] = 1
    lengths = xp.maximum(200 * peak.whitening.conditional_sd()[positions], 40.0)
    lengths = xp.where(outward == 0, lengths, 40.0)
    failed = search.status != Status.CONVERGED
    rays, overflows = lengths[:, None] * axes, outward != 0
    if None in target.proper:  # under a prior known to be flat, the failed search says enough
        rays, overflows = xp.concatenate([rays, 40 * failed * peak.heading[None]]), [*overflows, 0]
    rays, overflows = xp.concatenate([rays, -rays]), np.tile(np.array(overflows, bool), 2)
    # Off centre, since a density can be level along a line of symmetry that holds no mass.
    base = xp.where(failed, peak.top, peak.whitening.to_free(0.3 * np.cos(2.4 * np.arange(size))))
    endless, drops = _follow_rays(
        target,
        peak.height if smooth else target.heights(base[None])[0],
        base,
        rays,
        overflows,
        traced,
    )
    suspects = ((rays != 0) & endless[:, None]).any(0)

    scales = np.flatnonzero(outward)[:_MAX_SCALES]
    if smooth and 1 < size <= DENSE_LIMIT and len(scales):
        slopes = drops[scales + (outward[scales] < 0) * (len(rays) // 2)] / 40
        # No widening can make up for a steep power law, as that of many observations.
        is_safe = (slopes < -2 * size) & (slopes > -1e9)
        # A flat prior on the scale of standardised effects leaves no mode, proper or not.
        wanted = (~is_safe | failed) & ~suspects.any() & ~search.is_improper
        steps = 4.0 * outward[scales, None] * axes[scales]
        endless = _follow_scales(target, peak, steps, wanted, traced)
        suspects |= ((steps != 0) & endless[:, None]).any(0)

    is_new = suspects.any() & (search.status != Status.NOT_FINITE) & ~search.is_improper
    # A level top of finite extent, as a uniform likelihood has, is no sign of trouble.
    status = xp.where(peak.is_bare & ~suspects.any(), Status.STALLED, search.status)
    status = xp.where(is_new, Status.ENDLESS, status)
    return dataclasses.replace(
        search, status=status, suspects=xp.where(is_new, suspects, search.suspects)
    )
