import re

import nbformat
from nbclient import NotebookClient
from support.machine import ROOT


def with_solutions():
    """The notebook, with each hidden solution as a cell after its exercise."""
    notebook = nbformat.read(ROOT / "notebooks" / "03_streams_and_threads.ipynb", as_version=4)
    solved = 0
    for index, cell in enumerate(notebook.cells):
        if solution := re.match(r"<details>.*?```python\n(.*?)```", cell.source, re.DOTALL):
            notebook.cells[index] = nbformat.v4.new_code_cell(solution[1])
            solved += 1
    assert solved == 6
    return notebook


def test_every_mistake_shows_and_every_solution_passes_its_check():
    notebook = NotebookClient(with_solutions(), timeout=120, resources={"metadata": {"path": ROOT}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    assert not [output.text for output in outputs if output.get("name") == "stderr"]
    assert sum("gpunb-timeline" in output.get("data", {}).get("text/html", "") for output in outputs) >= 7
