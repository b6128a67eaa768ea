"""What each of PyTorch's blocks is for.

A block that is still alive is known by who holds it. Any other is known by what PyTorch was doing when it
was taken and freed.
"""

import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch

from gpunb._core import native
from gpunb._ledger.blocks import BLAS_WORKSPACE, FOR_KV_CACHE, GRAD_ENABLED, MADE_BY_AUTOCAST, LiveBlock
from gpunb._libraries.roles import BlockUse
from gpunb._libraries.torch import autograd, tensors
from gpunb._libraries.torch.holdings import BLAS_WORKSPACES
from gpunb._libraries.torch.models import ModelIndex
from gpunb._reports.devices import HOST
from gpunb._reports.profile import (
    ACTIVATIONS,
    BACKWARD_TEMPORARIES,
    GRADIENTS,
    KEPT_RESULTS,
    KV_CACHE,
    LIBRARY_CACHES,
    OPTIMISER_STATE,
    OTHER,
    WEIGHTS,
)

AUTOCAST_COPIES = "autocast's copies of the weights"

#: A line's blocks pile up if they are from this many calls of a model.
_PILE = 3
#: On a card, PyTorch does not split off a remainder of up to this much from a larger block.
_UNSPLIT = 1 << 20
#: The heap is not searched for the sake of less than this share of the bytes.
_WORTH_A_SEARCH = 0.005


class BlockSorter:
    """Sorts blocks that were all alive at one moment."""

    def __init__(self, blocks: Sequence[LiveBlock], models: ModelIndex) -> None:
        self._blocks, self._models = blocks, models

    def uses(self) -> dict[int, BlockUse]:
        owned = self._models.uses
        uses = {
            each.key: owned[each.key] for each in self._blocks if each.key in owned and each.fate == "alive"
        }
        unowned = [block for block in self._blocks if block.key not in uses]
        uses |= {block.key: use for block in unowned if (use := self._cache(block))}
        open_questions = [block for block in unowned if block.key not in uses]
        doubtful = sum(block.size for block in open_questions if self._depends_on_holder(block))
        holdings = _Holdings(doubtful > _WORTH_A_SEARCH * sum(block.size for block in self._blocks))
        for block in open_questions:
            uses[block.key] = self._models.use_by(block.module, self._part(block, holdings))
        return uses

    def _cache(self, block: LiveBlock) -> BlockUse | None:
        if block.flags & BLAS_WORKSPACE:
            return BlockUse(LIBRARY_CACHES, None, BLAS_WORKSPACES)
        if block.flags & FOR_KV_CACHE:
            return self._models.use_by(block.module, KV_CACHE)
        if block.key in self._autocast_copies:
            return self._models.use_by(block.module, LIBRARY_CACHES, AUTOCAST_COPIES)
        return None

    def _depends_on_holder(self, block: LiveBlock) -> bool:
        return block.fate == "alive" and (block.phase in ("other", "backward") or block.key in self._piled)

    def _part(self, block: LiveBlock, holdings: "_Holdings") -> str:
        is_alive = block.fate == "alive"
        if block.phase == "optimiser step":
            return OPTIMISER_STATE
        if block.phase == "construction":
            # One that is alive and in no model is a weight that its model has let go of.
            return OTHER if is_alive else WEIGHTS
        if block.phase == "backward":
            return self._backward_part(block, holdings)
        if block.fate == "freed in backward" and not block.outlived_backward:
            return ACTIVATIONS
        is_plain, is_in_graph = (
            is_alive and block.key in each for each in (holdings.plain, holdings.in_graphs)
        )
        is_detached = not is_in_graph and (is_plain or not block.flags & GRAD_ENABLED)
        if block.key in self._piled and (is_detached or block.outlived_backward):
            return KEPT_RESULTS
        if block.phase != "other":
            return KEPT_RESULTS if block.outlived_backward else ACTIVATIONS
        # A graph also saves its inputs.
        return ACTIVATIONS if is_in_graph and not is_plain else OTHER

    def _backward_part(self, block: LiveBlock, holdings: "_Holdings") -> str:
        is_alive = block.fate == "alive"
        if is_alive and block.key in holdings.gradients:
            return GRADIENTS
        if is_alive and block.key in holdings.plain:
            return KEPT_RESULTS
        if block.flags & GRAD_ENABLED:  # under `create_graph`, the pass makes a graph as a forward pass does
            return KEPT_RESULTS if block.outlived_backward else ACTIVATIONS
        if is_alive:
            return OTHER
        return BACKWARD_TEMPORARIES if block.fate == "freed in backward" else GRADIENTS

    @cached_property
    def _piled(self) -> set[int]:
        groups: dict[tuple[int, int, object], list[LiveBlock]] = defaultdict(list)
        for block in self._blocks:
            groups[block.site, block.module, block.phase].append(block)
        piles = (group for group in groups.values() if len({each.forward_pass for each in group}) >= _PILE)
        return {block.key for pile in piles for block in pile}

    @cached_property
    def _autocast_copies(self) -> set[int]:
        """For each of a module's full-precision weights, its first block that has half that size."""
        by_module: dict[int, list[LiveBlock]] = defaultdict(list)
        casts = (block for block in self._blocks if block.flags & MADE_BY_AUTOCAST)
        for block in sorted(casts, key=lambda each: each.serial):
            by_module[block.module].append(block)
        return {
            key
            for module, blocks in by_module.items()
            for key in _match(self._models.halved_weights(module), blocks)
        }


def _match(sizes: Iterable[int], blocks: list[LiveBlock]) -> Iterator[int]:
    for size in sizes:
        if found := next((block for block in blocks if _was_asked_for(block, size)), None):
            blocks.remove(found)
            yield found.key


def _was_asked_for(block: LiveBlock, size: int) -> bool:
    if block.pool.device == HOST:
        return block.size == size
    return 0 <= block.size - tensors.rounded(size) <= (_UNSPLIT if size > _UNSPLIT else 0)


class _Holdings:
    """The keys of the blocks that Python's tensors hold."""

    def __init__(self, search: bool) -> None:
        #: Held by a tensor that has no graph; as a tensor's gradient; by a graph or a tensor that has one.
        self.plain: set[int] = set()
        self.gradients: set[int] = set()
        self.in_graphs: set[int] = set()
        with_graphs = []
        for tensor in _held_by_python() if search else ():
            if (graph := tensors.graph_of(tensor)) is not None:
                with_graphs.append(tensor)
            if block := tensors.storage_block(tensor):
                (self.plain if graph is None else self.in_graphs).add(block.key)
            if (gradient := tensors.gradient(tensor)) is not None and (
                block := tensors.storage_block(gradient)
            ):
                self.gradients.add(block.key)
        self.in_graphs |= autograd.saved_keys(with_graphs)


def _held_by_python() -> list[Any]:
    """A tensor that Python has once looked at keeps its object for as long as C++ holds it."""
    *found, _ = candidates = [*native.instances_of(gc.get_objects(), (torch.Tensor,)), object()]
    *counts, unheld = map(sys.getrefcount, candidates)
    return [
        tensor
        for tensor, count in zip(found, counts, strict=True)
        if count - tensors.internal_references(tensor) > unheld
    ]
