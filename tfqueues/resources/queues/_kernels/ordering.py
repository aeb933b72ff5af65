"""Returning a record to a ring whose other records have no serial numbers."""

import cython
from cython.cimports.tfqueues._kernels.storage.containers import RingBuffer
from cython.cimports.tfqueues._kernels.storage.structs import Record


@cython.cfunc
@cython.exceptval(check=False)
def insert_by_serial(
    ring: RingBuffer, record: cython.pointer[Record], serial: cython.longlong
) -> cython.void:
    """Add `record` at the head, behind the records that were returned with a lower `serial`.

    `serial` is negative. The caller holds the lock, and has reserved capacity in `ring`.
    """
    record.serial = serial
    ring.unpop(record)
    for index in range(1, ring.size):
        if ring.get_record(index).serial > serial:
            break
        ring.get_slot(index - 1)[0] = ring.get_record(index)
        ring.get_slot(index)[0] = record
