"""Regression from a formula and a data frame."""
