"""What tensors hold, read without running a subclass's ``__torch_function__`` or any hook."""

import functools
import sys
from typing import Any

import torch

from gpunb._devices.gate import gate
from gpunb._libraries.roles import (
    BlockId,
)
from gpunb._reports.devices import HOST, cuda

_ROUNDING = 512

_Tensor: Any = torch._C.TensorBase
_BY_ROWS, _BY_COLUMNS = ("crow_indices", "col_indices", "values"), ("ccol_indices", "row_indices", "values")
_SPARSE_PARTS = {
    torch.sparse_coo: ("_indices", "_values"),
    torch.sparse_csr: _BY_ROWS,
    torch.sparse_bsr: _BY_ROWS,
    torch.sparse_csc: _BY_COLUMNS,
    torch.sparse_bsc: _BY_COLUMNS,
}


def rounded(size: int) -> int:
    return -(-size // _ROUNDING) * _ROUNDING


def storage_block(tensor: Any) -> BlockId | None:
    """None for a tensor with no memory of its own: sparse, meta, fake, or a wrapper subclass."""
    with torch._C.DisableTorchFunction():
        try:
            device = _Tensor.device.__get__(tensor)
            storage = _Tensor.untyped_storage(tensor)
            is_real = device.type in ("cuda", "cpu") and storage.device == device
            address, size = (storage.data_ptr(), storage.nbytes()) if is_real else (0, 0)
        except (RuntimeError, NotImplementedError):
            return None
    if not address:
        return None
    # A storage on another library's memory cannot be resized.
    is_own = storage.resizable()
    if device.type == "cpu":
        return BlockId(address, HOST, address, size, is_counted=False, has_lines=is_own)
    return BlockId(address, cuda(device.index), address, rounded(size), is_counted=True, has_lines=is_own)


def gradient(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():
        has_one = _Tensor.is_leaf.__get__(tensor) or _Tensor.retains_grad.__get__(tensor)
        return _Tensor.grad.__get__(tensor) if has_one else None


def graph_of(tensor: Any) -> Any:
    with torch._C.DisableTorchFunction():
        try:
            return _Tensor.grad_fn.__get__(tensor)
        except RuntimeError:  # a view whose base was changed in place
            return None


@functools.cache
def _cpp_owners_hold_a_reference() -> bool:
    tensor = torch.empty(0, device="cpu")
    alone = sys.getrefcount(tensor)
    view = tensor.view(0)
    return view is not None and sys.getrefcount(tensor) > alone


def internal_references(tensor: Any) -> int:
    """1 if C++ holds a Python reference to this tensor, so that the heap walk discounts it."""
    with torch._C.DisableTorchFunction():
        return int(_cpp_owners_hold_a_reference() and _Tensor._use_count(tensor) > 1)


def storage_blocks(tensor: Any) -> list[BlockId]:
    """Its own block or, for a sparse tensor, those of its indices and values."""
    with torch._C.DisableTorchFunction():
        methods = _SPARSE_PARTS.get(_Tensor.layout.__get__(tensor))
        if methods and gate.parked:
            return []  # taking a view asks CUDA for the current device
        parts = [getattr(_Tensor, name)(_Tensor.detach(tensor)) for name in methods] if methods else [tensor]
    return [block for block in map(storage_block, parts) if block]


def blocks_of(tensor: Any) -> list[BlockId]:
    """Its own, and then its gradient's."""
    return [
        block for each in (tensor, gradient(tensor)) if each is not None for block in storage_blocks(each)
    ]


def graphs_of(tensor: Any) -> list[Any]:
    """A view that was taken with gradients off has no graph, but keeps its base's."""
    if (graph := graph_of(tensor)) is None:
        with torch._C.DisableTorchFunction():
            base = _Tensor._base.__get__(tensor)
        graph = None if base is None else graph_of(base)
    return [] if graph is None else [graph]
