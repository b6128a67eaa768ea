import gc

import numpy as np
import pytest

from gpunb._kernels import Kernel
from gpunb._kernels.isa.fragments import Fragment
from gpunb._kernels.loading import load
from gpunb._kernels.sources import read_source

SOURCE = r"""#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;
template <class Order> constexpr bool is_by_columns = false;
template <> constexpr bool is_by_columns<col_major> = true;
// Each warp multiplies the same matrices, whose rows are 32 floats apart, into rows of its own.
template <int M, int N, int K, class In, class Stored, class Sum, class Order>
__device__ void product(const float* a, const float* b, float* out, int fault) {
    __shared__ __align__(32) Stored left[32 * 32], right[32 * 32];
    __shared__ __align__(32) Sum sums[2][32 * 32];
    int t = threadIdx.x, warp = t / 32;
    bool by_columns = is_by_columns<Order>;
    for (int i = t; i < 1024 - 32 * 24 * (fault > 2); i += 64) left[i] = a[i];
    for (int i = t; i < 1024; i += 64) right[by_columns ? i % 32 * 32 + i / 32 : i] = b[i];
    if (fault != 1) __syncthreads();
    fragment<matrix_a, M, N, K, In, row_major> x; fragment<matrix_b, M, N, K, In, Order> y;
    fragment<accumulator, M, N, K, Sum> sum;
    fill_fragment(sum, 1); load_matrix_sync(x, left, 32); load_matrix_sync(y, right, 32);
    if (fault != 2 || t % 32) mma_sync(sum, x, y, sum);
    store_matrix_sync(sums[warp], sum, 32, mem_col_major);
    __syncwarp();
    for (int i = t % 32; i < (fault == 3 ? 8 : M) * N; i += 32)
        out[warp * 1024 + i / N * 32 + i % N] = sums[warp][i % N * 32 + i / N];
}
#define FORM(name, ...) __global__ void name(const float* a, const float* b, float* out, int fault) \
    { product<__VA_ARGS__>(a, b, out, fault); }
FORM(half_16_16_16, 16, 16, 16, half, half, float, row_major)
FORM(half_32_8_16, 32, 8, 16, half, half, half, col_major)
FORM(bfloat_8_32_16, 8, 32, 16, __nv_bfloat16, __nv_bfloat16, float, col_major)
FORM(bytes_16_16_16, 16, 16, 16, signed char, signed char, int, row_major)
FORM(tf32_16_16_8, 16, 16, 8, precision::tf32, float, float, col_major)
FORM(double_8_8_4, 8, 8, 4, double, double, double, col_major)
__global__ void inline_16_8_16(const float* a, const float* b, float* out, int fault) {
    __shared__ __align__(16) half left[32][32], right[32][32];
    int t = threadIdx.x, lane = t % 32;
    for (int i = t; i < 1024; i += 64) { left[i / 32][i % 32] = a[i]; right[i / 32][i % 32] = b[i]; }
    if (fault != 1) __syncthreads();
    unsigned x[4], y[2]; float d[4] = {1, 1, 1, 1};
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])
        : "r"((unsigned)__cvta_generic_to_shared(&left[lane % 16][lane / 16 * 8])));
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];" : "=r"(y[0]), "=r"(y[1])
        : "r"((unsigned)__cvta_generic_to_shared(&right[lane % 16][0])));
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(y[0]), "r"(y[1]));
    for (int i = 0; i < 4; i++)
        out[t / 32 * 1024 + (lane / 4 + i / 2 * 8) * 32 + lane % 4 * 2 + i % 2] = d[i];
}"""
FORMS = [
    *("half_16_16_16", "half_32_8_16", "bfloat_8_32_16", "bytes_16_16_16", "tf32_16_16_8", "double_8_8_4"),
    "inline_16_8_16",
]
A, B = np.random.default_rng(0).integers(-4, 5, (2, 32, 32)).astype(np.float32)

pytestmark = pytest.mark.xdist_group("tensor cores")


@pytest.fixture(scope="module")
def kernels():
    return {each.program.name: Kernel(each.program) for each in load(read_source(SOURCE, None, ())).all()}


def assert_product(form, out):
    m, n, k = map(int, form.split("_")[1:])
    for own in out:
        np.testing.assert_array_equal(own[:m, :n], A[:m, :k] @ B[:k, :n] + 1)


@pytest.mark.parametrize("form", FORMS)
def test_product_is_right(kernels, form):
    out = np.zeros((2, 32, 32), np.float32)
    report = kernels[form].check(1, 64, (A, B, out, 0))
    assert (report.verdict, report.findings, report.notes) == ("clean", (), ())
    assert_product(form, out)


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_gpu_computes_the_same_product(kernels, form):
    out = np.zeros((2, 32, 32), np.float32)
    assert kernels[form](1, 64, (A, B, out, 0)).ran_on == "gpu"
    assert_product(form, out)


@pytest.mark.parametrize(
    ("form", "fault", "kinds"),
    [
        pytest.param("half_16_16_16", 1, {"race"}, id="no barrier before the load"),
        pytest.param("inline_16_8_16", 1, {"race"}, id="no barrier before ldmatrix"),
        pytest.param("half_16_16_16", 2, {"divergence"}, id="one thread skips the product"),
        pytest.param("half_16_16_16", 3, set(), id="unwritten rows that are dropped"),
        pytest.param("half_16_16_16", 4, {"uninitialized"}, id="unwritten rows that are kept"),
    ],
)
def test_faults_are_found(kernels, form, fault, kinds):
    report = kernels[form].check(1, 64, (A, B, np.zeros(2048, np.float32), fault))
    assert {finding.kind for finding in report.findings} == kinds


def test_a_check_keeps_none_of_its_tables(kernels):
    kernels["half_16_16_16"].check(1, 64, (A, B, np.zeros(2048, np.float32), 0))
    gc.collect()
    assert not any(type(each) is Fragment for each in gc.get_objects())
