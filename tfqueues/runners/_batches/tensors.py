"""PyTorch's tensors in batch workers. Import this module only if PyTorch is in use."""

import ctypes
import math
import pickle
from collections.abc import Sequence
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch.utils.data._utils import collate, worker

from tfqueues._transport.shared_memory import ALIGNMENT
from tfqueues.runners._batches.segments import allocate_shared_bytes

NUMPY_TYPE_CODES = {torch.from_numpy(np.empty(0, code)).dtype: code for code in "?bBhHiIlLefdFD"}
_INTEGER_DTYPES = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def reduce_tensor(tensor: Any) -> Any:
    """Return what `__reduce__` would, or `NotImplemented` unless the tensor is dense on the CPU."""
    if not is_dense(tensor) or not tensor.numel():
        return NotImplemented
    if (cls := type(tensor)) is not torch.Tensor:
        if not _is_plain_subclass(cls):
            return NotImplemented
        return _rebuild_subclass, (tensor.as_subclass(torch.Tensor), cls, vars(tensor))
    if tensor.requires_grad:
        return methodcaller("requires_grad_"), (tensor.detach(),)
    if not tensor.is_contiguous():
        # A permuted layout, such as channels last, is preserved.
        order = sorted(range(tensor.ndim), key=lambda axis: -(tensor.stride(axis) or math.inf))
        inverse_order = tuple(map(order.index, range(len(order))))
        return methodcaller("permute", inverse_order), (tensor.permute(order).contiguous(),)
    dtype = tensor.dtype
    if (type_code := NUMPY_TYPE_CODES.get(dtype)) is None:
        return methodcaller("view", dtype), (tensor.view(_INTEGER_DTYPES[dtype.itemsize]),)
    try:
        array = tensor.numpy()
    except RuntimeError:  # The tensor is a lazily conjugated or negated view.
        array = tensor.numpy(force=True)
    return _rebuild_tensor, (array.shape, type_code, pickle.PickleBuffer(array))


class PendingTensor:
    """A contiguous array that unpickles as a tensor, which saves creating one in the worker."""

    __slots__ = ("_array",)

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        if not (array := self._array).size:
            return torch.from_numpy(array).__reduce_ex__(pickle.HIGHEST_PROTOCOL)
        return _rebuild_tensor, (array.shape, array.dtype.char, pickle.PickleBuffer(array))


def _rebuild_tensor(shape: tuple[int, ...], type_code: str, buffer: Any) -> Any:
    offset = 0
    if type(buffer) is bytearray:  # The rounding of BLAS kernels can depend on the alignment.
        data, buffer = buffer, bytearray(len(buffer) + ALIGNMENT)
        offset = -ctypes.addressof(ctypes.c_char.from_buffer(buffer)) % ALIGNMENT
        buffer[offset : offset + len(data)] = data
    return torch.from_numpy(np.ndarray(shape, type_code, buffer, offset))


def _rebuild_subclass(tensor: Any, cls: Any, attributes: dict[str, Any]) -> Any:
    instance = tensor.as_subclass(cls)
    vars(instance).update(attributes)
    return instance


def is_dense(tensor: Any) -> bool:
    """Return whether `tensor` is an ordinary strided tensor in host memory."""
    is_special = tensor.is_quantized or tensor.is_nested
    return bool(tensor.is_cpu and tensor.layout is torch.strided and not is_special)


def _is_plain_subclass(cls: Any) -> bool:
    """Return whether an instance consists of its elements and its `__dict__`."""
    hook_names = "__reduce_ex__", "__setstate__", "__getstate__", "__torch_dispatch__"
    is_plain = all(getattr(cls, name) is getattr(torch.Tensor, name) for name in hook_names)
    return is_plain and not hasattr(cls, "__slots__")


def allocate_tensor(shape: Sequence[int], dtype: Any) -> Any:
    """Return an uninitialized CPU tensor, which a batch worker can send without a copy."""
    memory = allocate_shared_bytes(math.prod(shape) * dtype.itemsize)
    if memory is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.from_numpy(memory).view(dtype).view(shape)


def stack_tensors(tensors: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    """Stack as `default_collate` does in a worker, but into a segment instead of /dev/shm."""
    first = tensors[0]
    if first.is_nested or first.layout is not torch.strided:
        return collate.collate_tensor_fn(tensors)  # It raises PyTorch's error.
    if not is_dense(first):
        return torch.stack(tensors)
    return torch.stack(tensors, out=allocate_tensor((len(tensors), *first.shape), first.dtype))


def set_worker_info(worker_id: int, worker_count: int, seed: int, dataset: Any) -> None:
    """Make this process a worker for `get_worker_info`, and for `default_collate`."""
    worker._worker_info = worker.WorkerInfo(
        id=worker_id, num_workers=worker_count, seed=seed, dataset=dataset
    )
    if collate.default_collate_fn_map.get(torch.Tensor) is collate.collate_tensor_fn:
        collate.default_collate_fn_map[torch.Tensor] = stack_tensors
