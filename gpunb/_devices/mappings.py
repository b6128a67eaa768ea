"""What is mapped where in this process's address space."""

import os
from typing import NamedTuple

#: These are named like files, but are RAM.
_IN_RAM = ("/dev/", "/memfd:", "/SYSV", "/anon_hugepage")


class NamedMapping(NamedTuple):
    addresses: range
    path: str


def named_mappings() -> list[NamedMapping]:
    """Those that have a path, in order of address."""
    # psutil reads `smaps`, which walks every page of the process.
    with open("/proc/self/maps", "rb") as maps:
        rows = [line.split(maxsplit=5) for line in maps]
    return [
        NamedMapping(range(*(int(end, 16) for end in row[0].split(b"-"))), os.fsdecode(row[-1][:-1]))
        for row in rows
        if row[-1].startswith(b"/")
    ]


def mapped_files() -> list[range]:
    """The addresses of the files on a disk, in order."""
    return [addresses for addresses, path in named_mappings() if not path.startswith(_IN_RAM)]
