"""Compiles the pretend driver and the core's own tests, once for each version of their sources."""

import hashlib
import os
import subprocess

from filelock import FileLock
from support.machine import ROOT

CORE = ROOT / "gpunb" / "_core"
NATIVE = ROOT / "tests" / "pool" / "native"
_BUILT = ROOT / "build" / "tests"
_COMPILE = [os.environ.get("CXX", "c++"), "-std=c++17", "-pthread", f"-I{CORE}"]


def _compile(name, sources, flags):
    """The path of the output. The sources make one unit, which compiles several times faster."""
    unit = "".join(f'#include "{path}"\n' for path in sources).encode()
    command = [*_COMPILE, "-x", "c++", "-", "-x", "none", *map(str, flags)]
    headers = [
        path
        for folder in {path.parent for path in sources} | {CORE / "driver"}
        for path in folder.glob("*.h")
    ]
    contents = [path.read_bytes() for path in sorted([*sources, *headers])]
    compiler = subprocess.check_output([_COMPILE[0], "--version"])
    output = _BUILT / hashlib.sha256(repr([compiler, command, contents]).encode()).hexdigest()[:16] / name
    output.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(output.with_name("lock")):
        if not output.exists():
            subprocess.run([*command, "-o", output.with_name("partial")], input=unit, check=True)
            output.with_name("partial").rename(output)
    return output


def pretend_driver(*flags):
    """Once it is loaded, `dlopen("libcuda.so.1")` finds it by its name."""
    shared = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    return _compile("libcuda.so.1", [NATIVE / "pretend_driver.cpp"], [*flags, *shared])


def model_test(sanitizers):
    flags = ["-O1", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    sources = [CORE / "driver" / "driver.cpp", CORE / "driver" / "gpu.cpp"]
    sources += [path for part in ("memory", "pool") for path in sorted((CORE / part).glob("*.cpp"))]
    driver = pretend_driver(*flags)
    linking = [driver, f"-Wl,--disable-new-dtags,-rpath,{driver.parent}", "-ldl"]
    return _compile("model_test", [*sources, NATIVE / "model_test.cpp"], [*flags, *linking])
