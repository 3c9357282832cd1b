"""What every picture needs: axes, and labels that stay text."""

import importlib.util
from typing import Any

lazy import matplotlib.pyplot as plt

from ..tracing.inputs import UnknownNameError, suggest

type Axes = Any


def axes(ax: Axes) -> Axes:
    if ax is not None:
        return ax
    if importlib.util.find_spec("matplotlib") is None:
        raise ImportError("bj.plot needs matplotlib: pip install matplotlib")
    ax = plt.subplots(figsize=(6, 3.6), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def plain(label: Any) -> str:
    """Matplotlib would read $...$ as mathematics, and hide a leading _ from the legend."""
    text = str(label).replace("$", r"\$")
    return " " * text.startswith("_") + text


def finish(ax: Axes, x: Any, y: Any) -> Axes:
    ax.set(xlabel=plain(x), ylabel=plain(y))
    if ax.get_legend_handles_labels()[0]:
        ax.legend(frameon=False)
    return ax


def position(name: Any, names: Any, kind: str, default: int = 0) -> int:
    """Where a name is among the `names`."""
    if name is not None and name not in names:
        raise UnknownNameError(
            f"There is no {kind} {name!r}, only {list(names)}.{suggest(name, names)}"
        )
    return default if name is None else list(names).index(name)
