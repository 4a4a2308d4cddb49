"""Every notebook runs from top to bottom, in a kernel of this environment."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
parametrize_notebooks = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def get_code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


@parametrize_notebooks
def test_notebook_has_no_outputs_and_one_data_cell(path):
    cells = get_code_cells(nbformat.read(path, 4))
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    (data_cell,) = [cell for cell in cells if "your-data" in cell.metadata.get("tags", [])]
    assert [cell for cell in cells if "synthetic." in cell.source] == [data_cell]


@parametrize_notebooks
def test_notebook_runs_and_displays_figures(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    working_directory = tmp_path / "work"
    working_directory.mkdir()
    notebook = nbformat.read(path, 4)
    NotebookClient(
        notebook, timeout=900, resources={"metadata": {"path": working_directory}}
    ).execute()
    for cell in get_code_cells(notebook):
        images = [output for output in cell.outputs if "image/png" in output.get("data", {})]
        assert len(images) == cell.source.count(".plot("), cell.source
        assert "Warning" not in "".join(output.get("text", "") for output in cell.outputs)
    assert not list(working_directory.iterdir())
