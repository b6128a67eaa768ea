"""Asks NVML through a helper process, which is the only way while this one is parked."""

import contextlib
import json
import os
import select
import subprocess
import sys
import threading
from typing import NamedTuple

from gpunb._support import forks

_TIMEOUT_SECONDS = 20


class NotReported(Exception):
    """NVML would not give a figure. The message says why."""


class CardReading(NamedTuple):
    total: int
    used: int
    #: Bytes by pid.
    processes: dict[int, int | None]
    #: Whether the card admits only one process, or none.
    is_exclusive: bool

    @property
    def free(self) -> int:
        return self.total - self.used


class NvmlClient:
    """The helper starts at once, and again if it has died."""

    def __init__(self) -> None:
        self._helper: subprocess.Popen[bytes] | None
        self._forget_helper()
        forks.reset_in_child(self._forget_helper)
        with contextlib.suppress(OSError):  # `read` tries again, and says why it fails
            self._helper = _start_helper()

    def _forget_helper(self) -> None:
        self._helper = None
        self._lock = threading.RLock()

    def read(self, uuid: str) -> CardReading:
        with self._lock:
            try:
                if self._helper is None or self._helper.poll() is not None:
                    self.close()
                    self._helper = _start_helper()
                reply = json.loads(_ask(self._helper, uuid))
            except BaseException as error:
                self.close()  # or a late reply would answer the next question
                if isinstance(error, OSError):
                    raise NotReported(f"the helper process that reads NVML failed ({error})") from None
                raise
        return CardReading(**reply | {"processes": dict(reply["processes"])})

    def close(self) -> None:
        with self._lock:
            if (helper := self._helper) is not None:
                self._helper = None
                helper.kill()
                # It takes a while to let go of the driver, and nobody needs to wait for that.
                threading.Thread(target=helper.communicate, name="gpunb-helper", daemon=True).start()


def _start_helper() -> subprocess.Popen[bytes]:
    import pynvml  # the gate imports this file, and the streams import the gate

    script = os.path.join(os.path.dirname(__file__), "nvml_server.py")
    command = [sys.executable, "-I", "-S", script, os.path.dirname(pynvml.__file__)]
    pipe = subprocess.PIPE
    # In a session of its own, Jupyter's interrupts do not reach it.
    return subprocess.Popen(command, 0, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True)


def _ask(helper: subprocess.Popen[bytes], uuid: str) -> bytes:
    assert helper.stdin and helper.stdout and helper.stderr
    helper.stdin.write(f"{uuid}\n".encode())
    waiting, reply = select.poll(), b""
    waiting.register(helper.stdout, select.POLLIN)
    while not reply.endswith(b"\n"):
        if not waiting.poll(_TIMEOUT_SECONDS * 1000):
            raise TimeoutError(f"no answer in {_TIMEOUT_SECONDS} s")
        if not (more := helper.stdout.read(1 << 16)):
            raise OSError(helper.stderr.read().decode(errors="replace").strip().rpartition("\n")[2])
        reply += more
    return reply
