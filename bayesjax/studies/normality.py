"""The Bernstein-von Mises theorem, measured: how far is the standardised posterior from normal?"""

import itertools
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
lazy from scipy.special import ndtr

from ..inference.summary import Table
from ..models.binding import Binding, flatten
from ..models.densities import log_likelihoods
from ..models.model import Model
from ..models.problem import Problem
from ..numerics.estimate import Estimate
from ..numerics.linalg.dense import cholesky, solve_lower
from ..numerics.quadrature import log_integral
from ..numerics.special import LOG_2PI
from ..tracing.inputs import Array, as_key, as_size, checked, refuse_too_many
from ..tracing.loops import batch_size, map_in_batches
from ..tracing.program import trace
from ..tracing.rows import map_rows
from .experiments import UNIDENTIFIED, Conjugate, Maximum, Modelled, as_sizes, inner_study
from .results import Tabled

_BREAKS = np.array([-8, -4, -2, -1, 0, 1, 2, 4, 8.0])


class Normality(Tabled):
    """The approach to normality. Arrays have an entry for each of the `sizes`.

    Attributes:
        distance: The total-variation distance between the standardised posterior and N(0, I),
            averaged over replicates. It is 1 where the information is zero or infinite.
        error: Its Monte Carlo error, from the replicates or the importance draws.
        rate: The slope of log distance against log size, with its error; in regular cases -½.
        on_boundary: The share of the data sets whose centre is on a boundary, or at infinity.
        standardised: For simulated data, I^½ (MLE - truth): (sizes, replicates, entries).
        mle_distance: The greatest Kolmogorov distance of one of those entries from N(0, 1).
        distances: Of each replicate, (sizes, replicates); NaN where that failed.
    """

    sizes: Array
    distance: Array
    error: Array
    rate: Estimate
    on_boundary: Array
    standardised: Array
    mle_distance: Array
    distances: Array

    @property
    def failures(self) -> Array:
        return np.isnan(self.distances).sum(1)

    def summary(self) -> Table:
        names = ["distance", "error", "mle_distance", "on_boundary", "failures"]
        columns = {x: getattr(self, x) for x in names if getattr(self, x) is not None}
        title = f"Distance from normality, as n^{self.rate.value:.3f}: {self._status()}"
        return Table(title, self.sizes.tolist(), columns, self.problems)

    def _problems(self) -> list[str]:
        found = [
            "The centre is on a boundary for most data sets of the largest size, so the theorem "
            "does not apply."
        ] * bool(self.on_boundary[self.sizes.argmax()] > 0.5)
        failed = (
            f"{self.failures.sum()} distances could not be found, and the means leave them out."
        )
        return found + [failed, UNIDENTIFIED] * bool(self.failures.any())


def _by_quadrature(log_density: Callable[[Array], Array], ends: Array) -> Array:
    """The distance of a standardised density, known up to a constant, that may stop at `ends`."""

    def both(_: None, z: Array) -> Array:
        return jnp.nan_to_num(log_density(z), nan=-np.inf, neginf=-np.inf, posinf=np.inf)[None]

    def shortfall(total: Array, z: Array) -> Array:
        normal = -(z * z + LOG_2PI) / 2
        gap = jnp.maximum(-jnp.expm1(both(None, z) - total - normal[None]), 0.0)
        return normal[None] + jnp.log(gap + 1e-3)  # the floor keeps rounding from being refined

    # No node falls on an end itself, where rounding decides whether the density exists.
    breaks = jnp.concatenate([_BREAKS, ends * (1 - 1e-12), ends * (1 + 1.7e-12)])
    total = log_integral(both, None, breaks)[0]
    return jnp.clip(jnp.exp(log_integral(shortfall, total, breaks)[0]) - 1e-3, 0, 1)


def _by_sampling(log_density: Callable[[Array], Array], key: Array, size: int, draws: int) -> Array:
    """The distance and its error. An eighth of the draws are three times as wide as the rest."""
    wide = np.arange(draws // 2) % 8 == 0
    z = jax.random.normal(key, (draws // 2, size)) * np.where(wide, 3.0, 1.0)[:, None]
    z, share = jnp.concatenate([z, -z]), wide.mean()
    normal = -jnp.sum(z * z, 1) / 2
    proposal = jnp.logaddexp(
        normal + np.log1p(-share), normal / 9 + np.log(share) - size * np.log(3)
    )
    heights = log_density(z)
    p, q = (
        jax.nn.softmax(x - proposal)
        for x in (jnp.where(heights < np.inf, heights, -np.inf), normal)
    )
    above = p > q
    parts = p * (above - p @ above) - q * (above - q @ above)
    return jnp.stack([(p - q) @ above, jnp.linalg.norm(parts.reshape(2, -1).sum(0))])


def _conjugate(
    key: Array, case: Conjugate, data: Any, sizes: Array, truth: Any, replicates: int, at_map: bool
) -> Any:
    if truth is None:
        statistics = case.observed(data, sizes)[:, None]
    else:
        truth = float(checked(truth, "truth", case.family.parameter))
        statistics = np.stack(
            [case.simulate(key, i, truth, n, replicates) for i, n in enumerate(sizes)]
        )

    def measure(row: Array) -> Array:
        law = case.posterior(*row)
        centre = law.mode() if at_map else case.family.mle(*row)
        sd, bounds = case.error(centre, row[1]), jnp.array(law.support.bounds)
        inside = (centre > bounds[0]) & (centre < bounds[1])
        found = _by_quadrature(lambda z: law.log_prob(centre + sd * z), (bounds - centre) / sd)
        return jnp.array([jnp.where(inside, found, 1.0), 0.0, ~inside])

    rows = np.stack(np.broadcast_arrays(statistics, sizes[:, None]), -1).reshape(-1, 2)
    distinct, back = np.unique(rows, axis=0, return_inverse=True)
    found = map_rows(trace(measure, 2, rules=False), distinct)[back].reshape(*statistics.shape, 3)
    if truth is None:
        return found, None
    gaps = case.family.mle(statistics, sizes[:, None]) - truth
    return found, (gaps / case.error(truth, sizes[:, None]))[..., None]


def _shortened(data: dict[str, Array], rows: int) -> dict[str, Array]:
    total = len(data["y"])
    return jax.tree.map(lambda x: x[:rows] if np.shape(x)[:1] == (total,) else x, data)


def _can_shorten(case: Modelled, truth: Array, rows: int) -> bool:
    """Whether the first rows have the same likelihood without the rest, which saves their cost."""

    def compare(values: Array) -> Array:
        data = case.simulate(jax.random.key(0), truth)
        return jnp.allclose(
            *(
                log_likelihoods(Binding(case.model, x)).prepare()(values)[:rows]
                for x in (data, _shortened(data, rows))
            )
        )

    try:
        point = case.binding.from_free(0.1 * np.cos(np.arange(len(case.kept))))[0]
        return bool(map_rows(trace(compare, case.layout.size), flatten(point.values())[None])[0])
    except TypeError, ValueError, IndexError:
        return False


def _modelled(
    key: Array, case: Modelled, sizes: Array, truth: Any, at_map: bool, draws: int, **options: Any
) -> Any:
    truth, size = None if truth is None else case.checked_truth(truth), len(case.kept)
    # Sizes that are near each other share a length, and with it their compiled code.
    lengths = sizes.copy()
    for n in np.sort(sizes)[::-1]:
        lengths[(sizes < n) & (sizes > 0.7 * n) & (lengths == sizes) & (n in lengths)] = n
    shorten = _can_shorten(case, truth, lengths.min())

    def distance(key: Array, data: Any, length: int, n: Array, centre: Maximum) -> Array:
        problem, root = (
            Problem(case.first(n, data), data, jacobian=False),
            cholesky(centre.information),
        )
        height, spread = problem.target.prepare(), solve_lower(root, jnp.eye(size))

        def log_density(z: Array) -> Array:
            x = problem.unconstrain(case.restore(centre.point + z @ spread))
            return jnp.where(jnp.isfinite(x).all(), height(x), -np.inf)

        def at_each(z: Array) -> Array:
            return map_in_batches(
                log_density, z.reshape(-1, size), batch_size(problem.target.width)
            )

        if size == 1:
            bounds = getattr(case.binding.supports[0], "bounds", (0.0, 1.0))  # or a simplex's
            ends = (flatten(bounds) - centre.point) * root[0]
            found = jnp.stack([_by_quadrature(at_each, ends), 0.0])
        else:
            # A small sample is cheaper, and further from normal.
            more = min(math.sqrt(sizes.max() / length), max(512 / draws, 1))
            found = _by_sampling(at_each, key, size, int(draws * more))
        is_degenerate = centre.on_boundary & ~centre.ok
        found = jnp.where(centre.ok, found, jnp.where(is_degenerate, jnp.array([1.0, 0.0]), np.nan))
        return jnp.append(found, centre.on_boundary)

    def replicate(key: Array) -> dict[str, Array]:
        data, parts = case.simulate(key, truth), []

        def fit(n: Array) -> tuple[Maximum, Array]:
            centre = case.maximum(model := case.first(n, data), data, at_map)
            if truth is None:
                return centre, None
            best = case.maximum(model, data) if at_map else centre
            root = cholesky(case.information(model, data, truth[case.kept]))
            return centre, (best.point - truth[case.kept]) @ root

        centres, standardised = jax.lax.map(fit, sizes)
        for length, group in itertools.groupby(range(len(sizes)), lengths.__getitem__):
            places, own = np.array([*group]), _shortened(data, length) if shorten else data
            rows = jax.tree.map(lambda x, i=places: x[i], (sizes, centres))
            parts.append(
                jax.lax.map(
                    lambda x, own=(own, length): distance(jax.random.fold_in(key, 2), *own, *x),
                    rows,
                )
            )
        return {"found": jnp.concatenate(parts), "standardised": standardised}

    done = inner_study(key, replicate, **options)
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tuple(done.values.values()))


def _kolmogorov(standardised: Array) -> Array:
    levels, count = ndtr(np.sort(standardised, 1)), standardised.shape[1]
    return np.nanmax(abs(levels - (np.arange(count)[:, None] + 0.5) / count), (1, 2)) + 0.5 / count


def asymptotic_normality(
    key: Array,
    model: Any,
    data: Any = None,
    *,
    sizes: Any,
    truth: Any = None,
    prior: Any = None,
    sd: Any = None,
    centre: Literal["mle", "map"] = "mle",
    replicates: int = 200,
    draws: int | None = None,
    progress: bool = True,
) -> Normality:
    """The distance between the posterior of I^½ (θ - centre) and N(0, I), as the sample grows.

    I is the expected information at the centre. The distance is by adaptive quadrature for one
    parameter, and for more by importance sampling. A sample of size n is the first n rows.

    Args:
        model: A `Model`, or `binomial`, `poisson`, `exponential` or `normal` from `bj.conjugate`.
        data: For a `Model`, its data, or a function from a key to its inputs. For a family, the
            observations, or its statistic at each size, as in `{"successes": [...]}`.
        truth: The parameters at which to simulate `replicates` data sets. Without it the
            observations in `data` are used.
        prior: Of a family; `sd` is the known sd of the normal one.
        draws: For importance sampling: by default 131,072 shared among the replicates, from 64
            to 65,536 each. Sizes under the largest get more.

    >>> half = {"successes": [1, 3, 6]}
    >>> bj.asymptotic_normality(
    ...     jax.random.key(0), bj.conjugate.binomial, half, sizes=[2, 6, 12], prior=bj.Beta(1.5, 3)
    ... ).distance.round(6)
    array([0.354579, 0.216254, 0.157559])
    """
    key, sizes = as_key(key), as_sizes(sizes)
    replicates = 1 if truth is None else as_size(replicates, "replicates", 2)
    if centre not in ("mle", "map") or (truth is None and data is None):
        raise ValueError("centre must be 'mle' or 'map', and there must be data or a truth.")
    refuse_too_many(replicates, 4 * len(sizes), "asymptotic_normality")
    if isinstance(model, Model):
        draws = as_size(draws or max(2**17 // max(replicates, 2), 64), "draws", 32)
        case, options = (
            Modelled(model, data, int(sizes.max())),
            {"replicates": replicates, "progress": progress},
        )
        found, standardised = _modelled(key, case, sizes, truth, centre == "map", draws, **options)
    else:
        family = Conjugate(model, prior, sd)
        found, standardised = _conjugate(
            key, family, data, sizes, truth, replicates, centre == "map"
        )
    distances, errors, on_boundary = np.moveaxis(found, -1, 0)
    with np.errstate(all="ignore"):
        known = np.isfinite(distances)
        distance, logs = (
            np.nansum(distances, 1) / known.sum(1),
            np.log(sizes) - np.log(sizes).mean(),
        )
        # Each replicate's part in the error of each mean, since sizes may share their data.
        parts = (
            np.nan_to_num(distances - distance[:, None])
            / np.sqrt(known.sum(1) * (known.sum(1) - 1))[:, None]
        )
        parts, slopes = np.diag(errors[:, 0]) if truth is None else parts, logs / (logs @ logs)
        rate = Estimate(slopes @ np.log(distance), np.linalg.norm(slopes / distance @ parts))
    shares, twin = on_boundary.mean(1), None if truth is None else _kolmogorov(standardised)
    ok = known.all() & (shares[sizes.argmax()] <= 0.5)
    error = np.linalg.norm(parts, axis=1)
    return Normality(
        ok, sizes, distance, error, rate, shares, standardised, twin, distances
    )._warn()
