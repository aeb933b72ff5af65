"""`Loader`: epochs, sources, samplers and failing items."""

import gc
import io
import itertools
import multiprocessing
import queue
import threading
import time
import weakref

import numpy as np
import pytest
from support.comparison import assert_same
from support.queues import make_int_queue
from support.scripts import run_script
from support.waiting import TIMEOUT_SECONDS, list_worker_threads, wait_until

import tfqueues as tfq
from tfqueues._specs.tree import map_leaves
from tfqueues.errors import FailedPreconditionError, InvalidArgumentError, ProducerError


class IterableSource:
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(range(self.count))


for_all_source_types = pytest.mark.parametrize(
    "source", [range, IterableSource], ids=["map-style", "iterable"]
)
WORKER_OPTIONS = {
    "caller": {},
    "threads": {"workers": 2, "processes": False},
    "processes": {"workers": 2},
}
for_all_worker_types = pytest.mark.parametrize(
    "options", WORKER_OPTIONS.values(), ids=WORKER_OPTIONS
)
pytestmark = pytest.mark.filterwarnings("ignore:os.fork")


@pytest.fixture(autouse=True)
def assert_no_leaked_workers():
    def list_workers():
        return list_worker_threads() or multiprocessing.active_children()

    yield
    if list_workers():
        gc.collect()
    wait_until(lambda: not list_workers())


def collect_elements(loader):
    return np.concatenate(list(loader)).tolist()


def add_noise(item, rng):
    return item + rng.random()


@for_all_source_types
@for_all_worker_types
@pytest.mark.parametrize(("count", "drop_last"), [(0, False), (6, True), (7, False), (7, True)])
def test_every_epoch_yields_all_items_in_order(source, options, count, drop_last):
    loader = tfq.Loader(source(count), lambda number: -number, 3, drop_last=drop_last, **options)
    expected = [[0, -1, -2], [-3, -4, -5], [-6]][: (count + 2 * (not drop_last)) // 3]
    for _ in range(2):
        assert [batch.tolist() for batch in loader] == expected
    assert source is IterableSource or len(loader) == len(expected)


@for_all_source_types
def test_seed_determines_order_and_rng_for_any_worker_count(source):
    def run_two_epochs(workers, batch_size, seed=5):
        options = {"workers": workers, "shuffle": True, "seed": seed, "shuffle_buffer": 50}
        loader = tfq.Loader(source(200), add_noise, batch_size, **options)
        first, second = collect_elements(loader), collect_elements(loader)
        loader.set_epoch(1)
        assert collect_elements(loader) == second
        return first, second

    first, second = run_two_epochs(0, 8)
    assert (first, second) == run_two_epochs(2, 3) != run_two_epochs(0, 8, seed=6)
    assert sorted(map(int, first)) == list(range(200)) != list(map(int, first))
    assert list(map(int, first)) != list(map(int, second))
    assert len({value % 1 for value in first + second}) == 400


def test_rng_depends_on_index_and_occurrence():
    sequential = collect_elements(tfq.Loader(range(3), add_noise, seed=0))
    sampled = collect_elements(tfq.Loader(range(3), add_noise, seed=0, sampler=[2, 0, 2]))
    assert sampled[:2] == [sequential[2], sequential[0]]
    assert sampled[2] != sampled[0]


def test_threads_are_reused_and_early_break_leaves_no_stale_batches():
    barrier, threads = threading.Barrier(3), set()

    def compute(index):
        if index in (0, 4, 8):
            barrier.wait(TIMEOUT_SECONDS)
            threads.add(threading.current_thread())
        return index

    with tfq.Loader(range(5000), compute, 4, workers=3, processes=False) as loader:
        for _ in range(3):
            assert next(iter(loader)).tolist() == [0, 1, 2, 3]
        assert collect_elements(loader) == list(range(5000))
        assert len(threads) == len(list_worker_threads()) == 3
    assert not list_worker_threads()


@for_all_worker_types
def test_close_during_epoch_raises_producer_error(options):
    with tfq.Loader(range(10**9), batch_size=1000, **options) as loader:
        batches = iter(loader)
        next(batches)
    with pytest.raises(ProducerError, match="was closed"):
        list(batches)


def test_loader_works_in_forked_child():
    result = run_script(
        """
        import os, tfqueues as tfq
        loader = tfq.Loader(range(9), batch_size=3)
        list(loader)
        if os.fork():
            os.wait()
        else:
            print(len(list(loader)))
        """
    )
    assert result.stdout == "3\n", result.stderr


@for_all_worker_types
def test_two_epochs_can_run_concurrently(options):
    loader = tfq.Loader(range(3000), batch_size=1000, **options)
    assert [(first == second).all() for first, second in zip(loader, loader, strict=True)] == [
        True
    ] * 3


def fail_at(failing_numbers, error_type=OSError):
    def check_number(number):
        if number in failing_numbers:
            raise error_type(f"number={number}")
        return number

    return check_number


@for_all_source_types
@for_all_worker_types
@pytest.mark.parametrize("error_type", [OSError, StopIteration])
def test_error_replaces_its_batch_and_epoch_can_continue(source, options, error_type):
    batches = iter(tfq.Loader(source(8), fail_at({0, 5}, error_type), 2, **options))
    outcomes = []
    for _ in range(4):
        try:
            outcomes.append(next(batches).tolist())
        except ProducerError as error:
            outcomes.append((str(error).split(" failed")[0], type(error.__cause__)))
    failures = [(f"Loader: item {index}", error_type) for index in (0, 5)]
    assert outcomes == [failures[0], [2, 3], failures[1], [6, 7]]
    assert list(batches) == []


def test_state_after_error_retries_the_failed_batch():
    failing_numbers = {3}
    loader = tfq.Loader(range(6), fail_at(failing_numbers), 2)
    with pytest.raises(ProducerError):
        list(loader)
    failing_numbers.clear()
    loader.load_state_dict(loader.state_dict())
    assert collect_elements(loader) == [2, 3, 4, 5]


@for_all_source_types
@for_all_worker_types
def test_failing_items_are_skipped_and_counted_on_request(source, options, caplog):
    loader = tfq.Loader(source(7), fail_at({0, 2, 3}), 2, on_error="skip", **options)
    assert [batch.tolist() for batch in loader] == [[1], [4, 5], [6]]
    assert (loader.skipped_count, loader.statistics().items) == (3, 4)
    assert "item 3, which failed with OSError('number=3')" in caplog.text


@for_all_worker_types
def test_source_error_ends_the_epoch_without_a_short_batch(options):
    batches = iter(tfq.Loader(map(fail_at({3}), range(9)), abs, 2, on_error="skip", **options))
    assert next(batches).tolist() == [0, 1]
    for _ in range(2):
        with pytest.raises(ProducerError, match="number=3"):
            next(batches)


def test_failing_elements_of_a_dataset_are_skipped_and_counted():
    dataset = tfq.data.Dataset.range(6).map(fail_at({1, 5}))
    loader = tfq.Loader(dataset, fail_at({2}), 2, on_error="skip")
    assert (collect_elements(loader), loader.skipped_count) == ([0, 3, 4], 3)


def test_packed_rows_get_the_fields_of_a_dataset_batch():
    documents = tfq.data.Dataset.from_list([np.arange(1, 2 + index % 5) for index in range(12)])
    rows = documents.pack_sequences(8, for_transformers=True)
    assert_same(list(tfq.Loader(rows, batch_size=2)), list(rows.batch(2)))


def test_image_directory_is_shuffled_as_a_whole_and_resumes(tmp_path):
    for label, index in itertools.product("ab", range(10)):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{index}.png").write_bytes(b"%d" % index)
    options = {"batch_size": 10, "shuffle": True, "shuffle_buffer": 1, "seed": 0}
    first, second = (
        tfq.Loader(tfq.data.read_image_directory(tmp_path), **options) for _ in range(2)
    )
    batches = iter(first)
    assert set(next(batches)["label"]) == {0, 1}
    second.load_state_dict(first.state_dict())
    assert_same(list(second), list(batches))


@for_all_worker_types
def test_break_releases_the_iterator_of_the_source(options):
    class Source:
        def __iter__(self):
            iterators.add(iterator := (number for number in range(100)))
            return iterator

    iterators = weakref.WeakSet()
    loader = tfq.Loader(Source(), abs, **options)
    next(iter(loader))
    wait_until(lambda: not iterators)


@pytest.mark.parametrize("has_stream", [False, True])
def test_version_0_1_state_of_an_iterable_resumes_without_repeating_fn(has_stream):
    def make_pair(number):
        return {"value": -number, "name": str(number)}

    # That version stored the state of its feed, or of its stream to the device.
    source, stored_items = tfq.data.Dataset.range(12), tfq.FIFOQueue.like(make_pair(0), 5)
    with tfq.feed(stored_items, source, make_pair) as feed:
        batches = stored_items.batches(2)
        batches = tfq.prefetch_to_device(batches, engine="numpy") if has_stream else batches
        next(batches)
        wait_until(lambda: len(stored_items) == 5)
        position = (batches if has_stream else feed).state_dict()
    loader = tfq.Loader(source, make_pair, 2)
    contents = {"epoch": 0, "given": 2, "keyed": False, "order": None, "iterable": position}
    contents |= {"seed": 1, "told": None, "history": None}
    loader.load_state_dict(loader.state_dict() | {"contents": contents})
    first_batch = next(resumed := iter(loader))
    loader.load_state_dict(loader.state_dict())
    resumed.close()
    assert_same([first_batch, *loader], list(loader)[1:])


def test_state_can_precede_batches_that_a_consumer_has_read_ahead():
    loader = tfq.Loader(tfq.data.Dataset.range(6), batch_size=2)
    batches = list(loader)
    state = loader._get_state(pending_batches=batches[-1:])
    loader.load_state_dict(state)
    assert (collect_elements(loader), loader.epoch) == ([4, 5], 1)


def test_break_restores_elements_if_the_source_has_failed_ahead():
    def read_first_batch():
        batches = iter(tfq.Loader(map(fail_at({3}), source), abs, 2, workers=2))
        return next(batches).tolist()

    source = make_int_queue(None, *range(6))
    gc.disable()
    try:
        assert (read_first_batch(), len(source)) == ([0, 1], 4)
    finally:
        gc.enable()


def test_interrupted_epoch_does_not_end_normally():
    batches = iter(tfq.Loader(range(4), fail_at({0}, KeyboardInterrupt)))
    with pytest.raises(KeyboardInterrupt):
        next(batches)
    with pytest.raises(ProducerError, match="KeyboardInterrupt"):
        next(batches)


def test_failed_queue_yields_no_short_batch():
    source = make_int_queue(None, 0, 1, 2)
    source.fail(OSError("truncated"))
    batches = iter(tfq.Loader(source, batch_size=2))
    assert next(batches).tolist() == [0, 1]
    with pytest.raises(ProducerError, match="truncated"):
        next(batches)


@pytest.mark.parametrize("shapes", [[(2,), ()], [(), ()]])
def test_queue_batches_equal_the_collated_elements(shapes):
    def fill_queue():
        source = tfq.FIFOQueue(5, ["float32", "int16"], shapes)
        source.enqueue_many([np.ones((5, *shapes[0])), np.arange(5)])
        source.close()
        return source

    assert_same(
        list(tfq.Loader(fill_queue(), batch_size=2)), list(tfq.Loader(list(fill_queue()), None, 2))
    )


def test_queue_batch_may_exceed_its_capacity():
    with tfq.feed(source := make_int_queue(2), range(10)):
        assert [len(batch) for batch in tfq.Loader(source, batch_size=4)] == [4, 4, 2]


@for_all_worker_types
def test_blocked_source_does_not_withhold_a_finished_batch(options):
    numbers = queue.SimpleQueue()
    batches = iter(tfq.Loader(iter(numbers.get, None), abs, 2, **options))
    for start in 0, 2:
        numbers.put(start)
        numbers.put(start + 1)
        assert next(batches).tolist() == [start, start + 1]
    numbers.put(None)
    assert list(batches) == []


def test_source_is_not_read_between_batches_with_processes():
    is_in_step, overlaps = False, []

    def generate():
        for number in range(40):
            overlaps.append(is_in_step)
            yield number

    for _ in tfq.Loader(generate(), abs, 2, workers=2):
        is_in_step = True
        time.sleep(0.001)
        is_in_step = False
    assert overlaps == [False] * 40


@for_all_source_types
@pytest.mark.parametrize("options", [{}, {"workers": 0, "processes": True}, {"engine": "numpy"}])
def test_default_runs_lazily_in_the_callers_thread(source, options):
    thread_ids = []
    loader = tfq.Loader(source(9), lambda _: thread_ids.append(threading.get_ident()), 2, **options)
    next(batches := iter(loader))
    assert thread_ids == [threading.get_ident()] * 2
    assert (len(list(batches)), len(set(thread_ids))) == (4, 1)


def test_automatic_threads_increase_while_fn_waits():
    with tfq.Loader(
        range(10**6), lambda _: time.sleep(0.002), workers="auto", processes=False
    ) as loader:
        batches = iter(loader)
        wait_until(lambda: list(itertools.islice(batches, 50)) and loader.statistics().workers > 2)


def test_arrays_are_read_as_columns():
    x, y = np.arange(6).reshape(3, 2), np.arange(3)
    [(batch_x, batch_y)] = tfq.Loader((x, y.tolist()), batch_size=3)
    [dict_batch] = tfq.Loader({"x": x, "y": y}, batch_size=3)
    assert batch_x.tolist() == dict_batch["x"].tolist() == x.tolist()
    assert batch_y.tolist() == dict_batch["y"].tolist() == y.tolist()
    with pytest.raises(InvalidArgumentError, match=r"equal lengths, got the lengths \[3, 2\]"):
        tfq.Loader((x, y[:2]))


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (([0.5, 1.5], [0, 1]), ([1.5, 0.5], [1, 0])),
        ({"text": ["a", "b"], "id": range(2)}, {"text": ["b", "a"], "id": [1, 0]}),
        (({"x": np.eye(2)}, [3, 4]), ({"x": [[0, 1], [1, 0]]}, [4, 3])),
        (np.arange(6).reshape(3, 2).T, [[1, 3, 5], [0, 2, 4]]),
        ({0: [1, 2], 1: [3, 4]}, [[3, 4], [1, 2]]),
        (((1, 2), (3, 4)), ([3, 1], [4, 2])),
    ],
)
def test_rows_of_containers_are_selected_by_position(source, expected):
    [batch] = tfq.Loader(source, batch_size=2, sampler=[1, 0])
    assert map_leaves(np.ndarray.tolist, batch) == expected


@pytest.mark.parametrize("library", ["pandas", "pyarrow"])
def test_tables_are_read_by_row_position(library):
    module = pytest.importorskip(library)

    def load_rows(columns, select=lambda table: table):
        is_pandas = library == "pandas"
        table = module.DataFrame(columns, index=[2, 0, 1]) if is_pandas else module.table(columns)
        [batch] = tfq.Loader(select(table), batch_size=3)
        return map_leaves(np.ndarray.tolist, batch)

    numbers = {"a": [1, 2, 3], "b": [0.5, 1.5, 2.5]}
    assert load_rows(numbers) == [[1, 0.5], [2, 1.5], [3, 2.5]]
    assert load_rows(numbers, lambda table: (table["b"], table["a"])) == (numbers["b"], [1, 2, 3])
    assert load_rows(numbers, lambda table: table["a"]) == [1, 2, 3]
    for columns in numbers | {"a": ["x", "y", "z"]}, numbers | {"a": [2**53 + 1, 0, 1]}:
        assert load_rows(columns) == columns


def test_index_out_of_range_names_the_item():
    batches = iter(tfq.Loader(np.arange(3), batch_size=2, sampler=[-1, np.int8(0), 1, 3]))
    assert next(batches).tolist() == [2, 0]
    with pytest.raises(ProducerError, match="item 3 failed with IndexError"):
        next(batches)


@for_all_worker_types
def test_batch_sampler_and_collate_fn(options):
    batch_sampler = [[3], np.array([0, 1, 2]), (4, 4)]
    loader = tfq.Loader(
        "abcde", str.upper, batch_sampler=batch_sampler, collate_fn="".join, **options
    )
    assert (len(loader), list(loader)) == (3, ["D", "ABC", "EE"])
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    assert list(loader) == ["ABC", "EE"]


@for_all_worker_types
def test_items_are_not_stacked_without_batch_size(options):
    loader = tfq.Loader((np.arange(5), list("abcde")), None, None, sampler=[[0, 1], [4]], **options)
    assert [(numbers.tolist(), names) for numbers, names in loader] == [
        ([0, 1], ["a", "b"]),
        ([4], ["e"]),
    ]
    assert list(tfq.Loader(IterableSource(3), batch_size=None, collate_fn=str, **options)) == [
        *"012"
    ]


class BatchedDataset(list):
    def __getitem__(self, index):
        return fail_at({2})(index)

    def __getitems__(self, indices):
        return [100 + self[index] for index in indices]


def test_getitems_fetches_each_batch_and_failures_are_isolated():
    loader = tfq.Loader(BatchedDataset(range(4)), lambda number: -number, 2, on_error="skip")
    assert (collect_elements(loader), loader.skipped_count) == ([-100, -101, -3], 1)
    with pytest.raises(ProducerError, match=r"__getitems__\(\[2, 3\]\) failed with OSError"):
        list(tfq.Loader(BatchedDataset(range(4)), batch_size=2))


def test_getitems_does_not_bypass_an_overridden_getitem():
    class Doubled(BatchedDataset):
        def __getitem__(self, index):
            return 2 * index

    assert collect_elements(tfq.Loader(Doubled(range(3)), batch_size=3)) == [0, 2, 4]


def test_getitems_may_return_a_batch_only_for_collate_fn():
    class Columnar(list):
        def __getitems__(self, indices):
            return {"index": np.array(indices)}

    [batch] = tfq.Loader(Columnar(range(2)), batch_size=2, collate_fn=lambda batch: batch)
    assert batch["index"].tolist() == [0, 1]
    with pytest.raises(ProducerError, match="must return a list of 2 items, got a dict"):
        list(tfq.Loader(Columnar(range(2)), batch_size=2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_sampler": [[0]], "batch_size": 2}, "excludes batch_size"),
        ({"batch_sampler": [[0]], "shuffle": True}, "shuffle=False"),
        ({"batch_size": None, "drop_last": True}, "requires a batch_size"),
        ({"collate_fn": list, "pad": True}, "exclude collate_fn"),
        ({"pad_to_multiple": 8}, "require pad=True"),
        ({"on_error": "ignore"}, "on_error must be"),
        ({"workers": 2, "processes": 2}, "processes must be"),
    ],
)
def test_conflicting_arguments_are_rejected(options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        tfq.Loader(range(4), **options)


@for_all_worker_types
@pytest.mark.parametrize("extra_options", [{}, {"shuffle": True}, {"collate_fn": np.stack}])
def test_generator_may_reuse_buffer_and_provides_one_epoch(options, extra_options):
    def source(buffer):
        for buffer[:] in range(100):
            yield buffer

    loader = tfq.Loader(source(np.empty(2, int)), batch_size=7, **options, **extra_options)
    assert sorted(collect_elements(loader)) == [[number, number] for number in range(100)]
    with pytest.raises(FailedPreconditionError, match="one epoch"):
        iter(loader)


def test_script_exits_after_exception_during_epoch():
    result = run_script(
        """
        import tfqueues as tfq
        batches = iter(tfq.Loader(range(10**9), workers=2))
        next(batches)
        raise KeyError
        """
    )
    assert result.stderr.count("Traceback") == 1
    assert result.stderr.endswith("KeyError\n")


class TestWithEngines:
    @pytest.fixture
    def torch(self):
        return pytest.importorskip("torch")

    def test_batches_match_torch_data_loader(self, torch):
        dataset = torch.utils.data.TensorDataset(torch.randn(10, 3), torch.arange(10))
        actual, expected = (
            tfq.Loader(dataset, batch_size=4),
            torch.utils.data.DataLoader(dataset, 4),
        )
        assert len(actual) == len(expected)
        torch.testing.assert_close(list(actual), list(expected), rtol=0, atol=0)

    def test_subsets_of_tensors_match_torch_data_loader(self, torch):
        data = torch.utils.data
        dataset = data.TensorDataset(torch.randn(3, 10).T, torch.arange(10))
        subset = data.Subset(data.Subset(dataset, [9, 7, 5, 3, 1]), torch.tensor([4, 0, 2]))
        expected = list(data.DataLoader(subset, 2))
        torch.testing.assert_close(list(tfq.Loader(subset, batch_size=2)), expected, rtol=0, atol=0)

    def test_manual_seed_fixes_an_unseeded_loader(self, torch):
        def make_loader():
            return tfq.Loader(range(50), add_noise, 50, shuffle=True)

        def run_two_epochs(loader, seed):
            torch.manual_seed(seed)
            return collect_elements(loader), collect_elements(loader)

        first, second = run_two_epochs(loader := make_loader(), 0)
        assert (first, second) == run_two_epochs(loader, 0) == run_two_epochs(make_loader(), 0)
        assert run_two_epochs(loader, 1) == run_two_epochs(make_loader(), 1) != (first, second)
        assert first != second
        resumed = make_loader()
        resumed.load_state_dict(loader.state_dict())
        assert collect_elements(resumed) == collect_elements(loader)

    def test_loader_without_randomness_does_not_consume_torch_generator(self, torch):
        expected = torch.get_rng_state()
        list(loader := tfq.Loader(range(4)))
        loader.state_dict()
        assert torch.equal(torch.get_rng_state(), expected)

    @pytest.mark.parametrize("source_type", ["sampler", "dataset"])
    def test_torch_load_reads_a_state_with_its_defaults(self, torch, source_type):
        def make_loader():
            if source_type == "sampler":
                sampler = torch.utils.data.RandomSampler(range(40))
                return tfq.Loader(range(40), add_noise, 4, sampler=sampler)
            dataset = tfq.data.Dataset.range(40).shuffle(4)
            return tfq.Loader(dataset, add_noise, 4, workers=1, shuffle=True, shuffle_buffer=4)

        next(batches := iter(loader := make_loader()))
        torch.save(loader.state_dict(), file := io.BytesIO())
        resumed = make_loader()
        resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        assert collect_elements(resumed) == collect_elements(batches)

    def test_distributed_sampler_follows_set_epoch(self, torch):
        def make_sampler(epoch=0):
            distributed_sampler = torch.utils.data.DistributedSampler(
                range(20), num_replicas=2, rank=1
            )
            distributed_sampler.set_epoch(epoch)
            return distributed_sampler

        loader = tfq.Loader(range(20), batch_size=4, sampler=make_sampler())
        assert len(loader) == 3
        assert collect_elements(loader) == list(make_sampler(0))
        for epoch, target in (0, loader.sampler), (7, loader), (3, loader.sampler):
            target.set_epoch(epoch)
            assert collect_elements(loader) == list(make_sampler(epoch))

    def test_device_selects_engine_array_type(self):
        jax = pytest.importorskip("jax")
        [batch] = tfq.Loader({"x": np.ones((2, 3), "f4")}, batch_size=2, device=jax.devices()[0])
        assert isinstance(batch["x"], jax.Array)


@pytest.mark.parametrize("sampler", [None, range(9)])
@pytest.mark.parametrize("pending_count", [1, 2])
def test_state_before_pending_batches_of_map_style_dataset(sampler, pending_count):
    def make_loader():
        return tfq.Loader(list("0123xx678"), int, batch_size=2, sampler=sampler, on_error="skip")

    expected = [batch.tolist() for batch in make_loader()]
    iterator = iter(loader := make_loader())
    batches = [next(iterator) for _ in range(3)]
    (resumed := make_loader()).load_state_dict(loader._get_state(batches[-pending_count:]))
    assert [batch.tolist() for batch in resumed] == expected[3 - pending_count :]
