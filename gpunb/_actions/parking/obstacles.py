"""What makes parking unsafe. The driver does not refuse these: it fails, and leaves the process unusable."""

import sys
import threading
import traceback
from collections.abc import Iterator
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from gpunb._actions.parking.pollers import Sleepers
from gpunb._core import native
from gpunb._devices import checkpoint, driver, nvml, streams, visible
from gpunb._devices.mappings import NamedMapping
from gpunb._ledger.ledger import Ledger
from gpunb._record.recorder import Recorder
from gpunb._reports.devices import cuda, ordinal
from gpunb._support.finalisers import GPU_PACKAGES, is_gpu_type

#: What gVisor always gives as the build date of its kernel.
_GVISOR = "Sun Jan 10 15:06:54 PST 2016"
#: A thread whose innermost frame is one of these waits for a task, which only running code can give it.
_IDLE_LOOPS = {
    ("concurrent.futures.thread", "_worker"),
    ("multiprocessing.pool", "worker"),
    ("gpunb.streams._workers", "_work"),
}
#: A thread that is anywhere in one of these modules works with the card.
_CARD_LOOPS = ("torch.utils.data._utils.pin_memory", "gpunb.streams._workers")
_LEGACY_STREAM = 1


def machine_obstacles(cards: list[int], sleepers: Sleepers) -> Iterator[str]:
    if problem := nvml.problem():
        yield f"{problem}, so the room for coming back could not be checked"
    elif (release := nvml.driver_release()) < checkpoint.OLDEST_DRIVER:
        yield f"the driver is too old: it is {release}, and parking needs {checkpoint.OLDEST_DRIVER} or later"
    elif _GVISOR in Path("/proc/version").read_text():
        yield "this process runs under gVisor, where the driver cannot move it"
    elif any(library.startswith("libcupti") for libraries in sleepers.values() for library in libraries):
        yield "a GPU profiler, such as `torch.profiler`, has run in it, after which the driver cannot move it"
    elif (state := checkpoint.state()) != "running":
        yield (
            f"another tool has left this process {state}"
            if state
            else "this driver cannot move a process here"
        )
    else:
        yield from filter(None, map(_card_obstacle, cards))


def _card_obstacle(number: int) -> str | None:
    if (card := visible.gpu(number).card) is None:
        return f"NVML does not list {cuda(number)}, so the room for coming back could not be checked"
    try:
        nvml.memory(card)
    except nvml.HasNoMemory:
        return f"{cuda(number)} shares the host's RAM, so nothing would be gained"
    except nvml.NotReported as reason:
        return str(reason)
    return None


def process_obstacles(
    recorder: Recorder, cards: list[int], gpu_objects: list[Any], mappings: list[NamedMapping]
) -> Iterator[str]:
    ledger = recorder.ledger
    if _has_managed_memory(ledger, mappings):
        yield "it has managed memory, which the driver cannot move; delete those arrays, and run `%gpumem gc`"
    if _has_nccl(mappings):
        yield "it uses NCCL, which the driver cannot move; end that first, as with `destroy_process_group()`"
    elif _has_ipc_memory(recorder, mappings, gpu_objects):
        yield "it has shared GPU memory with another process (CUDA IPC), which the driver cannot move"
    if _is_capturing(cards, gpu_objects):
        yield "a CUDA graph is being captured; end the capture first"
    for thread in _threads_using_cards(ledger):
        yield f"the thread {thread.name!r} uses the GPU and is still running; let it end first"


def _has_managed_memory(ledger: Ledger, mappings: list[NamedMapping]) -> bool:
    if any(
        not pool.resident and ordinal(pool.device) is not None and ledger.usage(pool).held
        for pool in ledger.pools
    ):
        return True
    return any(name == "/dev/nvidia-uvm" and driver.is_managed(span.start) for span, name in mappings)


def _has_ipc_memory(recorder: Recorder, mappings: list[NamedMapping], gpu_objects: list[Any]) -> bool:
    """The driver does not tell. PyTorch sends an event with each tensor, and those leave a mapping."""
    return (
        any(name.startswith("/dev/shm/cuda.shm.") for _, name in mappings)
        or any(library.tap.shared_addresses() for library in recorder.libraries.values())
        or any(kind.__name__ == "IpcHandle" for kind in map(type, gpu_objects))  # Numba's
    )


def _has_nccl(mappings: list[NamedMapping]) -> bool:
    """PyTorch always loads NCCL's library, so the signs are those of a communicator."""
    distributed = sys.modules.get("torch.distributed")
    has_group = distributed and distributed.is_available() and distributed.is_initialized()
    if distributed and has_group and "nccl" in str(distributed.get_backend_config()):
        return True
    if any(name.startswith("/dev/shm/nccl-") for _, name in mappings):
        return True
    if not any("libnccl" in name for _, name in mappings):
        return False
    rows = (line.split() for line in Path("/proc/self/net/unix").read_bytes().splitlines())
    sockets = {f"socket:[{row[6].decode()}]" for row in rows if b"nccl-socket" in row[-1]}
    return bool(sockets) and not sockets.isdisjoint(_open_files())


def _open_files() -> Iterator[str]:
    for link in Path("/proc/self/fd").iterdir():
        if link.is_symlink():
            yield str(link.readlink())


def _is_capturing(cards: list[int], gpu_objects: list[Any]) -> bool:
    """CUDA cannot be asked whether any stream is capturing, so each stream that Python knows is asked."""
    handles = {_LEGACY_STREAM, streams.PER_THREAD_DEFAULT}
    # Not those that wrap another library's handle, which may have been destroyed.
    kinds = tuple(module.Stream for name in ("cupy.cuda", "torch.cuda") if (module := sys.modules.get(name)))
    for each in gpu_objects:
        if type(each) in kinds and getattr(each, "_foreign_stream_ref", None) is None:
            handles.add(streams.cuda_handle(each) or _LEGACY_STREAM)
    return any(driver.is_capturing(number, handles) for number in cards)


def _threads_using_cards(ledger: Ledger) -> Iterator[threading.Thread]:
    have_allocated, frames = ledger.core.threads_on_cards(), sys._current_frames()
    for thread in threading.enumerate():
        if thread is threading.current_thread() or (frame := frames.get(thread.ident or 0)) is None:
            continue
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) in _IDLE_LOOPS:
            continue
        stack = (each for each, _ in traceback.walk_stack(frame))
        if thread.native_id in have_allocated or any(map(_refers_to_card, stack)):
            yield thread


def _refers_to_card(frame: FrameType) -> bool:
    """Work in place allocates nothing, so the user's running functions are judged by what they refer to."""
    if frame.f_globals.get("__name__") in _CARD_LOOPS:
        return True
    if not native.is_users_file(frame.f_code.co_filename):
        return False
    named = (frame.f_globals.get(name) for name in frame.f_code.co_names)
    return any(
        value.__name__.partition(".")[0] in GPU_PACKAGES
        if type(value) is ModuleType
        else is_gpu_type(type(value))
        for value in (*frame.f_locals.values(), *named)
    )
