"""The pool core's C++ tests, in native/, under the sanitizers."""

import os
import shutil
import subprocess

import pytest
from pool import building

SCENARIOS = (
    "one_thread many_threads each_call_fails lost_context stream_order unannounced_capture streams_are_let_go"
    " moves_without_waiting"
)


def run(*command):
    # The driver must be the pretend one, even on a machine that has another.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    unrandomised = ["setarch", os.uname().machine, "-R"]
    allowed = shutil.which("setarch") and subprocess.run([*unrandomised, "true"], check=False).returncode == 0
    done = subprocess.run(
        [*(unrandomised if allowed else []), *command], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and "Sanitizer" not in done.stderr, done.stderr[-6000:]


@pytest.mark.parametrize("scenario", SCENARIOS.split())
def test_under_address_sanitizer(scenario):
    run(building.model_test("address,undefined"), scenario)


def test_under_thread_sanitizer():
    run(building.model_test("thread"), "many_threads")
