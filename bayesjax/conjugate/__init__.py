"""Exact updates. Each takes a prior first and returns an `Update`, which can be the next prior.

Raw observations `y` lie along the last axis and are pooled. Sufficient statistics, given by
keyword, are elementwise: a million of them are a million posteriors.
"""

from .counts import binomial, exponential, multinomial, poisson
from .empirical import PriorFit, fit_prior, weighted_rating
from .linear import NormalInverseGamma, autoregression, normal_unknown_variance, regression
from .normal import normal
from .update import Update

__all__ = [
    "NormalInverseGamma",
    "PriorFit",
    "Update",
    "autoregression",
    "binomial",
    "exponential",
    "fit_prior",
    "multinomial",
    "normal",
    "normal_unknown_variance",
    "poisson",
    "regression",
    "weighted_rating",
]
