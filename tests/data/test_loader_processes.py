"""`Loader` with worker processes: isolation, random numbers and PyTorch's iterable datasets."""

import itertools
import multiprocessing
import os
import random
import signal
import threading
from functools import partial

import numpy as np
import pytest
from support.comparison import assert_same

import tfqueues as tfq
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError, ProducerError
from tfqueues.runners._processes.seeding import _view_mt19937_key

pytestmark = pytest.mark.filterwarnings("ignore:os.fork")
SCALE = 1


def collect_elements(batches):
    return [element for batch in batches for element in batch.tolist()]


class UnpicklableDataset:
    size = 1

    def __init__(self):
        self.lock, self.offset = threading.Lock(), multiprocessing.Value("i", 3)
        self.opener_id = None

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.opener_id = self.opener_id or os.getpid()
        return np.full(self.size, index * SCALE + self.offset.value), self.opener_id


def test_workers_are_isolated_and_see_changes_before_each_epoch(monkeypatch):
    loader = tfq.Loader(dataset := UnpicklableDataset(), batch_size=2, workers=2)
    values, opener_ids = zip(*loader, strict=True)
    assert collect_elements(values) == [[3], [4], [5], [6]]
    assert len(set(collect_elements(opener_ids)) - {os.getpid()}) == 2
    assert dataset.opener_id is None
    monkeypatch.setitem(globals(), "SCALE", 10)
    dataset.size = 2
    assert next(iter(loader))[0].tolist() == [[3, 3], [13, 13]]


def test_processes_argument_alone_starts_one_worker():
    [process_ids] = tfq.Loader(range(1), lambda _: os.getpid(), processes=True)
    assert process_ids[0] != os.getpid()


def test_spawned_workers_persist_and_receive_changes():
    with tfq.Loader([1], lambda number: (number, os.getpid()), processes="spawn") as loader:
        [first] = loader
        loader.dataset[0] = 2
        [second] = loader
    assert (first[0][0], second[0][0], first[1][0]) == (1, 2, second[1][0])
    assert not multiprocessing.active_children()


def test_function_that_uses_jax_does_not_run_in_a_fork():
    jax = pytest.importorskip("jax")
    parent_marker = object()

    def is_inherited(_):
        import builtins

        return hasattr(builtins, "parent_marker")

    class JaxFunction:
        def __call__(self, item):
            return jax.__name__ and is_inherited(item)

        def __reduce__(self):  # The worker then need not import JAX, which takes seconds.
            return partial, (is_inherited,)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("builtins.parent_marker", parent_marker, raising=False)
        with tfq.Loader(range(1), JaxFunction(), workers=1) as loader:
            assert collect_elements(loader) == [False]


def test_killed_worker_raises_with_the_signal_name():
    loader = tfq.Loader(range(9), lambda _: os.kill(os.getpid(), signal.SIGKILL), workers=2)
    with pytest.raises(ProducerError, match="SIGKILL"):
        list(loader)


def test_unpicklable_item_raises_after_the_earlier_batches():
    batches = iter(tfq.Loader(iter([1, threading.Lock()]), id, workers=1))
    next(batches)
    with pytest.raises(ProducerError, match="cannot pickle"):
        next(batches)


class AugmentedDataset:
    def __init__(self):
        self.transforms = [{"generator": np.random.default_rng(0)}, random.Random(0).random]

    def __len__(self):
        return 12

    def __getitem__(self, index):
        own_draws = self.transforms[0]["generator"].random(), self.transforms[1]()
        return [np.random.rand(), random.random(), *own_draws]


@pytest.mark.parametrize("seed", [None, 0])
def test_generators_never_repeat_and_resume_with_any_worker_count(seed):
    first = tfq.Loader(AugmentedDataset(), batch_size=2, workers=2, seed=seed)
    draws = collect_elements(first)
    draws += collect_elements([next(batches := iter(first))])
    second = tfq.Loader(AugmentedDataset(), batch_size=2, workers=1)
    second.load_state_dict(first.state_dict())
    remaining = collect_elements(batches)
    assert collect_elements(second) == remaining
    assert len(np.unique(draws + remaining)) == 2 * 12 * 4


@pytest.mark.parametrize("generator_type", [np.random.MT19937, np.random.PCG64])
def test_numpy_numbers_of_a_batch_do_not_depend_on_earlier_batches(generator_type, request):
    request.addfinalizer(partial(np.random.set_bit_generator, np.random.get_bit_generator()))
    np.random.set_bit_generator(generator_type())
    # An odd number of draws leaves a cached normal deviate. 1001 of them use the whole state.
    first, second = (tfq.Loader(range(3), lambda _: np.random.randn(1001), workers=1) for _ in "12")
    next(batches := iter(first))
    second.load_state_dict(first.state_dict())
    remaining = collect_elements(batches)
    assert collect_elements(second) == remaining
    assert len(np.unique(remaining)) == 2 * 1001


def test_key_written_to_mt19937_memory_equals_key_set_through_numpy():
    written, expected = np.random.MT19937(0), np.random.MT19937(0)
    key = np.random.default_rng(0).integers(1 << 32, size=624, dtype=np.uint32)
    _view_mt19937_key(written).raw = key.tobytes()
    state = expected.state
    state["state"]["key"] = key
    expected.state = state
    np.testing.assert_equal(written.state, expected.state)
    np.testing.assert_equal(written.random_raw(2000), expected.random_raw(2000))


class TestWithTorch:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    @pytest.fixture
    def make_stream(self, torch):
        class Stream(torch.utils.data.IterableDataset):
            """Yields numbers with the ID of the reading process and a random number."""

            def __init__(self, count, is_split):
                self.count, self.is_split, self.position = count, is_split, 0

            def __iter__(self):
                numbers = range(self.count)
                if self.is_split and (info := torch.utils.data.get_worker_info()):
                    numbers = numbers[info.id :: info.num_workers]
                while self.position < len(numbers):
                    self.position += 1
                    yield numbers[self.position - 1], os.getpid(), torch.rand(())

            def state_dict(self):
                return {"position": self.position}

            def load_state_dict(self, state):
                self.position = state["position"]

        return Stream

    def test_manual_seed_fixes_the_workers_random_numbers(self, torch):
        def draw_numbers(seed):
            torch.manual_seed(seed)
            return collect_elements(tfq.Loader(range(8), lambda _: torch.rand(()), 2, workers=2))

        assert draw_numbers(0) == draw_numbers(0) != draw_numbers(1)

    def test_map_style_dataset_has_worker_info(self, torch):
        def describe_worker(_):
            info = torch.utils.data.get_worker_info()
            return [info.id, info.num_workers, len(info.dataset)]

        loader = tfq.Loader(range(2), describe_worker, workers=2)
        assert collect_elements(loader) == [[0, 2, 2], [1, 2, 2]]

    @pytest.mark.parametrize("count", [1, 11])
    def test_split_iterable_dataset_matches_torch_data_loader(self, torch, make_stream, count):
        actual = list(tfq.Loader(make_stream(count, True), batch_size=2, workers=2))
        expected = list(torch.utils.data.DataLoader(make_stream(count, True), 2, num_workers=2))
        assert [batch[0].tolist() for batch in actual] == [batch[0].tolist() for batch in expected]
        assert len({batch[1][0].item() for batch in actual} - {os.getpid()}) == min(count, 2)
        assert len(torch.cat([batch[2] for batch in actual]).unique()) == count

    def test_unsplit_iterable_dataset_is_read_once_and_fn_runs_in_parallel(self, make_stream):
        def add_process_id(item):
            return [*item[:2], os.getpid()]

        rows = np.array(
            collect_elements(tfq.Loader(make_stream(20, False), add_process_id, workers=2))
        )
        assert rows[:, 0].tolist() == list(range(20))
        assert [len(set(column) - {os.getpid()}) for column in rows.T[1:]] == [1, 2]
        batches = list(tfq.Loader(make_stream(5, False), batch_size=2, workers=2))
        assert collect_elements(batch[0] for batch in batches) == list(range(5))

    @pytest.mark.parametrize(("is_split", "shuffle"), [(True, False), (True, True), (False, False)])
    def test_iterable_dataset_resumes_exactly(self, make_stream, is_split, shuffle):
        def make_loader():
            def add_noise(item, rng):
                return item[0] + item[2].item() / 4 + rng.random() / 4

            options = {"workers": 2, "seed": 0, "shuffle": shuffle, "shuffle_buffer": 3}
            return tfq.Loader(make_stream(21, is_split), add_noise, 2, **options)

        expected = collect_elements(make_loader())
        assert sorted(map(int, expected)) == list(range(21))
        loader, received, states = make_loader(), [], []
        for batch in loader:
            received += batch.tolist()
            states.append((len(received), loader.state_dict()))
        assert received == expected
        for count, state in states[0], states[6], states[-1]:
            resumed = make_loader()
            resumed.load_state_dict(state)
            assert collect_elements(resumed) == expected[count:]

    def test_state_of_split_dataset_requires_the_same_worker_count(self, make_stream):
        next(batches := iter(loader := tfq.Loader(make_stream(9, True), workers=2)))
        with pytest.raises(InvalidArgumentError, match="requires workers=2"):
            tfq.Loader(make_stream(9, True), workers=3).load_state_dict(loader.state_dict())
        batches.close()

    def test_state_of_unsplit_dataset_loads_without_workers(self, make_stream):
        next(batches := iter(loader := tfq.Loader(make_stream(9, False), workers=2)))
        resumed = tfq.Loader(make_stream(9, False))
        resumed.load_state_dict(loader.state_dict())
        assert_same(*([batch[0].item() for batch in source] for source in (resumed, batches)))

    def test_dataset_without_state_cannot_be_resumed_and_keeps_running(self, torch):
        class Counter(torch.utils.data.IterableDataset):
            def __iter__(self):
                return itertools.count()

        next(batches := iter(loader := tfq.Loader(Counter(), workers=1)))
        with pytest.raises(FailedPreconditionError, match="cannot be resumed"):
            loader.state_dict()
        assert collect_elements(itertools.islice(batches, 5)) == [1, 2, 3, 4, 5]

    def test_break_closes_the_generator_of_an_iterable_dataset(self, torch, tmp_path):
        class Stream(torch.utils.data.IterableDataset):
            def __iter__(self):
                try:
                    yield from itertools.count()
                finally:
                    (tmp_path / "closed").touch()

        for _ in tfq.Loader(Stream(), workers=1):
            break
        assert (tmp_path / "closed").exists()
