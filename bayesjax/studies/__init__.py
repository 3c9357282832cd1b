"""Simulation studies: replication, asymptotic normality, coverage and calibration."""
