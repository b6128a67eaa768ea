"""Each exercise fails as it is set, and passes with the solution that the notebook gives."""

import re

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from support.machine import ROOT

from gpunb._ipython import kernel_magic


@pytest.mark.parametrize(
    "path", sorted((ROOT / "notebooks").glob("0[56]_*.ipynb")), ids=lambda path: path.stem
)
def test_exercises_check_themselves(path, capsys, request):
    shell = InteractiveShell.instance()
    request.addfinalizer(InteractiveShell.clear_instance)
    kernel_magic.register(shell)

    def last_line_printed(source):
        shell.run_cell(source.replace("%load_ext gpunb", "")).raise_error()
        return capsys.readouterr().out.strip().rpartition("\n")[2]

    cells, exercises = nbformat.read(path, as_version=4).cells, 0
    for index, cell in enumerate(cells):
        if cell.cell_type == "code":
            printed = last_line_printed(cell.source)
        elif solution := re.search(r"Solution</summary>\s*```cpp\n(.*?)```", cell.source, re.S):
            assert printed.startswith("Not yet")
            last_line_printed(cells[index - 2].source.partition("\n")[0] + "\n" + solution[1])
            assert last_line_printed(cells[index - 1].source) == "Solved."
            exercises += 1
    assert exercises == 3
