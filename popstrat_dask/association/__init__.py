"""Null models, region tests, single-variant scans and mixed models."""
