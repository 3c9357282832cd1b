"""A number with its error, and short reprs of small results."""

from typing import Any

import equinox as eqx
import numpy as np

from ..tracing.inputs import Array, is_traced


def show(result: Any, **fields: Array) -> str:
    """A short repr: six digits for single numbers, and arrays as they print."""
    digits = "" if is_traced(result) or np.ndim(next(iter(fields.values()))) else ".6g"
    shown = ", ".join(f"{name}={value:{digits}}" for name, value in fields.items())
    return f"{type(result).__name__}({shown})"


class Estimate(eqx.Module):
    """A number with its standard error. Unpacks as `value, error`, and converts with `float`."""

    value: Array
    error: Array

    def __float__(self) -> float:
        return float(self.value)

    def __iter__(self) -> Any:
        return iter((self.value, self.error))

    def __repr__(self) -> str:
        if is_traced(self) or np.ndim(self.value):
            return show(self, value=self.value, error=self.error)
        return f"{self.value:.4g} ± {self.error:.2g}"
