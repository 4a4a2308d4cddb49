"""Scenarios, replicates, calibration and synthetic cohorts."""
