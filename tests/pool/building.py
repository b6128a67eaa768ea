"""Compiles the pretend driver and the core's own tests."""

import os
import subprocess

from support.machine import ROOT

CORE = ROOT / "gpunb" / "_core"
NATIVE = ROOT / "tests" / "pool" / "native"
_COMPILE = [os.environ.get("CXX", "c++"), "-std=c++17", "-pthread", f"-I{CORE}"]


def pretend_driver(folder, *flags):
    """Once it is loaded, `dlopen("libcuda.so.1")` finds it by its name."""
    library = folder / "libcuda.so.1"
    shared = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*_COMPILE, *flags, *shared, NATIVE / "pretend_driver.cpp", "-o", library], check=True)
    return library


def model_test(folder, sanitizers):
    flags = ["-O1", "-g1", f"-fsanitize={sanitizers}", "-fno-sanitize-recover=all"]
    sources = [path for part in ("driver", "memory", "pool") for path in sorted((CORE / part).glob("*.cpp"))]
    # One unit compiles several times faster.
    unit = folder / "all.cpp"
    unit.write_text("".join(f'#include "{path}"\n' for path in [*sources, NATIVE / "model_test.cpp"]))
    linking = [pretend_driver(folder, *flags), f"-Wl,--disable-new-dtags,-rpath,{folder}", "-ldl"]
    subprocess.run([*_COMPILE, *flags, unit, *linking, "-o", folder / "model_test"], check=True)
    return folder / "model_test"
