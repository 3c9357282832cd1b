"""`smooth`: the posterior of a hidden series, in time and memory linear in its length."""

import copy
import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.supports import bounded, positive
from ...numerics.newton import Status
from ...numerics.weights import resample
from ...tracing.inputs import (
    COUNT,
    FINITE,
    NONNEGATIVE,
    POSITIVE,
    Array,
    ArrayLike,
    Domain,
    as_numbers,
    checked,
    first_offender,
    is_traced,
    namespace,
    on_host,
    require,
)
from ...tracing.loops import transforming
from ..field import Observed
from ..glm import Family
from ..mixed.marginal import integrates_scales, require_within
from .hidden import Clock, Hidden
from .scales import default_priors, given_or_drawn, maximum, one_by_one, posterior, relative_errors
from .series import Series, is_given
from .smoothed import MAX_SKEW, Latent, Smoothed, SmoothingDiagnostics
from .times import as_times, common_step, over

MAX_POINTS = 10**8


def _each_point(value: ArrayLike, name: str, domain: Domain, y: Array) -> Array:
    """One number, or one for each point. Where y is missing, so may that be."""
    array = on_host(as_numbers(value, name))
    if array.shape not in [(), y.shape]:
        raise ValueError(
            f"{name} must be one number or have y's shape {y.shape}, not {array.shape}."
        )
    if array.ndim:
        array = namespace(array, y).where((array != array) & (y != y), 1.0, array)
    return on_host(checked(array, name, domain))


def _if_constant(values: Array, y: Array) -> Array:
    """The value that all observed points share, or NaN."""
    if np.ndim(values) == 0:
        return values
    xp, seen = namespace(values, y), y == y
    first = xp.asarray(values)[xp.argmax(seen)]
    return xp.where(((values == first) | ~seen).all(), first, np.nan)


def _clock(times: ArrayLike, y: Array, order: int) -> Clock:
    if times is None:
        return Clock(np.float64(1), np.float64(1), order, True)
    if times.shape != y.shape:
        raise ValueError(f"times must have y's shape {y.shape}, but has {times.shape}.")
    xp, gaps = namespace(times), times[1:] - times[:-1]
    if xp is np and (gaps < 0).any():
        where = first_offender(times, np.append(True, gaps >= 0))
        raise ValueError(f"times must be sorted, but they fall to {where}.")
    gaps = require(gaps >= 0, gaps, "")
    gaps = require(gaps.sum() > 0, gaps, "times must not all be equal: each gap must not be 0")
    step = common_step(gaps)
    unit = step or (xp.where(gaps > 0, gaps, np.inf).min() if order == 2 else gaps.mean())
    gaps = xp.concatenate([np.ones(1), np.round(gaps / unit) if step else gaps / unit])
    return Clock(gaps, unit, order, step is not None)


def _observe(
    y: ArrayLike, prior: Any, family: Family, noise_sd: Any, times: Any, trials: Any, offset: Any
) -> tuple[Hidden, Any]:
    """The checked observations, and the noise's scale as given."""
    y = on_host(as_numbers(y, "y"))
    if y.ndim != 1 or not 0 < len(y) <= MAX_POINTS or prior.size not in (None, len(y)):
        raise ValueError(
            f"y must be one series of {prior.size or f'1 to {MAX_POINTS:,}'} values, but has shape "
            f"{y.shape}. For many series use jax.vmap."
        )
    y = y if y.dtype == float else y.astype(float)
    if not is_traced(y):  # a traced infinity spoils its own series anyway
        require(~np.isinf(y), y, "y must be finite, or NaN where it is missing")
    xp, counts, weights, order = namespace(y), None, np.float64(1), getattr(prior, "order", 0)
    if (trials is not None and family.name != "binomial") or (
        offset if family.name == "gaussian" else noise_sd
    ) is not None:
        raise ValueError(
            "noise_sd is for a Gaussian, trials for a binomial, and offset for counts."
        )
    if family.name != "gaussian":
        trials = None if trials is None else _each_point(trials, "trials", COUNT, y)
        limit = np.inf if family.name == "poisson" else 1 if trials is None else trials
        message = "y must be whole numbers, from 0" + " to their trials" * (
            family.name == "binomial"
        )
        valid = (y != y) | (COUNT.contains(y) & (y <= limit))
        # NaN would pass for a missing count, so an invalid one is made infinite.
        y = require(valid, y, message) if not is_traced(valid) else jnp.where(valid, y, np.inf)
        counts, noise_sd = Observed(y, trials, family), 1.0
    elif is_given(noise_sd) and np.ndim(noise_sd):
        weights, noise_sd = _each_point(noise_sd, "noise_sd", POSITIVE, y) ** -2, 1.0
    clock = _clock(times, y, order)
    has_level = not order and prior.loc is None
    centre = np.float64(0) if order or has_level else on_host(prior.loc)
    if (order or has_level) and counts is None:
        centre = jax.lax.stop_gradient(y[xp.argmax(y == y)]) if xp is jnp else y[np.argmax(y == y)]
    offset = np.float64(0) if offset is None else _each_point(offset, "offset", FINITE, y)
    noise_sd = checked(noise_sd, "noise_sd", NONNEGATIVE) if is_given(noise_sd) else noise_sd
    return Hidden(clock, centre, y, weights, counts, offset, has_level), noise_sd


def _enough(hidden: Hidden, unknown: int) -> Array:
    """1 if there are observations enough for the flat directions and the unknown scales."""
    xp, seen, gaps = namespace(hidden), hidden.y == hidden.y, hidden.clock.gaps
    if hidden.counts is not None and hidden.counts.trials is not None:
        seen = seen & (hidden.counts.trials > 0)
    count, needed = xp.count_nonzero(seen), max(hidden.flat + unknown, 1)
    if gaps.ndim and hidden.clock.order == 2:
        times = xp.cumsum(gaps)
        count = xp.where(
            xp.where(seen, times, 0).max() > xp.where(seen, times, np.inf).min(),
            count,
            xp.minimum(count, 1),
        )
    reason = f"a proper posterior{' and the unknown scales' * bool(unknown)}"
    if is_traced(count):
        return jnp.where((count >= needed) & ~jnp.isinf(hidden.y).any(), 1.0, np.nan)
    if count < needed:
        raise ValueError(
            f"There are too few observations for {reason}: {count} of {needed}, at different times."
        )
    return np.float64(1)


def _solve_each(hidden: Hidden, a: Array, sd: Array, noise: Array, valid: Array) -> Any:
    scales, status = maximum(hidden, a, sd, noise)
    scales = scales._replace(step=valid * scales.step)
    path, log_evidence, skew = hidden.solve(scales)
    return (
        jax.tree.map(lambda x: jnp.asarray(x, float)[None], (path, scales)),
        valid * log_evidence,
        skew,
        status,
    )


@jax.jit
def _at_maximum(hidden: Hidden, *rest: Array) -> Any:
    return one_by_one(_solve_each, len(hidden.y))(hidden, *rest)


@jax.jit
def _at_nodes(hidden: Hidden, given: Any, params: Any) -> Any:
    def solve(params: Any) -> Any:
        path, _, skew = hidden.solve(scales := given_or_drawn(hidden, given, params))
        return jax.tree.map(lambda x: jnp.asarray(x, float), (path, scales)), skew

    return jax.lax.map(solve, params)


def _integrate(hidden: Hidden, scales: dict[str, Any]) -> tuple[Any, ...]:
    priors = {name: x for name, x in scales.items() if not is_given(x)}
    if None in priors.values():
        raise ValueError(
            f"With a prior for one scale, each of {list(priors)} needs a prior or a value."
        )
    for name, law in priors.items():
        require_within(
            name, law, bounded(-1.0 * hidden.clock.signed, 1) if name == "a" else positive()
        )
    given = {name: x for name, x in scales.items() if is_given(x)}
    post = posterior(hidden, priors, given)
    return *_mix(hidden, given, post), post, {name: post[name].median() for name in priors}


def _mix(hidden: Hidden, given: dict[str, Any], post: Any) -> tuple[Any, Array, Array]:
    """The series and the scales at evenly spread nodes, their weights, and the mean skew."""
    nodes, weights = post.points, post.masses
    if len(weights) > (count := _node_count(hidden, len(post.names))):
        nodes = namespace(post).asarray(nodes)[resample(weights, count, 0.5)]
        weights = np.full(count, 1 / count)
    found, skews = _at_nodes(hidden, given, post.layout.split(nodes))
    return found, weights, weights @ on_host(skews)


def _node_count(hidden: Hidden, scales: int) -> int:
    """A long series needs few, as its scales are well known."""
    return int(np.clip(2**22 // len(hidden.y), 8, 64 * scales))


def _are_precise(hidden: Hidden, best: Any, unknown: list[str]) -> bool:
    """Whether the estimates are within about 5%, so that integrating would change nothing."""
    if transforming(hidden, best) or len(hidden.y) < 200:
        return False
    best = jax.tree.map(lambda x: x[0], best)
    return bool((np.asarray(relative_errors(hidden, best, tuple(unknown))) < 0.05).all())


def _over_default_priors(hidden: Hidden, scales: dict[str, Any]) -> tuple[Any, ...]:
    given = {name: x for name, x in scales.items() if x is not None}
    priors = default_priors(hidden, [name for name in scales if name not in given])
    init = {name: 0.5 if name == "rho" else law.scale / 3 for name, law in priors.items()}
    post = posterior(hidden, priors, given, init, _node_count(hidden, len(priors)))
    return *_mix(hidden, given, post), post.ok


def smooth(
    y: ArrayLike,
    prior: Series,
    *,
    noise_sd: Any = None,
    times: ArrayLike = None,
    family: Literal["gaussian", "binomial", "poisson"] = "gaussian",
    link: str | None = None,
    trials: ArrayLike = None,
    offset: ArrayLike = None,
    scales: Literal["integrated", "fixed"] = "integrated",
) -> Smoothed:
    """The posterior of a hidden series: exact under Gaussian noise, and for counts by Laplace.

    Each scale, of the prior or the noise, is a number; or None, for the global maximum of the
    marginal likelihood; or a distribution, to be integrated out under that prior. It works under
    `jit`, `vmap` and `grad`.

    Args:
        y: One series, with NaN where an observation is missing.
        prior: `bj.RandomWalk(order)` or `bj.AR1()`.
        noise_sd: It may also be an array, with a known sd for each point.
        times: Sorted numbers, or dates, which count in days; by default 0, 1, 2, …. The prior's
            scales are per unit of them.
        trials: For a binomial, a number or an array.
        offset: For counts, what is added to the series on the scale of the link.
        scales: Whether `latent` and `forecast` integrate over the estimated scales, under weak
            priors, or take them as known, which makes the bands of a short series too narrow.

    >>> s = bj.smooth([1, 2, 0.5, 3, 2.5], bj.RandomWalk(order=1, sd=0.5**0.5), noise_sd=1)
    >>> print(s.latent.mean().round(4))
    [1.3988 1.5982 1.5968 2.1437 2.2625]
    """
    if not isinstance(prior, Series) or any(
        np.ndim(x) for x in vars(prior).values() if is_given(x)
    ):
        raise TypeError(f"prior must be one bj.RandomWalk(order) or bj.AR1(), but is {prior!r}.")
    kind, given_noise, integrates = Family.of(family, link), noise_sd, integrates_scales(scales)
    times, dated = (None, False) if times is None else as_times(times)
    hidden, noise_sd = _observe(y, prior, kind, noise_sd, times, trials, offset)
    clock, post = hidden.clock, None
    values = {"a": getattr(prior, "a", 1.0), "sd": prior.sd, "noise_sd": noise_sd}
    if is_given(a := values["a"]) and not clock.signed and not clock.order:
        values["a"] = require(
            on_host(a) > 0, a, "Unless times go by equal steps, a must be positive"
        )
    unknown = [name for name, x in values.items() if x is None]
    valid = _enough(hidden, len(unknown))
    if all(x is None or is_given(x) for x in values.values()):
        (paths, found), log_evidence, skew, status = jax.tree.map(
            on_host, _at_maximum(hidden, *values.values(), valid)
        )
        rho, weights = found.rho[0], np.ones(1)
        filled = {
            "a": over(rho, 1 / clock.unit),
            "sd": found.step[0] / on_host(clock.stretch(rho)),
            "noise_sd": found.noise[0],
        }
        filled = {name: filled[name] for name in unknown}
    else:
        (paths, found), weights, skew, post, filled = _integrate(hidden, values)
        log_evidence, status = valid * post.log_evidence, np.int64(Status.CONVERGED)
    xp, fitted = namespace(log_evidence, filled), copy.copy(prior)
    filled |= {"loc": weights @ on_host(paths.last)[:, 1]} if hidden.has_level else {}
    for name, value in [*filled.items(), ("size", len(hidden.y))]:
        object.__setattr__(fitted, name, value) if name != "noise_sd" else None
    has_answer = is_traced(log_evidence) or np.isfinite(log_evidence)
    if integrates and unknown and has_answer and not _are_precise(hidden, found, unknown):
        (paths, found), weights, skew, has_settled = _over_default_priors(hidden, values)
        weights = weights * xp.where(xp.isfinite(log_evidence), 1.0, np.nan)
        status = xp.where(has_settled | (status != Status.CONVERGED), status, Status.STALLED)
    noise = (
        None
        if hidden.counts
        else filled.get(
            "noise_sd", noise_sd * hidden.weights**-0.5 if is_given(given_noise) else None
        )
    )
    ok = (
        (status == Status.CONVERGED)
        & xp.isfinite(log_evidence)
        & (skew < MAX_SKEW)
        & (post is None or post.ok)
    )
    singular = xp.array([False, *(filled[name] == 0 for name in unknown if name != "a")]).any()
    checks, clock = SmoothingDiagnostics(status, skew), dataclasses.replace(clock, gaps=None)
    return Smoothed(
        ok,
        Latent(paths, weights),
        fitted,
        noise,
        log_evidence,
        singular,
        post,
        checks,
        found,
        clock,
        times,
        _if_constant(hidden.counts and hidden.counts.trials, hidden.y),
        _if_constant(hidden.offset, hidden.y),
        kind,
        dated,
    )._warn()
