"""Pictures of simulation studies."""

import numpy as np

from ..studies.calibration import Calibration
from ..studies.coverage import Coverage
from ..studies.normality import Normality
from .canvas import Axes, axes, finish, plain, position

_REGIONS = frozendict(hpd="HPD", interval="equal-tailed", wald="Wald")


def normality(found: Normality, *, ax: Axes = None) -> Axes:
    """The distance from normality against the sample size, beside the rate that theory gives."""
    ax, order = axes(ax), np.argsort(found.sizes)
    n, distance, error = found.sizes[order], found.distance[order], found.error[order]
    ax.errorbar(n, distance, 2 * error, fmt="o-", markersize=4, label="posterior, total variation")
    if found.mle_distance is not None:
        ax.plot(n, found.mle_distance[order], "s-", markersize=4, label="MLE, Kolmogorov")
    ax.plot(n, distance[0] * (n / n[0]) ** -0.5, ":", color="0.4", label="slope -½")
    ax.set(xscale="log", yscale="log")
    return finish(ax, "sample size", "distance from normal")


def coverage(found: Coverage, parameter: str | None = None, *, ax: Axes = None) -> Axes:
    """Coverage against the true value, or against the sample size if there is one truth."""
    entry, ax, shape = (
        position(parameter, found.labels, "parameter"),
        axes(ax),
        found.failures.shape,
    )
    truths, by_truth = found.truth.reshape(shape[0], -1)[:, entry], shape[0] > 1
    order = np.argsort(x := truths if by_truth else found.sizes)
    ax.axhline(found.mass, color="0.4", linestyle=":")
    for (kind, values), style in zip(found.coverage.items(), ["-", "--"], strict=True):
        table = values.reshape(*shape, -1)[..., entry]
        for i, line in enumerate(table.T if by_truth else table):
            label = _REGIONS[kind] + f", n = {found.sizes[i]}" * by_truth
            colour = f"C{i}" if shape[1] > 1 and by_truth else None
            ax.plot(
                x[order], line[order], style, marker="o" * (len(x) < 25), color=colour, label=label
            )
    name = f"true {found.labels[entry] if found.labels else 'value'}"
    return finish(
        ax,
        name if by_truth else "sample size",
        " of ".join(["coverage", *found.labels[entry : entry + 1]]),
    )


def calibration(found: Calibration, *, ax: Axes = None) -> Axes:
    """How far the ranks' distribution is from uniform. A right route stays within the band."""
    ax, count = axes(ax), found.ecdf.shape[1]
    x = np.arange(count + 1) / count
    lower, upper, *curves = np.pad(np.concatenate([found.band, found.ecdf]), [(0, 0), (1, 0)]) - x
    ax.fill_between(x, lower, upper, color="0.88", linewidth=0)
    for place, i in enumerate(np.argsort(found.passed, stable=True)):
        style = {"label": plain(found.labels[i])} if place < 8 else {"color": "0.6", "zorder": 1}
        ax.plot(x, curves[i], linewidth=1 if found.passed[i] else 2, **style)
    return finish(ax, "rank of the true value, as a fraction", "excess over the uniform cdf")
