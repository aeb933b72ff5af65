"""`Placement`, which stages batches on devices as an engine's tensors."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np

from tfqueues._concurrency.cuda_driver import relax_capture_mode
from tfqueues._kernels.waiting.metrics import Meter
from tfqueues._specs.conversion import Array, as_host_array
from tfqueues._specs.state_dict import State
from tfqueues._specs.tensors import is_numeric, make_aligned_copy
from tfqueues._specs.tree import copy_leaf, map_leaves
from tfqueues._utils.arguments import as_count
from tfqueues.errors import InvalidArgumentError
from tfqueues.resources.queues._kernels.queue import QueueReader
from tfqueues.sessions._batch_source import StagedBatchSource
from tfqueues.sessions._device import Device
from tfqueues.sessions._engines import load_engine
from tfqueues.sessions._engines._base import DeviceCopier, Engine
from tfqueues.sessions._engines._detection import detect_device_engine
from tfqueues.sessions._stream import Stream
from tfqueues.sessions._transfer.batch_transfer import BatchTransfer, DeviceTransfer
from tfqueues.sessions._transfer.copy_policy import (
    COPY_BEFORE_REUSE,
    COPY_EVERYTHING,
    COPY_HOST_ARRAYS,
    COPY_NOTHING,
    CopyPolicy,
    choose_copy_policy,
)
from tfqueues.sessions._transfer.cuda import PINNED_MEMORY, get_cuda_context
from tfqueues.sessions._transfer.host_arrays import find_memory_block
from tfqueues.sessions._transfer.splitting import split_rows


class Placement:
    """An engine and the devices on which its tensors are placed.

    Attributes:
        splits_batches: Whether a staged batch is a list with one shard for each device.
        step_copy_policy: The policy for a batch that a step receives before the caller can
            modify the batch.
    """

    def __init__(self, engine: Engine, devices: list[Device], is_device_list: bool) -> None:
        self.engine = engine
        self.devices = devices
        self.splits_batches = is_device_list and not engine.supports_sharding
        self.step_copy_policy = COPY_NOTHING if engine.has_mutable_inputs else COPY_HOST_ARRAYS
        self._copiers = engine.make_copiers(devices)
        self._has_device_memory = any(copier.has_device_memory for copier in self._copiers)
        uses_cuda = any(device.kind == "cuda" for device in devices)
        self._guard_capture: Callable[[], AbstractContextManager[None]] = (
            relax_capture_mode if uses_cuda else nullcontext
        )
        # Staging for one CPU device is synchronous, so it needs no fence, event or lock.
        self._is_synchronous = not (self.splits_batches or self._has_device_memory or uses_cuda)
        self._is_numpy = engine.name == "numpy"

    def stage_batch(self, batch: Any, policy: CopyPolicy) -> Any:
        """Return `batch` as the engine's tensors, ready for use on the calling thread."""
        if not self._is_synchronous:
            return self.receive_batch(self.send_batch(batch, policy))
        if type(batch) is np.ndarray:
            return self._share_array(self._copiers[0], policy, batch)
        return map_leaves(partial(self._share_leaf, self._copiers[0], policy), batch)

    def stream(
        self,
        batches: Iterable[Any],
        prefetch: int,
        run_step: Callable[[Any], Any] | None = None,
        input_meter: Meter | None = None,
        state: Mapping[str, Any] | None = None,
    ) -> Stream:
        """Return a stream of the staged batches, or of the results of `run_step` on them."""
        prefetch = as_count(prefetch, "prefetch")
        source = StagedBatchSource(batches, self)
        iterator = source.cursor.iterator
        if isinstance(iterator, QueueReader) and not self._has_device_memory:
            prefetch = 0  # Staging is free and the queue is the buffer, so a thread gains nothing.
        if _runs_user_code_in_reader(batches, iterator):
            prefetch = 0  # A thread would share the global random generators with the step.
        source.step_may_write = run_step is not None and not self._has_device_memory
        default_policy = COPY_EVERYTHING if run_step is None else self.step_copy_policy
        source.copy_policy = choose_copy_policy(batches, iterator, prefetch > 0, default_policy)
        if state is not None:
            source.load_state_dict(state)
        receive_batch = BatchTransfer.finish if self._is_synchronous else self.receive_batch
        get_result: Callable[[Any], Any] = (
            receive_batch if run_step is None else lambda sent: run_step(receive_batch(sent))
        )
        return Stream(source, prefetch, get_result, input_meter or Meter("wait for data", "Stream"))

    def get_state_settings(self) -> State:
        """Return the settings that must match for a stream's state to load."""
        return {"parts": len(self._copiers) if self.splits_batches else None}

    def save_batch(self, transfer: BatchTransfer) -> Any:
        """Return a copy of the staged batch in host memory."""

        def copy_to_host(leaf: Any) -> Any:
            is_tensor = self.engine.is_tensor(leaf)
            leaf = self.engine.to_host(leaf) if is_tensor else leaf
            return np.array(leaf) if is_tensor or isinstance(leaf, np.ndarray) else leaf

        return map_leaves(copy_to_host, self.receive_batch(transfer))

    def restore_batch(self, saved_batch: Any) -> BatchTransfer:
        """Stage a batch that `save_batch` returned."""
        return self._send_shards(
            saved_batch if self.splits_batches else [saved_batch], COPY_BEFORE_REUSE
        )

    def send_batch(self, batch: Any, policy: CopyPolicy) -> BatchTransfer:
        """Start to stage `batch`. Any thread can pass the result to `receive_batch`."""
        if self._is_synchronous:
            return BatchTransfer(self.stage_batch(batch, policy))
        if not self.splits_batches:
            return self._send_shards([batch], policy)
        shards = split_rows(map_leaves(self._as_sliceable, batch), len(self._copiers))
        return self._send_shards(shards, policy)

    def receive_batch(self, transfer: BatchTransfer) -> Any:
        """Wait for a staged batch, and return it ready for use on the calling thread."""
        staged_batch = transfer.finish()
        if isinstance(transfer, DeviceTransfer):
            for wait_for_event in transfer.event_waits:
                wait_for_event()
            shards = staged_batch if self.splits_batches else [staged_batch]
            for copier, shard in zip(self._copiers, shards, strict=False):
                if copier.has_device_memory:
                    map_leaves(copier.record_use, shard)
        return staged_batch

    def _send_shards(self, shards: list[Any], policy: CopyPolicy) -> DeviceTransfer:
        transfer = DeviceTransfer(shards)
        started: list[tuple[DeviceCopier, list[Any]]] = [(copier, []) for copier in self._copiers]
        with self._guard_capture():
            try:
                staged_shards = [
                    map_leaves(partial(self._send_leaf, transfer, copier, tensors, policy), shard)
                    for (copier, tensors), shard in zip(started, shards, strict=False)
                ]
            finally:
                transfer.fences += [
                    copier.make_fence(tensors)
                    for copier, tensors in started
                    if copier.has_device_memory
                ]
            if transfer.has_engine_tensors:
                transfer.event_waits += [copier.record_event() for copier in self._copiers]
        transfer.staged_batch = staged_shards if self.splits_batches else staged_shards[0]
        if policy.is_source_reused and transfer.reads_source_memory:
            transfer.finish()
        return transfer

    def _send_leaf(
        self,
        transfer: DeviceTransfer,
        copier: DeviceCopier,
        tensors: list[Any],
        policy: CopyPolicy,
        leaf: Any,
    ) -> Any:
        """Start to stage `leaf`, and append its tensor to `tensors` for the fence."""
        if self.engine.is_tensor(leaf):
            transfer.reads_source_memory = transfer.has_engine_tensors = True
            tensor = self._move_tensor(copier, policy, leaf)
        elif (array := self._as_array(leaf)) is None:
            return copy_leaf(leaf) if policy.copies_arrays else leaf
        elif copier.has_device_memory and is_numeric(array):
            transfer.reads_source_memory |= _needs_copy(array, policy)
            device = copier.device
            if device.kind == "cuda" and (context := get_cuda_context(device.index)):
                tensor = PINNED_MEMORY.start_copy(copier.put_array, array, context)
            else:
                tensor = copier.put_array(array)
        else:
            tensor = self._share_array(copier, policy, array)
        tensors.append(tensor)
        return tensor

    def _share_leaf(self, copier: DeviceCopier, policy: CopyPolicy, leaf: Any) -> Any:
        """Stage `leaf` for a device that uses host memory."""
        if type(leaf) is np.ndarray:
            return self._share_array(copier, policy, leaf)
        if self.engine.is_tensor(leaf):
            return self._move_tensor(copier, policy, leaf)
        if (array := self._as_array(leaf)) is None:
            return copy_leaf(leaf) if policy.copies_arrays else leaf
        return self._share_array(copier, policy, array)

    def _share_array(self, copier: DeviceCopier, policy: CopyPolicy, array: Array) -> Any:
        """Return a tensor that shares the memory of `array`, or of a copy if `policy` needs one."""
        if policy.copies_arrays and _needs_copy(array, policy):
            # NumPy needs no extra alignment, which costs more than copying a small array.
            is_plain_copy = self._is_numpy and array.dtype.isnative
            array = array.copy() if is_plain_copy else make_aligned_copy(array)
        return copier.put_array(array)

    def _move_tensor(self, copier: DeviceCopier, policy: CopyPolicy, tensor: Any) -> Any:
        moved = copier.move_tensor(tensor)
        if policy.copies_tensors and (moved is tensor or not copier.has_device_memory):
            return self.engine.copy_tensor(moved)
        return moved

    def _as_array(self, leaf: Any) -> Any:
        """Return None for a leaf that the step receives unconverted, such as a data frame."""
        if self._is_numpy and isinstance(leaf, (np.ndarray, np.generic)):
            return leaf if type(leaf) is np.ndarray else None
        if isinstance(leaf, (np.number, np.bool_)) or hasattr(type(leaf), "__dlpack__"):
            return as_host_array(leaf)
        return None

    def _as_sliceable(self, leaf: Any) -> Any:
        is_opaque = self.engine.is_tensor(leaf) and not hasattr(leaf, "__getitem__")
        return self.engine.to_host(leaf) if is_opaque else leaf


def _runs_user_code_in_reader(batches: Any, iterator: Any) -> bool:
    """Return whether a `Loader` or a `DataLoader` calls its dataset or sampler during `next`."""
    is_in_process_data_loader = getattr(batches, "num_workers", None) == 0
    return is_in_process_data_loader or getattr(iterator, "_runs_user_code", False)


def _needs_copy(array: Array, policy: CopyPolicy) -> bool:
    return policy.copies_arrays and (policy.copies_slabs or find_memory_block(array) is None)


def is_list_argument(value: Any) -> bool:
    # TensorFlow's device objects are named tuples.
    return isinstance(value, list | tuple) and not hasattr(value, "_fields")


def as_list(value: Any, parameter_name: str) -> list[Any]:
    """Convert an argument that is None, a single value or a non-empty list to a list."""
    if not is_list_argument(value):
        return [] if value is None else [value]
    if not value:
        raise InvalidArgumentError(f"{parameter_name} must not be an empty list.")
    return list(value)


def make_placement(device: Any, engine: str | None) -> Placement:
    """Return the placement for the `device` and `engine` arguments of a public function."""
    requested_devices = as_list(device, "device")
    adapter = load_engine(detect_device_engine(requested_devices) if engine is None else engine)
    devices = list(map(adapter.find_device, requested_devices)) or [adapter.get_default_device()]
    return Placement(adapter, devices, is_list_argument(device))
