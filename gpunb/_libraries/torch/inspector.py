"""What PyTorch's tensors hold, and what its errors say."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from gpunb._ledger.blocks import LiveBlock
from gpunb._ledger.ledger import Ledger
from gpunb._ledger.probes import Extent
from gpunb._libraries.roles import (
    BlockId,
    BlockUse,
    CallFrame,
    Inspector,
    ModelContents,
    ModelRun,
    NativeHolding,
    NativeLink,
    Shortage,
)
from gpunb._libraries.torch import autograd, contents, holdings, runs, tensors
from gpunb._libraries.torch.models import ModelIndex, Models
from gpunb._libraries.torch.probes import CardProbe
from gpunb._libraries.torch.uses import BlockSorter
from gpunb._reports.devices import HOST, cuda
from gpunb._reports.sizes import parse_size

_AMOUNT = r"([0-9.]+ (?:bytes|[KMGT]iB))"


class TorchInspector(Inspector):
    array_types = (torch.Tensor,)
    copy_method = "clone"
    #: Checkpointing keeps its inputs in saved tensors that Python holds.
    owner_types = (torch.Tensor, torch._C._autograd.SavedTensor)

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._models = Models()
        #: Both hold for one version of the ledger.
        self._older: tuple[int, dict[str, list[tuple[int, BlockUse]]]] = (-1, {})
        self._free_ranges: tuple[int, list[Extent]] = (-1, [])

    def blocks_of(self, owner: Any) -> list[BlockId]:
        if issubclass(type(owner), torch.Tensor):
            blocks = tensors.blocks_of(owner)
        else:
            data = getattr(owner, "data", None)
            blocks = tensors.storage_blocks(data) if issubclass(type(data), torch.Tensor) else []
        return [block for block in map(self._as_recorded, blocks) if block]

    def _as_recorded(self, block: BlockId) -> BlockId | None:
        if block.device == HOST or self._ledger.core.find_block(block.key):
            return block
        cards = [pool for pool in self._ledger.pools_on(block.device) if isinstance(pool, CardProbe)]
        if block.has_lines:
            return block._replace(has_lines=any(not pool.is_polled for pool in cards))
        # What a CUDA graph of `torch.compile`'s gives points into the graph's pool, and keeps nothing alive.
        if self._free_ranges[0] != (version := self._ledger.version):
            self._free_ranges = version, holdings.free_ranges(self._ledger)
        is_free = any(0 <= block.address - each.address < each.size for each in self._free_ranges[1])
        return None if is_free else block

    def native_links(self, objects: Sequence[Any], /) -> tuple[list[NativeLink], str | None]:
        return autograd.graph_links(objects)

    def purposes(self, objects: Sequence[Any], /) -> Iterable[tuple[BlockId, str]]:
        return contents.purposes(objects)

    def open_model(self, model: Any) -> ModelContents | None:
        return contents.open_model(model)

    def internal_references(self, owner: Any) -> int:
        return tensors.internal_references(owner) if issubclass(type(owner), torch.Tensor) else 0

    def describe_array(self, array: Any) -> tuple[tuple[int, ...], str, int | None, str]:
        base: Any = torch._C.TensorBase
        with torch._C.DisableTorchFunction():
            shape = () if base.is_nested.__get__(array) else tuple(base.shape.__get__(array))
            dtype = str(base.dtype.__get__(array)).removeprefix("torch.")
            size = base.numel(array) * base.element_size(array)
        return shape, dtype, size, ""

    def block_uses(self, blocks: Sequence[LiveBlock]) -> dict[int, BlockUse]:
        own = [block for block in blocks if block.phase]
        return BlockSorter(own, self._index()).uses() if own else {}

    def older_uses(self, device: str) -> list[tuple[int, BlockUse]]:
        cards = self._cards_with_older_blocks()
        if device in cards and self._older[0] != self._ledger.version:
            self._index()
        return self._older[1].get(device, []) if device in cards else []

    def _index(self) -> ModelIndex:
        """Also notes the older blocks, since the index must not be kept for the question that follows."""
        version, models = self._ledger.version, self._models.index()
        older: dict[str, list[tuple[int, BlockUse]]] = {each: [] for each in self._cards_with_older_blocks()}
        cards = {torch.device(device): sizes for device, sizes in older.items()}
        for key, storage in models.storages.items() if older else ():
            if (sizes := cards.get(storage.device)) is not None and not self._ledger.core.find_block(key):
                sizes.append((tensors.rounded(storage.nbytes()), models.uses[key]))
        self._older = version, older
        return models

    def _cards_with_older_blocks(self) -> set[str]:
        cards = (pool for pool in self._ledger.pools if isinstance(pool, CardProbe))
        return {pool.device for pool in cards if pool.is_polled or self._ledger.untracked(pool)}

    def native_holdings(self, only_with_cache: bool = False) -> Iterator[NativeHolding]:
        yield from holdings.graph_pools(self._ledger)
        if not only_with_cache:
            yield from holdings.blas_workspaces(self._ledger)

    def read_run(self, frames: Sequence[CallFrame], /) -> ModelRun | None:
        return runs.read_run(frames, self._models.owners)

    def read_error(self, error: BaseException) -> Shortage | None:
        if not (
            isinstance(error, RuntimeError)
            and type(error).__module__.partition(".")[0] in ("torch", "builtins")
        ):
            return None
        message = str(error)
        if match := re.search(
            r"DefaultCPUAllocator: can't allocate memory: you tried to allocate (\d+)", message
        ):
            return Shortage("host", int(match[1]))
        is_typed = isinstance(error, torch.cuda.OutOfMemoryError)
        if not is_typed and not re.search(r"CUDA error: (out of memory|\w+_ALLOC_FAILED)", message):
            return None
        number = re.search(r"(?:GPU |on device )(\d+)", message)
        requested = re.search(rf"(?:Tried to allocate|Requested\s*:|Requested size:) {_AMOUNT}", message)
        used = re.search(rf"{_AMOUNT} is allocated by PyTorch", message)
        return Shortage(
            cuda(int(number[1])) if number else None,
            parse_size(requested[1]) if requested else None,
            library="torch",
            used=parse_size(used[1]) if used else None,
        )
