"""Differentiable Bayesian inference in JAX, checked by default.

Importing bayesjax turns on JAX's float64 mode, unless JAX_ENABLE_X64 is set in the environment.
"""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from .distributions.base import Distribution
from .distributions.categorical import Categorical
from .distributions.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from .distributions.draws import Draws
from .distributions.gamma import Gamma, InverseGamma
from .distributions.mixture import Mixture
from .distributions.multivariate import Dirichlet, MultivariateNormal, Ordered
from .distributions.positive import Exponential, HalfCauchy, HalfNormal, HalfStudentT, LogNormal
from .distributions.real import Cauchy, Normal, StudentT
from .distributions.region import Region
from .distributions.supports import Support, bounded, ordered, positive, real, simplex
from .distributions.unit import Beta, Uniform
from .inference.laplace import laplace
from .inference.mcmc.route import mcmc
from .inference.modes import Mode, map_estimate, mle
from .inference.posterior import Posterior
from .inference.result import Estimate, InferenceWarning
from .models.model import Flat, LogDensity, Model

__version__ = "0.1.0"

__all__ = [
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Dirichlet",
    "Distribution",
    "Draws",
    "Estimate",
    "Exponential",
    "Flat",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "InferenceWarning",
    "InverseGamma",
    "LogDensity",
    "LogNormal",
    "Mixture",
    "Mode",
    "Model",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "Ordered",
    "Poisson",
    "Posterior",
    "Region",
    "StudentT",
    "Support",
    "Uniform",
    "bounded",
    "laplace",
    "map_estimate",
    "mcmc",
    "mle",
    "ordered",
    "positive",
    "real",
    "simplex",
]
