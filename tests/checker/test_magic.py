import subprocess
import sys

import numpy as np
import pytest
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell
from support.machine import ROOT

from checker.test_whole_files import PROGRAM
from gpunb._ipython import kernel_magic
from gpunb._kernels import KernelCompileError

FILL = (
    "__global__ void fill(float* out, int n) {\n  out[blockIdx.x * 4 + threadIdx.y * 2 + threadIdx.x] = n;\n}"
)


@pytest.fixture
def shell():
    shell = InteractiveShell.instance()
    kernel_magic.register(shell)
    shell.user_ns.update(out=np.zeros(8, np.float32), n=3)
    yield shell
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    "line",
    [
        "grid=2, block=(2, 2), args=(out, n)",
        "grid = 2 block = 2, 2 args = out, n  # a comment with x=1",
        "--grid 2 --block 2,2 --args out,n",
        'fill --GRID=n-1 --block "2, 2" --args "out, n" --shared 0',
        "name='fill', args=[out, dict(k=3)['k']], grid=(n + 1) // 2, block=(2, 2), options=-DX=1 -DY",
    ],
)
def test_launch_can_be_written_in_python_or_with_flags(shell, line):
    assert shell.run_cell_magic("gpukernel", line, FILL).verdict == "clean"
    assert shell.user_ns["out"].tolist() == [3] * 8


def test_kernel_is_defined_under_its_own_name(shell):
    assert repr(shell.run_cell_magic("gpukernel", "", FILL)) == "<kernel fill(float* out, int n)>"
    shell.run_cell("fill(2, (2, 2), (out, 5))").raise_error()
    assert shell.user_ns["out"].tolist() == [5] * 8
    shell.run_cell_magic(
        "gpukernel", "each<float, 2>", "template <class T, int N> __global__ void each(T*) {}"
    )
    assert shell.user_ns["each"].name == "each<float, 2>"


def test_cell_with_several_kernels_defines_them_all(shell):
    cell = FILL + "namespace ns { __global__ void other() {} }"
    shell.run_cell_magic("gpukernel", "", cell)
    assert [shell.user_ns[name].name for name in ("fill", "other")] == ["fill", "other"]
    with pytest.raises(UsageError, match="name=: fill, other"):
        shell.run_cell_magic("gpukernel", "grid=1, block=1", cell)


def test_lines_are_the_cells_own(shell):
    report = shell.run_cell(f"%%gpukernel grid=3, block=2, args=(out, n)\n{FILL}").result
    assert report.findings[0].lines == (3,)
    error = shell.run_cell(f"%%gpukernel\n{FILL.replace('= n', '= m')}").error_in_exec
    assert isinstance(error, KernelCompileError)
    assert 'line 3: error: identifier "m"' in str(error)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("gird=1", "no option `gird`"),
        ("grid=1 grid=2", "twice"),
        ("--grid --block 1", "needs a value"),
        ("grid=1, block=1, args=(nope, 1)", "name 'nope' is not defined"),
        ("grid=1, block=1, args=out", "takes 2 arguments, and got 1"),
    ],
)
def test_bad_line_is_a_usage_error(shell, line, message):
    with pytest.raises(UsageError, match=message):
        shell.run_cell_magic("gpukernel", line, FILL)


def test_importing_the_magic_loads_nothing_heavy_and_the_checker_nothing_compiled():
    code = """if True:
        import sys, gpunb._ipython.kernel_magic
        assert not {"numpy", "cuda.bindings", "gpunb._kernels"} & sys.modules.keys()
        from gpunb._kernels import check_kernel
        repr(check_kernel("__global__ void k() {}", 1, 1))
        assert not any(name.startswith(("gpunb._core", "cupy")) for name in sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=ROOT)


def test_what_is_left_out_comes_from_the_cell_or_is_searched_for(shell):
    report = shell.run_cell_magic("gpukernel", "", FILL + "\nint main() { fill<<<2, dim3(2, 2)>>>(0, 1); }")
    assert (report.verdict, report.block, shell.user_ns["fill"].report) == ("clean", (2, 2, 1), report)
    assert shell.run_cell_magic("gpukernel", "block=(2, 2)", FILL).grid == (2, 1, 1)
    assert shell.run_cell_magic("gpukernel", "--search", "__global__ void k() {}").launches


@pytest.mark.gpu
def test_cell_with_host_code_launches_on_the_gpu(shell):
    assert shell.run_cell_magic("gpukernel", "options=-DBARRIER=1", PROGRAM).verdict == "clean"
    v = np.arange(64, dtype=np.float32)
    report = shell.user_ns["turn"](1, 64, (v, 64))
    assert (report.verdict, report.ran_on) == ("clean", "gpu")
    assert v.tolist() == np.roll(2 * np.arange(1, 65), -1).tolist()
