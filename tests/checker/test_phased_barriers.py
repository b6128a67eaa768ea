"""``cuda::barrier`` and ``cuda::pipeline``. One kernel holds every case, as their headers compile slowly."""

import numpy as np
import pytest

from gpunb._kernels import check_kernel

G = np.arange(128)
REVERSED = G ^ 63
STAGED = """auto pipe = cuda::make_pipeline(block, &stages);
    for (int fetched = 0, used = 0; used < 4; used++) {
        for (; fetched < min(used + 2, 4); fetched++) {
            pipe.producer_acquire();
            cuda::memcpy_async(block, s + fetched %% 2 * 64, in + first, 256, pipe); pipe.producer_commit();
        }
        %s
    }"""
TAKE = "out[g] += s[used % 2 * 64 + 63 - t];"
CLEAN = {
    "arrive and wait": (
        "for (int i = 0; i < 3; i++) { s[t] = in[g]; bar.arrive_and_wait(); out[g] += s[63 - t];"
        " bar.arrive_and_wait(); }",
        3 * REVERSED,
    ),
    "work between arriving and waiting": (
        "s[t] = in[g]; auto token = bar.arrive(); out[g] = 1; bar.wait(std::move(token));"
        " out[g] += s[63 - t];",
        REVERSED + 1,
    ),
    "producer and consumer warps": (
        """if (t >= 32) (void)bar.arrive();
        for (int i = 0; i < 3; i++)
            if (t < 32) { bar.arrive_and_wait(); s[t] = in[g]; (void)filled.arrive(); }
            else { filled.arrive_and_wait(); out[g] += s[t - 32]; (void)bar.arrive(); }""",
        3 * (G - 32) * (G % 64 >= 32),
    ),
    "one thread arrives for its warp": (
        "s[t] = in[g]; __syncwarp(); if (t % 32 == 0) bar.wait(bar.arrive(32)); __syncwarp();"
        " out[g] = s[63 - t];",
        REVERSED,
    ),
    "threads that drop out": (
        "s[t] = in[g]; if (t & 1) { bar.arrive_and_drop(); return; } bar.arrive_and_wait();"
        " bar.arrive_and_wait(); out[g] = s[63 - t];",
        REVERSED * (G % 2 == 0),
    ),
    "copy tracked by a barrier": (
        "cuda::memcpy_async(block, s, in + first, 256, bar); bar.arrive_and_wait(); out[g] = s[63 - t];",
        REVERSED,
    ),
    "source written once the barrier has passed": (
        "cuda::memcpy_async(block, s, out + first, 256, bar); bar.arrive_and_wait(); out[g ^ 63] = in[g];",
        REVERSED,
    ),
    "pipeline of one thread": (
        "auto pipe = cuda::make_pipeline(); pipe.producer_acquire();"
        " cuda::memcpy_async(s + t, in + g, 4, pipe);"
        " pipe.producer_commit(); pipe.consumer_wait(); __syncthreads(); out[g] = s[63 - t];",
        REVERSED,
    ),
    "pipeline of a block": (STAGED % f"pipe.consumer_wait(); {TAKE} pipe.consumer_release();", 4 * REVERSED),
}
FAULTY = {
    "read between arriving and waiting": (
        "s[t] = in[g]; auto token = bar.arrive(); out[g] = s[63 - t]; bar.wait(std::move(token));",
        "race",
    ),
    "write between arriving and waiting": (
        "auto token = bar.arrive(); s[t] = in[g]; bar.wait(std::move(token)); out[g] = s[63 - t];",
        "race",
    ),
    "one look at the barrier": (
        "s[t] = in[g]; (void)bar.arrive(); (void)cuda::ptx::mbarrier_test_wait_parity("
        "cuda::device::barrier_native_handle(bar), 0); out[g] = s[63 - t];",
        "race",
    ),
    "copy behind the wrong barrier": (
        "cuda::memcpy_async(block, s, in + first, 256, bar); filled.arrive_and_wait(); out[g] = s[63 - t];",
        "race",
    ),
    "source written between arriving and waiting": (
        "cuda::memcpy_async(block, s, out + first, 256, bar); auto token = bar.arrive(); __syncthreads();"
        " out[g] = 1; bar.wait(std::move(token));",
        "race",
    ),
    "copy that only others wait for": (
        "cuda::memcpy_async(block, s, in + first, 256, bar); __syncthreads(); auto token = bar.arrive();"
        " if (t < 32) bar.wait(std::move(token)); out[g] = s[63 - t];",
        "race",
    ),
    "stage read before the wait": (STAGED % f"{TAKE} pipe.consumer_wait(); pipe.consumer_release();", "race"),
    "stage read after its release": (
        STAGED % f"pipe.consumer_wait(); pipe.consumer_release(); {TAKE}",
        "race",
    ),
    "threads that never arrive": ("if (t < 40) bar.arrive_and_wait();", "divergence"),
    "threads that never commit": (
        "auto pipe = cuda::make_pipeline(block, &stages); pipe.producer_acquire();"
        " cuda::memcpy_async(s + t, in + g, 4, pipe); if (t < 60) pipe.producer_commit();"
        " pipe.consumer_wait(); out[g] = s[t];",
        "divergence",
    ),
    "no barrier after init": ("if (!t) init(&bar, 64); bar.arrive_and_wait();", "race"),
}
NAMES = [*CLEAN, *FAULTY]
BODY = "\n".join(f"if (which == {i}) {{ {(CLEAN | FAULTY)[name][0]} }}" for i, name in enumerate(NAMES))
SOURCE = """#include <cooperative_groups.h>
#include <cuda/barrier>
#include <cuda/pipeline>
namespace std { using cuda::std::move; }
__global__ void k(const float* in, float* out, int which) {
    __shared__ cuda::barrier<cuda::thread_scope_block> bar, filled;
    __shared__ cuda::pipeline_shared_state<cuda::thread_scope_block, 2> stages;
    __shared__ float s[128];
    auto block = cooperative_groups::this_thread_block();
    int t = threadIdx.x, first = blockIdx.x * 64, g = first + t;
    if (!t) { init(&bar, 64); init(&filled, 64); }
    block.sync();
BODY
}""".replace("BODY", BODY)

pytestmark = pytest.mark.xdist_group("phased barriers")


def run(name):
    out = np.zeros(128, np.float32)
    return check_kernel(SOURCE, 2, 64, (G.astype(np.float32), out, NAMES.index(name))), out


@pytest.mark.parametrize("name", CLEAN)
def test_sound_use_is_clean_and_computes_the_right_output(name):
    report, out = run(name)
    assert (report.verdict, report.findings, report.notes) == ("clean", (), ())
    np.testing.assert_array_equal(out, CLEAN[name][1])


@pytest.mark.parametrize("name", FAULTY)
def test_misuse_is_found(name):
    report, _ = run(name)
    assert (report.verdict, {finding.kind for finding in report.findings}) == ("faulty", {FAULTY[name][1]})


def test_deadlock_says_how_many_arrivals_are_missing():
    (finding,) = run("threads that never arrive")[0].findings
    assert "threads 0-39 wait at line" in finding.message
    assert "24 more of 64 arrivals" in finding.message
