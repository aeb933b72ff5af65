"""Large rows share blocks of memory, and a large put enters its socket without a copy."""

import ctypes
import mmap

import numpy as np
import pytest
from support.owners import run_owner_process, suspend_process
from support.tcp_faults import share_over_tcp

import tfqueues as tfq
from tfqueues.errors import DeadlineExceededError
from tfqueues.remote._client import sample_handle


def make_image_store(capacity=None, **options):
    return tfq.SampleStore(capacity, {"x": ("uint8", (None,))}, {"read": ["x"]}, **options)


def count_resident_bytes(store):
    """Count the resident bytes of the blocks that contain the stored rows."""
    ((_, _, blocks, _), _), lease = store._lease_rows((0, 1, 1000, 1 << 40, True, False), 0)
    [scattered_rows], _ = blocks["x"]
    mincore, page_count = ctypes.CDLL(None).mincore, 0
    for block in {row.base.block for row in scattered_rows.parts if row.base is not None}:
        _, address, size = block.get_pages()
        flags = np.zeros(size // mmap.PAGESIZE, np.uint8)
        assert mincore(ctypes.c_void_p(address), ctypes.c_size_t(size), flags.ctypes) == 0
        page_count += int((flags & 1).sum())
    lease.restore()
    return page_count * mmap.PAGESIZE


@pytest.mark.parametrize("get_interface", [lambda store: store, tfq.share], ids=["local", "shared"])
@pytest.mark.usefixtures("tolerate_pauses")
def test_remaining_rows_do_not_keep_memory_of_freed_rows(get_interface):
    rng, memory_limit = np.random.default_rng(0), 16 << 20
    local_store = make_image_store(memory_limit=memory_limit)
    store, kept_rows = get_interface(local_store), []
    for kept_index in range(16):
        sizes = rng.permutation([10, *rng.integers(300_000, 400_000, 15)])
        rows = [np.full(size, index + 1, np.uint8) for index, size in enumerate(sizes)]
        groups = ["kept" if index == kept_index else "freed" for index in range(16)]
        store.put_samples({"x": rows}, groups, timeout=0)
        store.discard_group("freed")
        kept_rows.append(rows[kept_index])
    unused_bytes = count_resident_bytes(local_store) - store.statistics().nbytes
    assert unused_bytes <= memory_limit // 8 + 4 * 16 * mmap.PAGESIZE
    with store.take_samples("read") as batch:
        assert all(np.array_equal(*pair) for pair in zip(batch["x"], kept_rows, strict=True))


@pytest.mark.parametrize("share", [tfq.share, share_over_tcp])
@pytest.mark.usefixtures("tolerate_pauses")
def test_spliced_put_stores_copy_or_times_out(share):
    store, images = share(make_image_store(4)), np.ones((4, 2 << 20), np.uint8)
    store.put_samples({"x": images}, timeout=0)
    images[...] = 2
    with pytest.raises(DeadlineExceededError, match="capacity"):
        store.put_samples({"x": images}, timeout=0)
    with store.take_samples("read") as batch:
        assert (batch.get_packed("x").values == 1).all()


def test_spliced_put_that_timed_out_stores_nothing(monkeypatch):
    # A put of this size fits in the socket, so the owner can read all of it after the timeout.
    monkeypatch.setattr(sample_handle, "_MIN_SPLICED_PUT_BYTES", 1)
    with run_owner_process(lambda: tfq.share(make_image_store())) as (owner, handle):
        assert handle.size() == 0
        with suspend_process(owner), pytest.raises(DeadlineExceededError):
            handle.put_samples({"x": np.ones((1, 256 << 10), np.uint8)}, timeout=0)
        assert handle.size() == 0


def test_put_that_is_withdrawn_midway_keeps_connection_and_leases():
    with run_owner_process(lambda: tfq.share(make_image_store())) as (owner, handle):
        handle.put_samples({"x": [[1]]})
        with handle.take_samples("read"):
            with suspend_process(owner), pytest.raises(DeadlineExceededError):
                handle.put_samples({"x": np.ones((24, 512 << 10), np.uint8)}, timeout=0)
            assert handle.size() == 1
