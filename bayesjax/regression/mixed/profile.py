"""Intervals for variance components, from the profile of the likelihood."""

import itertools
from statistics import NormalDist
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.region import Region, single
from ...numerics.linalg.blocks import matmul
from ...numerics.maximise import maximise
from ...numerics.roots import find_root
from ...tracing.inputs import Array
from .design import MixedDesign
from .fit import MixedFit
from .variances import correlation_root, mask


class _Profile(eqx.Module):
    """The log likelihood with one coordinate held at a value.

    For each factor the coordinates are the square roots of its sds, and then the angles whose sines
    are its partial correlations, with its columns in an order that makes the one wanted a plain
    correlation. The rest are those of the likelihood's `from_rest`.
    """

    likelihood: Any
    forths: list[Array]  # take each factor's reordered columns to the design's own
    held: Array
    value: Array

    def __call__(self, point: Array, local: bool = False) -> Array:
        roots, x = [], jnp.where(self.held, self.value, point)
        for sizes, forth in zip(self.likelihood.blocks, self.forths, strict=True):
            sds, angles, x = jnp.split(x, [sum(sizes), mask(sizes).sum()])
            root = correlation_root(sizes, [*jnp.sin(angles)], [*jnp.cos(angles)])
            roots.append(matmul(forth, sds[:, None] ** 2 * root))
        return self.likelihood.from_rest(roots, x, local) - jnp.sum(self.held * point**2)

    def local(self, point: Array) -> Array:
        return self(point, local=True)

    def prepare(self) -> Any:
        return self

    @property
    def width(self) -> int:
        return self.likelihood.width


@jax.jit
def _end(profile: _Profile, starts: Array, top: Array, score: Array, search: Array) -> Array:
    """Where the signed root of the deviance is `score`. `search`: guess, bounds, scale."""

    def excess(value: Array) -> tuple[Array, Array]:
        def held_at(value: Array) -> _Profile:
            return _Profile(profile.likelihood, profile.forths, profile.held, value)

        best = maximise(held_at(value), starts)
        slope = jax.grad(lambda value: held_at(value).local(best.point))(value)
        root = jnp.sqrt(jnp.maximum(2 * (top - best.value), 1e-12))
        return jnp.sign(score) * root - score, -jnp.sign(score) * slope / root

    return find_root(excess, search[0], search[1], search[2], scale=search[3], tolerance=1e-5)


def _coordinates(sizes: tuple[int, ...], cov: Array, floor: Array) -> Array:
    """A factor's coordinates near a covariance, off the edges where a search could not move."""
    sds = np.sqrt(np.diagonal(cov))
    shrunk = 0.999 * cov / np.maximum(np.outer(sds, sds), 1e-300)
    root = np.linalg.cholesky(np.where(np.eye(len(sds)), 1.0, shrunk))
    left = np.sqrt(np.cumsum(root[:, ::-1] ** 2, 1)[:, ::-1])
    free = np.tril(mask(sizes), -1)
    return np.concatenate([np.sqrt(np.maximum(sds, floor)), np.arcsin(root[free] / left[free])])


def profile_intervals(
    design: MixedDesign, likelihood: Any, fit: MixedFit, mass: float
) -> dict[str, Region]:
    unit, rest = (
        1.0 if fit.residual_sd is None else fit.residual_sd,
        likelihood.rest_of(design, fit),
    )
    floors = [0.05 * unit / np.linalg.norm(forth, axis=0) for forth in design.z_forth]
    starts = np.cumsum([0, *(mask(sizes).sum() for sizes in design.blocks)])
    plain = [np.arange(sum(sizes)) for sizes in design.blocks]

    def interval(
        index: int, orders: list[Array], centre: Array, lower: float, upper: float
    ) -> Array:
        parts = zip(design.blocks, fit.covariances.values(), floors, orders, strict=True)
        start = np.concatenate(
            [*(_coordinates(b, c[np.ix_(o, o)], f[o]) for b, c, f, o in parts), rest]
        )
        held, scale = np.arange(len(start)) == index, start[index] if lower == 0 else 1.0
        forths = [forth[:, order] for forth, order in zip(design.z_forth, orders, strict=True)]
        profile, ends = _Profile(likelihood, forths, held, np.float64(0)), []
        # A second start, without correlations, for where holding one value moves the others far.
        is_angle = [k >= sum(b) for b in design.blocks for k in range(mask(b).sum())] + [
            False
        ] * len(rest)
        others = np.where(is_angle, 0.0, start) if any(is_angle) else np.nan * start
        for side, bound in [(-1, lower), (1, upper)]:
            # A finite bound is tried first, since the interval often reaches it.
            guess = bound if np.isfinite(bound) else start[index] + 0.2 * side * scale
            search = np.array([guess, *sorted([centre, bound]), scale])
            score = side * NormalDist().inv_cdf((1 + mass) / 2)
            ends.append(
                _end(profile, ~held * np.array([start, others]), -fit.criterion / 2, score, search)
            )
        return np.array(ends)

    found = {}
    for k, (factor, start) in enumerate(zip(design.factors, starts, strict=False)):
        for j, name in enumerate(factor.sd_names):
            found[name] = interval(start + j, plain, fit.params[name] ** 0.5, 0, np.inf) ** 2
        for (i, j), name in factor.cor_names.items():
            term = np.flatnonzero((mask(factor.blocks) | mask(factor.blocks).T)[i])
            order, first = plain[k].copy(), [*factor.cor_names].index((int(term[1]), int(term[0])))
            order[term] = np.array([j, i, *(x for x in term if x not in (i, j))])
            orders, centre = (
                [*plain[:k], order, *plain[k + 1 :]],
                np.arcsin(np.nan_to_num(fit.params[name])),
            )
            found[name] = np.sin(
                interval(start + len(order) + first, orders, centre, -np.pi / 2, np.pi / 2)
            )
    names = [name for name in fit.params if name not in {*found, *fit.names}]
    for index, name in zip(itertools.count(), names):
        ends = interval(starts[-1] + index, plain, rest[index], -np.inf, np.inf)
        found[name] = (
            design.serial.per_unit(design.serial.correlation(ends))
            if index and design.serial
            else np.exp(ends)
        )
    return {name: single(*np.asarray(ends)) for name, ends in found.items()}
