from importlib.util import find_spec
from pathlib import Path

import pytest
from streams.kinds import run_python


@pytest.mark.skipif(not find_spec("cupy"), reason="needs CuPy, though no GPU")
def test_the_cuda_backend_on_two_pretend_devices_with_cupys_real_pool():
    cases = str(Path(__file__).with_name("pretend_cases.py"))
    assert "passed" in run_python(f"import pytest; raise SystemExit(pytest.main(['-q', {cases!r}]))")
