"""Stand-ins for the C headers that kernels habitually include. NVRTC has none, and builds most of them in."""

_INTEGERS = """#pragma once
typedef signed char int8_t; typedef unsigned char uint8_t;
typedef short int16_t; typedef unsigned short uint16_t;
typedef int int32_t; typedef unsigned int uint32_t;
typedef long long int64_t; typedef unsigned long long uint64_t;
typedef long long intptr_t; typedef unsigned long long uintptr_t;
namespace std {
using ::int8_t; using ::uint8_t; using ::int16_t; using ::uint16_t; using ::int32_t; using ::uint32_t;
using ::int64_t; using ::uint64_t; using ::intptr_t; using ::uintptr_t; using ::size_t;
}
"""

#: What <sys/types.h> gives a file that nvcc compiles.
_SHORT_NAMES = (
    "#pragma once\ntypedef unsigned int uint; typedef unsigned short ushort; typedef unsigned long ulong;\n"
)


def _macros(**values: str) -> str:
    return "".join(f"#ifndef {name}\n#define {name} {value}\n#endif\n" for name, value in values.items())


_INTEGER_LIMITS = _macros(
    CHAR_BIT="8",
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
    UINT8_MAX="255",
    INT16_MAX="32767",
    UINT16_MAX="65535",
    INT32_MAX="INT_MAX",
    INT32_MIN="INT_MIN",
    UINT32_MAX="UINT_MAX",
    INT64_MAX="LLONG_MAX",
    INT64_MIN="LLONG_MIN",
    UINT64_MAX="ULLONG_MAX",
    SIZE_MAX="ULONG_MAX",
)
_FLOAT_LIMITS = _macros(
    FLT_MAX="3.402823466e+38f",
    FLT_MIN="1.175494351e-38f",
    FLT_EPSILON="1.192092896e-07f",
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
    M_LN2="0.69314718055994530942",
    M_LN10="2.30258509299404568402",
    M_PI="3.14159265358979323846",
    M_PI_2="1.57079632679489661923",
    M_PI_4="0.78539816339744830962",
    M_1_PI="0.31830988618379067154",
    M_2_SQRTPI="1.12837916709551257390",
    M_SQRT2="1.41421356237309504880",
    M_SQRT1_2="0.70710678118654752440",
)
_STD_FUNCTIONS = (
    "abs fabs sqrt cbrt exp exp2 log log2 log10 pow sin cos tan asin acos atan atan2 sinh cosh tanh erf"
)
_STD_FUNCTIONS += " floor ceil round trunc fmod fmin fmax fma hypot isnan isinf isfinite"
_STD_MATHS = "namespace std {" + "".join(f" using ::{name};" for name in _STD_FUNCTIONS.split()) + " }\n"
_RUNTIME = '#include "sys/types.h"\n#include "math.h"\n#include "limits.h"\n'

HEADERS = {
    "gpunb_prelude.h": _RUNTIME + '#include "stdint.h"\n#include "float.h"\n',
    "stdint.h": _INTEGERS + _INTEGER_LIMITS,
    "sys/types.h": _SHORT_NAMES,
    "limits.h": _INTEGER_LIMITS,
    "float.h": _FLOAT_LIMITS,
    "math.h": _MATHS,
    "cmath": _MATHS + _STD_MATHS,
    **dict.fromkeys(["cstdint", "inttypes.h"], '#include "stdint.h"\n'),
    "climits": _INTEGER_LIMITS,
    "cfloat": _FLOAT_LIMITS,
    **dict.fromkeys(["cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "stdlib.h", "cstdlib"], _RUNTIME),
    **dict.fromkeys(["stdio.h", "cstdio", "assert.h", "cassert", "stddef.h", "cstddef", "stdbool.h"], ""),
    **dict.fromkeys(["string.h", "cstring", "device_launch_parameters.h", "device_functions.h"], ""),
}
