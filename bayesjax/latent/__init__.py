"""Latent Gaussian structure: marginal likelihoods, mixed models and smoothing."""
