"""The host's RAM, or the container's share of it."""

import contextlib
import ctypes
import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

#: The files of cgroup v2 and v1: the mount point, the limit, the usage, and the cache that can be evicted.
_CGROUP_V2 = ("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")

_PAGES_PER_QUESTION = 1 << 20
_libc = ctypes.CDLL(None)


class Ram(NamedTuple):
    total: int
    used: int
    is_container: bool


class Ulimit(NamedTuple):
    room: int
    total: int
    flag: str


class _HeapFigures(ctypes.Structure):
    _fields_ = (("before", ctypes.c_size_t * 8), ("free", ctypes.c_size_t), ("after", ctypes.c_size_t))


def ram(root: Path = Path("/")) -> Ram:
    machine = psutil.virtual_memory()
    whole = Ram(machine.total, machine.total - machine.available, is_container=False)
    return min([whole, *_container_limits(root)], key=lambda limit: limit.total)


def room(root: Path = Path("/")) -> tuple[int, str]:
    """How much more RAM this process can take, and what sets that bound."""
    bounds = [(psutil.virtual_memory().available, "the machine")]
    bounds += ((limit.total - limit.used, "the container's limit") for limit in _container_limits(root))
    if limit := tightest_ulimit():
        bounds.append((limit.room, f"`ulimit -{limit.flag}`"))
    return min(bounds)


def tightest_ulimit() -> Ulimit | None:
    """Whichever of `ulimit -v` and `ulimit -d` leaves less room, if either is set."""
    process = psutil.Process().memory_info()
    kinds = ((resource.RLIMIT_AS, process.vms, "v"), (resource.RLIMIT_DATA, process.data, "d"))
    limits = (
        Ulimit(most - used, most, flag)
        for kind, used, flag in kinds
        if (most := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY
    )
    return min(limits, default=None)


def resident_bytes() -> int:
    """This process's RAM, as htop's RES. psutil takes five times as long, and this runs for each cell."""
    file = os.open("/proc/self/statm", os.O_RDONLY)
    try:
        return int(os.read(file, 256).split()[1]) * mmap.PAGESIZE
    finally:
        os.close(file)


def absent_bytes(address: int, size: int) -> int:
    """How much of a range is not in RAM, because it was never written to or has been swapped out."""
    first, end = -(-address // mmap.PAGESIZE), (address + size) // mmap.PAGESIZE
    absent = 0
    for page in range(first, end, _PAGES_PER_QUESTION):
        flags = ctypes.create_string_buffer(min(end - page, _PAGES_PER_QUESTION))
        start, length = ctypes.c_void_p(page * mmap.PAGESIZE), ctypes.c_size_t(len(flags) * mmap.PAGESIZE)
        # It fails for a block that another thread has just freed.
        if _libc.mincore(start, length, flags) == 0:
            absent += flags.raw.count(0)
    return absent * mmap.PAGESIZE


def free_in_heap() -> int:
    """What the C heap has kept of the memory that was freed. 0 before glibc 2.33, which does not tell."""
    if (ask := getattr(_libc, "mallinfo2", None)) is None:
        return 0
    ask.restype = _HeapFigures
    return int(ask().free)


def trim_heap() -> None:
    """Give the C heap's free pages back to the system."""
    _libc.malloc_trim(0)


def _container_limits(root: Path) -> Iterator[Ram]:
    """Any cgroup from this process's own up to the top may set the limit."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in memberships):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit, usage, evictable = _CGROUP_V1 if controllers else _CGROUP_V2
        own = Path(path.lstrip("/"))
        for group in (own, *own.parents):
            folder = root / "sys/fs/cgroup" / mount / group
            # A group that is out of view has no files, and one with no limit says "max".
            with contextlib.suppress(OSError, ValueError):
                total = int((folder / limit).read_text())
                stats = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                yield Ram(total, int((folder / usage).read_text()) - int(stats.get(evictable, 0)), True)
