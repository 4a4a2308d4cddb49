import dask
import pytest


@pytest.fixture(params=[1_000, 0], ids=["exact", "iterative"])
def pca_solver(request):
    """Run a test with each eigensolver."""
    with dask.config.set({"popstrat.exact-pca-max-samples": request.param}):
        yield
