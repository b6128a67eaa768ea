"""The driver's checkpoint calls on the pretend machine, and an NVML that a helper process can read."""

import json
import os
import tempfile
import traceback
from pathlib import Path

import pynvml

from support import pretend

_NVML_FOR_THE_HELPER = """
import json, os
from types import SimpleNamespace as Fields
NVMLError, NVML_COMPUTEMODE_DEFAULT, nvmlMemory_v2 = KeyError, 0, 2
def nvmlInit(): pass
def nvmlDeviceGetHandleByUUID(uuid): return json.load(open(os.path.dirname(__file__) + "/cards.json"))[uuid]
def nvmlDeviceGetComputeMode(card): return card["mode"]
def nvmlDeviceGetMemoryInfo(card, version): return Fields(total=card["total"], reserved=0, used=card["used"])
def nvmlDeviceGetComputeRunningProcesses(card):
    return [Fields(pid=p, usedGpuMemory=b) for p, b in card["pids"]]
"""
_STATES = ["running", "locked", "parked", "failed"]
_OUT_OF_MEMORY, _ILLEGAL_STATE = 2, 401


class Checkpoints:
    """As on a real card, a restore with too little room fails for good."""

    def __init__(self, machine):
        from gpunb._devices import checkpoint

        self.machine, self.state, self.compute_mode = machine, "running", 0
        self.steps = []
        #: The stack of each use of CUDA or NVML while parked, which a real process would not survive.
        self.touches = []
        #: By step: what to call in it. A result other than None is the step's error.
        self.during = {}
        self._temporary = tempfile.TemporaryDirectory()
        self.folder = Path(self._temporary.name)
        (self.folder / "pynvml.py").write_text(_NVML_FOR_THE_HELPER)
        pynvml.__file__ = str(self.folder / "pynvml.py")
        checkpoint._library = lambda loader: self
        for name in ("enter", "count", "synchronize", "allocate", "free"):
            setattr(machine, name, self._watched(getattr(machine, name)))
        for name in ("nvmlDeviceGetMemoryInfo", "nvmlDeviceGetComputeRunningProcesses"):
            setattr(pynvml, name, self._watched(getattr(pynvml, name)))
        pretend.Driver.__getattr__ = self._watched(pretend.Driver.__getattr__)
        self.publish()

    def _watched(self, function):
        def watched(*args, **kwargs):
            if self.state != "running":
                self.touches.append("".join(traceback.format_stack(limit=8)))
            result = function(*args, **kwargs)
            if function.__name__ == "free":
                self.publish()
            return result

        return watched

    def set_others(self, sizes, card=0):
        self.machine.cards[card].others = sizes
        self.publish()

    def publish(self):
        def describe(card):
            pid = os.getpid() if card.reports_own_process else 2**22 + 1
            sizes = card.others | ({pid: card.own} if card.own and self.state in _STATES[:2] else {})
            listed = [(pid, size if card.reports_sizes else None) for pid, size in sizes.items()]
            return {
                "total": card.total,
                "used": sum(sizes.values()),
                "pids": listed,
                "mode": self.compute_mode,
            }

        (self.folder / "new").write_text(
            json.dumps({card.uuid: describe(card) for card in self.machine.cards})
        )
        (self.folder / "new").replace(self.folder / "cards.json")

    def _step(self, name, before, after):
        self.steps.append(name)
        if self.state != before:
            return _ILLEGAL_STATE
        if status := self.during.get(name, lambda: None)():
            return status
        self.state = after
        self.publish()
        return 0

    def cuCheckpointProcessGetState(self, pid, state):
        state._obj.value = _STATES.index(self.state)
        self.publish()
        return 0

    def cuCheckpointProcessLock(self, pid, arguments):
        assert arguments[0], "a lock needs a timeout"
        return self._step("lock", "running", "locked")

    def cuCheckpointProcessCheckpoint(self, pid, arguments):
        return self._step("checkpoint", "locked", "parked")

    def cuCheckpointProcessRestore(self, pid, arguments):
        if any(card.used > card.total for card in self.machine.cards):
            self.state = "failed"
            return _OUT_OF_MEMORY
        return self._step("restore", "parked", "locked")

    def cuCheckpointProcessUnlock(self, pid, arguments):
        return self._step("unlock", "locked", "running")
