"""Differentiable Bayesian inference in JAX, checked by default.

Importing bayesjax turns on JAX's float64 mode, unless JAX_ENABLE_X64 is set in the environment.
"""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from . import conjugate
from .conjugate import NormalInverseGamma
from .decisions.arms import expected_loss, prob_greater
from .decisions.estimates import LinearLoss, bayes_estimate, bayes_risk
from .decisions.hypotheses import bayes_factor, test
from .distributions.base import Distribution
from .distributions.categorical import Categorical
from .distributions.compound import BetaBinomial, DirichletMultinomial, Lomax
from .distributions.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from .distributions.draws import Draws
from .distributions.gamma import Gamma, InverseGamma
from .distributions.mixture import Mixture
from .distributions.multivariate import Dirichlet, MultivariateNormal, Ordered
from .distributions.pairs import Difference, Ratio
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
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Difference",
    "Dirichlet",
    "DirichletMultinomial",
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
    "LinearLoss",
    "LogDensity",
    "LogNormal",
    "Lomax",
    "Mixture",
    "Mode",
    "Model",
    "MultivariateNormal",
    "NegativeBinomial",
    "Normal",
    "NormalInverseGamma",
    "Ordered",
    "Poisson",
    "Posterior",
    "Ratio",
    "Region",
    "StudentT",
    "Support",
    "Uniform",
    "bayes_estimate",
    "bayes_factor",
    "bayes_risk",
    "bounded",
    "conjugate",
    "expected_loss",
    "laplace",
    "map_estimate",
    "mcmc",
    "mle",
    "ordered",
    "positive",
    "prob_greater",
    "real",
    "simplex",
    "test",
]
