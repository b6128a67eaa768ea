import os
import shutil

import pytest
from hypothesis import settings
from support.machine import has_gpu

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs an NVIDIA GPU and CuPy")
    # In CI a missing browser must fail the run, not shrink it.
    if item.get_closest_marker("browser") and not shutil.which("chromium") and not os.environ.get("CI"):
        pytest.skip("needs chromium on PATH")
