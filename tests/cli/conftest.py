import subprocess
import sys
import textwrap

import pytest
from support.machine import child_environment


@pytest.fixture
def write(tmp_path):
    def write_(name, text):
        (path := tmp_path / name).parent.mkdir(exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"))
        return path

    return write_


@pytest.fixture
def python(tmp_path):
    def run(*words, **environment):
        command = [sys.executable, *map(str, words)]
        return subprocess.run(
            command, cwd=tmp_path, env=child_environment(**environment), capture_output=True, text=True
        )

    return run
