"""Every notebook runs in a real kernel, on the GPU if there is one."""

import nbformat
import pytest
from nbclient import NotebookClient
from support.machine import ROOT


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    code_cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in code_cells), "notebooks are kept without outputs"
    NotebookClient(notebook, timeout=500, resources={"metadata": {"path": tmp_path}}).execute()
    for cell in code_cells:
        assert "gpunb switched off" not in str(cell.outputs)
        if "raises-exception" in cell.metadata.get("tags", ()):
            assert any(output.output_type == "error" for output in cell.outputs), cell.source
