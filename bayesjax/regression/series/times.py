"""Times of observations, and correlations per unit of them."""

import warnings
from typing import Any

import numpy as np
lazy import pandas

from ...tracing.inputs import FINITE, Array, checked, is_traced, namespace, on_host


def as_times(times: Any) -> tuple[Array, bool]:
    """Numbers, with dates and durations in days; and whether they were dates."""
    if not is_traced(times):
        dtype = getattr(times, "dtype", None)
        if hasattr(dtype, "freq"):
            times = pandas.PeriodIndex(times).to_timestamp()
        is_zoned = getattr(dtype, "tz", None) is not None
        # Whole days go by the wall clock, which keeps them even across a change of the clocks.
        if is_zoned and (local := pandas.DatetimeIndex(times)).is_normalized:
            times = local.tz_localize(None)
        array = np.asarray(times, "M8[us]" if is_zoned else None)
        if array.dtype == object and array.size and hasattr(array.flat[0], "toordinal"):
            array = array.astype("M8[us]")
        if array.dtype.kind in "mM":
            spans = array - np.datetime64(0, "D") if array.dtype.kind == "M" else array
            return checked(spans / np.timedelta64(1, "D"), "times", FINITE), array.dtype.kind == "M"
    return on_host(checked(times, "times", FINITE)), False


def as_dates(days: Array) -> np.ndarray:
    return np.round(np.asarray(days) * 86400e3).astype("M8[ms]")


def by_calendar(days: np.ndarray, steps: int) -> np.ndarray | None:
    """The next days of a series of months, quarters, years or working days; else None."""
    dates = pandas.DatetimeIndex(as_dates(np.unique(days)))
    # pandas warns that this will become an offset, which serves here as well as its name.
    with warnings.catch_warnings(action="ignore"):
        frequency = pandas.infer_freq(dates) if len(dates) > 2 else None
    if frequency is None:
        months = np.unique(np.diff(12 * dates.year + dates.month))
        if len(months) > 1 or dates.day.nunique() > 1:
            return None
        frequency = pandas.DateOffset(months=int(months[0]))
    return as_times(pandas.date_range(dates[-1], periods=steps + 1, freq=frequency)[1:])[0]


def common_step(gaps: Array) -> float | None:
    """The least gap, if all are small multiples of it. Only then can a correlation be negative."""
    if is_traced(gaps):
        return None
    counts = gaps / (least := gaps[gaps > 0].min())
    if (abs(counts - np.round(counts)) > 1e-5).any() or np.median(counts) >= 10:
        return None
    return gaps.sum() / np.round(counts).sum() if np.any(counts != np.round(counts)) else least


def over(correlation: Array, span: Array) -> Array:
    """The correlation over another span of time, with its sign kept."""
    sign = namespace(correlation, span).where(correlation < 0, -1.0, 1.0)
    return sign * (sign * correlation) ** span
