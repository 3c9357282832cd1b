"""Differentiable Bayesian inference in JAX, checked by default.

Importing bayesjax turns on JAX's float64 mode, unless JAX_ENABLE_X64 is set in the environment.
"""

import os

import jax

if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from . import conjugate, plot
from .conjugate import NormalInverseGamma
from .decisions.arms import expected_loss, prob_greater
from .decisions.comparison import compare
from .decisions.estimates import LinearLoss, bayes_estimate, bayes_risk
from .decisions.hypotheses import bayes_factor, test
from .decisions.sensitivity import sensitivity
from .decisions.validation import loo
from .distributions.base import Distribution
from .distributions.custom import Custom
from .distributions.draws import Draws
from .distributions.families.categorical import Categorical
from .distributions.families.compound import BetaBinomial, DirichletMultinomial, Lomax
from .distributions.families.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from .distributions.families.gamma import Gamma, InverseGamma
from .distributions.families.multivariate import Dirichlet, MultivariateNormal, Ordered
from .distributions.families.positive import (
    Exponential,
    HalfCauchy,
    HalfNormal,
    HalfStudentT,
    LogNormal,
)
from .distributions.families.real import Cauchy, Normal, StudentT
from .distributions.families.unit import Beta, Uniform
from .distributions.mixture import Mixture
from .distributions.pairs import Difference, Ratio
from .distributions.region import Region
from .distributions.supports import Support, bounded, ordered, positive, real, simplex
from .inference.bootstrap import bootstrap
from .inference.fit import Fit
from .inference.importance import importance
from .inference.infer import infer
from .inference.laplace import laplace
from .inference.mcmc.route import gibbs, mcmc
from .inference.modes import Mode, map_estimate, mle, reml
from .inference.posterior import Posterior
from .inference.prediction import predict, simulate
from .inference.profile import profile
from .inference.quadrature import quadrature
from .inference.result import InferenceWarning
from .latent.marginalize import marginalize
from .models.densities import fisher_information, log_prior
from .models.model import LogDensity, Model
from .models.priors import Flat, Jeffreys
from .numerics.estimate import Estimate
from .regression.glm import glm
from .regression.mixed.fit import MixedFit
from .regression.mixed.marginal import MarginalLikelihood
from .regression.mixed.model import MixedModel
from .regression.mixed.reading import mixed_arrays, mixed_model
from .regression.series.series import AR1, RandomWalk
from .regression.series.smoothed import Smoothed
from .regression.series.smoothing import smooth
from .studies.calibration import calibration
from .studies.coverage import coverage
from .studies.normality import asymptotic_normality
from .studies.replication import study
from .studies.results import Study

__version__ = "0.2.0"

__all__ = [
    "AR1",
    "Bernoulli",
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "Cauchy",
    "Custom",
    "Difference",
    "Dirichlet",
    "DirichletMultinomial",
    "Distribution",
    "Draws",
    "Estimate",
    "Exponential",
    "Fit",
    "Flat",
    "Gamma",
    "HalfCauchy",
    "HalfNormal",
    "HalfStudentT",
    "InferenceWarning",
    "InverseGamma",
    "Jeffreys",
    "LinearLoss",
    "LogDensity",
    "LogNormal",
    "Lomax",
    "MarginalLikelihood",
    "MixedFit",
    "MixedModel",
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
    "RandomWalk",
    "Ratio",
    "Region",
    "Smoothed",
    "StudentT",
    "Study",
    "Support",
    "Uniform",
    "asymptotic_normality",
    "bayes_estimate",
    "bayes_factor",
    "bayes_risk",
    "bootstrap",
    "bounded",
    "calibration",
    "compare",
    "conjugate",
    "coverage",
    "expected_loss",
    "fisher_information",
    "gibbs",
    "glm",
    "importance",
    "infer",
    "laplace",
    "log_prior",
    "loo",
    "map_estimate",
    "marginalize",
    "mcmc",
    "mixed_arrays",
    "mixed_model",
    "mle",
    "ordered",
    "plot",
    "positive",
    "predict",
    "prob_greater",
    "profile",
    "quadrature",
    "real",
    "reml",
    "sensitivity",
    "simplex",
    "simulate",
    "smooth",
    "study",
    "test",
]
