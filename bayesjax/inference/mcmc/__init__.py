"""Markov chain Monte Carlo: a survey of the modes, a choice of kernel, chains and checks."""
