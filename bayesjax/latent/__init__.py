"""Integrating out the latent values of any model."""
