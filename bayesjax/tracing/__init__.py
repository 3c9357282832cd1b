"""Checking inputs, turning a user's function into a program, and batching it."""
