"""Routes from a model and data to a checked `Posterior`."""
