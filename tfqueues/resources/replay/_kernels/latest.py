"""The store of `Latest`, which holds the newest value as read-only arrays that readers share.

Once a handle on this machine has asked for a large value, the arrays of that and all later values
are in a sealed file, which each reader maps.
"""

from __future__ import annotations

import copy
import threading

import cython
import cython.cimports.numpy as cnp
from cython.cimports.libc.math import INFINITY
from cython.cimports.tfqueues._kernels.storage.column import Column, write_components
from cython.cimports.tfqueues._kernels.storage.gather import read_component
from cython.cimports.tfqueues._kernels.storage.layout import Layout, free_record
from cython.cimports.tfqueues._kernels.storage.structs import REFERENCE, SLAB, Record
from cython.cimports.tfqueues._kernels.waiting.resource import (
    BroadcastResource,
    ConditionWait,
    to_count,
)

from tfqueues._specs.element import infer_spec
from tfqueues._specs.padding import make_padding
from tfqueues.errors import OutOfRangeError, ProducerError

cnp.import_array()

# A smaller value is copied to each reader through the connection's reusable memory.
MIN_FILE_BYTES = cython.declare(cython.Py_ssize_t, 4 << 20)


@cython.final
@cython.cclass
class LatestStore(BroadcastResource):
    """The newest value of a `Latest`, and its version."""

    # None until the first value defines the spec.
    layout: Layout
    leaves: list
    version = cython.declare(cython.Py_ssize_t, visibility="readonly")
    # The `SealedArrays` that has the slab components of `leaves`, or None.
    file: object
    # That of the previous version, whose file the next `publish` reuses, or None.
    superseded_file: object
    # That class, from the first request for a file on. Until then None.
    file_class: object
    file_lock: object

    def __cinit__(self) -> None:
        self.file_lock = threading.RLock()

    def publish(self, value: object, loaded_version: object = None) -> int:
        """Store a copy of `value` as `loaded_version`, or as the next version if that is None."""
        explicit_version: cython.Py_ssize_t = (
            0 if loaded_version is None else to_count(loaded_version, "version", 1)
        )
        layout: Layout = self.layout
        if layout is None:
            spec = infer_spec(self.display_name, value, list_is_array=True, infers_objects=True)
            layout = Layout(spec, make_padding(spec), self.lock)
        file_class = self.file_class
        leaves: list = _copy_leaves(layout, value, file_class is None)
        file = None
        if file_class is not None:
            file = _move_to_file(layout, leaves, file_class, self.take_superseded_file())
        with cython.critical_section(self.lock):
            is_closed: cython.bint = self.closed
            has_other_layout: cython.bint = self.layout is not None and self.layout is not layout
            # The result is a Python int, which is allocated before the first change.
            version: object = explicit_version or self.version + 1
            if not (is_closed or has_other_layout):
                self.layout, self.version = layout, version
                # The old value is freed with the local variable, after the lock is released.
                self.leaves, leaves = leaves, self.leaves
                self.file, self.superseded_file, file = file, self.file, self.superseded_file
                self.notify()
        if has_other_layout:  # Another thread has published the first value meanwhile.
            return self.publish(value, loaded_version)
        if is_closed:
            raise self.make_closed_error()
        self.send_wakeups()
        return version

    @cython.cfunc
    def take_superseded_file(self) -> object:
        with cython.critical_section(self.lock):
            file, self.superseded_file = self.superseded_file, None
        return file

    def get(self, newer_than: object, timeout: object, convert: object = None) -> object:
        """Return the version and the value, with `convert` applied to the value unless None."""
        call: LatestGetCall = self.make_get_call(newer_than)
        call.convert = convert
        return call.run(timeout)

    def export(self, newer_than: object, timeout: object, file_class: object) -> object:
        """Return the version, the value, and the location of its file or None.

        With a location, the value has an extent instead of each array that is in the file.
        """
        call: LatestGetCall = self.make_get_call(newer_than)
        call.is_export, call.file_class = True, file_class
        return call.run(timeout)

    @cython.cfunc
    def make_get_call(self, newer_than: object) -> LatestGetCall:
        call: LatestGetCall = LatestGetCall.__new__(LatestGetCall)
        call.resource = call.store = self
        call.wait_queue = self.consumers
        call.newer_than = to_count(newer_than, "newer_than", 0)
        return call

    @cython.cfunc
    @cython.exceptval(-1)
    def start_using_files(self, file_class: object) -> cython.int:
        """Move the current value to a file, and make `publish` write later values to files."""
        with self.file_lock:  # Concurrent readers wait for one copy.
            with cython.critical_section(self.lock):
                self.file_class = file_class
                old_leaves: list = self.leaves if self.file is None else None
            if old_leaves is not None:
                leaves: list = old_leaves[:]
                file = _move_to_file(self.layout, leaves, file_class, None)
                with cython.critical_section(self.lock):
                    if self.leaves is old_leaves:
                        self.leaves, self.file = leaves, file
        return self.layout.retire()

    def clear(self) -> None:
        """Drop the value, and reset the version to 0."""
        with cython.critical_section(self.lock):
            leaves, self.leaves = self.leaves, None
            file, self.file = self.file, None
            self.version = 0
        del leaves, file
        self.take_superseded_file()

    @cython.cfunc
    @cython.exceptval(-1)
    def after_close(self) -> cython.int:
        self.take_superseded_file()
        return 0 if self.layout is None else self.layout.retire()

    def count_blocked_readers(self) -> int:
        return self.consumers.count


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _holds_objects(column: Column) -> cython.bint:
    """Return whether `column` references Python objects that may be mutable."""
    return column.holds_references and column.string_type is None


@cython.cfunc
def _copy_objects(column: Column, leaf: object) -> object:
    if column.storage == REFERENCE:
        return copy.deepcopy(leaf)
    # `ndarray.__deepcopy__` crashes on an object array when an allocation fails.
    items = leaf.flatten()
    for index in range(len(items)):
        items[index] = copy.deepcopy(items[index])
    return items.reshape(leaf.shape)


@cython.cfunc
def _copy_leaves(layout: Layout, value: object, copies_slabs: cython.bint) -> list:
    """Validate `value`, and return copies of its leaves, with the arrays read-only.

    Without `copies_slabs`, the large arrays are only converted, and may be the caller's.
    """
    values: tuple = (value,) if layout.tree.container is None else layout.tree.flatten(value)
    record: cython.pointer[Record] = layout.new_record()
    leaves: list = []
    column: Column
    try:
        write_components(layout.columns, record, values)
        if copies_slabs:
            with cython.critical_section(layout.lock):
                layout.claim_rows(record, 1, 0)
            layout.fill_rows(cython.address(record), 1)
        for column in layout.columns:
            if column.storage == SLAB and not copies_slabs:
                leaves.append(column.as_array(cython.cast(object, column.get_cell(record).source)))
                continue
            leaf = read_component(column, record)
            leaves.append(_copy_objects(column, leaf) if _holds_objects(column) else leaf)
            if column.storage != REFERENCE and column.rank:
                leaves[len(leaves) - 1].setflags(False)
    finally:
        free_record(record)
    return leaves


@cython.cfunc
def _move_to_file(layout: Layout, leaves: list, file_class: object, superseded: object) -> object:
    """Write the slab components of `leaves` to a file, and replace them with its views."""
    arrays: dict = {}
    for index in range(len(leaves)):
        if cython.cast(Column, layout.columns[index]).storage == SLAB:
            arrays[index] = leaves[index]
    file = file_class(arrays, superseded)
    for key, view in file.make_views().items():
        leaves[key] = view
    return file


@cython.final
@cython.cclass
class LatestGetCall(ConditionWait):
    """Waits for a version greater than `newer_than`."""

    store: LatestStore
    newer_than: cython.Py_ssize_t
    convert: object
    is_export: cython.bint
    # None unless the caller can map a file.
    file_class: object
    version: cython.Py_ssize_t
    leaves: list
    file: object

    @cython.cfunc
    @cython.exceptval(-1)
    def prepare(self) -> cython.int:
        store: LatestStore = self.store
        if (
            self.file_class is not None
            and store.file is None
            and store.version > self.newer_than
            and store.layout.slab_bytes >= MIN_FILE_BYTES
        ):
            store.start_using_files(self.file_class)
        return 0

    @cython.cfunc
    @cython.exceptval(check=False)
    def get_ready_time(self) -> cython.double:
        return 0 if self.store.version > self.newer_than or self.store.closed else INFINITY

    @cython.cfunc
    @cython.exceptval(-1)
    def commit(self) -> cython.int:
        self.version = self.store.version
        if self.version > self.newer_than:
            self.leaves = self.store.leaves
            if self.file_class is not None:
                self.file = self.store.file
        return True

    @cython.cfunc
    def describe_wait_condition(self) -> str:
        return f"for a version newer than {self.newer_than} (current version: {self.store.version})"

    @cython.ccall
    def result(self) -> object:
        store: LatestStore = self.store
        if self.leaves is None:
            if store.failure is not None:
                message = f"{store.display_name}: the publisher failed with {store.failure!r}."
                raise ProducerError(message) from store.failure
            raise OutOfRangeError(f"{store.display_name} was closed at version {self.version}.")
        # Each reader gets its own views, so that changing a shape affects no other reader.
        views: list = self.leaves[:]
        for index in range(len(views)):
            column: Column = cython.cast(Column, store.layout.columns[index])
            if _holds_objects(column):
                views[index] = _copy_objects(column, views[index])
            elif column.rank:
                views[index] = views[index][...]
        if self.file is not None:
            for key, extent in self.file.extents.items():
                views[key] = extent
        value = store.layout.tree.build(views)
        if self.is_export:
            return self.version, value, None if self.file is None else self.file.location
        return self.version, value if self.convert is None else self.convert(value)
