"""Files as people have them: with host code, launches, templates and headers."""

import sys

import numpy as np
import pytest

from gpunb._kernels import Kernel, KernelCompileError, check_kernel
from gpunb._kernels.code import nvrtc
from gpunb._kernels.host import macros
from gpunb._kernels.host.formulas import substitute, unknowns
from gpunb._kernels.host.launches import find_launches
from gpunb._kernels.host.outline import Outline
from gpunb._kernels.host.preprocessor import Preprocessed
from gpunb._kernels.loading import load
from gpunb._kernels.sources import read_source

PROGRAM = r"""#include <torch/extension.h>
#include <cublas_v2.h>
#include <thrust/device_vector.h>
#include <vector>
#define BOTH __host__ __device__
#define CHECK(call) do { if ((call) != cudaSuccess) /* } */ \
    std::cerr << "{" #call << std::endl; } while (0)
#define MAKE(name, sign) __device__ float name(float x) { return x sign 1; } \
    void name##_on_host(std::vector<float>& v) { v.clear(); }
using namespace std;
using namespace at;
#ifdef __cplusplus
extern "C" {
#endif
cublasHandle_t handle;
#ifdef __cplusplus
}
#endif
const float half_way = 0.5f; const float twice = 1 / half_way;
constexpr int squared(int n) { return n * n; }
struct Timer { std::chrono::seconds start; };
struct __align__(8) Scale {
    Scale() : by{twice} { std::puts(R"(};)"); }
    BOTH Scale(float by) : by(by) {}
  public:
    BOTH float operator()(float x) const { return x * by; }
    std::string describe() const;
    float by;
};
std::string Scale::describe() const { return "}"; }
MAKE(raised, +)
int width(int n) { return n; }
namespace demo {
__global__ void turn(float* v, int width) {
    __shared__ float held[squared(8)];
    held[threadIdx.x] = Scale(twice)(raised(v[threadIdx.x]));
#if BARRIER
    __syncthreads();
#endif
    v[threadIdx.x] = held[(threadIdx.x + 1) % width];
} void launch(float* v) { CHECK((turn<<<1, 64>>>(v, 64), cudaGetLastError())); }
}
int main() { remove("must-stay"); demo::launch(nullptr); }
"""
KERNEL = "__global__ void k(float* x, int n) {}\n"


def launches(host):
    return find_launches(Outline(Preprocessed(read_source(KERNEL + host, None, ()))))


def test_host_code_is_left_out_and_lines_keep_their_numbers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "must-stay").touch()
    report = check_kernel(PROGRAM)
    assert (report.verdict, report.findings[0].lines, report.block) == ("faulty", (36, 40), (64, 1, 1))
    assert (report.source, report.launches[0].taken_from.line) == (PROGRAM, 41)
    assert (tmp_path / "must-stay").exists()


def test_kernel_of_a_whole_file_computes():
    v = np.arange(64, dtype=np.float32)
    assert Kernel(PROGRAM, options=["-DBARRIER=1"]).check(1, 64, (v, 64)).verdict == "clean"
    assert v.tolist() == np.roll(2 * np.arange(1, 65), -1).tolist()


def test_own_headers_lose_their_host_code_and_keep_their_lines(tmp_path):
    (tmp_path / "inc").mkdir()
    (tmp_path / "inc" / "swap.cuh").write_text(
        "#pragma once\n#include <map>\ninline void fail() { throw std::map<int, int>(); }\n"
        "__device__ void swap_round(int* s) {\n  s[threadIdx.x] = s[threadIdx.x ^ 1] + 1;\n}"
    )
    (path := tmp_path / "k.cu").write_text(
        '#include <swap.cuh>\n#if 1\n#include "inc/swap.cuh"\n#endif\n'
        "__global__ void k(int* x) { swap_round(x);\n  if (threadIdx.x) __syncthreads(); }\n"
        "int main() { k<<<1, 2>>>(0); }"
    )
    report = check_kernel(path, options=["-I", str(tmp_path / "inc")])
    assert [(each.kind, each.file, each.lines) for each in report.findings] == [
        ("divergence", None, (6,)),
        ("race", str(tmp_path / "inc" / "swap.cuh"), (5,)),
    ]


def test_header_gets_its_macros_and_launch_from_the_file_that_includes_it(tmp_path):
    (path := tmp_path / "k.cuh").write_text("\n__global__ void k(int* x) { x[threadIdx.x / GROUP] += 1; }")
    (tmp_path / "main.cu").write_text('#define GROUP 2\n#include "k.cuh"\nint main() { k<<<1, 96>>>(0); }')
    report = check_kernel(path)
    assert (report.block, report.findings[0].lines, report.findings[0].file) == ((96, 1, 1), (2,), None)
    assert str(report.launches[0].taken_from) == "main.cu:3"


@pytest.mark.parametrize(
    ("host", "grid", "block", "shared_mem", "n"),
    [
        (
            "#define N (1 << 10)\nint main() { k<<<(N + 95) / 96, 96>>>(0, N); }",
            (11, 1, 1),
            (96, 1, 1),
            0,
            1024,
        ),
        (
            "enum { A = 7, B }; void f() { dim3 b(B, A), g; g.y = 3; k<<<g, b>>>(0, -7 / 2); }",
            (1, 3, 1),
            (8, 7, 1),
            0,
            -3,
        ),
        (
            "int up(int a, int b) { if (a % b) return a / b + 1; return a / b; }\n"
            "template <class T> void run(int n, int t = 32) { k<<<up(n, t), t, t * sizeof(T)>>>(0, n); }\n"
            "int main() { run<double>(100); }",
            *((4, 1, 1), (32, 1, 1), 256, 100),
        ),
        (
            "int main(int c) { int n = 010; if (c > 1) n = atoi(0); { int n = 3; }\n"
            "k << <ceil(n / 3.0), dim3{0x10, 2}, sizeof(float4)>> > (0, n); }",
            *((3, 1, 1), (16, 2, 1), 16, 8),
        ),
        (
            "void f(int t) { switch (t) { case 64: k<<<2, t, 4 * t>>>(0, t); } }",
            (2, 1, 1),
            (64, 1, 1),
            256,
            64,
        ),
        (
            "void f() { DISPATCH(x, [&] { k<<<1, 8>>>(0, 1); }); if (false) k<<<2, 2>>>(0, 2); }",
            (1, 1, 1),
            (8, 1, 1),
            0,
            1,
        ),
    ],
)
def test_launch_is_worked_out(host, grid, block, shared_mem, n):
    (launch,) = launches(host)
    assert (launch.grid, launch.block[0], launch.shared_mem, launch.arguments[1]) == (
        grid,
        block[0],
        shared_mem,
        n,
    )
    assert unknowns(*launch.block) or launch.block == block


def test_unknown_sizes_stay_tied_to_each_other():
    (launch,) = launches(
        "void f(Tensor t) { int n = t.numel(), g = n / 256; if (n % 256) g++;\n"
        "float* x; cudaMalloc((void**)&x, n * sizeof(float)); k<<<g, 256>>>(x, n); }"
    )
    (name,) = unknowns(launch.arguments[1])
    assert [substitute(launch.grid[0], {name: n}) for n in (512, 513)] == [2, 3]
    assert substitute(launch.arguments[0].nbytes, {name: 10}) == 40


@pytest.mark.parametrize("change", ["read(&n);", "choose(n);", "for (; more();) n *= 2;"])
def test_value_that_the_host_may_change_is_unknown(change):
    (launch,) = launches(f"void choose(int& n) {{}} int main() {{ int n = 5; {change} k<<<1, 1>>>(0, n); }}")
    assert unknowns(launch.arguments[1])


def test_instances_come_from_launches_and_instantiations_or_are_guessed():
    source = """template <class T, int N> __global__ void a(T* x) { *x = N; }
    template <class T> __global__ void b(T* x) {} template __global__ void b<short>(short*);
    namespace ns { template <class T> __global__ void c(T* x) { *x %= 2; } }
    template <class T> __global__ void d(const T* x) {}
    template <class T> void run() { const int n = 4; a<T, n * 2><<<1, 1>>>(0); double* x; d<<<1, 1>>>(x); }
    template void run<char>();"""
    read = read_source(source, None, ())
    names = [each.program.name for each in load(read, for_search=True).kernels]
    assert names == ["a<char, 8>", "b<short>", "ns::c<int>", "d<double>"]
    assert [each.name for each in load(read).skipped] == ["ns::c"]


def test_types_and_functions_are_followed_through_the_hosts_templates():
    source = """struct Twice { __device__ float of(float x) { return 2 * x; } }; __device__ void step() {}
    template <void (*F)(), class Rule> __global__ void k(float* x, Rule rule) { F(); *x = rule.of(*x); }
    template <void (*F)(), class Rule> void run(float* x, const Rule& rule) { k<F><<<1, 1>>>(x, rule); }
    int main() { run<step>(0, Twice()); }"""
    report = check_kernel(source)
    assert (report.kernel, report.verdict) == ("k<step, Twice>", "clean")


def test_header_with_no_kernel_is_checked_through_the_kernels_that_call_it(tmp_path):
    (path := tmp_path / "add.cuh").write_text("__device__ void add(int* x) {\n*x += 1; }")
    (tmp_path / "main.cu").write_text(
        '#include "add.cuh"\n__global__ void other() {} __global__ void k(int* x) { add(x); }\n'
        "int main() { k<<<1, 2>>>(0); }"
    )
    report = check_kernel(path)
    assert (report.kernel, report.findings[0].lines, report.findings[0].file) == ("k", (2,), None)


def test_template_beside_the_kernel_that_is_checked_is_named():
    report = check_kernel("template <class T> __global__ void t(T*) {} __global__ void k() {}", 1, 1)
    assert "The template `t` was not checked" in repr(report)


def test_instances_past_the_limit_are_named():
    cases = "".join(f"case {n}: k<{n}><<<1, n>>>(); break;" for n in (1, 64, 128, 256, 512))
    report = check_kernel(
        f"template <int N> __global__ void k() {{}} void f(int n) {{ switch (n) {{ {cases} }} }}"
    )
    assert (report.kernel, report.block) == ("k<256>", (256, 1, 1))
    assert "Other instances were not checked: k<64>, k<1>." in report.remarks[0]


def test_kernel_of_a_pytorch_extension_takes_accessors():
    source = """#include <torch/extension.h>
    template <class T> __global__ void k(torch::PackedTensorAccessor32<T, 2, torch::RestrictPtrTraits> x,
                                         at::Half* sum) {
        __shared__ at::acc_type<T, true> s[32];
        int t = threadIdx.x;
        s[t] = t < x.size(1) ? x[blockIdx.x][t] : 0; WAIT;
        if (t < x.size(1)) x[blockIdx.x][t] = s[t ^ 1];
        gpuAtomicAdd(sum, at::Half(1)); }
    void f(torch::Tensor x) { k<float><<<x.size(0), 32>>>(x.packed_accessor32<float, 2>(), 0); }"""
    x, total = np.arange(8, dtype=np.float32).reshape(2, 4), np.zeros(1, np.float16)
    options = ["-DWAIT=__syncthreads()"]
    assert check_kernel(source, 2, 32, ((x, x.shape), total), options=options).verdict == "clean"
    assert (x.tolist(), total[0]) == ([[1, 0, 3, 2], [5, 4, 7, 6]], 64)
    assert check_kernel(source, options=options).verdict == "clean"
    assert check_kernel(source, options=["-DWAIT="]).verdict == "faulty"


def test_stand_ins_serve_a_search_and_no_launch_whose_output_is_seen():
    source = """#include <curand_kernel.h>
    texture<float, 1> table;
    __global__ void k(float* x, curandState* states) {
        x[threadIdx.x] = curand_uniform(&states[threadIdx.x]) + tex1Dfetch(table, threadIdx.x);
        if (x[threadIdx.x] > 9) k<<<1, 1>>>(x, states);
        cudaDeviceSynchronize(); }"""
    report = check_kernel(source)
    assert (report.verdict, report.remarks) == (
        "clean",
        ("The launches that this kernel makes were not followed.",),
    )
    with pytest.raises(KernelCompileError):
        Kernel(source)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (
            '#include "gone.h"\n__global__ void k(Gone* x) {' + "\nx->a = nope;" * 50 + "} int main() {}",
            "gone.h",
        ),
        ("__global__ void k() { if (1) { }\nint main() {}", "line 2: error"),
        ("struct S { std::map<int, int> m; };\n__global__ void k(S s) {} int main() {}", "line 1: error"),
        ("int limit = 4; __global__ void k(int* x) { *x = limit; } int main() {}", "`limit` is host code"),
        ("__global__ void k(float* x) { x[0] = 1 }", 'expected a ";"'),
        (
            "__global__ void good() {}\n__global__ void (float* x) { x[0] = 1; } int main() {}",
            "line 2: error",
        ),
        (
            "template <int N> __global__ void k(Gone* x) {} int main() { k<1><<<1, 1>>>(0); }",
            '"Gone" is undef',
        ),
        ("__global__ void k() { __shared__ int s[TILE]; } int main() {}", "-DTILE=VALUE"),
        ("void k(int* x) { x[threadIdx.x] = 1; }", "__global__"),
        ("#define A(x) x x x x\nA(A(A(A(A(A(A(A(A(A(a)))))))))) int main() {}", "macro `A` passes the limit"),
    ],
)
def test_refusal_names_its_cause_in_ten_lines(source, cause, monkeypatch):
    monkeypatch.setattr(macros, "MAX_EXPANDED_CHARACTERS", 10_000)
    with pytest.raises(KernelCompileError, match=cause) as refusal:
        check_kernel(source)
    assert len(str(refusal.value).splitlines()) <= 10


def test_header_that_includes_itself_is_refused(tmp_path):
    (tmp_path / "loop.h").write_text('#include "loop.h"')
    (path := tmp_path / "k.cu").write_text('#include "loop.h"\n' + KERNEL + "int main() {}")
    with pytest.raises(KernelCompileError, match=r"loop\.h.*64 deep"):
        check_kernel(path)


def test_whole_file_also_compiles_for_a_gpu():
    program = load(read_source(PROGRAM, None, ())).only().program
    assert program.symbol.encode() in nvrtc.compile_for_gpu(program.source, "75").image


@pytest.mark.gpu
def test_instance_from_a_file_with_its_own_header_launches_on_the_gpu(tmp_path):
    (tmp_path / "add.cuh").write_text(
        "#include <map>\ntemplate <int N> __device__ int add(int x) { return x + N; }"
    )
    (path := tmp_path / "k.cu").write_text(
        '#include "add.cuh"\ntemplate <int N> __global__ void k(int* x) {\n'
        "x[threadIdx.x] = add<N>(threadIdx.x); }\n"
        "int main() { int* x; cudaMalloc(&x, 16); k<7><<<1, 4>>>(x); }"
    )
    x = np.zeros(4, np.int32)
    assert Kernel(path)(1, 4, (x,)).ran_on == "gpu"
    assert x.tolist() == [7, 8, 9, 10]


def test_missing_header_of_the_users_is_named_though_nothing_needs_it():
    assert "not found: sizes.h" in repr(check_kernel('#include "sizes.h"\n' + KERNEL))


def test_missing_parser_is_met_only_when_needed_and_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tree_sitter", None)
    assert check_kernel("__global__ void plain() {}", 1, 1).verdict == "clean"
    with pytest.raises(ImportError, match=r"gpunb\[kernels\]"):
        check_kernel("__global__ void plain() {} int main() {}", 1, 1)


def test_launch_that_no_gpu_takes_is_named():
    assert "line 2 would fail" in repr(check_kernel(KERNEL + "int main() { k<<<1, 2048>>>(0, 1); }"))
