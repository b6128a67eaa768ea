import numpy as np
import pytest
from support.figures import MiB

import gpunb


def run(kept, passing):
    with gpunb.profile() as profile:
        np.empty(passing * MiB, "u1")
        first = np.empty(kept * MiB, "u1")
        np.empty(MiB, "u1")
    del first
    return profile


def test_profiles_are_compared_by_what_was_alive_at_the_peak():
    diff = gpunb.diff(run(10, 1), run(4, 3))
    assert diff.rise() == diff.rise("cpu") == -6 * MiB and diff.rise("cuda:0") == 0
    assert [(line.source[:9], line.device, line.change, line.allocated_change) for line in diff.lines] == [
        ("first = n", "host", -6 * MiB, -6 * MiB),
        ("np.empty(", "host", 0, 2 * MiB),
    ]
    assert "needs 6.0 MiB less" in repr(diff).splitlines()[0]
    assert "Nothing changed" in repr(gpunb.diff(run(2, 1), run(2, 1)))


def test_a_rise_that_fell_only_because_the_first_run_kept_its_state_is_no_lower_peak(recording):
    with gpunb.profile() as first:
        state = np.empty(8 * MiB, "u1")
        np.empty(4 * MiB, "u1")
    with gpunb.profile() as second:
        np.empty(state.size // 2, "u1")
    assert "began with 8.0 MiB more in use, so its peak is about the same" in repr(gpunb.diff(first, second))
    assert "began with" not in repr(gpunb.diff(run(10, 1), run(4, 3)))


def test_recordings_and_their_paths(tmp_path):
    for size in (3, 8):
        gpunb.start()
        np.empty(size * MiB, "u1")
        gpunb.stop()
        gpunb.save(tmp_path / f"{size}.gpunb")
    diff = gpunb.diff(tmp_path / "3.gpunb", gpunb.load(tmp_path / "8.gpunb"))
    assert (diff.rise(), diff.lines[0].change, diff.names[0]) == (5 * MiB, 5 * MiB, "3.gpunb")
    with pytest.raises(TypeError, match=r"after must be a profile.*not list"):
        gpunb.diff(tmp_path / "3.gpunb", [])


def test_cells_are_matched_by_text_whatever_moved(kernel):
    assert "until two cells" in str(kernel.run("%gpumem diff", fails=True).messages)
    kernel.run("# step\nn = 2\na = np.empty(n * MiB, 'u1')\nb = np.empty(MiB, 'u1')\ndel a, b")
    kernel.run("other = np.empty(50 * MiB, 'u1')")
    kernel.run(
        "# step\nn = 9\n\nb = np.empty(MiB,'u1')  # <b>\na = np.empty(n*MiB, 'u1')\nc = np.empty(MiB, 'u2')"
    )
    changes = "[[line.source[0], line.change // MiB, line.before] for line in gpunb.diff().lines]"
    assert kernel.value(changes) == [["a", 7, 2 * MiB], ["c", 2, None]]
    text = kernel.run("%gpumem diff").text
    assert text.startswith("host  needs 9.0 MiB more: 3.0 MiB (In[3]) to 12.0 MiB (In[5])")
    assert kernel.run("%gpumem DIFF In[3], 5").text == text
    kernel.run("p, q = gpunb.cells()[1], gpunb.cells()[3]")
    assert kernel.run("%gpumem diff p q").text == text
    assert "In[99] is not among" in str(kernel.run("%gpumem diff 3 99", fails=True).messages)
