"""Pictures of distributions."""

from typing import Any, Literal

import numpy as np

from ..distributions.base import Distribution
from ..models.priors import as_distribution
from ..tracing.inputs import Array
from .canvas import Axes, axes, finish, plain

_POINTS, _MOST_COUNTS = 400, 200


def _single(law: Any) -> Any:
    law = as_distribution(getattr(law, "posterior", law))
    if not isinstance(law, Distribution) or law.draw_shape:
        raise TypeError(
            f"A picture needs the distribution of one number, such as post['beta'][0], not {law!r}."
        )
    return law


def _grid(*laws: Distribution) -> np.ndarray:
    """Points that resolve each law, however narrow it is beside the others."""
    parts = []
    for law in laws:
        far, near = (np.asarray(law.quantile(np.array([p, 1 - p]))) for p in (5e-4, 0.02))
        if not np.isfinite(far).all():
            raise ValueError(f"{law!r} has no finite quantiles to draw between.")
        # A heavy tail would flatten the rest.
        ends = np.clip(far, near[0] - np.ptp(near) / 2, near[1] + np.ptp(near) / 2)
        parts += [np.linspace(ends[0], ends[1], _POINTS)]
        parts += [] if law.is_discrete else [np.asarray(law.quantile(np.linspace(0.02, 0.98, 97)))]
    x = np.concatenate(parts)
    if laws[0].is_discrete:
        return np.unique(np.round(np.linspace(x.min(), x.max(), _MOST_COUNTS)))
    return np.unique(np.append(x, np.linspace(x.min(), x.max(), _POINTS)))


def _curve(ax: Axes, law: Distribution, x: Array, **style: Any) -> tuple[np.ndarray, Any]:
    heights = np.exp(law.log_prob(x))
    marks = {"marker": "o", "markersize": 4, "linewidth": 0.8} if law.is_discrete else {}
    return heights, ax.plot(x, heights, **marks, **style)[0].get_color()


def _finish(ax: Axes, law: Distribution, x: Array, curves: list[Array], name: str) -> Axes:
    inner, tops = abs(x - (x[0] + x[-1]) / 2) < 0.48 * np.ptp(x), []
    for y in curves:  # a pole at a bound runs off the top
        has_pole = y.argmax() in (0, len(y) - 1) and not law.is_discrete
        tops.append(min(y.max(), 2 * y[inner].max()) if has_pole else y.max())
    ax.set_ylim(0, max(1.08 * max(tops), 0 if ax.get_autoscaley_on() else ax.get_ylim()[1]))
    if law.is_discrete:
        ax.locator_params("x", integer=True)
    return finish(ax, name, "probability" if law.is_discrete else "density")


def density(
    law: Any,
    mass: float = 0.95,
    *,
    region: Literal["hpd", "interval"] = "hpd",
    label: str | None = None,
    name: str = "",
    ax: Axes = None,
) -> Axes:
    """A density with its credible region shaded, in all its pieces. `name` labels the axis."""
    if region not in ("hpd", "interval"):
        raise ValueError(f"region must be 'hpd' or 'interval', but is {region!r}.")
    law = _single(law)
    found, ax = getattr(law, region)(mass), axes(ax)
    ends = np.asarray(found.pieces).ravel()
    x = np.union1d(_grid(law), ends[np.isfinite(ends)])
    heights, colour = _curve(ax, law, x, label=label and plain(label))
    heights, inside = (
        np.nan_to_num(heights, posinf=heights[heights < np.inf].max()),
        found.contains(x),
    )
    style = {
        "color": colour,
        "alpha": 0.25,
        "label": None if label else f"{100 * mass:g}% {region.replace('hpd', 'HPD region')}",
    }
    if law.is_discrete:
        ax.bar(
            x[inside], heights[inside], 0.9 * np.gradient(x)[inside] if len(x) > 1 else 0.9, **style
        )
    else:
        ax.fill_between(x, heights, where=inside, linewidth=0, **style)
    return _finish(ax, law, x, [heights], name)


def _together(laws: dict[str, Any], name: str, ax: Axes) -> Axes:
    """The last is the reference, and the other is dashed."""
    laws = {label: _single(law) for label, law in laws.items()}
    x, ax = _grid(*laws.values()), axes(ax)
    pairs = zip(laws.items(), [("--", "C1"), ("-", "C0")], strict=True)
    curves = [_curve(ax, law, x, label=k, linestyle=s, color=c)[0] for (k, law), (s, c) in pairs]
    return _finish(ax, next(iter(laws.values())), x, curves, name)


def update(prior: Any, posterior: Any, *, name: str = "", ax: Axes = None) -> Axes:
    """The prior, the posterior, and their ratio: the likelihood, scaled to an area of 1."""
    prior, posterior, ax = _single(prior), _single(posterior), axes(ax)
    centre, spread = float(posterior.median()), float(posterior.interval().width)
    x = np.union1d(_grid(prior, posterior), centre + spread * np.linspace(-2, 2, _POINTS))
    lower, upper = prior.support.bounds
    x = x[(abs(x - centre) < 8 * spread) & (x > lower) & (x < upper)]  # a vague prior is just level
    before, after = (
        _curve(ax, prior, x, label="prior", color="C7")[0],
        np.exp(posterior.log_prob(x)),
    )
    # Beyond its draws or its grid, a posterior says nothing of the likelihood.
    known = (x >= posterior.support.bounds[0]) & (x <= posterior.support.bounds[1]) & (after > 0)
    logs = np.where(known, posterior.log_prob(x) - prior.log_prob(x), -np.inf)
    ratio = np.exp(logs - logs.max())
    ratio /= np.trapezoid(ratio, x)
    ax.plot(x[known], ratio[known], "--", label="likelihood", color="C1")
    ax.plot(x, after, label="posterior", color="C0")
    return _finish(ax, posterior, x, [before, ratio, after], name)


def laplace(approximate: Any, exact: Any, *, name: str = "", ax: Axes = None) -> Axes:
    """A Laplace marginal, such as `bj.laplace(model, data)["p"]`, against an accurate one."""
    return _together({"Laplace": approximate, "exact": exact}, name, ax)


def predictive(
    full: Distribution, plug_in: Distribution, *, name: str = "", ax: Axes = None
) -> Axes:
    """A posterior predictive against the likelihood at one estimate, which is too narrow."""
    return _together({"plug-in": plug_in, "predictive": full}, name, ax)
