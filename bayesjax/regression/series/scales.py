"""The unknown scales of a hidden series: their global maximum, or their posterior."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ...distributions.families.positive import HalfStudentT
from ...distributions.families.unit import Uniform
from ...inference.peaks import Peak, as_peak, check_propriety
from ...inference.quadrature import QuadraturePosterior, integrate_near_modes
from ...inference.survey import MAX_MODES, Survey
from ...inference.whitening import Whitening
from ...models.model import Params
from ...models.problem import Problem
from ...models.target import Target
from ...numerics.maximise import maximise
from ...numerics.newton import Status, by_differences
from ...tracing.inputs import Array, is_traced, namespace
from ...tracing.loops import differentiable_in_batches, on_cpu, transforming
from ..mixed.marginal import WithPriors
from .hidden import Hidden, Scales
from .times import over

_RUNGS, _STARTS = 21, 3
_RHOS = np.array([-0.8, -0.3, 0.3, 0.75, 0.95, 0.995])


def one_by_one(function: Any, length: int) -> Any:
    """On a CPU a long series' loops compile to one kernel, which a batch of them would not."""
    return differentiable_in_batches(
        function, 1 if on_cpu() and length > 50 else 2**26 // length + 1
    )


def from_user(hidden: Hidden, a: Array, sd: Array, noise: Array) -> Scales:
    clock = hidden.clock
    rho = jnp.ones(()) if clock.order else over(a, clock.unit)
    return Scales(rho, sd * clock.stretch(rho), noise)


class _Search(eqx.Module):
    """Coordinates in which a scale is linear near zero, an ordinary point, and logarithmic above.

    The first is of the unknown sd, or of their ratio if both are; the last of an unknown `a`.
    """

    hidden: Hidden
    a: Array
    sd: Array
    noise: Array
    low: Array  # the scale below which the data cannot tell it from zero
    span: Array  # how many times that it can be

    @property
    def is_ratio(self) -> bool:
        return self.sd is None and self.noise is None

    def scales(self, x: Array, snap: bool = False) -> Scales:
        clock, size = self.hidden.clock, jnp.sinh(x[0])
        fade = (1 - size / self.span) * (1 + size / self.span)
        if snap:
            size, fade = (
                s - jax.lax.stop_gradient(jnp.where(abs(s) < 1e-5, s, 0.0)) for s in (size, fade)
            )
        rho = (
            from_user(self.hidden, self.a, 1.0, None).rho
            if self.a is not None
            else jnp.tanh(x[-1])
            if clock.signed
            else jax.nn.sigmoid(2 * x[-1])
        )
        step = self.low * abs(size) if self.sd is None else self.sd * clock.stretch(rho)
        unknown = abs(fade) if self.is_ratio else self.low * abs(size)
        return Scales(rho, step, unknown if self.noise is None else self.noise)

    def __call__(self, x: Array) -> Array:
        scales = self.scales(x)
        return (
            self.hidden.profile(scales)[0] if self.is_ratio else self.hidden.log_likelihood(scales)
        )

    def local(self, x: Array) -> Array:
        return by_differences(self)(x)

    def prepare(self) -> Any:
        return self

    @property
    def width(self) -> int:
        return len(self.hidden.y)

    def starts(self) -> Array:
        """The highest local maxima of a grid over all that the data can tell apart."""
        axes = [jnp.linspace(0, 1, _RUNGS) * jnp.arcsinh(self.span)] * (
            self.sd is None or self.noise is None
        )
        axes += [jnp.arctanh(_RHOS)] * (self.a is None)
        grid = jnp.stack(jnp.meshgrid(*axes, indexing="ij"), -1)
        points = grid.reshape(-1, len(axes))
        heights = jnp.nan_to_num(jax.lax.map(self, points), nan=-np.inf, neginf=-np.inf).reshape(
            grid.shape[:-1]
        )
        around = jax.lax.reduce_window(
            heights, -np.inf, jax.lax.max, (3,) * len(axes), (1,) * len(axes), "SAME"
        )
        # Refining a rung gains less than its drop to its lower neighbour.
        lowest = jax.lax.reduce_window(
            heights, np.inf, jax.lax.min, (3,) * len(axes), (1,) * len(axes), "SAME"
        )
        is_hopeful = (heights == around) & (2 * heights - lowest + 2 > heights.max())
        best, index = jax.lax.top_k(jnp.where(is_hopeful, heights, -np.inf).ravel(), _STARTS)
        return jnp.where(best[:, None] > -np.inf, points[index], np.nan)


def _search(hidden: Hidden, a: Array, sd: Array, noise: Array) -> _Search:
    clock, fixed = hidden.clock, jax.lax.stop_gradient((hidden, sd, noise))
    y, typical = fixed[0].y, jnp.mean(fixed[0].weights) ** -0.5
    if (counts := fixed[0].counts) is not None:
        y, typical = counts.guess(), jnp.mean(counts.slopes(counts.guess())[1]) ** -0.5
    size = jnp.sqrt(jnp.nanmean((y - fixed[0].centre) ** 2)) + (0.0 if noise is None else typical)
    # A step this small moves the whole series by less than the error of its mean.
    gap = jnp.maximum(jnp.mean(clock.gaps), 1e-3)
    fine, coarse = (x ** (0.5 - max(clock.order, 1)) for x in (len(y) * gap, gap))
    low, high = typical * fine / np.sqrt(len(y)), 10 * coarse * size
    if sd is None and noise is None:
        high = 10 * coarse * typical
    elif sd is None:
        low = jnp.maximum(low * fixed[2], 1e-12 * high)
    else:
        low, high = 1e-4 * size / typical, 3 * size / typical
    return _Search(hidden, a, sd, noise, low, high / low)


def maximum(hidden: Hidden, a: Array, sd: Array, noise: Array) -> tuple[Scales, Array]:
    """The scales, with those that are None estimated; and the status of that search."""
    if a is not None and sd is not None and noise is not None:
        return from_user(hidden, a, sd, noise), jnp.int64(Status.CONVERGED)
    search = _search(hidden, a, sd, noise)
    best = maximise(search, jax.lax.stop_gradient(search).starts())
    scales = search.scales(best.point, snap=True)
    if search.is_ratio:
        multiple = hidden.profile(scales)[1]
        scales = Scales(scales.rho, multiple * scales.step, multiple * scales.noise)
    # The likelihood can be level: `a` means nothing without a drift, and at 0 makes drift noise.
    is_level = (best.status == Status.SINGULAR) | (best.status == Status.ESCAPING)
    return scales, jnp.where(is_level, Status.CONVERGED, best.status)


class _Costly(Target):
    length: int = eqx.field(static=True)

    @property
    def width(self) -> int:
        """Large, so that few points are evaluated at once, and few to pad a batch."""
        return self.length * (64 if on_cpu() else 1)


class _Rough(eqx.Module):
    """A posterior of the scales, as a problem for `maximise`."""

    target: Target

    def prepare(self) -> Any:
        return self.target.prepare()

    def local(self, x: Array) -> Array:
        return by_differences(self.prepare())(x)

    @property
    def width(self) -> int:
        return self.target.width


@jax.jit
def _peak(target: Target, start: Array) -> Peak:
    starts = start[None] + np.array([[0.0], [-3.0]])
    return as_peak(target, maximise(_Rough(target), starts), start)


def given_or_drawn(hidden: Hidden, given: Params, params: Params) -> Scales:
    """From the user's `a` and `sd`, or from `rho` and `step`, which are over the clock's unit."""
    values = given | params
    rho = values["rho"] if "rho" in values else from_user(hidden, values["a"], 1.0, None).rho
    step = values["step"] if "step" in values else values["sd"] * hidden.clock.stretch(rho)
    return Scales(rho, step, values["noise_sd"])


def default_priors(hidden: Hidden, unknown: list[str]) -> dict[str, Any]:
    """Weak priors, blind to the units of the series and of time: half-t on the series' spread."""
    fixed, clock = jax.lax.stop_gradient(hidden), hidden.clock
    spread = jnp.nanstd(fixed.y) if fixed.counts is None else 1 + jnp.nanstd(fixed.counts.guess())
    spread = jnp.where(spread > 0, spread, 1.0)
    step = spread * jnp.maximum(jnp.mean(clock.gaps), 1.0) ** min(0.5 - clock.order, 0)
    priors = {
        "a": ("rho", Uniform(-1.0 * clock.signed, 1)),
        "sd": ("step", HalfStudentT(3, step)),
        "noise_sd": ("noise_sd", HalfStudentT(3, spread)),
    }
    return dict(priors[name] for name in unknown)


@jax.jit(static_argnums=2)
def relative_errors(hidden: Hidden, best: Scales, unknown: tuple[str, ...]) -> Array:
    """The standard errors of the logarithms of the estimated sds, and of the artanh of `rho`."""

    def log_likelihood(x: Array) -> Array:
        moves = dict.fromkeys(["a", "sd", "noise_sd"], 0.0) | dict(zip(unknown, x, strict=True))
        rho = jnp.tanh(jnp.arctanh(best.rho) + moves["a"]) if "a" in unknown else best.rho
        step, noise = best.step * jnp.exp(moves["sd"]), best.noise * jnp.exp(moves["noise_sd"])
        return hidden.log_likelihood(Scales(rho, step, noise))

    curvature = -jax.hessian(by_differences(log_likelihood, 0.01))(jnp.zeros(len(unknown)))
    return jnp.sqrt(jnp.diagonal(jnp.linalg.inv(curvature)))


@jax.jit
def _log_likelihood(hidden: Hidden, given: Params, params: Params) -> Array:
    each = one_by_one(Hidden.log_likelihood, len(hidden.y))
    return each(hidden, given_or_drawn(hidden, given, params))


def posterior(
    hidden: Hidden,
    priors: dict[str, Any],
    given: Params,
    init: Params | None = None,
    draws: int | None = None,
) -> QuadraturePosterior:
    """By quadrature, on grids that widen until they hold the mass."""
    problem = Problem(
        WithPriors(lambda params: _log_likelihood(hidden, given, params), priors), None, init
    )
    target, traced = (
        _Costly(**vars(problem.target), length=len(hidden.y)),
        transforming(problem.target),
    )
    fixed = jax.lax.stop_gradient(target) if traced else target
    peak = _peak(fixed, problem.start)
    peak = peak if is_traced(peak) else jax.device_get(peak)
    peak = peak._replace(search=check_propriety(fixed, peak, traced, smooth=False))
    # A scale's long tail toward zero runs along its own axis, which a rotated grid would leave.
    (loc, sds, inverse), xp = peak.whitening.diagonal(), namespace(peak)
    peak = peak._replace(whitening=Whitening(loc, xp.diag(sds), xp.diag(inverse)))
    found = Survey(peak, namespace(peak).tile(peak.top, (MAX_MODES, 1)), np.eye(MAX_MODES)[0])
    options: Any = {"draws": draws or 2048 * len(priors), "nodes": 32 if len(priors) < 3 else 20}
    with np.errstate(all="ignore"):
        post = integrate_near_modes(target, found, np.uint64(0), frugal=True, **options)
        if not traced and not post.ok:
            post = integrate_near_modes(target, found, np.uint64(0), **options)
    return (
        dataclasses.replace(post, proper=False, improper=(*post.improper, "latent"))
        if hidden.flat
        else post
    )
