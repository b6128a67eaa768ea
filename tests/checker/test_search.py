"""Kernels with no launch given. The labels are model-labelled."""

import shlex
import time

import numpy as np
import pytest

import gpunb
from gpunb._cli import main
from gpunb._kernels import check_kernel

INDEX = "int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;"
PRODUCT = """__global__ void k(const float* a, const float* b, float* c, int m, int n, int depth) {
    __shared__ float p[16][16], q[16][16];
    int x = threadIdx.x, y = threadIdx.y, row = blockIdx.y * 16 + y, col = blockIdx.x * 16 + x;
    float sum = 0;
    for (int at = 0; at < depth; at += 16) {
        p[y][x] = row < m && at + x < depth ? a[row * depth + at + x] : 0;
        q[y][x] = col < n && at + y < depth ? b[(at + y) * n + col] : 0;
        __syncthreads();
        for (int j = 0; j < 16; j++) sum += p[y][j] * q[j][x];
        SECOND
    }
    if (row < m && col < n) c[row * n + col] = sum; }"""
SUM = f"""__global__ void k(const float* x, float* sums, int n) {{ extern __shared__ float s[]; {INDEX}
    LOAD __syncthreads();
    for (int d = blockDim.x / 2; d; d /= 2) {{ if (t < d) s[t] += s[t + d]; __syncthreads(); }}
    if (!t) sums[blockIdx.x] = s[0]; }}"""
STENCIL = f"__global__ void k(const float* x, float* y) {{ {INDEX} y[i] = x[i - 1] + x[i + 1]; }}"
BY_WARP = """__global__ void k(float* x) { __shared__ float s[32]; int t = threadIdx.x;
    float v = x[t]; for (int d = 16; d; d /= 2) v += __shfl_xor_sync(~0u, v, d);
    STEPS
    x[t] = t % 32 < blockDim.x / 32 ? s[t % 32] : 0; }"""
GUARDED_BARRIER = (
    f"__global__ void k(float* x, int n) {{ {INDEX} if (i < n) {{ x[i] = 1; __syncthreads(); }} }}"
)

SOUND = {
    "two cells a thread": """__global__ void k(float* x) { __shared__ float s[512]; int t = threadIdx.x;
        s[t] = x[t]; s[t + 256] = x[t + 256]; __syncthreads(); x[t] = s[511 - t]; }""",
    "one block": "__global__ void k(float* x) { x[threadIdx.x] += 1; }",
    "one thread": "__global__ void k(int* count) { *count += 1; }",
    "pitch": """__global__ void k(float* x, int pitch) {
        x[(blockIdx.y * blockDim.y + threadIdx.y) * pitch + blockIdx.x * blockDim.x + threadIdx.x] *= 2; }""",
    "far apart": f"__global__ void k(float* x) {{ {INDEX} x[i * 4096] = 0; }}",
    "rows of a tile": """__global__ void k(const float* x, float* y, int w) { __shared__ float s[32][33];
        int a = blockIdx.x * 32 + threadIdx.x, b = blockIdx.y * 32 + threadIdx.y;
        for (int j = 0; j < 32; j += 8) s[threadIdx.y + j][threadIdx.x] = x[(b + j) * w + a];
        __syncthreads();
        for (int j = 0; j < 32; j += 8) y[(b + j) * w + a] = s[threadIdx.x][threadIdx.y + j]; }""",
    "product": PRODUCT.replace("SECOND", "__syncthreads();"),
    "sum": SUM.replace("LOAD", "s[t] = i < n ? x[i] : 0;"),
    "permutation": f"__global__ void k(const int* to, float* y) {{ {INDEX} y[to[i]] = i; }}",
    "sparse rows": f"""__global__ void k(const int* starts, float* v, int n) {{ {INDEX}
        if (i < n) for (int j = starts[i]; j < starts[i + 1]; j++) v[j] *= 2; }}""",
    "bins in shared memory": f"""__global__ void k(const int* label, int* all) {{
        __shared__ int s[16]; {INDEX}
        if (t < 16) s[t] = 0; __syncthreads(); atomicAdd(&s[label[i]], 1); __syncthreads();
        if (t < 16) atomicAdd(&all[t], s[t]); }}""",
    "partner at a distance": f"__global__ void k(float* x, int gap) {{ {INDEX} x[i] += x[i + gap]; }}",
    "modes": """__global__ void k(float* x, int mode) { __shared__ float s[64]; int t = threadIdx.x;
        if (mode == 7) { s[t] = x[t]; __syncthreads(); x[t] = s[63 - t]; } else __syncthreads(); }""",
    "helper with a constant mode": """__device__ void put(float* s, int i, int mode) {
        if (mode == 2 && i) s[i] = 0;\nelse s[i] = 1; }
        __global__ void k(float* x, int n) { __shared__ float s[64]; if (n) put(s, threadIdx.x, 1); }""",
    "size that a shared array limits": f"""__global__ void k(float* x, int n) {{ {INDEX}
        __shared__ float s[24]; if (t < n) s[t] = x[t]; __syncthreads(); x[64 + i] = s[0]; }}
        void f(int n) {{ k<<<2, 256>>>(0, n); }}""",
    "step for a block that the shared array has no room for": """__global__ void k(float* x) {
        __shared__ float s[128]; int t = threadIdx.x; s[t] = x[t]; __syncthreads();
        if (blockDim.x >= 256 && t < 128)\ns[t] += s[t + 128];\n__syncthreads(); x[t] = s[0]; }""",
    "cells that only a long run writes": """__global__ void k(float* x, int n) { __shared__ float s[64];
        for (int i = 0; i < n / 512; i++)\ns[threadIdx.x] = i;\nx[threadIdx.x] = s[threadIdx.x]; }""",
    "a warp for each row": """__global__ void k(float* x, int rows) {
        int row = blockIdx.x * blockDim.y + threadIdx.y; if (row >= rows) return;
        x[row * 32 + threadIdx.x] = __shfl_xor_sync(~0u, row, 16); }""",
    "sums by warp": BY_WARP.replace("STEPS", "s[t / 32] = v; __syncthreads();"),
    "structs and variables": f"""struct Image {{ int width; float* data; }}; __constant__ Image source;
        __global__ void k(const Image* target, float** rows) {{ {INDEX}
        if (i < target->width) target->data[i] = source.data[i] + rows[blockIdx.x][t]; }}""",
    "halo that the host leaves": STENCIL + "void f(float* x) { k<<<2, 64>>>(x + 1, x); }",
    "host that allows only whole blocks": GUARDED_BARRIER + "void f(int n) { k<<<n / 64, 64>>>(0, n); }",
    "host that asserts it": GUARDED_BARRIER
    + "void f(int n) { assert(n % 64 == 0); k<<<(n + 63) / 64, 64>>>(0, n); }",
}
FAULTY = {
    "second turn": (PRODUCT.replace("SECOND", ""), "race"),
    "second turn, where the file launches one tile": (
        PRODUCT.replace("SECOND", "") + "int main() { k<<<1, dim3(16, 16)>>>(0, 0, 0, 16, 16, 16); }",
        "race",
    ),
    "sums that all of a warp store": (BY_WARP.replace("STEPS", "s[t / warpSize] = v; __syncwarp();"), "race"),
    "sums that another warp clears": (
        BY_WARP.replace("STEPS", "if (t < 32) s[t] = 0; __syncwarp(); s[t >> 5] = v; __syncthreads();"),
        "race",
    ),
    "second turn, where the host caps the grid": (
        """__global__ void k(float* x, int n) { __shared__ float s[64];
        for (int at = blockIdx.x * 64; at < n; at += gridDim.x * 64) {
            s[threadIdx.x] = x[at + threadIdx.x]; __syncthreads();
            x[at + threadIdx.x] = s[63 - threadIdx.x]; } }
        void f(int n) { k<<<min(n / 64, 1024), 64>>>(0, n); }""",
        "race",
    ),
    **{
        f"barrier that depends on {what}": (
            f"__global__ void k({kind}* x) {{ {INDEX}\n{test} __syncthreads(); }}",
            "divergence",
        )
        for what, kind, test in (
            ("a thread's own count", "int", "for (int j = 0; j < x[i]; j++)"),
            ("a marker for no data", "int", "if (x[i] != -1)"),
            ("a large value", "float", "if (x[i] < 100)"),
        )
    },
    "queue that other data would leave empty": (
        f"""__global__ void k(int* x, int* y) {{ __shared__ int n, queue[256]; {INDEX}
        if (!t) n = 0; __syncthreads(); if (x[i] & 1) queue[atomicAdd(&n, 1)] = x[i];
        if (t < n) y[i] = queue[t]; }}""",
        "race",
    ),
    "ragged size": (GUARDED_BARRIER, "divergence"),
    "size behind a pointer": (
        GUARDED_BARRIER.replace("int n", "const int* n").replace("< n", "< *n"),
        "divergence",
    ),
    "no neutral value": (SUM.replace("LOAD", "if (i < n) s[t] = x[i];"), "uninitialized"),
    "histogram": (
        f"__global__ void k(const int* label, int* seen) {{ {INDEX} seen[label[i]] += 1; }}",
        "race",
    ),
    "bins that are not cleared in time": (
        SOUND["bins in shared memory"].replace("__syncthreads();", "", 1),
        "race",
    ),
    "signs": (
        f"__global__ void k(const float* x, int* sign) {{ {INDEX} *sign = x[i] < 0 ? -1 : 1; }}",
        "race",
    ),
    "sum with no atomics": (
        f"__global__ void k(float* x, float* sum, int n) {{ {INDEX} if (i < n) *sum += x[i]; }}",
        "race",
    ),
    "in place": (f"__global__ void k(float* x, int n) {{ {INDEX} if (i + 1 < n) x[i] = x[i + 1]; }}", "race"),
    "rare mode": (
        "__global__ void k(int mode) { if (mode == 41 && threadIdx.x < 5) __syncthreads(); }",
        "divergence",
    ),
    "one past a shared array": (
        "__global__ void k(float* x) { __shared__ float s[64]; s[threadIdx.x + 1] = x[threadIdx.x]; }",
        "out-of-bounds",
    ),
    "before the start": (STENCIL, "out-of-bounds"),
    "template": (
        "template <class T> __global__ void k(T*) { if (threadIdx.x < 16) __syncthreads(); }",
        "divergence",
    ),
    "host rounds up and kernel has no guard": (
        f"__global__ void k(float* x, int n) {{ {INDEX} x[i] = n; }}\n"
        "void f(int n) { float* x; cudaMalloc(&x, n * 4); k<<<(n + 63) / 64, 64>>>(x, n); }",
        "out-of-bounds",
    ),
    "last of very many blocks": (
        GUARDED_BARRIER + "int main() { k<<<15626, 64>>>(0, 1000001); }",
        "divergence",
    ),
}


@pytest.mark.parametrize("name", SOUND)
def test_sound_kernel_is_clean(name):
    report = check_kernel(SOUND[name])
    assert (report.verdict, report.findings) == ("clean", ())
    assert report.launches[0].flags in repr(report)


@pytest.mark.parametrize("name", FAULTY)
def test_fault_is_found_and_its_flags_reproduce_it(name, tmp_path, capsys):
    source, kind = FAULTY[name]
    report = check_kernel(source)
    assert (report.verdict, report.findings[0].kind) == ("faulty", kind)
    (path := tmp_path / "k.cu").write_text(source)
    flags = repr(report).partition("Reproduce with: `")[2].partition("`")[0]
    assert main(["check", str(path), *shlex.split(flags)]) == 1
    assert report.findings[0].message in capsys.readouterr().out


def test_guard_that_is_off_by_one_is_a_warning():
    report = check_kernel(f"__global__ void k(float* x, int n) {{ {INDEX} if (i <= n) x[i] = 0; }}")
    (finding,) = report.findings
    assert (report.verdict, finding.kind, finding.severity) == ("clean", "out-of-bounds", "warning")
    assert f"--arg n={finding.cell.index}" in report.launches[0].flags


def test_barrier_that_no_launch_reaches_makes_a_search_incomplete_and_is_listed_for_a_given_launch():
    source = "__global__ void k(unsigned key) {\nif (key * 2654435761u == 12345) __syncthreads(); }"
    for report, verdict in (
        (check_kernel(source), "incomplete"),
        (check_kernel(source, 1, 1, (0,)), "clean"),
    ):
        assert report.verdict == verdict
        assert "the barrier at line 2" in repr(report)


def test_symptom_that_made_up_data_may_cause_is_no_fault():
    source = """__global__ void k(const unsigned* codes, float* x) { __shared__ float s[32];
        s[threadIdx.x] = 0; __syncthreads(); x[threadIdx.x] = s[codes[threadIdx.x] * 7919 - 1000003]; }"""
    report = check_kernel(source)
    assert (report.verdict, report.findings[0].severity) == ("incomplete", "warning")


def test_launch_too_large_to_run_is_scaled_down_and_keeps_its_block():
    source = f"""__global__ void k(float* x, int n) {{ {INDEX} if (i < n) {{ x[i] = 1; __syncthreads(); }} }}
    int main() {{ int n = 1 << 30; float* x; cudaMalloc(&x, n * 4L); k<<<n / 512, 512>>>(x, n); }}"""
    report = check_kernel(source)
    assert (report.verdict, report.block, report.launches[0].is_scaled_down) == ("clean", (512, 1, 1), True)
    assert [(each.kind, each.severity) for each in report.findings] == [("divergence", "warning")]


def test_given_arguments_are_used_and_left_alone():
    x = np.zeros(1000, np.float32)
    report = check_kernel(GUARDED_BARRIER, block=64, args=(x, np.int32(1000)))
    assert (report.verdict, report.grid, report.findings[0].block, x.any()) == (
        "faulty",
        (16, 1, 1),
        (15, 0, 0),
        False,
    )
    assert report.steps() is not None


def test_slow_machine_tries_the_same_launches(monkeypatch):
    source = """__global__ void k(float* x, int n) {
        for (int j = 0; j < n * n * n * n * n * n; j++) x[threadIdx.x] += j; }"""
    usual, clock = check_kernel(source, time_limit=1), time.thread_time
    monkeypatch.setattr(time, "thread_time", lambda: 1.3 * clock())
    assert "unfinished" in {each.outcome for each in usual.launches}
    assert check_kernel(source, time_limit=1).launches == usual.launches


def test_loop_around_a_barrier_that_there_is_no_time_to_repeat_is_not_clean():
    source = """__global__ void k(float* x, int n) { float v = 0;
        for (int i = 0; i < n; i++) { for (int j = 0; j < 500000 * i; j++) v += j * v; __syncthreads(); }
        x[threadIdx.x] = v; }"""
    report = check_kernel(source, time_limit=1)
    assert "clean" in {each.outcome for each in report.launches}
    assert (report.verdict, "loop at line 2" in report.findings[0].message) == ("incomplete", True)


def test_long_launch_is_not_shortened_to_one_block_once_blocks_have_raced():
    source = f"""__global__ void k(float* x, int n) {{ {INDEX} if (i < n) x[i] = 1; __syncthreads();
        if (!i) for (int j = n - 1; j; j--) x[0] += x[j]; }}
    void f(int n) {{ k<<<(n + 511) / 512, 512>>>(0, n); }}"""
    report = check_kernel(source, time_limit=2)
    assert report.verdict != "clean"
    assert "race" in {finding.kind for finding in report.findings}


def test_checkers_arrays_are_not_recorded_and_do_not_count_against_a_limit(isolated):
    x = np.zeros(4 << 20, np.float32)
    kernel = gpunb.Kernel(f"__global__ void k(float* x) {{ {INDEX} x[i] = 1; }}")
    gpunb.set_limit("1MiB", device="host")
    try:
        with gpunb.profile() as profile:
            assert kernel.check(1, 32, (x,)).verdict == check_kernel(SOUND["far apart"]).verdict == "clean"
    finally:
        gpunb.set_limit(None, device="host")
    assert profile.rise("host") == 0


def test_a_search_leaves_no_array_among_the_users():
    check_kernel(STENCIL)
    assert not [row.name for row in gpunb.holders() if "gpunb._kernels" in row.name]
