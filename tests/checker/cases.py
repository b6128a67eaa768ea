"""Small kernels with model-labelled verdicts.

Each body runs as ``k(const float* in, float* out, int n)`` on 2 blocks of 64 threads, with ``in[i] = i``, a
zeroed ``out`` and ``n = 100``. ``t`` is the thread, ``g`` its global index and ``s`` 64 shared floats. Text
before ``---`` goes above the kernel. ``//!`` marks lines that the finding must name.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

G = np.arange(128)
T, B = G % 64, G // 64
CG = "#include <cooperative_groups.h>\nnamespace cg = cooperative_groups;\n"
PIPELINE = "#include <cuda_pipeline_primitives.h>\n--- "
SUMS = np.where(G < 2, G * 4096 + 2016, 0)
REVERSED = B * 64 + 63 - T


def first(*values):
    return np.pad(np.array(values, float), (0, 128 - len(values)))


@dataclass
class Case:
    text: str
    #: For a clean kernel its output, and otherwise the kind of its finding.
    expected: Any
    shared_mem: int = 0

    @property
    def source(self):
        above, _, body = self.text.rpartition("---")
        return (
            f"{above}\n__global__ void k(const float* in, float* out, int n) {{\n"
            "const unsigned ALL = ~0u; int t = threadIdx.x, g = blockIdx.x * 64 + t; __shared__"
            " float s[64];\n"
            f"{body}\n}}"
        )

    @property
    def marked_lines(self):
        return {number for number, line in enumerate(self.source.split("\n"), 1) if "//!" in line}

    def arguments(self):
        return np.arange(128, dtype=np.float32), np.zeros(128, np.float32), 100


CLEAN = {
    "barrier under a block-uniform branch in each arm": Case(
        """if (blockIdx.x) { s[t] = in[g]; __syncthreads(); out[g] = s[63 - t]; }
        else { s[63 - t] = in[g]; __syncthreads(); out[g] = s[t]; }""",
        REVERSED,
    ),
    "blocks loop different numbers of times": Case(
        """float v = in[g];
        for (int i = 0; i <= blockIdx.x; i++) { s[t] = v; __syncthreads(); v = s[63 - t]; __syncthreads(); }
        out[g] = v;""",
        np.where(B, G, REVERSED),
    ),
    "uneven inner loop before the barrier": Case(
        """int sum = 0;
        for (int round = 0; round < 2; round++) {
            for (int i = 0; i < t; i++) { if (i == 40) break; if (i & 1) continue; sum++; }
            __syncthreads();
        }
        out[g] = sum;""",
        (np.minimum(T, 40) + 1) // 2 * 2,
    ),
    "continue after the barrier": Case(
        """int i = 0, sum = 0;
        while (i++ < 4) { __syncthreads(); if ((t & 3) == i) continue; sum++; }
        out[g] = sum;""",
        np.where(T & 3, 3, 4),
    ),
    "return after the last barrier": Case(
        "s[t] = in[g]; __syncthreads(); if (g >= n) return; out[g] = s[63 - t];", REVERSED * (G < 100)
    ),
    "thread-dependent condition that all pass": Case(
        "s[t] = in[g]; if (t < n) __syncthreads(); out[g] = s[63 - t];", REVERSED
    ),
    "switch and goto that rejoin": Case(
        """int v = 0;
        switch (t % 5) { case 0: v = 1; case 1: v += 2; break; case 3: goto done; default: v = 7; }
        v += 10;
        done: s[t] = v; __syncthreads(); out[g] = s[63 - t];""",
        np.array([13, 12, 17, 0, 17])[(63 - T) % 5],
    ),
    "goto into a loop": Case(
        """int i = 0, v = 0;
        if (t & 1) goto middle;
        for (; i < 3; i++) { v += 10; middle: v += 1; }
        __syncthreads(); out[g] = v;""",
        np.where(T & 1, 23, 33),
    ),
    "do-while on a counting barrier": Case(
        """int v = t, rounds = 0;
        do { v /= 2; rounds++; } while (__syncthreads_count(v > 0) > 0);
        out[g] = rounds + 10 * __syncthreads_and(t < 64) + 100 * __syncthreads_and(t)
        + 1000 * __syncthreads_count(t % 4);""",
        np.full(128, 48016),
    ),
    "helper with a barrier, called twice": Case(
        """__device__ float flip(float* s, float v) {
            s[threadIdx.x] = v; __syncthreads(); v = s[63 - threadIdx.x]; __syncthreads(); return v; }
        --- out[g] = flip(s, flip(s, in[g]) + 1);""",
        G + 1,
    ),
    "helper that returns early, then a barrier": Case(
        """__device__ void fill(float* s, int t) { s[t] = 0; if (t & 1) return; s[t] = t; }
        --- fill(s, t); __syncthreads(); out[g] = s[63 - t];""",
        (63 - T) * (T & 1),
    ),
    "recursion": Case(
        """__device__ int fib(int i) { return i < 2 ? i : fib(i - 1) + fib(i - 2); }
        --- out[g] = fib(t % 8);""",
        np.array([0, 1, 1, 2, 3, 5, 8, 13])[T % 8],
    ),
    "templates, lambdas and references": Case(
        """template <int D, class F> __device__ void fold(float (&s)[64], F f) {
            if (threadIdx.x < D) f(s[threadIdx.x], s[threadIdx.x + D]);
            __syncthreads();
            if constexpr (D > 1) fold<D / 2>(s, f); }
        --- s[t] = in[g]; __syncthreads(); int calls = 0;
        fold<32>(s, [&](float& a, float b) { a += b; calls++; });
        if (calls == 6) out[blockIdx.x] = s[0];""",
        SUMS,
    ),
    "virtual functions and function pointers": Case(
        """struct A { __device__ virtual int f(int x) { return x + 1; } };
        struct Twice : A { __device__ int f(int x) override { return 2 * x; } };
        __device__ int same(int x) { return x; } __device__ int minus(int x) { return -x; }
        __device__ int (*table[2])(int) = {same, minus};
        --- A a; Twice b; A* p = t & 1 ? &b : &a; int v = table[t >> 1 & 1](p->f(t));
        __syncthreads(); out[g] = v;""",
        np.where(T & 1, 2 * T, T + 1) * np.where(T & 2, -1, 1),
    ),
    "structs by value, with padding": Case(
        """struct P { char c; double d; short h[3]; };
        __device__ P bump(P p) { p.h[p.c] += 5; p.d *= 2; return p; }
        --- __shared__ P all[64]; all[t].c = t % 3; all[t].d = t; for (int i = 0; i < 3; i++) all[t].h[i] = i;
        __syncthreads(); P p = bump(all[63 - t]); out[g] = p.d + p.h[p.c];""",
        2 * (63 - T) + (63 - T) % 3 + 5,
    ),
    "small structs with padding, copied every way": Case(
        """struct A { char c; double d; }; struct __align__(16) V { float x; }; struct W { double d; int i; };
        template <class T> __device__ T moved(T* all, int t) {
            __syncthreads(); all[64 + t] = all[63 - t]; T copy = all[64 + t]; return copy; }
        --- __shared__ A a[128]; __shared__ V v[128]; __shared__ W w[128];
        a[t].c = 1; a[t].d = t; v[t].x = 2; w[t].d = 3; w[t].i = 4;
        out[g] = moved(a, t).d + moved(v, t).x + moved(w, t).i;""",
        69 - T,
    ),
    "large struct with padding": Case(
        """struct Big { char c; double d[40]; };
        --- __shared__ Big big; if (t < 40) big.d[t] = t; if (!t) big.c = 1;
        __syncthreads(); Big copy = big; out[g] = copy.d[t % 40] + copy.c;""",
        T % 40 + 1,
    ),
    "names that nvcc knows without an include": Case(
        "uint8_t b = t; uint u = UINT_MAX; out[g] = fminf(b, INFINITY) + (u + 1);", T
    ),
    "long run of atomics that change nothing": Case(
        "__shared__ int top; if (!t)"
        " { top = 9; for (int i = 0; i < 150; i++) atomicMax(&top, in[i % 8]); out[g] = top; }",
        9 * (T == 0),
    ),
    "vector loads and stores": Case(
        """__shared__ float4 v[16];
        if (t < 16) v[t] = reinterpret_cast<const float4*>(in)[blockIdx.x * 16 + t];
        __syncthreads(); float mine = reinterpret_cast<float*>(v)[63 - t];
        float other = __shfl_down_sync(ALL, mine, 1);
        if (t % 2 == 0) reinterpret_cast<float2*>(out)[g / 2] = make_float2(mine, other);""",
        REVERSED,
    ),
    "neighbouring bytes of one word": Case(
        """__shared__ __align__(4) unsigned char b[64]; if (t < 16) ((int*)b)[t] = 0; __syncthreads();
        b[t] = t; __syncthreads(); out[g] = ((unsigned*)b)[t / 4] >> t % 4 * 8 & 255;""",
        T,
    ),
    "dynamic shared memory carved in two": Case(
        """extern __shared__ float a[]; extern __shared__ int same[]; int* b = same + 64;
        a[t] = in[g]; b[t] = 63 - t; __syncthreads(); out[g] = a[b[t]];""",
        REVERSED,
        512,
    ),
    "pointer that is shared for some and global for others": Case(
        "s[t] = -1; const float* p = t & 1 ? s + t : in + g; out[g] = *p + 1000 * __isShared(p);",
        np.where(T & 1, 999, G),
    ),
    "pointer that starts before its array": Case(
        "float* p = s - 1; p[t + 1] = in[g]; __syncthreads(); out[g] = p[64 - t];", REVERSED
    ),
    "local, constant and device arrays": Case(
        """__constant__ int c[4] = {1, 2, 3}; __device__ double d[2][2] = {{.5, 1}, {2, 4}};
        --- int a[5] = {}, m[2][3] = {{1, 2, 3}, {4, 5, 6}}; a[t % 5] = 9;
        for (int* p = a; p != a + 5; ++p) out[g] += *p;
        out[g] += c[t & 3] + d[t & 1][0] + m[t & 1][t % 3] + "abc"[t % 3];""",
        9 + (T + 1) % 4 + np.where(T & 1, 5, 0.5) + 2 * (T % 3) + 98,
    ),
    "memcpy, memset, new and malloc": Case(
        """float a[4]; memset(a, 0, sizeof a); memcpy(a, in + g / 2 * 2, 4 * (1 + t % 2));
        float* h = (float*)malloc(8); int* i = new int(3); h[1] = a[t % 2] + a[3];
        out[g] = h[1] + *i; free(h); delete i;""",
        G + 3,
    ),
    "double buffering with one barrier": Case(
        """__shared__ float b[2][64]; int side = 0; b[0][t] = 1; __syncthreads();
        for (int d = 1; d < 64; d *= 2, side ^= 1) {
            b[side ^ 1][t] = b[side][t] + (t >= d ? b[side][t - d] : 0); __syncthreads(); }
        out[g] = b[side][t];""",
        T + 1,
    ),
    "bitonic sort": Case(
        """s[t] = t * 37 % 64; __syncthreads();
        for (int size = 2; size <= 64; size *= 2) for (int j = size / 2; j; j /= 2) {
            int o = t ^ j;
            if (o > t && (s[t] > s[o]) == !(t & size)) { float x = s[t]; s[t] = s[o]; s[o] = x; }
            __syncthreads(); }
        out[g] = s[t];""",
        T,
    ),
    "global memory across a barrier": Case(
        "out[g] = in[g]; __syncthreads(); float v = out[g ^ 63]; __syncthreads(); out[g] = v;", REVERSED
    ),
    "every kind of atomic": Case(
        """__shared__ unsigned u[8]; __shared__ int i; if (t < 8) u[t] = t == 1 ? 255 : 5; if (!t) i = 0;
        __syncthreads();
        atomicOr(u, t); atomicAnd(u + 1, t | 3); atomicXor(u + 2, t % 63); atomicMax(u + 3, t);
        atomicMin(&i, -t);
        atomicInc(u + 4, 9); atomicDec(u + 5, 9); atomicSub(u + 6, 0); atomicExch(u + 7, 2);
        atomicAdd(out + 9, in[g]);
        __syncthreads();
        if (g < 8) out[g] = u[g]; if (g == 8) out[g] = i;""",
        first(63, 3, 58, 63, 9, 1, 5, 2, -63, 8128),
    ),
    "atomic tickets": Case(
        """__shared__ int next; if (!t) next = 0; __syncthreads();
        int ticket = atomicAdd(&next, 1); out[blockIdx.x * 64 + ticket] = ticket;""",
        T,
    ),
    "compare-and-swap loop seeded by a plain read": Case(
        """__device__ void add(float* at, float v) {
            int old = __float_as_int(*at), guess;
            do { guess = old; old = atomicCAS((int*)at, guess, __float_as_int(v + __int_as_float(guess))); }
            while (old != guess); }
        --- if (t & 1) add(out, in[g]); else add(out, in[g] + 1);""",
        first(8192),
    ),
    "lock with fences": Case(
        """__device__ int lock;
        --- while (atomicCAS(&lock, 0, 1)); __threadfence(); out[0] += in[g]; __threadfence();
        atomicExch(&lock, 0);""",
        first(8128),
    ),
    "lock in shared memory": Case(
        """__shared__ int lock; if (!t) { lock = 0; s[0] = 0; } __syncthreads();
        for (bool done = false; !done;) if (!atomicExch(&lock, 1)) {
            __threadfence_block(); s[0] += in[g]; __threadfence_block(); atomicExch(&lock, 0); done = true; }
        __syncthreads(); if (!t) out[blockIdx.x] = s[0];""",
        SUMS,
    ),
    "last block adds up": Case(
        """__device__ unsigned count; __device__ float part[2];
        --- __shared__ bool last;
        if (!t) { part[blockIdx.x] = in[g] + 1; __threadfence(); last = atomicInc(&count, 2) == 1; }
        __syncthreads();
        if (last && t < 2) out[t] = part[t];
        if (last && !t) count = 0;""",
        first(1, 65),
    ),
    "all fence, then one signals": Case(
        """__device__ unsigned count; __device__ float seen[128];
        --- __shared__ bool last; seen[g] = in[g]; __threadfence(); __syncthreads();
        if (!t) last = atomicAdd(&count, 1) == 1;
        __syncthreads(); if (last) out[t] = seen[t] + seen[t + 64];""",
        (2 * T + 64) * (B == 0),
    ),
    "flags passed to and fro": Case(
        """__device__ int ping, pong; __device__ float x, y;
        --- if (g == 0) { x = 1; __threadfence(); atomicExch(&ping, 1);
        while (!atomicAdd(&pong, 0)); out[0] = y; }
        if (g == 1) { while (!atomicAdd(&ping, 0)); y = x + 1; __threadfence(); atomicExch(&pong, 1); }""",
        first(2),
    ),
    "winner of a slot fills it": Case(
        """__device__ int state; __device__ float value;
        --- if (!atomicCAS(&state, 0, 1)) { value = 5; __threadfence(); atomicExch(&state, 2); }
        while (atomicCAS(&state, 9, 9) != 2); out[g] = value;""",
        np.full(128, 5),
    ),
    "volatile flag with a fence": Case(
        """__shared__ volatile int ready; if (!t) ready = 0; __syncthreads();
        if (t < 32) { while (!ready); __threadfence_block(); out[g] = s[0]; }
        else if (t == 63) { s[0] = 7; __threadfence_block(); ready = 1; }""",
        7 * (T < 32),
    ),
    "lock freed by a volatile store": Case(
        """volatile int* lock = (int*)out + 1;
        if (t % 32 == 0) {
            do { while (*lock); } while (atomicCAS((int*)lock, 0, 1));
            __threadfence(); out[0] += 1; __threadfence(); *lock = 0;
        }""",
        first(4),
    ),
    **{
        f"flag awaited {how}": Case(
            f"""__device__ int flag; __device__ int look() {{ return *(volatile int*)&flag; }}
            --- volatile int* f = &flag;
            if (g == 0) {{ out[0] = 5; __threadfence(); *f = 1; }}
            if (g == 64) {{ {wait} __threadfence(); out[1] = out[0]; }}""",
            first(5, 5),
        )
        for how, wait in {
            "with an atomic": "while (!atomicAdd(&flag, 0));",
            "through a helper": "while (!look());",
            "in a variable on the stack": "int seen[1]; do { seen[0] = *f; } while (!seen[0]);",
            "by setting a variable": "for (bool done = false; !done;) if (*f) done = true;",
            "with a time-out": "for (int i = 0; !*f && i < 9999; i++);",
            "after a first look": "int seen = *f; while (!seen) seen = *f;",
        }.items()
    },
    "hand-made barrier across the grid": Case(
        """__device__ volatile int arrived;
        --- out[g] = g; __syncthreads();
        if (!t) { __threadfence(); atomicAdd((int*)&arrived, 1); while (arrived < 2); __threadfence(); }
        __syncthreads(); if (out[127 - g] != 127 - g) __trap();""",
        G,
    ),
    "compare-and-swap loop seeded through a union": Case(
        """union { int bits; float value; } old, sum;
        do { old.value = *out; sum.value = old.value + 1; }
        while (atomicCAS((int*)out, old.bits, sum.bits) != old.bits);""",
        first(128),
    ),
    "shuffles and votes that CUDA has dropped": Case(
        """int v = t; for (int d = 16; d; d /= 2) v += __shfl_down(v, d);
        out[g] = __shfl(v, 0) + int_as_float(0);
        if (t & 1) out[g] += __popc(__ballot(t < 8)) + __all(t & 1);""",
        496 + T // 32 * 1024 + T % 2 * np.where(T < 32, 5, 1),
    ),
    "128-bit division": Case(
        """register unsigned long long v = (1ull << 61) + 977ull * g, m = (1ull << 40) + n;
        out[g] = (int)((unsigned __int128)v * v % m % 9973 + (unsigned __int128)v * v / m % 7919);""",
        [sum(np.mod(divmod((2**61 + 977 * g) ** 2, 2**40 + 100), (7919, 9973))) for g in range(128)],
    ),
    "the C++ library, and host headers that nothing needs": Case(
        """#include <algorithm>\n#include <iostream>\n#include <limits>\n#include <time.h>
        using namespace std;
        --- out[g] = std::min(in[g], (float)std::numeric_limits<signed char>::max() - 27);""",
        np.minimum(G, 100),
    ),
    "asynchronous copy that fills with zeros": Case(
        """unsigned to = __cvta_generic_to_shared(s + t / 2 * 2);
        if (t % 2 == 0) asm volatile("cp.async.ca.shared.global /* ragged */ [%0], [%1], 8, %2;"
            :: "r"(to), "l"(in + g + 28), "r"(4 * max(min(n - 1 - g, 2), 0)));
        asm volatile("cp.async.wait_all;"); __syncthreads(); out[g] = s[t];""",
        (G + 28) * (G < 99),
    ),
    "shuffles of every kind": Case(
        """double v = __shfl_sync(ALL, (double)t, 3, 8) + __shfl_up_sync(ALL, t, 2, 16) * 100;
        out[g] = v + __shfl_down_sync(ALL, t, 5) * 1e4 - __shfl_xor_sync(ALL, (long long)t, 9);""",
        T // 8 * 8 + 3 + (T - 2 * (T % 16 >= 2)) * 100 + (T + 5 * (T % 32 < 27)) * 1e4 - (T ^ 9),
    ),
    "votes, matches and warp reductions": Case(
        """int same; __match_all_sync(ALL, t / 32, &same);
        out[g] = __popc(__ballot_sync(ALL, t % 4)) + 100 * __any_sync(ALL, t == 40)
        + 200 * __all_sync(ALL, t < 40)
            + 1000 * __popc(__match_any_sync(ALL, t % 4)) + 1e4 * same + 1e5 * __reduce_max_sync(ALL, t);""",
        18024 + np.where(T < 32, 200, 100) + 1e5 * (T | 31),
    ),
    "mask from a ballot": Case(
        """unsigned mask = __ballot_sync(ALL, g < n);
        if (g < n) { s[t] = in[g]; __syncwarp(mask); out[g] = s[t ^ 1] + __shfl_sync(mask, t, 0); }""",
        ((G ^ 1) + (T & 32)) * (G < 100),
    ),
    "syncwarp in both arms": Case(
        """if (t & 1) { s[t] = in[g]; __syncwarp(); out[g] = s[t - 1]; }
        else { s[t] = in[g]; __syncwarp(); out[g] = s[t + 1]; }""",
        G ^ 1,
    ),
    "order passed along two partial masks": Case(
        """int lane = t & 31; if (lane == 0) s[t] = in[g];
        if (lane < 2) __syncwarp(3);
        if (lane == 1 || lane == 2) __syncwarp(6);
        if (lane == 2) out[g] = s[t - 2];""",
        (G - 2) * (T % 32 == 2),
    ),
    "active mask in a branch": Case(
        "if (t % 3 == 0) { unsigned m = __activemask(); out[g] = __shfl_sync(m, 5, __ffs(m) - 1); }",
        5 * (T % 3 == 0),
    ),
    "named barriers between a producer and a consumer": Case(
        """if (t < 32) { s[t] = in[g]; asm volatile("bar.arrive 1, 64;" ::: "memory"); }
        else { asm volatile("bar.sync 1, 64;" ::: "memory"); out[g] = s[t - 32]; }""",
        (G - 32) * (T >= 32),
    ),
    "inline PTX with a guard and a shared address": Case(
        """unsigned at = __cvta_generic_to_shared(s + t); int v = 1;
        asm("{ .reg .pred p; setp.lt.s32 p, %1, 9; @p add.s32 %0, %0, 4; }" : "+r"(v) : "r"(t));
        asm volatile("st.shared.f32 [%0], %1;" :: "r"(at), "f"((float)v) : "memory");
        __syncthreads(); out[g] = s[63 - t];""",
        1 + 4 * (T > 54),
    ),
    "habitual includes": Case(
        """#include <cuda_runtime.h>
        #include <stdio.h>
        #include <stdint.h>
        #include <cfloat>
        #include <cmath>
        #include <assert.h>
        --- uint32_t u = t; uint v = 1; assert(u < INT_MAX); out[g] = std::fmin(u + v
        + 0.f, FLT_MAX) + (M_PI < INFINITY);""",
        T + 2,
    ),
    "cooperative groups": Case(
        CG
        + """#include <cooperative_groups/reduce.h>
        #include <cooperative_groups/scan.h>
        --- auto block = cg::this_thread_block(); auto tile = cg::tiled_partition<16>(block);
        s[t] = cg::reduce(tile, in[t], cg::plus<float>()); tile.sync(); float v = s[t ^ 15]; block.sync();
        cg::thread_group four = cg::tiled_partition(block, 4); s[t] = v; four.sync(); v = s[t ^ 3];
        if (t & 1) { auto odd = cg::coalesced_threads(); odd.sync(); v += odd.shfl(0, 0); }
        auto wide = cg::tiled_partition<64>(block);
        out[g] = v + cg::inclusive_scan(tile, 1) + cg::reduce(wide, 1, cg::plus<int>()); wide.sync();""",
        T // 16 * 256 + 120 + T % 16 + 65,
    ),
    "grid sync": Case(
        CG
        + """__device__ float seen[128];
        --- auto grid = cg::this_grid(); float v = in[g];
        for (int i = 0; i < 3; i++) { seen[g] = v; grid.sync(); v = seen[127 - g]; grid.sync(); }
        out[g] = v;""",
        127 - G,
    ),
    "asynchronous copy": Case(
        CG
        + """#include <cooperative_groups/memcpy_async.h>
        --- auto block = cg::this_thread_block();
        cg::memcpy_async(block, s, in + blockIdx.x * 64, sizeof s); cg::wait(block); out[g] = s[63 - t];""",
        REVERSED,
    ),
    "pipelined copy": Case(
        """#include <cuda_pipeline_primitives.h>
        --- __pipeline_memcpy_async(s + t, in + g, 4); __pipeline_commit(); __pipeline_wait_prior(0);
        __syncthreads(); out[g] = s[63 - t];""",
        REVERSED,
    ),
    "source of a copy written after the wait": Case(
        PIPELINE
        + """__pipeline_memcpy_async(s + t, out + g, 4); __pipeline_commit(); __pipeline_wait_prior(0);
        out[g] = 1; __syncthreads(); out[g ^ 63] += in[g] + s[t];""",
        REVERSED + 1,
    ),
    "copies in two groups, waited for one at a time": Case(
        PIPELINE
        + """__shared__ float b[64]; __pipeline_memcpy_async(s + t, in + g, 4); __pipeline_commit();
        __pipeline_memcpy_async(b + t, in + t, 4); __pipeline_commit();
        __pipeline_wait_prior(1); out[g] = s[t];
        __pipeline_wait_prior(0); __syncthreads(); out[g] += b[63 - t];""",
        G + 63 - T,
    ),
    "local arrays moved as vectors": Case(
        """struct Four { float v[4]; }; --- char odd[3] = {}; float a[4]; char other[1] = {}; Four b;
        *(float4*)a = ((const float4*)in)[g / 4]; *(float4*)&b = *(float4*)a;
        out[g] = b.v[g % 4] + odd[t % 3] + *other;""",
        G,
    ),
    "unwritten cell that is thrown away": Case(
        """__device__ float twice(float v) { return v + v; }
        --- __shared__ float wide[65]; wide[t] = in[g]; __syncthreads();
        float kept[2] = {0, twice(wide[t + 1])}; s[t] = kept[1]; __syncthreads();
        float next = __shfl_xor_sync(ALL, s[t ^ 1], 1); if (t < 63) out[g] = next;""",
        2 * (G + 1) * (T < 63),
    ),
    "ticket passed through memory and a shuffle": Case(
        """__device__ unsigned count; __device__ float part[2];
        --- if (!t) { part[blockIdx.x] = in[g] + 1; __threadfence(); s[0] = atomicAdd(&count, 1); }
        __syncthreads(); if (t < 32 && __shfl_sync(ALL, t ? 0 : s[0], 0) == 1 && t < 2) out[t] = part[t];""",
        first(1, 65),
    ),
    "CUB": Case(
        """#include <cub/block/block_reduce.cuh>
        #include <cub/block/block_scan.cuh>
        #include <cub/block/block_radix_sort.cuh>
        --- using Sum = cub::BlockReduce<float, 64>; using Scan = cub::BlockScan<int, 64>;
        __shared__ union { Sum::TempStorage sum; Scan::TempStorage scan; } scratch;
        float total = Sum(scratch.sum).Sum(in[g]); __syncthreads();
        int rank; Scan(scratch.scan).ExclusiveSum(1, rank);
        using Sort = cub::BlockRadixSort<int, 64, 1>; __shared__ Sort::TempStorage sorting;
        int keys[1] = {rank * 37 % 64}; Sort(sorting).Sort(keys); out[g] = t ? keys[0] : total;""",
        np.where(T, T, B * 4096 + 2016),
    ),
    "acquire and release from libcu++": Case(
        """#include <cuda/atomic>
        __device__ int flag; __device__ float data;
        --- cuda::atomic_ref<int, cuda::thread_scope_device> ready(flag);
        if (g == 0) { data = 3; ready.store(1, cuda::memory_order_release); }
        if (g == 64) { while (!ready.load(cuda::memory_order_acquire)); out[0] = data; }""",
        first(3),
    ),
}

_FAULTY = {
    "divergence": {
        "one whole warp skips": "if (t < 32)\n__syncthreads(); //!\nout[g] = 1;",
        "one thread of one block skips": "if (g != 127)\n__syncthreads(); //!\n",
        "guard around the whole body": "if (g < n) { s[t] = in[g];\n__syncthreads(); //!\nout[g] = s[t]; }",
        "depends on data": "if (in[g] != 70)\n__syncthreads(); //!\n",
        "skips, and returns later": "if (t < 20)\n__syncthreads(); //!\nif (t >= 20) return;\nout[g] = 1;",
        "skips, and ends with return": "if (t < 20)\n__syncthreads(); //!\nout[g] = 1; return;",
        "skips in a loop, and returns later": """for (int i = 0; i < 3; i++) {
            if (t < 20)\n__syncthreads(); //!\nif (t >= 20) return; }""",
        "skips one and meets the next": "if (t < 20)\n__syncthreads(); //!\n__syncthreads();",
        "both arms on one line": "if (t & 1) __syncthreads(); else __syncthreads(); //!\n",
        "break": "for (int i = 0; i < 4; i++) { if (i > t) break;\n__syncthreads(); //!\n}",
        "barrier before a break": (
            "for (int i = 0; i < 4; i++) { if (i == t % 4) {\n__syncthreads(); //!\nbreak; } }"
        ),
        "same total from different nests": """for (int i = 0; i < (t ? 4 : 1); i++) for (int j = 0;
        j < (t ? 1 : 4); j++)
            __syncthreads(); //!\n""",
        "goto past it": "if (t == 3) goto end;\n__syncthreads(); //!\nend: out[g] = 1;",
        "switch": "switch (t / 32) { case 0:\n__syncthreads(); //!\nbreak; default:\n__syncthreads(); //!\n}",
        "short circuit": "out[g] = t < 9 && __syncthreads_or(t); //!\n",
        "one helper from two places": """__device__ void wait() {\n__syncthreads(); //!\n}
            --- if (t & 1)\nwait(); //!\nelse\nwait(); //!\n""",
        "helper in an uneven loop": """__device__ void wait() {\n__syncthreads(); //!\n}
            --- for (int i = 0; i < 2; i++) if (i == t % 2) wait();""",
        "helper returns early, and the kernel goes on": """__device__ void f(int t) { if (t > 9) return;
            __syncthreads(); //!\n} --- f(t); out[g] = 1;""",
        "inlined helper": (
            "__device__ __forceinline__ void wait() {\n__syncthreads(); //!\n} --- if (t) wait();"
        ),
        "inlined helper returns early, and the kernel goes on": """__device__ __forceinline__ void f(int t) {
            if (t > 9) return;\n__syncthreads(); //!\n} --- f(t); out[g] = 1;""",
        "lambda": "auto wait = [] {\n__syncthreads(); //!\n}; if (t) wait();",
        "block group": CG + "--- auto block = cg::this_thread_block(); if (t)\nblock.sync(); //!\n",
        "tile": CG
        + "--- auto tile = cg::tiled_partition<8>(cg::this_thread_block()); if (t)\ntile.sync(); //!\n",
        "full mask in a branch": "if (t < 16)\nout[g] = __shfl_sync(ALL, t, 0); //!\n",
        "mask without the caller": "__syncwarp(0xffff); //!\n",
        "masks that disagree": "__syncwarp(t & 16 ? ALL : 0x1ffff); //!\n",
        "warp call against a block barrier": "if (t & 1)\n__syncwarp(); //!\n__syncthreads();",
        "shuffle from a thread that returned": (
            "if (g >= n) return;\nout[g] = __shfl_down_sync(ALL, t, 2); //!\n"
        ),
        "warps that name different barriers": 'asm volatile("bar.sync %0;" :: "r"(t / 32)); //!\n',
        "named barrier that waits for too many": 'if (t < 32)\nasm volatile("bar.sync 1, 64;"); //!\n',
    },
    "early-exit": {
        "return after some work": "if (g >= n) { out[g] = -1;\nreturn; //!\n}\n__syncthreads(); //!\n",
        "return in the else arm": "if (g < n) {\n__syncthreads(); //!\n} else {\nreturn; //!\n}",
        "return below the barrier in a loop": (
            "for (int i = 0; i < 3; i++) {\n__syncthreads(); //!\nif (i == t) return; }"
        ),
        "return from an endless loop": (
            "for (int i = 0; ; i++) { if (i == t % 3) return;\n__syncthreads(); //!\n}"
        ),
        "return after a long loop": """if (t < 3) { int v = 0; for (int i = 0; i < 1500; i++) v++;
        if (v) return; }
            __syncthreads(); //!\n""",
        "return from the kernel's only call": """__device__ void body(int t) { if (t > 9) return;
            __syncthreads(); //!\n} --- body(t);""",
        "return from the kernel's only call, inlined": """__device__ __forceinline__ void body(int t) {
            if (t > 9) return; //!\n__syncthreads(); //!\n} --- body(t);""",
        "return before a syncwarp": "if (g >= n) return;\n__syncwarp(); //!\n",
    },
    "race": {
        "read before a neighbour's write": (
            "s[t] = 1; __syncthreads();\nout[g] = s[63 - t]; //!\ns[t] = 1; //!\n"
        ),
        "read of what is written later": "out[g] = s[63 - t]; //!\ns[t] = in[g]; //!\n",
        "one reader among many": (
            "s[t] = 0; __syncthreads();\nout[g] = s[0]; //!\nif (t == 63) s[0] = 1; //!\n"
        ),
        "syncwarp does not reach the other warp": (
            "s[t] = in[g]; //!\n__syncwarp();\nout[g] = s[t ^ 32]; //!\n"
        ),
        "half-warp masks": "s[t] = in[g]; //!\n__syncwarp(0xffff << (t & 16));\nout[g] = s[t ^ 16]; //!\n",
        "a shuffle orders nothing": "s[t] = in[g]; //!\n__shfl_sync(ALL, 0, 0);\nout[g] = s[t ^ 1]; //!\n",
        "a fence is no barrier": "s[t] = in[g]; //!\n__threadfence_block();\nout[g] = s[63 - t]; //!\n",
        "volatile data that bounds a loop": """volatile float* v = s; v[t] = t & 3; //!
            for (int i = 0; i < v[63 - t]; i++) out[g]++; //!\n""",
        "search through volatile data": """volatile float* v = s; v[t] = t; //!
            int i = 0; while (i < 63 && v[i] < t) i++; out[g] = i; //!\n""",
        "volatile store against an atomic, with no fence": """*(volatile float*)s = 0; //!
            atomicAdd(s, 1); //!\n""",
        "plain increment": "out[0] += 1; //!\n",
        "blocks write one cell": "if (!t) out[0] = blockIdx.x; //!\n",
        "barrier does not reach across blocks": (
            "out[g] = in[g]; //!\n__syncthreads();\ns[t] = out[127 - g]; //!\n"
        ),
        "write against another block's read": (
            "s[t] = out[0]; //!\n__syncthreads();\nif (g == 64) out[0] = 1; //!\n"
        ),
        "read of an atomic counter": (
            "if (!t) s[0] = 0; __syncthreads();\natomicAdd(s, 1); //!\nout[g] = s[0]; //!\n"
        ),
        "volatile read of an atomic counter": """if (!t) s[0] = 0; __syncthreads();
            atomicAdd(s, 1); //!\nout[g] = *(volatile float*)s; //!\n""",
        **{
            name: f"__device__ int cell, list[128]; ---\n{text} //!\n"
            for name, text in {
                "store against an exchange whose result counts": (
                    "if (t < 9) cell = 1; else out[g] = atomicExch(&cell, 1);"
                ),
                "store against exchanges of other values": "if (g) atomicExch(&cell, g); if (!g) cell = 127;",
                "look before an atomic that is not tested": "if (cell < 9) list[atomicAdd(&cell, 1)] = 1;",
                "look before an exchange": "if (cell < g) atomicExch(&cell, g);",
                "look that guards more than a maximum": "if (cell < g) { atomicMax(&cell, g); list[g] = 1; }",
                "look whose value is kept": "int v = cell; if (v < g) atomicMax(&cell, g); list[g] = v;",
                "look before an atomic elsewhere": "if (cell < g) atomicMax(list, g); atomicMax(&cell, g);",
            }.items()
        },
        "look before a sum that is made of compare-and-swaps": """__device__ int cell;
            __device__ void add(int* p) { for (int v = 0; atomicCAS(p, v, v + 1) != v;) v++; }
            --- if (cell < 9) add(&cell); //!\n""",
        "block-scoped atomic across blocks": "atomicAdd_block(out, 1); //!\n",
        "wide write against a narrow read": (
            "if (t == 0) *(double*)out = 0; //!\nif (g == 1) s[0] = ((char*)out)[6]; //!\n"
        ),
        "bit fields": (
            "__shared__ struct { int a : 4, b : 4; } f; if (!t) f = {}; __syncthreads();\nif (t =="
            " 0)"
            " f.a = 1; //!\nif (t == 1) f.b = 1; //!\n"
        ),
        "two names for dynamic memory": """extern __shared__ int a[]; extern __shared__ int b[];
            a[t] = t; //!\nb[63 - t] = t; //!\n""",
        "only in a late iteration": """s[t] = 0; __syncthreads();
            for (int i = 0; i < 9; i++) {\ns[i == 7 ? t / 2 : t] = t; //!\n__syncthreads(); }""",
        "inside a helper": "__device__ void put(float* s, int v) {\n*s = v; //!\n} --- put(s + t / 2, t);",
        "lock without fences": """__device__ int lock;
            --- if (!t) { while (atomicCAS(&lock, 0, 1));\nout[0] += 1; //!\natomicExch(&lock, 0); }""",
        "lock with too narrow a fence": """__device__ int lock;
            --- if (!t) { while (atomicCAS(&lock, 0, 1)); __threadfence_block();
            out[0] += 1; //!\n__threadfence_block(); atomicExch(&lock, 0); }""",
        "first holder of a lock does not fence": """__device__ int lock;
            --- if (!t) { while (atomicCAS(&lock, 0, 1)); if (blockIdx.x) __threadfence();
            out[0] += 1; //!\n__threadfence(); atomicExch(&lock, 0); }""",
        "write after the fence": """__device__ unsigned count;
            --- if (!t) { __threadfence();\nout[blockIdx.x] = 1; //!
            if (atomicAdd(&count, 1))\ns[0] = out[0]; //!\n}""",
        "fence and atomic, but no waiting": """__device__ unsigned count;
            --- s[t] = 1; //!\n__threadfence(); atomicAdd(&count, 1);\nout[g] = s[63 - t]; //!\n""",
        "some write the same value, and all read": (
            "s[t] = 0; __syncthreads();\nif (t < 9) s[0] = 1; //!\nout[g] = s[0]; //!\n"
        ),
        "copy that nobody waits for": PIPELINE
        + """__pipeline_memcpy_async(s + t, in + g, 4); //!
            __pipeline_commit(); __syncthreads();\nout[g] = s[63 - t]; //!\n""",
        "own copy read before the wait": PIPELINE
        + """__pipeline_memcpy_async(s + t, in + g, 4); //!
            __pipeline_commit();\nout[g] = s[t]; //!\n__pipeline_wait_prior(0);""",
        "wait that leaves the copy's group out": PIPELINE
        + """__pipeline_memcpy_async(s + t, in + g, 4); //!
            __pipeline_commit(); __pipeline_wait_prior(1); __syncthreads();\nout[g] = s[t]; //!\n""",
        "copy that is never committed": PIPELINE
        + """__pipeline_memcpy_async(s + t, in + g, 4); //!
            __pipeline_wait_prior(0); __syncthreads();\nout[g] = s[t]; //!\n""",
        "wait for a copy, but no barrier after it": PIPELINE
        + """__pipeline_memcpy_async(s + t, in + g, 4); //!
            __pipeline_commit(); __syncthreads(); __pipeline_wait_prior(0);\nout[g] = s[63 - t]; //!\n""",
        **{
            f"source of a copy {what}": PIPELINE
            + f"""__pipeline_memcpy_async(s + t, out + g, 4); //!
            __pipeline_commit(); {before}\n{write} //!\n__pipeline_wait_prior(0);"""
            for what, (before, write) in {
                "written by its own thread": ("", "out[g] = 1;"),
                "written in part behind a barrier": (
                    "__syncthreads();",
                    "((char*)out)[4 * (g ^ 63) + 3] = 1;",
                ),
                "updated once only others have waited": (
                    "if (t) __pipeline_wait_prior(0); __syncthreads();",
                    "atomicAdd(out + (g ^ 1), 1);",
                ),
                "written behind a barrier that came before the wait": (
                    "__syncthreads(); __pipeline_wait_prior(0);",
                    "out[g ^ 63] = 1;",
                ),
            }.items()
        },
        "copy over what others still read": PIPELINE
        + """s[t] = -1; __syncthreads();\nout[g] = s[63 - t]; //!
            __pipeline_memcpy_async(s + t, in + g, 4); //!\n__pipeline_commit(); __pipeline_wait_prior(0);""",
        **{
            f"ticket that is {what}": f"""__device__ int count, order[2]; __device__ float part[2];
            --- if (t) return;\npart[blockIdx.x] = 1; //!
            __threadfence(); int ticket = atomicAdd(&count, 1); {use}
            if (blockIdx.x == 1) out[0] = part[0]; //!\n"""
            for what, use in {
                "ignored": "",
                "only stored": "order[blockIdx.x] = ticket;",
                "put to another use": "order[ticket] = blockIdx.x;",
            }.items()
        },
        "flag that is looked at once": """__device__ int flag; __device__ float data;
            --- if (g == 0) {\ndata = 1; //!\n__threadfence(); atomicExch(&flag, 1); }
            if (g == 1) { if (atomicAdd(&flag, 0)) out[1] = 1;\nout[0] = data; //!\n}""",
        "readers between two that meet the writer": """if (!t) s[0] = 1; __syncthreads();
            if (t < 32) out[g] = s[0]; //!
            if (t == 0 || t == 31) __syncwarp(0x80000001);\nif (!t) s[0] = 2; //!\n""",
        "readers between two that signal the writer": """__device__ int count; __device__ float data;
            --- out[g] = data; //!
            if (g == 0 || g == 127) { __threadfence();\nif (atomicAdd(&count, 1)) data = 1; //!\n}""",
        "copy read before it is waited for": """#include <cuda_pipeline_primitives.h>
            --- s[t] = 0; __syncthreads();\n__pipeline_memcpy_async(s + t, in + g, 4); //!
            __pipeline_commit(); __syncthreads();\nout[g] = s[63 - t]; //!\n__pipeline_wait_prior(0);""",
    },
    "out-of-bounds": {
        "one past a global array": "out[g] = in[g + 1]; //!\n",
        "before a global array": "out[g - 1] = 1; //!\n",
        "unsigned wrap": "s[t] = 0; __syncthreads();\nout[g] = s[threadIdx.x - 1]; //!\n",
        "into the next shared array": "__shared__ float next[64]; next[t] = 0;\ns[t + 1] = 1; //!\n",
        "too little dynamic memory": "extern __shared__ double d[];\nd[t] = 1; //!\n",
        "into the next local array": (
            "int a[4] = {}, b[40] = {};\na[t % 5] = 1; //!\nout[g] = a[0] + b[t % 40];"
        ),
        "local array through a helper": (
            "__device__ void f(int* p, int i) {\np[i] = 1; //!\n} --- int a[4], b[40] = {}; f(a, t % 5);"
        ),
        "constant array": "__constant__ int c[3]; ---\nout[g] = c[t & 3]; //!\n",
        "null pointer": "float* p = t ? out + g : nullptr;\n*p = 1; //!\n",
        "misaligned vector": (
            "if (!g) out[0] = reinterpret_cast<const float4*>(in + 1)->x + *(const double*)(in + 1); //!\n"
        ),
        "atomic": "atomicAdd(out + g + 1, 1); //!\n",
        "after free": "int* p = (int*)malloc(4); free(p);\n*p = 1; //!\n",
    },
    "uninitialized": {
        "guarded fill": "if (g < n) s[t] = in[g]; __syncthreads();\nout[g] = s[63 - t]; //!\n",
        "histogram that was never zeroed": "atomicAdd(s + t % 8, 1); //!\n",
        "whole struct": """struct P { int a, b; }; --- __shared__ P p[2];
            if (!t) p[0] = {1, 2}; __syncthreads();
            P copy = p[t & 1]; //!\nout[g] = copy.a + copy.b;""",
        "one field": """struct P { int a, b; }; --- __shared__ P p; if (!t) p.a = 1; __syncthreads();
            out[g] = p.a + p.b; //!\n""",
        "decides a branch": "float v = s[t]; //!\nif (v > 0) out[g] = 1;",
        "forms an address": "int i = s[t]; //!\nout[g] = in[i & 63];",
        "is printed": 'float v = s[t]; //!\nprintf("%d %f", t, v);',
        "is added atomically": "float v = s[t]; //!\natomicAdd(out, v);",
        "reaches the output through a call, the stack, a shuffle and shared memory": """
            __device__ float twice(float v) { return v + v; }
            --- __shared__ float wide[65]; wide[t] = in[g]; __syncthreads();
            float kept[2] = {0, twice(wide[t + 1])}; //!
            s[t] = __shfl_xor_sync(ALL, kept[1], 1); __syncthreads(); if (t == 0) out[g] = s[62];""",
        "accumulating into nothing": "s[t] += in[g]; //!\nout[g] = s[t];",
        "written only by the other block": (
            "if (!blockIdx.x) s[t] = 1; __syncthreads();\nout[g] = s[t]; //!\n"
        ),
    },
    "assert": {"assert": "assert(g < n); //!\n__syncthreads();", "trap": "if (g == 70) __trap(); //!\n"},
}
FAULTY = {
    f"{kind}: {name}": Case(text, kind, 256)
    for kind, texts in _FAULTY.items()
    for name, text in texts.items()
}

SAME_VALUE = {
    "flag set by many": (
        "if (!t) s[0] = 0; __syncthreads(); if (t & 1) s[0] = 1; __syncthreads(); out[g] = s[0];"
    ),
    "flag set by stores and by exchanges": (
        "if (t < 9) s[0] = 1; else atomicExch(s, 1); if (t == 3) s[0] = 1; __syncthreads(); out[g] = s[0];"
    ),
    "every block writes the result": "out[t] = n;",
    "all write, and all read their own": "s[0] = n; out[g] = s[0];",
}
