"""What is mapped where in this process's address space."""

import mmap
import os
import re
from typing import NamedTuple

#: These are named like files, but are RAM.
_IN_RAM = ("/dev/", "/memfd:", "/SYSV", "/anon_hugepage")
_LIBRARY = re.compile(rb"\.so[.\n]")
#: A large mapping is judged by this many samples, each of that many pages.
_SAMPLES, _SAMPLE_PAGES = 64, 512
#: A page's entry in ``pagemap`` has 8 bytes, and its top bit says that the page is in RAM.
_ENTRY_BYTES, _ABSENT = 8, bytes(range(128))


class NamedMapping(NamedTuple):
    addresses: range
    path: str


def named_mappings(with_libraries: bool = True) -> list[NamedMapping]:
    """Those that have a path, in order of address."""
    # psutil reads `smaps`, which walks every page of the process.
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split(maxsplit=5) for line in maps if with_libraries or not _LIBRARY.search(line)]
    return [
        NamedMapping(range(*(int(end, 16) for end in row[0].split(b"-"))), os.fsdecode(row[-1][:-1]))
        for row in rows
        if row[-1].startswith(b"/")
    ]


def mapped_files() -> list[range]:
    """The addresses of the files on a disk, in order."""
    return [addresses for addresses, path in named_mappings() if not path.startswith(_IN_RAM)]


def resident_in_data_files() -> int:
    """About how much of this process's RAM is pages of mapped files other than libraries."""
    total = 0.0
    with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
        for addresses, path in named_mappings(with_libraries=False):
            pages = range(addresses.start // mmap.PAGESIZE, addresses.stop // mmap.PAGESIZE)
            step = max(len(pages) // _SAMPLES, _SAMPLE_PAGES)
            for first in () if path.startswith(_IN_RAM) else pages[::step]:
                count = min(pages.stop - first, _SAMPLE_PAGES)
                entries = os.pread(pagemap.fileno(), count * _ENTRY_BYTES, first * _ENTRY_BYTES)
                present = len(entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(None, _ABSENT))
                total += present / count * min(pages.stop - first, step)
    return round(total) * mmap.PAGESIZE
