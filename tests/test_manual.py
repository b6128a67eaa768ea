"""The manual's examples run, and its links lead somewhere."""

import json
import re
import subprocess
import sys

import pytest
from support.machine import ROOT, child_environment

PAGES = [ROOT / "README.md", ROOT / "notebooks/README.md", *sorted((ROOT / "docs").glob("*.md"))]
#: These pages' examples are not scripts, and have tests of their own below.
NOT_SCRIPTS = {"command-line.md", "magics.md"}


def blocks(page, language="python"):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
    return [text for named, text in fenced if named == language]


def scripts():
    for page in PAGES:
        if page.name not in NOT_SCRIPTS and (script := "".join(blocks(page))):
            yield pytest.param(script, id=page.name, marks=[pytest.mark.gpu] * ("import cupy" in script))


def python(folder, *arguments):
    environment = child_environment(IPYTHONDIR=str(folder))
    return subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=environment, capture_output=True, text=True
    )


@pytest.mark.parametrize("script", list(scripts()))
def test_a_pages_examples_run_in_turn(script, tmp_path):
    # As in a notebook, there is no file for Dask's processes to run again.
    finished = python(tmp_path, "-c", script)
    assert finished.returncode == 0, finished.stderr


def test_the_marked_test_fails_as_shown(tmp_path):
    page = ROOT / "docs/command-line.md"
    (tmp_path / "test_it.py").write_text(*blocks(page))
    (shown,) = (text for text in blocks(page, "") if "over the limit" in text)
    printed = python(tmp_path, "-m", "pytest", "test_it.py::test_step").stdout
    assert " ".join(shown.split()) in " ".join(printed.split())


def test_the_settings_take_effect(tmp_path):
    (tmp_path / "profile_default").mkdir()
    (tmp_path / "profile_default/ipython_config.py").write_text(*blocks(ROOT / "docs/magics.md"))
    finished = python(tmp_path, "-m", "IPython", "-c", "%config Gpunb.limit")
    assert "40%" in finished.stdout, finished.stderr


def test_the_readmes_magics_work_as_typed(new_kernel):
    kernel = new_kernel()
    (magics,) = blocks(ROOT / "README.md", "")
    for line in magics.splitlines():
        text = kernel.run(f"{line}\npass").text
        assert "Error" not in text, (line, text)


@pytest.mark.parametrize(
    "page", [*PAGES, *sorted(ROOT.glob("notebooks/*.ipynb"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    text = page.read_text()
    if page.suffix == ".ipynb":
        cells = json.loads(text)["cells"]
        text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text, flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
