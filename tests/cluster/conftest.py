import os

import pytest

from tests.conftest import skip_or_fail

SHELL_METACHARACTERS = "it's $(touch ran) `touch ran`; x"


@pytest.fixture
def slurm_settings(tmp_path, monkeypatch):
    """Return settings for the Slurm of .ci/with-slurm. No other Slurm receives jobs."""
    if not os.environ.get("POPSTRAT_TEST_SLURM"):
        skip_or_fail("the tests were not started by .ci/with-slurm")
    monkeypatch.chdir(tmp_path)
    (tmp_path / SHELL_METACHARACTERS).mkdir()
    return {
        **{"kind": "slurm", "cores": 1, "memory": "2GB", "walltime": "10", "max_jobs": 2},
        **{"interface": "lo", "shared_folder": str(tmp_path / SHELL_METACHARACTERS)},
    }
