"""Pictures of fitted models."""

from statistics import NormalDist
from typing import Any

import jax
import numpy as np

from ..decisions.sensitivity import Sensitivity
from ..regression.mixed.fit import MixedFit
from ..regression.series.smoothed import Smoothed
from ..regression.series.times import as_dates
from ..tracing.inputs import MASS, ArrayLike, as_float, checked
from .canvas import Axes, axes, finish, plain, position


def series(
    fit: Smoothed,
    y: ArrayLike = None,
    *,
    times: ArrayLike = None,
    steps: int = 0,
    mass: float = 0.95,
    name: str = "",
    ax: Axes = None,
) -> Axes:
    """A smoothed series with its pointwise band, and a forecast of so many `steps`.

    For counts it is drawn as a rate or a chance, so give `y` per unit of exposure or per trial.
    """
    count = len(fit.latent.mean())
    own = np.arange(count) if fit.times is None else fit.times
    times = np.asarray((as_dates(own) if fit.dated else own) if times is None else times)
    if times.shape != (count,) or (y is not None and np.shape(y) != (count,)):
        raise ValueError(f"y and times must have the {count} values of one smoothed series.")
    ax = axes(ax)
    parts: list[Any] = [(times, fit.latent, "C0", "smoothed")]
    if y is not None:
        ax.plot(times, as_float(y, "y"), ".", color="0.45", markersize=4, label="observed")
    if steps:
        # A fit without times of its own counts in steps, however its axis is labelled.
        step = (times[-1] - times[0]) / max(count - 1, 1) if fit.times is None else 1
        step = np.timedelta64(1, "D") if fit.dated else step
        ahead = times[-1] + step * np.arange(1, steps + 1)
        parts.append((ahead, fit.forecast(steps, kind="latent"), "C1", "forecast"))
    for x, law, colour, label in parts:
        rows = np.stack([law.mean(), *law.interval(mass)])
        middle, lower, upper = (
            rows if fit.family.name == "gaussian" else fit.family.law(rows).mean()
        )
        ax.plot(x, middle, color=colour, label=label)
        ax.fill_between(x, lower, upper, color=colour, alpha=0.25, linewidth=0)
    return finish(ax, "time", name)


def effects(
    fit: MixedFit,
    factor: str | None = None,
    term: str | None = None,
    *,
    mass: float = 0.95,
    ax: Axes = None,
) -> Axes:
    """The groups' sorted effects, with intervals; by default the first factor's first term."""
    if not isinstance(fit, MixedFit):
        raise TypeError(
            f"effects takes the result of a mixed model's fit(), not a {type(fit).__name__}."
        )
    factor, found = list(fit.effects.items())[position(factor, fit.effects, "factor")]
    column, ax = position(term, found.terms, "term"), axes(ax)
    mean, sd = (np.asarray(x)[:, column] for x in (found.mean, found.sd))
    order, rows = np.argsort(mean), np.arange(len(mean))
    reach = NormalDist().inv_cdf((1 + float(checked(mass, "mass", MASS))) / 2) * sd[order]
    ax.axvline(0, color="0.7", linewidth=1)
    ax.hlines(rows, mean[order] - reach, mean[order] + reach, color="C0", alpha=0.5)
    ax.plot(mean[order], rows, "o", color="C0", markersize=4 if len(rows) < 100 else 1)
    named, labels = rows[:: -(-len(rows) // 30)], found.labels
    ax.set_yticks(named, [plain(labels[i]) for i in order[named]], fontsize="small")
    return finish(ax, f"effect on {found.terms[column]}", factor)


def sensitivity(
    found: Sensitivity, along: str | None = None, *, name: str = "", ax: Axes = None
) -> Axes:
    """A summary along one hyperparameter of `over`, with a line for each value of the others."""
    if not found.over:
        raise ValueError("This picture needs a result of bj.sensitivity with over=.")
    axis, ax = position(along, found.over, "hyperparameter"), axes(ax)
    others: Any = list(found.over.items())
    along, x = others.pop(axis)
    for path, values in jax.tree.leaves_with_path(found.grid):
        values, title = np.moveaxis(values, axis, -1), jax.tree_util.keystr(path, simple=True)
        for index in np.ndindex(values.shape[:-1]):
            settings = [f"{k} = {v[i]:g}" for (k, v), i in zip(others, index, strict=False)]
            entry = title + "".join(f"[{i}]" for i in index[len(others) :])
            label = ", ".join(filter(None, [entry, *settings]))
            ax.plot(x, values[index], "o-", markersize=4, label=plain(label) or None)
    ax.axvline(found.at[along], color="0.7", linewidth=1, zorder=0)
    if np.min(x) > 0 and np.max(x) > 15 * np.min(x):
        ax.set_xscale("log")
        ax.set_xticks(ticks := x[:: -(-len(x) // 8)], [f"{tick:.3g}" for tick in ticks])
        ax.minorticks_off()
    return finish(ax, along, name)
