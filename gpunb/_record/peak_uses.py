"""What the bytes at a peak or a failure were for, summed by purpose and by module."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from gpunb._ledger.blocks import LiveBlock
from gpunb._libraries.roles import BlockUse
from gpunb._record.recorder import Recorder
from gpunb._reports.profile import PARTS, ModuleUsage, PeakPart
from gpunb._support import faults

_PART = "the split of the peak"


class PeakUses(NamedTuple):
    parts: list[PeakPart]
    modules: list[ModuleUsage]
    #: The library caches among the parts, each under its own name.
    caches: list[PeakPart]


class KnownUses(NamedTuple):
    #: Of the blocks that a library can tell about.
    by_key: dict[int, BlockUse]
    #: The sizes and uses of blocks from before recording.
    older: list[tuple[int, BlockUse]]


def find_uses(recorder: Recorder, device: str, blocks: Sequence[LiveBlock]) -> KnownUses:
    known = KnownUses({}, [])
    for inspector in recorder.inspectors if _PART not in faults.switched_off else ():
        with faults.contained(_PART):
            known.by_key.update(inspector.block_uses(blocks))
            known.older.extend(inspector.older_uses(device))
    return known


def split(recorder: Recorder, device: str, blocks: Sequence[LiveBlock]) -> PeakUses:
    """All are empty unless a library can tell what some of the blocks are for."""
    caches: Counter[str] = Counter()
    parts: Counter[str] = Counter()
    modules: Counter[tuple[str, str]] = Counter()
    sizes: dict[BlockUse, int] = {}
    uses, older = find_uses(recorder, device, blocks)
    for size, use in [(block.size, uses[block.key]) for block in blocks if block.key in uses] + older:
        sizes[use] = sizes.get(use, 0) + size
    for (part, module, cache, model), size in sizes.items():
        parts[part] += size
        if module is not None:
            modules[module, model] += size
        if cache:
            caches[cache] += size
    return PeakUses(
        [PeakPart(device, name, parts[name]) for name in PARTS if parts[name]],
        [ModuleUsage(name, device, size, model) for (name, model), size in modules.most_common()],
        [PeakPart(device, name, size) for name, size in caches.most_common()],
    )
