import json
import tarfile
from pathlib import Path

import pytest

ARCHIVE_PATH = Path(__file__).parent / "release-0.1.0.tar.xz"


@pytest.fixture
def released_files(tmp_path, monkeypatch):
    """Extract a fresh copy of the files that release 0.1.0 wrote into the working directory."""
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def expected(released_files):
    """Return the values that the release held in memory when it wrote each file."""
    return json.loads((released_files / "expected.json").read_text())
