"""Stand-ins for the headers that kernels habitually include. NVRTC has none, and builds much of them in."""


def _in_std(names: str) -> str:
    return "namespace std {" + "".join(f" using ::{name};" for name in names.split()) + " }\n"


def _includes(names: str) -> str:
    return "".join(f"#include <{name}>\n" for name in names.split())


def _macros(**values: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


_SIGNED = {8: "signed char", 16: "short", 32: "int", 64: "long long"}
_INTEGER_TYPES = {
    **{f"int{kind}{bits}_t": name for bits, name in _SIGNED.items() for kind in ("", "_least", "_fast")},
    "intptr_t": "long long",
    "intmax_t": "long long",
}
_INTEGERS = "".join(
    f"typedef {ctype} {name}; typedef unsigned {ctype.removeprefix('signed ')} u{name};"
    + _in_std(f"{name} u{name}")
    for name, ctype in _INTEGER_TYPES.items()
)
_INTEGER_LITERALS = """#ifndef INT64_C
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL
#endif
"""
#: What <sys/types.h> gives a file that nvcc compiles.
_SHORT_NAMES = """typedef unsigned int uint; typedef unsigned short ushort; typedef unsigned long ulong;
typedef long ssize_t;
"""
_INTEGER_LIMITS = _macros(
    CHAR_BIT="8",
    CHAR_MAX="SCHAR_MAX",
    CHAR_MIN="SCHAR_MIN",
    SCHAR_MAX="127",
    SCHAR_MIN="(-128)",
    UCHAR_MAX="255",
    SHRT_MAX="32767",
    SHRT_MIN="(-32768)",
    USHRT_MAX="65535",
    INT_MAX="2147483647",
    INT_MIN="(-INT_MAX - 1)",
    UINT_MAX="4294967295U",
    LONG_MAX="9223372036854775807L",
    LONG_MIN="(-LONG_MAX - 1)",
    ULONG_MAX="18446744073709551615UL",
    LLONG_MAX="9223372036854775807LL",
    LLONG_MIN="(-LLONG_MAX - 1)",
    ULLONG_MAX="18446744073709551615ULL",
    INT8_MAX="127",
    INT8_MIN="(-128)",
    UINT8_MAX="255",
    INT16_MAX="32767",
    INT16_MIN="(-32768)",
    UINT16_MAX="65535",
    INT32_MAX="INT_MAX",
    INT32_MIN="INT_MIN",
    UINT32_MAX="UINT_MAX",
    INT64_MAX="LLONG_MAX",
    INT64_MIN="LLONG_MIN",
    UINT64_MAX="ULLONG_MAX",
    SIZE_MAX="ULONG_MAX",
    RAND_MAX="INT_MAX",
)
_FLOAT_LIMITS = _macros(
    FLT_MAX="3.402823466e+38f",
    FLT_MIN="1.175494351e-38f",
    FLT_EPSILON="1.192092896e-07f",
    FLT_MANT_DIG="24",
    DBL_MANT_DIG="53",
    DBL_MAX="1.7976931348623157e+308",
    DBL_MIN="2.2250738585072014e-308",
    DBL_EPSILON="2.2204460492503131e-16",
)
_MATHS = _macros(
    INFINITY="__int_as_float(0x7f800000)",
    NAN="__int_as_float(0x7fffffff)",
    HUGE_VALF="INFINITY",
    HUGE_VAL="((double)INFINITY)",
    M_E="2.7182818284590452354",
    M_LOG2E="1.4426950408889634074",
    M_LOG10E="0.43429448190325182765",
    M_LN2="0.69314718055994530942",
    M_LN10="2.30258509299404568402",
    M_PI="3.14159265358979323846",
    M_PI_2="1.57079632679489661923",
    M_PI_4="0.78539816339744830962",
    M_1_PI="0.31830988618379067154",
    M_2_PI="0.63661977236758134308",
    M_2_SQRTPI="1.12837916709551257390",
    M_SQRT2="1.41421356237309504880",
    M_SQRT1_2="0.70710678118654752440",
)
_MATHS_FUNCTIONS = """fabs sqrt cbrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2
    sinh cosh tanh asinh acosh atanh erf erfc lgamma tgamma floor ceil round lround trunc rint lrint nearbyint
    fmod remainder modf frexp ldexp copysign nextafter fmin fmax fdim fma hypot"""
_STD_MATHS = _in_std("abs isnan isinf isfinite signbit") + _in_std(
    " ".join(f"{name} {name}f" for name in _MATHS_FUNCTIONS.split())
)
_STD_SIZES = _in_std("size_t ptrdiff_t")
_RUNTIME = _includes("sys/types.h math.h limits.h")

#: libcu++ has the C++ library's device-side parts, and takes seconds to compile.
_STANDARD_LIBRARY = (
    _includes(
        "cmath cstdint cuda/std/array cuda/std/complex cuda/std/functional cuda/std/limits cuda/std/tuple"
        " cuda/std/type_traits cuda/std/utility"
    )
    + """namespace std {
using namespace ::cuda::std;
template <class T> __device__ constexpr const T& min(const T& a, const T& b) { return b < a ? b : a; }
template <class T> __device__ constexpr const T& max(const T& a, const T& b) { return a < b ? b : a; }
}
"""
)

#: What CUDA has dropped. The old shuffles took whichever threads were there.
_OLD_NAMES = "".join(
    f"#define __shfl{mode}(...) __shfl{mode}_sync(__activemask(), __VA_ARGS__)\n"
    for mode in ("", "_up", "_down", "_xor")
) + _macros(
    cudaDeviceSynchronize="int",  # It waited for a kernel's own launches, which are left out.
    saturate="__saturatef",
    mul24="__mul24",
    umul24="__umul24",
    mulhi="__mulhi",
    float_as_int="__float_as_int",
    int_as_float="__int_as_float",
    float_as_uint="__float_as_uint",
    uint_as_float="__uint_as_float",
)

#: CUB's own refuses NVRTC, for the sake of its host side.
_CUB = _includes(
    " ".join(
        f"cub/{scope}/{scope}_{name}.cuh"
        for scope, names in {
            "block": "discontinuity exchange histogram load radix_sort reduce scan store",
            "warp": "reduce scan",
        }.items()
        for name in names.split()
    )
)

#: Where the host code is left out, the headers that it included are too.
_HOST_TYPES = """typedef struct CUstream_st* cudaStream_t; typedef struct CUevent_st* cudaEvent_t;
typedef struct cudaArray* cudaArray_t; typedef float cufftReal; typedef double cufftDoubleReal;
typedef float2 cufftComplex; typedef double2 cufftDoubleComplex;
"""

#: The texture references that CUDA has dropped, as variables that a search makes a texture up for.
_TEXTURE_REFERENCES = """template <class T, int = 1, int = 0> struct texture { cudaTextureObject_t image; };
""" + "".join(
    f"template <class T, int D, int M, class... At> __device__ T {name}(texture<T, D, M> t, At... at) {{"
    f" return {name}<T>(t.image, at...); }}\n"
    for name in ("tex1Dfetch", "tex1D", "tex2D", "tex3D")
)

#: Other numbers than cuRAND's, so only for made-up launches, whose output nobody sees.
_RANDOM_NUMBERS = """struct curandState { unsigned long long at; };
typedef unsigned curandDirectionVectors32_t[32];
typedef unsigned long long curandDirectionVectors64_t[64];
template <class S> __device__ unsigned curand(S* s) {
    s->at = s->at * 6364136223846793005ull + 1442695040888963407ull; return s->at >> 32; }
template <class S> __device__ void curand_init(unsigned long long seed, unsigned long long sequence,
    unsigned long long offset, S* s) { s->at = (seed + offset) ^ sequence * 0x9E3779B97F4A7C15ull; }
template <class V, class S> __device__ void curand_init(V* vectors, unsigned long long offset, S* s) {
    s->at = *vectors + offset; }
template <class S> __device__ void skipahead(unsigned long long count, S* s) { s->at += count; }
#define curand_uniform(s) (((curand(s) >> 8) + 1) / 16777216.0f)
#define curand_uniform_double(s) ((double)curand_uniform(s))
#define curand_normal(s) (curand_uniform(s) * 4 - 2)
#define curand_normal_double(s) ((double)curand_normal(s))
#define curand4(s) make_uint4(curand(s), curand(s), curand(s), curand(s))
#define curand_normal2(s) make_float2(curand_normal(s), curand_normal(s))
#define curand_normal4(s) \\
    make_float4(curand_normal(s), curand_normal(s), curand_normal(s), curand_normal(s))
#define curand_uniform4(s) \\
    make_float4(curand_uniform(s), curand_uniform(s), curand_uniform(s), curand_uniform(s))
typedef curandState curandState_t;
""" + "".join(
    f"typedef struct curandState{kind} : curandState {{}} curandState{kind}_t;"
    for kind in ("XORWOW", "MRG32k3a", "Philox4_32_10", "Sobol32", "Sobol64")
)

#: What the kernels of PyTorch's extensions take from its headers. An accessor's tensor is contiguous.
_TORCH = (
    _includes("stdint.h cuda_fp16.h cuda_bf16.h")
    + """namespace at {
typedef __half Half; typedef __nv_bfloat16 BFloat16;
template <class T> struct RestrictPtrTraits {}; template <class T> struct DefaultPtrTraits {};
template <class T> struct Wider { typedef T type; };
template <> struct Wider<Half> { typedef float type; }; template <> struct Wider<BFloat16> : Wider<Half> {};
template <class T, bool = true> using acc_type = typename Wider<T>::type;
template <class T> using opmath_type = acc_type<T>;
template <class T> __device__ T ceil_div(T a, T b) { return (a + b - 1) / b; }
template <class T, int N, template <class> class P = DefaultPtrTraits, class I = int64_t>
struct TensorAccessor {
    T* start; const I* sizes;
    __device__ T* data() const { return start; }
    __device__ I size(int axis) const { return sizes[axis]; }
    __device__ decltype(auto) operator[](I index) const {
        if constexpr (N == 1) return start[index];
        else return TensorAccessor<T, N - 1, P, I>{start + index * stride(0), sizes + 1}; }
    __device__ I stride(int axis) const { I step = 1; while (++axis < N) step *= sizes[axis]; return step; }
};
template <class T, int N, template <class> class P = DefaultPtrTraits, class I = int64_t>
struct GenericPackedTensorAccessor {
    T* start; I sizes[N];
    __device__ TensorAccessor<T, N, P, I> view() const { return {start, sizes}; }
    __device__ T* data() const { return start; }
    __device__ I size(int axis) const { return sizes[axis]; }
    __device__ I stride(int axis) const { return view().stride(axis); }
    __device__ decltype(auto) operator[](I index) const { return view()[index]; }
};
"""
    + "".join(
        f"template <class T, int N, template <class> class P = DefaultPtrTraits{more}>"
        f" using PackedTensorAccessor{bits} = GenericPackedTensorAccessor<T, N, P, {index}>;\n"
        for bits, more, index in (("32", "", "int"), ("64", "", "int64_t"), ("", ", class I = int64_t", "I"))
    )
    + """}
namespace c10 { using namespace at; } namespace torch { using namespace at; }
"""
)
_TORCH_FUNCTIONS = (
    _macros(
        gpuAtomicAdd="atomicAdd",
        gpuAtomicAddNoReturn="atomicAdd",
        CUDA_KERNEL_ASSERT="assert",
        C10_WARP_SIZE="32",
    )
    + """#define THCCeilDiv(a, b) (((a) + (b) - 1) / (b))
#define CUDA_KERNEL_LOOP(i, n) \\
    for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < (n); i += blockDim.x * gridDim.x)
"""
)

#: Including these does no harm. A kernel that uses their C++ names gets ``gpunb_std.h``.
_NOTHING_NEEDED = """stdio.h assert.h cassert stddef.h stdbool.h stdarg.h string.h memory.h malloc.h ctype.h
    errno.h time.h ctime sys/time.h unistd.h device_launch_parameters.h device_functions.h
    cuda_profiler_api.h"""
_CPP_LIBRARY = """algorithm array chrono complex fstream functional iomanip iostream limits memory numeric
    random sstream stdexcept string tuple type_traits utility vector"""

_DOT_PRODUCTS = "".join(
    f"""__device__ inline {total} gpunb{name}({first} a, {second} b, {total} c) {{
    asm("{opcode}.{sign}32.{sign}32 %0, %1, %2, %0;" : "+r"(c) : "r"(*(int*)&a), "r"(*(int*)&b));
    return c;
}}
#define {name} gpunb{name}
"""
    for name, opcode, packed in (
        ("__dp4a", "dp4a", "char4"),
        ("__dp2a_lo", "dp2a.lo", "short2"),
        ("__dp2a_hi", "dp2a.hi", "short2"),
    )
    for sign, total, u in (("s", "int", ""), ("u", "unsigned", "u"))
    for first, second in ((total, total), (u + packed, f"{u}char4"))
)

HEADERS = {
    name: f"#pragma once\n{text}"
    for names, text in {
        "gpunb_prelude.h": _RUNTIME + _includes("stdint.h float.h"),
        "gpunb_std.h": _STANDARD_LIBRARY,
        "gpunb_dot_products.h": _DOT_PRODUCTS,
        "gpunb_host_types.h": _HOST_TYPES,
        "gpunb_textures.h": _TEXTURE_REFERENCES,
        "gpunb_random.h": _RANDOM_NUMBERS,
        "gpunb_torch.h": _TORCH,
        "gpunb_torch_functions.h": _TORCH_FUNCTIONS,
        "gpunb_old_names.h": _OLD_NAMES,
        "stdint.h": _INTEGERS + _INTEGER_LITERALS + _INTEGER_LIMITS + _STD_SIZES,
        "cstdint inttypes.h cinttypes": _includes("stdint.h"),
        "sys/types.h": _SHORT_NAMES,
        "limits.h climits": _INTEGER_LIMITS,
        "float.h cfloat": _FLOAT_LIMITS,
        "math.h cmath": _MATHS + _STD_MATHS,
        "cuda.h cuda_runtime.h cuda_runtime_api.h stdlib.h cstdlib": _RUNTIME + _STD_SIZES,
        "cstdio": _in_std("printf"),
        "cstring": _in_std("memcpy memset"),
        "cub/cub.cuh": _CUB,
        f"cstddef {_CPP_LIBRARY}": _STD_SIZES,
        _NOTHING_NEEDED: "",
    }.items()
    for name in names.split()
}
