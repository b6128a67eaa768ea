"""The objects from which blocks can be reached, with the references that only C code knows of put in."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

from gpunb._core import native
from gpunb._explain.heap.blocks import merge_aliases
from gpunb._ledger.ledger import Ledger
from gpunb._libraries.roles import BlockId, Inspector
from gpunb._record.recorder import Recorder

#: Containers and instances; numbers and strings do not count.
MAX_OBJECTS = 30_000_000
#: From an array to the object that owns its block.
_MAX_HOPS = 8


class HeapWalk:
    """Nodes are indexes into ``objects``, and blocks are indexes into ``table``."""

    def __init__(self, recorder: Recorder, barriers: list[Any], running: list[Any]) -> None:
        """No path leads through ``barriers``. ``running`` are the locals of running functions."""
        inspectors = recorder.inspectors
        owner_types = [kind for inspector in inspectors for kind in inspector.owner_types]
        self.objects, self.successors, self.outside, from_barriers, is_complete = native.walk_heap(
            gc.get_objects(), running, barriers, owner_types, MAX_OBJECTS
        )
        #: Why it may have missed something.
        self.partial = None if is_complete else f"there are more than {MAX_OBJECTS:,} objects"
        self.nodes = {id(each): node for node, each in enumerate(self.objects)}
        #: Of ``outside``, the references that come from C.
        self._unexplained = [total - known for total, known in zip(self.outside, from_barriers, strict=True)]
        for node in (self.nodes[id(value)] for value in running if id(value) in self.nodes):
            self._unexplained[node] -= 1
        self._by_type: dict[int, list[int]] = defaultdict(list)
        for node, each in enumerate(self.objects):
            self._by_type[id(type(each))].append(node)

        #: The objects that only their library's C++ refers to, such as the nodes of autograd graphs.
        self.linked: set[int] = set()
        self._owned: dict[Inspector, dict[int, list[BlockId]]] = {each: {} for each in inspectors}
        orphans = self._find_owners()
        for inspector in inspectors:
            self._add_links(inspector, orphans)
        self._number_blocks(recorder.ledger, orphans)
        #: For each array, its inspector and its block.
        self.arrays = {
            node: (inspector, block)
            for inspector in inspectors
            for node in self.nodes_of_type(inspector.array_types)
            if (block := self._block_under(node)) is not None
        }
        self._add_loans()

    def nodes_of_type(self, kinds: type | tuple[type, ...]) -> Iterator[int]:
        groups = self._by_type.values()
        return chain.from_iterable(each for each in groups if issubclass(type(self.objects[each[0]]), kinds))

    def _find_owners(self) -> dict[int, list[BlockId]]:
        """Returns the owners that only C++ keeps. They hold nothing, but tell the extent of their blocks."""
        orphans = {}
        has_referrer = set(chain.from_iterable(self.successors))
        for inspector, owned in self._owned.items():
            chunks = self.nodes_of_type(inspector.bookkeeping_types)
            segments = {target for node in chunks for target in self.successors[node]}
            for node in self.nodes_of_type(inspector.owner_types):
                owner = self.objects[node]
                blocks = [] if node in segments else inspector.blocks_of(owner)
                if internal := inspector.internal_references(owner):
                    self._explain(node, internal)
                if internal and not self.outside[node] and node not in has_referrer:
                    orphans[node] = blocks
                elif blocks:
                    owned[node] = blocks
                    if (lender := self.nodes.get(id(inspector.lender_of(owner)))) is not None:
                        owned[lender] = blocks
        return orphans

    def _explain(self, node: int, references: int) -> None:
        """Some of the references from C have been accounted for."""
        references = min(references, max(self._unexplained[node], 0))
        self._unexplained[node] -= references
        self.outside[node] -= references

    def _add_links(self, inspector: Inspector, orphans: dict[int, list[BlockId]]) -> None:
        links, partial = inspector.native_links(
            [each for n, each in enumerate(self.objects) if n not in orphans]
        )
        self.partial = self.partial or partial
        for holder, blocks, _ in links:
            if (node := self.nodes.setdefault(id(holder), len(self.objects))) == len(self.objects):
                self.objects.append(holder)
                self.successors.append([])
                self.outside.append(0)
                self._unexplained.append(0)
            if not issubclass(type(holder), inspector.owner_types):
                self.linked.add(node)
                self._owned[inspector][node] = blocks
        for holder, _, held in links:
            for target in (self.nodes[id(each)] for each in held if id(each) in self.nodes):
                self.successors[self.nodes[id(holder)]].append(target)
                self._explain(target, 1)

    def _number_blocks(self, ledger: Ledger, orphans: dict[int, list[BlockId]]) -> None:
        lists = chain(orphans.values(), *(owned.values() for owned in self._owned.values()))
        given = set(chain.from_iterable(lists))
        merged = merge_aliases(given.union(_unseen_lenders(ledger, given)))
        merged = {block: merged[block] for block in given if block in merged}
        self.table = list({block.key: block for block in merged.values()}.values())
        by_key = {block.key: index for index, block in enumerate(self.table)}
        #: Where each block that an inspector gave is in ``table``.
        self.indexes = {block: by_key[outer.key] for block, outer in merged.items()}
        self.blocks_at: list[Sequence[int]] = [()] * len(self.objects)
        #: By owner, the blocks that lie in mapped files, and so are not in ``table``.
        self.in_files: dict[int, list[BlockId]] = {}
        for owned in self._owned.values():
            for node, blocks in owned.items():
                found = [self.indexes[block] for block in blocks if block in merged]
                if len(found) < len(blocks):
                    self.in_files[node] = [block for block in blocks if block not in merged]
                self.blocks_at[node] = [*self.blocks_at[node], *found]

    def _block_under(self, node: int) -> int | None:
        for _ in range(_MAX_HOPS):
            if node in self.linked or not (self.blocks_at[node] or self.successors[node]):
                break
            if self.blocks_at[node]:
                return self.blocks_at[node][0]
            node = self.successors[node][0]
        return None

    def _add_loans(self) -> None:
        """A borrower, as from ``torch.from_numpy``, holds the lending array from C."""
        lenders = [node for node in self.arrays if self._unexplained[node] > 0]
        lent = {self.arrays[node][1] for node in lenders}
        users: dict[int, list[tuple[Inspector, int, int]]] = defaultdict(list)
        for inspector, owned in self._owned.items() if lent else ():
            for node, blocks in owned.items():
                for block in blocks:
                    if (index := self.indexes.get(block)) in lent:
                        users[index].append((inspector, node, block.address))
        matched: Counter[int] = Counter()
        for lender in lenders:
            inspector, index = self.arrays[lender]
            borrowers = [
                (node, address)
                for other, node, address in users[index]
                if other is not inspector and node != lender
            ]
            if matched[index] < len({address for _, address in borrowers}):
                matched[index] += 1
                self._explain(lender, 1)
                for node, _ in borrowers:
                    self.successors[node].append(lender)


def _unseen_lenders(ledger: Ledger, given: set[BlockId]) -> Iterator[BlockId]:
    """The ledger's blocks that no object was seen to own. A borrower may hold one from C."""
    keys = {block.key for block in given if block.has_lines}
    for device in {block.device for block in given if not block.has_lines and block.key not in keys}:
        for block in ledger.live_blocks(device):
            if block.key not in keys:
                yield BlockId(block.key, device, block.key, block.size, is_counted=True)
