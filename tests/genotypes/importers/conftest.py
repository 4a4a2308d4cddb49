import dask
import pytest


@pytest.fixture
def small_tasks():
    """Split even a small indexed VCF into many partitions."""
    with dask.config.set({"popstrat.import.min-task-bytes": 500}):
        yield
