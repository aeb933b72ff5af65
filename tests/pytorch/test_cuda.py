"""`pin_memory` and `device` on a GPU."""

import itertools

import pytest

from pytorch.cases import MapDataset, torch
from tfqueues.sessions._transfer.cuda import PINNED_MEMORY
from tfqueues.torch import DataLoader

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="There is no GPU."),
]
BATCH_COUNT = 60
DELAY_CYCLES = 20_000_000


def make_loader(**options):
    dataset = MapDataset(2 * BATCH_COUNT, lambda index: (torch.full((200_000,), index // 2), index))
    return DataLoader(dataset, 2, **options)


def assert_numbered(ranges):
    assert [tuple(map(int, pair)) for pair in ranges] == [(n, n) for n in range(BATCH_COUNT)]


@pytest.mark.parametrize("worker_count", [0, 2])
def test_batches_are_pinned(worker_count):
    for values, indices in make_loader(num_workers=worker_count, pin_memory=True):
        assert values.is_pinned()
        assert indices.is_pinned()


def test_segments_are_pinned_in_place_recycled_and_unpinned():
    initial_bytes, addresses = PINNED_MEMORY.pinned_bytes, set()
    for values, _ in make_loader(num_workers=2, pin_memory=True):
        assert PINNED_MEMORY.pinned_bytes > initial_bytes
        addresses.add(values.data_ptr())
    del values
    assert len(addresses) < BATCH_COUNT // 2
    assert PINNED_MEMORY.pinned_bytes <= initial_bytes


@pytest.mark.parametrize("uses_side_stream", [False, True])
@pytest.mark.parametrize("is_persistent", [False, True])
def test_segment_is_not_reused_while_a_delayed_copy_reads_it(uses_side_stream, is_persistent):
    loader = make_loader(num_workers=2, pin_memory=True, persistent_workers=is_persistent)
    stream = torch.cuda.Stream() if uses_side_stream else None
    for _ in range(2):
        ranges = []
        for values, _ in loader:
            with torch.cuda.stream(stream):
                torch.cuda._sleep(DELAY_CYCLES)
                ranges.append(values.to("cuda", non_blocking=True).aminmax())
        torch.cuda.synchronize()
        assert_numbered(ranges)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_device_batches_survive_a_delayed_step(worker_count):
    ranges = []
    for values, indices in make_loader(num_workers=worker_count, device="cuda"):
        assert indices.is_cuda
        torch.cuda._sleep(DELAY_CYCLES)
        ranges.append(values.aminmax())
    assert_numbered(ranges)


def test_fork_and_state_during_a_device_epoch():
    loader = make_loader(num_workers=2, device="cuda")
    iterator = iter(loader)
    ranges = [values.aminmax() for values, _ in itertools.islice(iterator, 20)]
    resumed = make_loader(num_workers=2, device="cuda")
    resumed.load_state_dict(loader.state_dict())
    for batches in resumed, iterator:
        assert_numbered(ranges + [values.aminmax() for values, _ in batches])
