import pytest
from support.figures import MiB

LEAKS = (
    "[[leak.line, leak.holder, leak.bytes_per_run, leak.device, leak.grows_with] for leak in gpunb.leaks()]"
)


def test_a_rerun_cell_that_appends_is_a_leak_until_it_is_cleaned_up(kernel):
    kernel.run("history = []")
    for run in range(4):
        kernel.run(f"x = np.ones(MiB)\nhistory.append(np.ones(MiB, 'u1'))\nedited = {run}")
    assert kernel.value(LEAKS) == [[2, "history", MiB, "host", "re-runs"]]
    assert "+1.0 MiB a run, over 4 runs" in kernel.run("%gpumem leaks").text
    kernel.run("history.clear()")
    assert kernel.value(LEAKS) == []


def test_a_rerun_cell_that_ends_with_an_array_leaks_into_out(kernel):
    for _ in range(3):
        kernel.run("np.ones(MiB, 'u1')")
    assert kernel.value(LEAKS) == [[1, "Out", MiB, "host", "re-runs"]]


@pytest.mark.parametrize(
    "cells",
    [
        ["x = np.ones(MiB)"] * 5,
        ["import collections; recent = collections.deque(maxlen=3)", *["recent.append(np.ones(MiB))"] * 6],
        ["def make(): return np.ones(MiB)", "a = make()", "b = make()", "c = make()", "d = make()"],
        ["for _ in range(60):\n    x = np.ones(1000); time.sleep(0.01)"],
        [
            "import collections; recent = collections.deque(maxlen=25)",
            "for _ in range(120):\n    recent.append(np.ones(1000)); time.sleep(0.01)",
        ],
    ],
)
def test_rebinding_and_bounded_caches_are_no_leak(kernel, cells):
    for cell in cells:
        kernel.run(cell)
    assert kernel.value(LEAKS) == []


def test_a_loop_that_keeps_a_little_each_turn_is_a_leak(kernel):
    kernel.run(
        "log = {'losses': []}\n"
        "for step in range(60):\n"
        "    batch = np.ones(MiB)\n"
        "    log['losses'].append(batch[:1000] * 2)\n"
        "    time.sleep(0.01)"
    )
    assert kernel.value(LEAKS) == [[4, "log", 8000, "host", "loop"]]
