"""Starting and joining Dask clusters."""
