"""Numba on plain arrays: no Dask, no files, no labels."""
