"""Smoothing of a series."""
