import math
import warnings

import numpy as np
import pytest
import torch
from numba import cuda, float32, int32, njit
from numba.cuda import random

from gpunb._kernels import KernelCompileError, check_kernel

pytestmark = pytest.mark.xdist_group("numba")


def floats(*shape):
    return np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def quoted(report, finding):
    lines = report.text_of(finding.file).split("\n")
    return [lines[number - 1].strip() for number in finding.lines]


@cuda.jit(device=True)
def mirrored(cells, index):
    return cells[len(cells) - 1 - index]


@cuda.jit
def reverse(x, y, waiting):
    tile = cuda.shared.array(64, float32)
    t = cuda.threadIdx.x
    tile[t] = x[cuda.grid(1)]
    if t < waiting:
        cuda.syncthreads()
    y[cuda.grid(1)] = mirrored(tile, t)


@cuda.jit
def product(a, b, out, careful):
    left = cuda.shared.array((8, 8), float32)
    right = cuda.shared.array((8, 8), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], 8):
        left[y, x] = a[row, start + x]
        right[y, x] = b[start + y, column]
        cuda.syncthreads()
        for k in range(8):
            total += left[y, k] * right[k, x]
        if careful:
            cuda.syncthreads()
    out[row, column] = total


def test_clean_kernel_computes_its_output():
    a, b, out = floats(16, 24) % 7, np.asfortranarray(floats(24, 16) % 5), floats(16, 16)
    report = check_kernel(product, (2, 2), (8, 8), (a, b, out, True))
    assert (report.kernel, report.verdict, report.findings, report.notes) == ("product", "clean", (), ())
    np.testing.assert_array_equal(out, a @ b)
    first = report._trace.steps[0].shared
    assert sorted((array.name, array.shape) for array in first) == [("left", (8, 8)), ("right", (8, 8))]


def test_race_is_told_in_pythons_lines_names_and_terms():
    a, b = floats(16, 24), np.asfortranarray(floats(24, 16))
    report = check_kernel(product, (2, 2), (8, 8), (a, b, floats(16, 16), False))
    race = next(finding for finding in report.findings if finding.cell.variable == "left")
    assert quoted(report, race) == ["left[y, x] = a[row, start + x]", "total += left[y, k] * right[k, x]"]
    assert "`cuda.syncthreads()`" in race.fix
    assert "gpunb-threads" in report._repr_html_()
    assert "def reverse" not in report.source


def test_skipped_barrier_diverges():
    report = check_kernel(reverse, 1, 64, (floats(64), floats(64), 20))
    assert report.findings[0].kind == "divergence"
    assert quoted(report, report.findings[0]) == ["if t < waiting:", "cuda.syncthreads()"]


def test_device_function_has_its_own_lines_and_is_left_uncompiled():
    compiled = len(mirrored.overloads)
    report = check_kernel(reverse, 1, 64, (floats(64), floats(64), np.int8(0)))
    (race,) = report.findings
    assert quoted(report, race) == ["return cells[len(cells) - 1 - index]", "tile[t] = x[cuda.grid(1)]"]
    assert len(mirrored.overloads) == compiled


def test_return_statement_is_a_warning_and_running_off_the_end_is_not():
    @cuda.jit
    def leave(x, returning, working):
        t = cuda.threadIdx.x
        if t >= returning:
            x[t] = mirrored(x, 0)
            return
        if t < working:
            cuda.syncthreads()

    report = check_kernel(leave, 1, 32, (floats(64), 20, 32))
    assert [(f.kind, quoted(report, f)) for f in report.findings] == [
        ("early-exit", ["return", "cuda.syncthreads()"])
    ]
    assert [f.kind for f in check_kernel(leave, 1, 32, (floats(64), 32, 20)).findings] == ["divergence"]


def test_loops_with_barriers_must_turn_alike_and_others_need_not():
    @cuda.jit
    def turns(x, uneven):
        t = cuda.threadIdx.x
        for i in range(t // 3):
            x[t] += i % 5
        cuda.syncthreads()
        i = 0
        while i < 2:
            if not uneven or i == t % 2:
                cuda.syncthreads()
            i += 1

    assert check_kernel(turns, 1, 32, (floats(32), False)).verdict == "clean"
    assert check_kernel(turns, 1, 32, (floats(32), True)).findings[0].kind == "divergence"


LEAVING = """
@cuda.jit(device=True)
def leave(turn):
    for i in range(4):
        if i == turn:
            cuda.syncthreads()
            return

@cuda.jit
def k(x, which, spread):
    turn, i = cuda.threadIdx.x % spread, 0
    if which == 0:
        for i in range(4):
            x[cuda.threadIdx.x, : cuda.threadIdx.x % 3] = 1
            if i == turn:
                cuda.syncthreads()
                break
    elif which == 1:
        while i < 4:
            for j in range(2):
                if i == turn:
                    cuda.syncthreads()
                    break
            i += 1
    elif which == 2:
        leave(turn)
    elif which == 3:
        while True:
            i += 1
            if i <= turn:
                continue
            cuda.syncthreads()
            break
    for i in range(4):
        if i == cuda.threadIdx.x % 8:
            break
    else:
        i = 9
    cuda.syncthreads()
"""


@pytest.mark.filterwarnings("ignore:.*Could not find source")
@pytest.mark.parametrize(("has_source", "forms"), [(True, 4), (False, 2)])
def test_barrier_on_the_way_out_of_a_loop_belongs_to_its_iteration(has_source, forms, tmp_path):
    scope, path = {"cuda": cuda}, tmp_path / "leaving.py"
    if has_source:
        path.write_text(LEAVING)
    exec(compile(LEAVING, path, "exec"), scope)
    for which in range(forms):
        even, uneven = (check_kernel(scope["k"], 1, 32, (floats(32, 4), which, n)) for n in (1, 2))
        assert (even.findings, [finding.kind for finding in uneven.findings]) == ((), ["divergence"])


def test_bounds_unwritten_cells_and_exceptions():
    @cuda.jit
    def faults(x, which):
        own = cuda.local.array(4, int32)
        cells = cuda.shared.array(0, float32)
        t = cuda.threadIdx.x
        own[t % (4 + (which == 1))] = t
        cells[t] = own[t % 4]
        x[t + (which == 2), 3] = cells[t + 8 * (which == 3)]
        if which == 4:
            raise ValueError

    def check(which):
        report = check_kernel(faults, 1, 8, (floats(8, 4), which), shared_mem=64)
        return [(f.kind, f.cell and f.cell.name, *quoted(report, f)) for f in report.findings]

    assert check(0) == []
    assert check(1)[0][:2] == ("out-of-bounds", "own[4]")
    assert check(2)[0][:2] == ("out-of-bounds", "x[8][3]")
    assert check(3)[0][:2] == ("uninitialized", "cells[8]")
    assert check(4) == [("assert", None, "raise ValueError")]


def test_atomics_shuffles_maths_printing_and_every_kind_of_argument():
    @njit
    def cube(value):
        return value**3

    @cuda.jit
    def mixed(out, bounds, z, scale):
        t = cuda.threadIdx.x
        value = t
        for shift in (16, 8, 4, 2, 1):
            value += cuda.shfl_xor_sync(0xFFFFFFFF, value, shift)
        cuda.atomic.add(out, 0, value)
        cuda.atomic.max(out, 1, math.sqrt(cube(t)) * scale)
        if t == bounds[1]:
            out[2] = abs(z) + math.sin(0.5)
            print("thread", t)

    out = np.zeros(3)
    report = check_kernel(mixed, 1, 32, (out, (0, 7), 3 + 4j, np.float32(2)))
    assert (report.verdict, report.printed) == ("clean", "thread 7\n")
    np.testing.assert_allclose(out, [32 * 496, 2 * 31**1.5, 5 + math.sin(0.5)])


def test_grid_sync_orders_blocks():
    @cuda.jit
    def swap(x, y, wait):
        i = cuda.grid(1)
        for _ in range(2):
            x[i] += 1
            if wait:
                cuda.cg.this_grid().sync()
            y[i] = x[63 - i]
            cuda.cg.this_grid().sync()

    y = floats(64)
    assert check_kernel(swap, 2, 32, (floats(64), y, True)).verdict == "clean"
    np.testing.assert_array_equal(y, floats(64)[::-1] + 2)
    assert check_kernel(swap, 2, 32, (floats(64), y, False)).findings[0].kind == "race"


def test_random_numbers_and_half_precision():
    @cuda.jit
    def draw(states, out):
        i = cuda.grid(1)
        out[i] = out[i] * out[i] + np.float16(random.xoroshiro128p_uniform_float32(states, i) < 2)

    states, out = np.ones(8, random.xoroshiro128p_dtype), np.arange(8, dtype=np.float16)
    assert check_kernel(draw, 1, 8, (states, out)).verdict == "clean"
    np.testing.assert_array_equal(out, np.arange(8) ** 2 + 1)


def test_tensors_are_arguments_and_get_the_output():
    x, y = torch.arange(64.0, requires_grad=True), torch.zeros(64)
    assert check_kernel(reverse, 1, 64, (x, y, 64)).verdict == "clean"
    assert y.tolist() == x.flip(0).tolist()
    source = """#include <cuda_bf16.h>
    __global__ void scale(__nv_bfloat16* v, float by) { v[threadIdx.x] = (float)v[threadIdx.x] * by; }"""
    values = torch.arange(8, dtype=torch.bfloat16)
    check_kernel(source, 1, 4, (values[4:], torch.tensor(2.0)))
    assert values.tolist() == [0, 1, 2, 3, 8, 10, 12, 14]


@pytest.mark.filterwarnings("ignore:.*Could not find source")
def test_kernel_with_no_source_text_is_still_checked():
    scope = {"cuda": cuda}
    exec(
        "@cuda.jit\ndef k(x):\n    if cuda.threadIdx.x > 3: return\n    cuda.syncthreads()\n    x[0] += 1",
        scope,
    )
    report = check_kernel(scope["k"], 1, 8, (floats(1),))
    assert [(f.kind, f.lines) for f in report.findings] == [("race", (5,)), ("early-exit", (3, 4))]
    assert "race" in repr(report)


@pytest.mark.parametrize(
    ("kernel", "args", "error", "words"),
    [
        (reverse.py_func, (), TypeError, "needs Numba's @cuda.jit"),
        (mirrored, (), TypeError, "is a device function"),
        (reverse, (floats(64),), TypeError, r"reverse\(x, y, waiting\) takes 3 arguments"),
        (reverse, ([1.0], floats(64), 1), TypeError, "`x` needs an array"),
        (reverse, (floats(128)[::2], floats(64), 1), ValueError, "not contiguous"),
        (reverse, (1.0, floats(64), 1), KernelCompileError, "getitem"),
    ],
)
def test_bad_input_is_explained(kernel, args, error, words):
    with pytest.raises(error, match=words):
        check_kernel(kernel, 1, 64, args)


@pytest.mark.gpu
def test_gpu_arrays_are_read_and_the_kernel_still_launches_afterwards():
    @cuda.jit("void(float32[::1], float32[::1], int32)")
    def declared(x, y, n):
        own = cuda.local.array(2, float32)
        i = cuda.grid(1)
        if i >= n:
            return
        own[i % 2] = mirrored(x, i)
        y[i] = own[i % 2]

    x, y = torch.arange(64.0, device="cuda"), cuda.to_device(np.zeros(64, np.float32))
    expected = np.zeros(64, np.float32)
    assert check_kernel(declared, 1, 64, (x, y, 60)).verdict == "clean"
    assert not y.copy_to_host().any()
    check_kernel(declared, 1, 64, (x, expected, 60))
    check_kernel(reverse, 1, 64, (x, y, 64))
    with warnings.catch_warnings(action="ignore"):  # Numba finds the grid too small.
        declared[1, 64](x, y, 60)
        np.testing.assert_array_equal(y.copy_to_host(), expected)
        reverse[1, 64](x, y, 64)
    np.testing.assert_array_equal(y.copy_to_host(), floats(64)[::-1])
