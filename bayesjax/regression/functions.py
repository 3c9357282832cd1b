"""The functions that a formula can call: formulaic's, and those of R that it lacks."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
lazy from formulaic import FactorValues
lazy from formulaic.transforms import TRANSFORMS
lazy from formulaic.utils.stateful_transforms import stateful_transform

MAX_COLUMNS = 10_000
MAX_CELLS = 2**28


def check_size(term: str, columns: int, rows: int, most: int = MAX_COLUMNS) -> None:
    if columns > most or columns * rows > MAX_CELLS:
        raise ValueError(
            f"The term {term} brings the design to {columns:,} columns of {rows:,} rows, but the "
            f"limit is {most:,} columns and {MAX_CELLS:,} cells. A factor with many levels belongs "
            "right of the bar of a group term, as in (1 | g)."
        )


def as_number(value: Any) -> Any:
    """Columns of integers and booleans as floats, which neither overflow nor add up logically."""
    is_exact = getattr(value, "dtype", np.dtype(float)).kind in "biu"
    return value.astype(np.float64) if is_exact and np.ndim(value) else value


def _cyclic_spline(
    x: Any, *args: Any, period: float | None = None, _state: Any = None, **options: Any
) -> Any:
    """formulaic's `cc`, which would take the range of the data for the period."""
    if period is not None:
        options["lower_bound"] = _state.setdefault("start", options.get("lower_bound", np.min(x)))
        options["upper_bound"] = options["lower_bound"] + period
    elif len(args) < 4 and not {"lower_bound", "upper_bound"} <= set(options):
        raise ValueError(
            "a cyclic term needs its period, or it would take the last value for the first. Write "
            "cc(month, df=6, period=12), or give lower_bound= and upper_bound="
        )
    if period is not None:
        x = options["lower_bound"] + (x - options["lower_bound"]) % period
    return _beside_intercept(TRANSFORMS["cc"](x, *args, _state=_state, **options), _state)


def _natural_spline(x: Any, *args: Any, _state: Any = None, **options: Any) -> Any:
    return _beside_intercept(TRANSFORMS["cr"](x, *args, _state=_state, **options), _state)


def _beside_intercept(basis: Any, state: Any) -> Any:
    """Without a constraint a spline's columns add up to 1, so one makes way for an intercept."""
    return FactorValues(basis, spans_intercept=state["constraints"] is None, drop_field=1)


def _within_limits(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """A basis that refuses a size too large to build."""

    @functools.wraps(function)
    def basis(x: Any, *args: Any, **options: Any) -> Any:
        for size in [*args[:1], options.get("df"), options.get("degree"), options.get("levels")]:
            check_size(f"{name}()", int(size or 0), len(x))
        return function(x, *args, **options)

    return basis


@functools.cache
def functions() -> Mapping[str, Any]:
    known = TRANSFORMS | {x: getattr(np, x) for x in ["sqrt", "sin", "cos", "log1p", "pi"]}
    known |= {
        "TRUE": True,
        "FALSE": False,
        "cbind": lambda *columns: np.column_stack(columns),
        "cc": stateful_transform(_cyclic_spline),
        "cr": stateful_transform(_natural_spline),
        "cs": stateful_transform(_natural_spline),
        "exp10": lambda x: 10.0**x,
        "factor": TRANSFORMS["C"],
        "log": lambda x, base=np.e: np.log(as_number(x)) / np.log(base),
        "offset": as_number,
    }
    known |= {x: _within_limits(x, known[x]) for x in ["bs", "cc", "cr", "cs", "hashed", "poly"]}
    return frozendict(known)
