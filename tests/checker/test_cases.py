import numpy as np
import pytest

from checker.cases import CLEAN, FAULTY, SAME_VALUE, Case
from gpunb._kernels import check, check_kernel
from gpunb._kernels.machine import machine


def run(case):
    arguments = case.arguments()
    return check_kernel(case.source, 2, 64, arguments, shared_mem=case.shared_mem), arguments[1]


@pytest.fixture
def batching(request, monkeypatch):
    monkeypatch.setattr(machine, "MAX_FRUITLESS_POLLS", 100)
    if request.param == "split":
        monkeypatch.setattr(check, "_BATCH_THREADS", 64)
        monkeypatch.setattr(check, "_CONTENDED_BATCH_THREADS", 64)


#: Blocks that run in different batches must get the same verdict as those that run together.
both_batchings = pytest.mark.parametrize("batching", ["together", "split"], indirect=True)


@both_batchings
@pytest.mark.parametrize("name", CLEAN)
def test_clean_kernel_raises_no_alarm_and_computes_the_right_output(name, batching):
    report, out = run(CLEAN[name])
    assert (report.verdict, report.findings, report.notes) == ("clean", (), ())
    np.testing.assert_array_equal(out, CLEAN[name].expected)


@both_batchings
@pytest.mark.parametrize("name", FAULTY)
def test_faulty_kernel_gets_its_finding_and_no_other_kind(name, batching):
    case = FAULTY[name]
    report, _ = run(case)
    assert {finding.kind for finding in report.findings} == {case.expected}
    assert case.marked_lines <= {line for finding in report.findings for line in finding.lines}
    assert report.verdict == ("clean" if case.expected == "early-exit" else "faulty")
    assert all(finding.threads and finding.message and finding.fix for finding in report.findings)
    assert case.expected in repr(report)
    assert "gpunb-threads" in report._repr_html_()


@both_batchings
@pytest.mark.parametrize("name", SAME_VALUE)
def test_writes_of_the_same_value_are_only_a_note(name, batching):
    report, _ = run(Case(SAME_VALUE[name], None))
    assert (report.verdict, report.findings) == ("clean", ())
    assert {note.kind for note in report.notes} == {"race"}


@pytest.mark.parametrize(
    "text",
    [
        "*out = in[g] < 0 ? -1 : 1;",
        "if (!t) *out = 0 * in[blockIdx.x];",
        "__device__ int most[4]; --- if (g > most[t % 4]) atomicMax(&most[t % 4], g); out[g] = 1;",
        """struct Stack { int size, top; }; __device__ Stack stack = {0, 9};
        --- Stack* p = &stack;
        if (n && p->top > 0) { int i = atomicSub(&p->top, 1); if (i > 0) out[i] = 1; }""",
    ],
)
def test_writes_that_are_equal_only_by_the_data_and_looks_before_an_atomic_are_a_warning(text):
    report, _ = run(Case(text, None))
    assert report.verdict == "clean"
    assert [(finding.kind, finding.severity) for finding in report.findings] == [("race", "warning")]


def test_sum_into_an_unwritten_cell_that_nothing_uses_is_a_warning():
    report, _ = run(Case("if (t) s[t] = 0; s[t] += in[g]; if (t) out[g] = s[t];", None))
    assert (report.verdict, [finding.kind for finding in report.findings]) == ("clean", ["uninitialized"])


def test_race_after_a_divergence_is_reported_unless_it_follows_from_it():
    skip = "s[t] = 1; if (t < 32) __syncthreads();\n__syncthreads();\n"
    report, _ = run(Case(skip + "out[blockIdx.x] = t;", None))
    assert [finding.kind for finding in report.findings] == ["divergence", "race"]
    report, _ = run(Case(skip + "s[t] = 2; __syncthreads(); out[g] = s[63 - t];", None))
    assert [finding.kind for finding in report.findings] == ["divergence"]


def test_shuffle_from_beyond_a_short_warp_is_a_note():
    source = "__global__ void k(int* o) {\no[threadIdx.x] = __shfl_down_sync(~0u, 1, 2);\n}"
    report = check_kernel(source, 1, 40, (np.zeros(40, np.int32),))
    assert (report.verdict, report.findings) == ("clean", ())
    assert [(note.lines, note.threads) for note in report.notes] == [((2,), (38, 39))]


def test_barrier_after_uneven_recursion():
    text = CLEAN["recursion"].text.replace("out[g] =", "s[t] =") + "__syncthreads(); out[g] = s[63 - t];"
    report, out = run(Case(text, None))
    assert not report.findings
    np.testing.assert_array_equal(out, CLEAN["recursion"].expected[::-1])
