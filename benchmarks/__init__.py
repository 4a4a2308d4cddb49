"""Benchmarks that time each feature against a peer program and compare their results."""
