"""Times of observations, and correlations per unit of them."""

from typing import Any

import numpy as np

from ..numerics.inputs import FINITE, Array, checked, is_traced, namespace, on_host


def as_times(times: Any) -> tuple[Array, bool]:
    """Numbers, with dates and durations in days; and whether they were dates."""
    if not is_traced(times):
        is_zoned = getattr(getattr(times, "dtype", None), "tz", None) is not None
        array = np.asarray(times, "M8[us]" if is_zoned else None)
        if array.dtype == object and array.size and hasattr(array.flat[0], "toordinal"):
            array = array.astype("M8[us]")
        if array.dtype.kind in "mM":
            spans = array - np.datetime64(0, "D") if array.dtype.kind == "M" else array
            return checked(spans / np.timedelta64(1, "D"), "times", FINITE), array.dtype.kind == "M"
    return on_host(checked(times, "times", FINITE)), False


def as_dates(days: Array) -> np.ndarray:
    return np.round(np.asarray(days) * 86400e3).astype("M8[ms]")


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
