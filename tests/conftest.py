import gc
import os
import shutil
import signal
import subprocess
import sys

import pytest
from hypothesis import settings
from support.machine import child_environment, has_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell's background job inherits an ignored SIGINT, and some tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

IS_CHILD = "GPUNB_TEST_CHILD" in os.environ


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not IS_CHILD and not has_gpu():
        pytest.skip("needs an NVIDIA GPU and CuPy")
    # In CI a missing browser must fail the run, not shrink it.
    if item.get_closest_marker("browser") and not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")


def pytest_pyfunc_call(pyfuncitem):
    """A test that uses the `isolated` fixture runs in a process of its own."""
    if IS_CHILD or "isolated" not in pyfuncitem.fixturenames:
        return None
    child = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--tb=short", pyfuncitem.nodeid],
        cwd=pyfuncitem.config.rootpath,
        env=child_environment(GPUNB_TEST_CHILD="1", PYTEST_DISABLE_PLUGIN_AUTOLOAD="1"),
        capture_output=True,
        text=True,
        timeout=500,
    )
    if child.returncode:
        pytest.fail(f"exit status {child.returncode}\n{child.stdout}{child.stderr}", pytrace=False)
    assert "1 passed" in child.stdout, child.stdout
    return True


@pytest.fixture
def isolated():
    """Whether this is the process that runs the test's body."""
    return IS_CHILD


@pytest.fixture
def machine(isolated):
    """Two pretend cards, ready for `import cupy`."""
    if isolated:
        from support import pretend

        return pretend.install()
    return None


@pytest.fixture(params=["pretend", pytest.param("real", marks=pytest.mark.gpu)])
def any_gpu(request, isolated):
    """Runs the test on a pretend card, and on a real one if there is one."""
    if request.param == "pretend":
        request.getfixturevalue("machine")
    return request.param


@pytest.fixture
def recording():
    import gpunb

    gc.collect()
    gpunb.start()
    yield
    gpunb.stop()


@pytest.fixture
def new_kernel(tmp_path):
    from support.kernel import Kernel

    kernels = []

    def start(**environment):
        kernels.append(Kernel(tmp_path, **environment))
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def kernel(new_kernel):
    """A kernel with gpunb loaded."""
    kernel = new_kernel()
    kernel.run("%load_ext gpunb\nimport gpunb, time, numpy as np\nMiB = 2**20")
    return kernel
