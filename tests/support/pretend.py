"""Two pretend cards under CuPy's real pools, with a pretend driver and NVML to match.

`install()` must run before CuPy is imported, in a process of its own. `cupy.empty`, devices, pools and
limits then work; kernels and streams do not.
"""

import ctypes
import importlib.machinery
import mmap
import os
import subprocess
import sysconfig
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import pynvml

MiB, GiB = 1 << 20, 1 << 30
CONTEXT_BYTES = 300 * MiB
RESERVED_BYTES = 100 * MiB
THREADS = 128 * 2048

_RUNTIME_CALLS = "getDevice getDeviceCount setDevice memGetInfo malloc mallocManaged hostAlloc free freeHost"
_INVALID_VALUE, _OUT_OF_MEMORY, _NOT_INITIALISED, _ILLEGAL_ADDRESS = 1, 2, 3, 700


@dataclass(eq=False)
class Card:
    name: str
    total: int
    uuid: str = field(default_factory=lambda: f"GPU-{uuid.uuid4()}")
    capability: tuple = (9, 0)
    #: Bytes by pid.
    others: dict = field(default_factory=dict)
    slices: list = field(default_factory=list)
    #: NVML's error, if it will not report the memory.
    memory_error: int | None = None
    reports_own_process: bool = True
    reports_sizes: bool = True
    has_context: bool = False
    allocated: int = 0
    #: The stack of each thread, which the driver raises for a kernel's local arrays.
    stack: int = 1024
    #: Of a slice.
    instance: int = 0

    @property
    def own(self):
        return self.allocated + CONTEXT_BYTES * self.has_context + (self.stack - 1024) * THREADS

    @property
    def used(self):
        return self.own + sum(self.others.values())


class Machine:
    def __init__(self, cards):
        self.cards = cards
        #: The cards in CUDA's order.
        self.visible = list(cards)
        self.is_lost = False
        #: The handles of the streams that are in a graph capture.
        self.capturing = set()
        self.blocks = {}

    def count(self):
        return len(self.visible)

    def enter(self, device):
        """As on a real card, any call but asking for the current device makes a context."""
        self.stub_started.value = 1
        self.visible[device].has_context = True

    def synchronize(self):
        if self.is_lost:
            self._fail(_ILLEGAL_ADDRESS)

    def memory_info(self, device):
        self.enter(device)
        card = self.visible[device]
        return card.total - card.used, card.total

    def allocate(self, device, size, kind):
        self.enter(device)
        card = self.visible[device] if kind == "device" else None
        if card and card.used + size > card.total:
            self._fail(_OUT_OF_MEMORY)
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | 0x4000)  # MAP_NORESERVE
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self.blocks[address] = memory, card, kind
        if card:
            card.allocated += size
        return address

    def free(self, device, address):
        self.enter(device)
        memory, card, _ = self.blocks.pop(address)
        if card:
            card.allocated -= len(memory)

    def pinned_bytes(self):
        return sum(len(memory) for memory, _, kind in self.blocks.values() if kind == "pinned")

    @staticmethod
    def _fail(status):
        from cupy.cuda.runtime import CUDARuntimeError

        raise CUDARuntimeError(status)


class Driver:
    """Takes the place of libcuda in `gpunb._devices.driver`."""

    def __init__(self, machine):
        self._machine = machine
        self._current = []

    def __getattr__(self, name):
        def call(*arguments):
            if not self._machine.stub_started.value:
                return _NOT_INITIALISED
            return (
                getattr(Driver, f"_{name}")(self, *(getattr(each, "_obj", each) for each in arguments)) or 0
            )

        return call

    def _cuDeviceGetCount(self, count):
        count.value = self._machine.count()

    def _cuDeviceGetUuid_v2(self, identity, ordinal):
        identity[:] = uuid.UUID(self._machine.visible[ordinal].uuid[4:]).bytes

    def _cuDeviceGetName(self, name, length, ordinal):
        name.value = self._machine.visible[ordinal].name.encode()

    def _cuDeviceTotalMem_v2(self, total, ordinal):
        total.value = self._machine.visible[ordinal].total

    def _cuDevicePrimaryCtxGetState(self, ordinal, flags, active):
        active.value = self._machine.visible[ordinal].has_context

    def _cuDevicePrimaryCtxRetain(self, context, ordinal):
        self._machine.enter(ordinal)
        context.value = ordinal + 1

    def _cuDevicePrimaryCtxRelease_v2(self, ordinal):
        pass

    def _cuCtxPushCurrent_v2(self, context):
        self._current.append(self._machine.visible[context.value - 1])

    def _cuCtxPopCurrent_v2(self, context):
        self._current.pop()

    def _cuCtxGetLimit(self, value, limit):
        value.value = self._current[-1].stack

    def _cuDeviceGetAttribute(self, value, attribute, ordinal):
        value.value = {16: THREADS // 2048, 39: 2048}[attribute]

    def _cuStreamIsCapturing(self, stream, status):
        status.value = stream.value in self._machine.capturing

    def _cuStreamQuery(self, stream):
        return _ILLEGAL_ADDRESS * self._machine.is_lost

    def _cuThreadExchangeStreamCaptureMode(self, mode):
        pass

    def _cuPointerGetAttribute(self, value, attribute, address):
        for start, (memory, *_) in self._machine.blocks.items():
            if start <= address.value < start + len(memory):
                value.value = {11: start, 12: len(memory)}[attribute]
                return 0
        return _INVALID_VALUE


def _pretend_nvml(machine):
    def unsupported():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def memory(card, version):
        if card.memory_error:
            raise pynvml.NVMLError(card.memory_error)
        return SimpleNamespace(total=card.total + RESERVED_BYTES, reserved=RESERVED_BYTES, used=card.used)

    def processes(card):
        own = {os.getpid() if card.reports_own_process else 2**22 + 1: card.own} if card.has_context else {}
        return [
            SimpleNamespace(pid=pid, usedGpuMemory=size if card.reports_sizes else None)
            for pid, size in (card.others | own).items()
        ]

    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlSystemGetDriverVersion=lambda: "580.0",
        nvmlSystemGetCudaDriverVersion=lambda: 13000,
        nvmlDeviceGetCount=lambda: len(machine.cards),
        nvmlDeviceGetHandleByIndex=lambda index: machine.cards[index],
        nvmlDeviceGetUUID=lambda card: card.uuid,
        nvmlDeviceGetName=lambda card: card.name,
        nvmlDeviceGetCudaComputeCapability=lambda card: card.capability,
        nvmlDeviceGetMigMode=lambda card: (1, 1) if card.slices else unsupported(),
        nvmlDeviceGetMaxMigDeviceCount=lambda card: len(card.slices),
        nvmlDeviceGetMigDeviceHandleByIndex=lambda card, index: card.slices[index],
        nvmlDeviceGetGpuInstanceId=lambda card: card.instance,
        nvmlDeviceGetMemoryInfo=memory,
        nvmlDeviceGetComputeRunningProcesses=processes,
    )


def _pretend_runtime(machine):
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("pretend_runtime.c"), f"{folder}/runtime.so"
        include = sysconfig.get_path("include")
        subprocess.run(["cc", "-O1", "-shared", "-fPIC", f"-I{include}", source, "-o", library], check=True)
        stub = ctypes.PyDLL(library)
    ctypes.py_object.in_dll(stub, "machine").value = machine
    machine.stub_started = ctypes.c_int.in_dll(stub, "started")
    stub.stub_setDevice.restype = stub.stub_memGetInfo.restype = ctypes.py_object
    load = importlib.machinery.ExtensionFileLoader.exec_module

    def load_and_patch(loader, module):
        load(loader, module)
        if module.__name__ != "cupy_backends.cuda.api.runtime":
            return
        # CuPy's other modules bind these calls through the capsules; Python code calls the attributes.
        for name in _RUNTIME_CALLS.split():
            function = ctypes.cast(stub[f"stub_{name}"], ctypes.c_void_p)
            ctypes.pythonapi.PyCapsule_SetPointer(ctypes.py_object(module.__pyx_capi__[name]), function)
        module.getDevice = lambda: stub.stub_getDevice(0)
        module.getDeviceCount = lambda: stub.stub_getDeviceCount(0)
        module.setDevice = lambda device: stub.stub_setDevice(device, 0)
        module.ipcGetMemHandle = lambda address: bytes(64)
        module.deviceSynchronize = machine.synchronize
        module.memGetInfo = lambda: stub.stub_memGetInfo(0)

    importlib.machinery.ExtensionFileLoader.exec_module = load_and_patch


def install():
    from gpunb._devices import driver, nvml

    global machine  # the C stub holds no reference of its own
    machine = Machine([Card("Pretend A", 8 * GiB), Card("Pretend B", 16 * GiB)])
    _pretend_runtime(machine)
    _pretend_nvml(machine)
    for remembered in (nvml.problem, nvml.cards):  # in a kernel, loading gpunb has asked already
        remembered.cache_clear()
    driver._library = Driver(machine)
    return machine
