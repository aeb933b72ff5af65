"""`RecordInput`."""

import gc
import itertools

import pytest
from support.records import corrupt_byte, make_numbered_records, write_records
from support.waiting import list_worker_threads, wait_until

from tfqueues.errors import CancelledError, DataLossError, NotFoundError, OutOfRangeError
from tfqueues.records import RecordInput


@pytest.fixture
def records(tmp_path):
    parts = {
        "a": make_numbered_records(2500, "a"),
        "b": make_numbered_records(7, "b"),
        "c": [],
        "d": make_numbered_records(1493, "d"),
    }
    for name, part in parts.items():
        write_records(tmp_path / name, part)
    return [record for part in parts.values() for record in part]


def read_records(count, *args, **options):
    with RecordInput(*args, **options) as source:
        return list(itertools.islice(itertools.chain.from_iterable(source), count))


@pytest.mark.parametrize(("buffer_size", "parallelism"), [(1, 1), (100, 3), (10**6, 16)])
def test_each_epoch_has_every_record_once(tmp_path, records, buffer_size, parallelism):
    actual = read_records(12000, tmp_path / "*", 77, buffer_size, parallelism)
    epochs = [actual[start : start + 4000] for start in (0, 4000, 8000)]
    assert all(sorted(epoch) == records for epoch in epochs)
    assert buffer_size == 1 or epochs[0] != epochs[1]


@pytest.mark.parametrize("parallelism", [1, 3])
def test_seed_determines_order(tmp_path, records, parallelism):
    first, repeated, other = (
        read_records(9000, tmp_path / "*", 50, 200, parallelism, seed=seed) for seed in (0, 0, 1)
    )
    assert first == repeated != other


def test_shift_ratio_rotates_file_order(tmp_path):
    for name in "abcd":
        write_records(tmp_path / name, [name])
    unshifted, shifted, ignored = (
        read_records(4, tmp_path / "*", shift_ratio=ratio, seed=5) for ratio in (0, 0.3, 1.5)
    )
    assert shifted == unshifted[1:] + unshifted[:1]
    assert ignored == unshifted


def test_records_are_assigned_to_batches_round_robin(tmp_path):
    path = write_records(tmp_path / "a", "uvwxyz", "ZLIB")
    with RecordInput(path, 3, batches=2, compression_type=1) as source:
        assert [b"".join(batch) for batch in source.get_yield_op()] == [b"uwy", b"vxz"]
    with RecordInput(path, 0, compression_type="ZLIB") as source:
        assert source.get_yield_op().shape == (0,)


def test_pattern_string_is_split_at_commas(tmp_path, records):
    assert sorted(read_records(1500, f"{tmp_path}/b,{tmp_path}/[cd]", 100)) == records[2500:]


def test_invalid_arguments_and_empty_files_raise(tmp_path):
    empty = write_records(tmp_path / "empty", [])
    with pytest.raises(NotFoundError):
        RecordInput(tmp_path / "*.nothing")
    for option in "buffer_size", "parallelism", "batches":
        with pytest.raises(ValueError, match=option):
            RecordInput(empty, **{option: 0})
    with pytest.raises(OutOfRangeError, match="no records"), RecordInput(empty) as source:
        source.get_yield_op(timeout=10)


def test_corruption_error_follows_valid_records_and_persists(tmp_path):
    corrupt_byte(write_records(tmp_path / "a", make_numbered_records(10)), 6 * 20 + 13)
    with RecordInput(tmp_path / "a", 3, buffer_size=100) as source:
        assert sorted([*next(source), *next(source)]) == make_numbered_records(6)
        for _ in range(2):
            with pytest.raises(DataLossError, match="offset 120"):
                source.get_yield_op()


def test_close_and_garbage_collection_stop_threads(tmp_path, records):
    closed, dropped = (RecordInput(tmp_path / "*", 4, parallelism=3) for _ in range(2))
    assert len(next(closed)) == len(next(dropped)) == 4
    closed.close()
    with pytest.raises(CancelledError, match="closed"):
        closed.get_yield_op()
    del dropped
    gc.collect()
    wait_until(lambda: not list_worker_threads())
