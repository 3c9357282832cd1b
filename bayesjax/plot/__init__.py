"""Pictures, on matplotlib. Each function draws on `ax`, or on new axes, and returns them."""

from .densities import density, laplace, predictive, update
from .fits import effects, sensitivity, series
from .studies import calibration, coverage, normality

__all__ = [
    "calibration",
    "coverage",
    "density",
    "effects",
    "laplace",
    "normality",
    "predictive",
    "sensitivity",
    "series",
    "update",
]
