"""`feed` and `Loader` with worker processes."""

import itertools
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
from collections import namedtuple

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal
from support.comparison import assert_same, to_comparable
from support.queues import make_int_queue
from support.scripts import run_script
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from tfqueues.errors import CancelledError, InvalidArgumentError, ProducerError, UnknownError

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:os.fork")
# The fastest start method, for tests that do not depend on the method.
FORK = "fork"


def run_feed(queue, source, fn, workers=2, processes=FORK, **options):
    with tfq.feed(queue, source, fn, workers, processes=processes, **options):
        return list(queue)


def run_until_failure(queue, source, fn, **options):
    received = []
    with tfq.feed(queue, source, fn, 2, processes=FORK, **options):  # noqa: SIM117
        with pytest.raises(ProducerError) as exception_info:
            received.extend(queue)
    return received, exception_info.value.__cause__


def is_running(pid):
    try:
        with open(f"/proc/{pid}/stat") as stat:
            return stat.read().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("processes", [True, "fork", "forkserver", "spawn"])
def test_closures_run_in_worker_processes_in_order(processes):
    table = np.arange(50_000) * 3
    queue = tfq.FIFOQueue(100, ["int64", "int64"], [(), ()])
    results = run_feed(
        queue, range(50_000), lambda number: (table[number], os.getpid()), 2, processes
    )
    values, pids = np.array(results).T
    assert_array_equal(values, table)
    assert os.getpid() not in pids
    assert not any(map(is_running, set(pids)))


def test_script_needs_no_main_guard_and_its_classes_round_trip():
    result = run_script("""
        import dataclasses, tfqueues as tfq
        @dataclasses.dataclass
        class Item:
            number: int
        print("ran")
        queue = tfq.FIFOQueue(4, "object")
        with tfq.feed(queue, map(Item, range(3)), lambda i: Item(-i.number), processes=True):
            assert list(queue) == [Item(0), Item(-1), Item(-2)]
    """)
    assert (result.stdout, result.stderr) == ("ran\n", "")


@pytest.mark.parametrize("ordered", [True, False])
def test_all_component_types_round_trip(ordered):
    Pair = namedtuple("Pair", "text tokens")

    def make_element(number):
        return {
            "number": number,
            "image": np.full((40, 40), number, np.float32).T,
            "pair": Pair(f"é{number}\0", np.arange(number % 5 * 2).reshape(-1, 2)),
            "tags": np.array([b"a" * (number % 3), b"\0"], object),
            "anything": slice(np.full(2000, number)),
        }

    queue = tfq.PaddingFIFOQueue.like(make_element(2) | {"anything": object}, 64)
    results = run_feed(queue, range(1000), make_element, ordered=ordered)
    if not ordered:
        results.sort(key=lambda element: element["number"])
    assert len(results) == 1000
    for number, element in enumerate(results):
        expected = make_element(number)
        assert (element.pop("anything").stop == expected.pop("anything").stop).all()
        assert_same(element.pop("image"), expected.pop("image"))
        assert element.pop("number") == expected.pop("number")
        assert to_comparable(element) == to_comparable(expected)


def test_many_enqueues_rows_of_each_result():
    queue = tfq.FIFOQueue(7, ["int64", "int64"], [(600,), ()])
    results = run_feed(
        queue,
        range(300),
        lambda number: (np.full((number % 9, 600), number), [number] * (number % 9)),
        many=True,
    )
    assert [number for _, number in results] == [
        number for number in range(300) for _ in range(number % 9)
    ]
    assert all((wide == number).all() for wide, number in results)


def test_source_may_reuse_its_buffer():
    def generate():
        item = {"values": np.zeros(2000)}
        for number in range(500):
            item["values"][:] = number
            yield item

    assert run_feed(
        make_int_queue(8), generate(), lambda item: int(item["values"].mean()), 1
    ) == list(range(500))


def test_item_does_not_wait_for_blocked_source():
    requests, responses = make_int_queue(None, *range(5000)), make_int_queue(None)
    with tfq.feed(responses, requests, lambda number: number + 1, processes=FORK):
        responses.dequeue_many(5000, TIMEOUT_SECONDS)
        for number in range(3):
            requests.enqueue(number)
            assert responses.dequeue(TIMEOUT_SECONDS) == number + 1


def test_large_out_of_order_results_fill_batches_in_order():
    def make_image(number):
        time.sleep(0.02 * (number % 23 == 0))  # Lets later items finish first.
        return np.full(100_000, number, np.int32)

    queue, received = tfq.FIFOQueue(32, "int32", [(100_000,)]), []
    with tfq.feed(queue, range(400), make_image, 3, processes=FORK):
        for batch in queue.batches(8):
            assert (batch == batch[:, :1]).all()
            received += batch[:, 0].tolist()
    assert received == list(range(400))


def test_exit_fails_queue_with_undelivered_failure_of_large_result(monkeypatch):
    # On a busy machine, the time limit would keep the last two items in separate chunks.
    monkeypatch.setattr("tfqueues.runners._processes.chunking.TARGET_CHUNK_SECONDS", 60)

    def make_images(number):
        if number == 2:
            raise KeyError(number)
        return np.zeros((2, 100_000), np.int32)

    # The second chunk waits for capacity, and the third has rows and then the error.
    queue = tfq.FIFOQueue(2, "int32", [(100_000,)])
    with tfq.feed(queue, [0, 0, 0, 2], make_images, many=True, processes=FORK) as feed:
        wait_until(lambda: feed._executor.sequencer.error)
    with pytest.raises(ProducerError):
        list(queue)


def test_slow_chunk_is_returned_in_parts():
    queue = make_int_queue(None)
    compute = lambda number: time.sleep(0.02 * (number >= 20_000)) or number  # noqa: E731
    with tfq.feed(queue, range(100_000), compute, 2, processes=FORK):
        assert queue.dequeue_many(20_010, TIMEOUT_SECONDS).tolist() == list(range(20_010))


class TestFailures:
    def test_exception_follows_earlier_elements_with_traceback(self):
        def fail_at_item(number):
            return number + 0 * (1 // (number - 7777))

        received, cause = run_until_failure(make_int_queue(64), range(20_000), fail_at_item)
        assert received == list(range(7777))
        assert type(cause) is ZeroDivisionError
        assert "item 7777" in cause.__notes__[0]
        assert "in fail_at_item" in cause.__notes__[1]

    def test_exception_with_custom_init_and_lock_keeps_its_type(self):
        class CustomError(Exception):
            def __init__(self, path, line):
                super().__init__(f"{path}:{line}")
                self.lock = threading.Lock()

        def fail(number):
            raise CustomError("a.txt", number) from KeyError("why")

        _, cause = run_until_failure(make_int_queue(4), [3], fail)
        assert (type(cause), str(cause), repr(cause.__cause__)) == (
            CustomError,
            "a.txt:3",
            "KeyError('why')",
        )

    def test_unpicklable_exception_becomes_unknown_error(self):
        def fail(number):
            raise ValueError("held", threading.Lock())

        _, cause = run_until_failure(make_int_queue(4), [3], fail)
        assert type(cause) is UnknownError
        assert "ValueError: ('held'" in str(cause)
        assert "in fail" in cause.__notes__[0]

    @pytest.mark.parametrize("as_source", [list, iter])
    def test_unpicklable_item_fails_queue(self, as_source):
        items = [*range(500), threading.Lock(), 501]
        received, cause = run_until_failure(
            make_int_queue(4), as_source(items), lambda number: number
        )
        assert (received, type(cause)) == (list(range(500)), TypeError)

    def test_unpicklable_result_fails_queue(self):
        queue = tfq.FIFOQueue(4, "object")
        received, cause = run_until_failure(
            queue, range(999), lambda number: number - 500 or threading.Lock()
        )
        assert (received, type(cause)) == (list(range(-500, 0)), TypeError)

    def test_invalid_result_or_source_error_fails_queue(self):
        received, cause = run_until_failure(
            make_int_queue(4), range(999), lambda number: number - 500 or 0.5
        )
        assert (len(received), type(cause)) == (500, TypeError)
        received, cause = run_until_failure(
            make_int_queue(4), (1 // (500 - number) for number in range(999)), int
        )
        assert (len(received), type(cause)) == (500, ZeroDivisionError)

    @pytest.mark.parametrize(
        ("exit_worker", "message"),
        [(lambda: os.kill(os.getpid(), 9), "killed by SIGKILL"), (lambda: os._exit(3), "status 3")],
    )
    def test_worker_exit_is_reported(self, exit_worker, message):
        received, cause = run_until_failure(
            make_int_queue(64),
            range(9000),
            lambda number: exit_worker() if number == 5000 else number,
        )
        assert received == list(range(len(received)))
        assert message in str(cause)

    def test_invalid_arguments_raise_immediately(self):
        lock = threading.Lock()
        with pytest.raises(TypeError, match="while pickling fn"):
            tfq.feed(make_int_queue(1), [1], lambda number: lock, processes=True)
        with pytest.raises(InvalidArgumentError, match="`workers`"):
            tfq.feed(make_int_queue(1), [1], int, processes=4)
        with pytest.raises(InvalidArgumentError, match="seed"):
            tfq.feed(make_int_queue(1), [1], int, seed=4)

    def test_closing_queue_ends_feed(self):
        queue = make_int_queue(4)
        with tfq.feed(queue, itertools.count(), int, 2, processes=FORK) as feed:
            queue.dequeue()
            queue.close(True)
            with pytest.raises(CancelledError):
                feed.join(TIMEOUT_SECONDS)


def test_early_exit_kills_blocked_workers():
    queue = make_int_queue(4)
    with tfq.feed(queue, [0, 1000], lambda s: time.sleep(s) or os.getpid(), processes=FORK):
        pid = queue.dequeue()
    assert not is_running(pid)


@pytest.mark.parametrize("processes", ["True", "'fork'"])
@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGINT])
def test_workers_exit_with_parent_process(processes, signal_number):
    code = f"""
        import os, tfqueues as tfq
        def hold_gil(number):
            os.write(1, b"%d\\n" % os.getpid())
            return sum(range(10**15))
        queue = tfq.FIFOQueue(4, "int64", [()])
        with tfq.feed(queue, range(9), hold_gil, 2, processes={processes}):
            queue.dequeue()
    """
    initial_names = set(os.listdir("/dev/shm"))
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", textwrap.dedent(code)]
    with subprocess.Popen(command, process_group=0, **options) as parent:
        pids = [int(parent.stdout.readline()) for _ in range(2)]
        (os.killpg if signal_number == signal.SIGINT else os.kill)(parent.pid, signal_number)
        _, errors = parent.communicate(timeout=TIMEOUT_SECONDS)
    wait_until(lambda: not any(map(is_running, pids)))
    assert errors.count("Traceback") == (signal_number == signal.SIGINT)
    assert not any("tfq" in name for name in set(os.listdir("/dev/shm")) - initial_names)


def test_retained_results_hold_no_descriptors_and_outlive_queue():
    queue, retained = tfq.FIFOQueue(16, "int32", [(1024,)]), []
    with tfq.feed(queue, range(10_100), lambda number: np.full(1024, number), 2, processes=FORK):
        retained += itertools.islice(queue, 100)
        initial_count = len(os.listdir("/proc/self/fd"))
        retained += itertools.islice(queue, 10_000)
        assert len(os.listdir("/proc/self/fd")) <= initial_count + 8
    del queue
    assert_array_equal(np.array(retained)[:, -1], range(10_100))


class TestRandomness:
    def make_sampler(self):
        rng, legacy, python_rng = (
            np.random.default_rng(0),
            np.random.RandomState(0),
            random.Random(0),
        )
        return lambda _: np.array(
            [np.random.random(), random.random(), rng.random(), legacy.rand(), python_rng.random()]
        )

    def draw_samples(self, workers, **options):
        queue = tfq.FIFOQueue(None, "float64", [(5,)])
        return np.array(run_feed(queue, range(300), self.make_sampler(), workers, **options))

    def test_samples_differ_between_workers_and_feeds(self):
        samples = [
            self.draw_samples(3),
            self.draw_samples(3),
            self.draw_samples(3, seed=(1, 0)),
            self.draw_samples(3, seed=(1, 1)),
        ]
        assert len(np.unique(samples)) == np.size(samples)

    def test_seed_reproduces_samples_for_any_worker_count(self):
        assert_array_equal(self.draw_samples(1, seed=5), self.draw_samples(3, seed=5))

    def test_generator_in_imported_module_is_reseeded(self, tmp_path, monkeypatch):
        module = "import numpy\nG = numpy.random.default_rng(0)\ndef draw(_): return G.random()"
        (tmp_path / "augmenting.py").write_text(module)
        monkeypatch.syspath_prepend(tmp_path)
        from augmenting import draw

        samples = [
            run_feed(tfq.FIFOQueue(9, "float64", [()]), range(9), draw, 1, True) for _ in range(2)
        ]
        assert len(np.unique(samples)) == 18

    def test_loader_seeds_torch_by_epoch_and_index_and_uses_one_thread(self):
        torch = pytest.importorskip("torch")

        def run_epochs(workers):
            draw = lambda number: (torch.rand((), dtype=torch.float64), torch.get_num_threads())  # noqa: E731
            with tfq.Loader(range(40), draw, 40, workers=workers, processes=FORK, seed=3) as loader:
                return np.array([next(iter(loader)) for _ in range(2)])

        samples = run_epochs(2)
        assert_array_equal(samples, run_epochs(1))
        assert len(np.unique(samples[:, 0])) == 80
        assert (samples[:, 1] == 1).all()


@pytest.mark.parametrize(
    ("processes", "variables", "expected"),
    [
        (True, {}, (1, 1)),
        (FORK, {}, (1, 1)),
        (True, {"OMP_NUM_THREADS": "2"}, (2, 2)),
        (FORK, {"OMP_NUM_THREADS": "2,1"}, (2, 2)),
        (FORK, {"OPENBLAS_NUM_THREADS": "2"}, (2, 1)),
        (FORK, {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}, (1, 2)),
    ],
)
def test_blas_uses_one_thread_unless_environment_sets_count(
    processes, variables, expected, monkeypatch
):
    def get_thread_counts(_):
        pools = threadpoolctl.threadpool_info()
        return max(pool["num_threads"] for pool in pools), int(os.environ["MKL_NUM_THREADS"])

    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    queue = tfq.FIFOQueue(1, ["int64", "int64"], [(), ()])
    [thread_counts] = run_feed(queue, [0], get_thread_counts, 1, processes)
    assert tuple(thread_counts) == expected


class TestLoader:
    def test_batches_match_those_of_threads(self):
        data = np.arange(3000.0).reshape(1000, 3), np.arange(1000)
        add_noise = lambda row, rng: (row[0] + rng.random(), row[1])  # noqa: E731
        loaders = [
            tfq.Loader(data, add_noise, 32, workers=2, shuffle=True, seed=1, processes=processes)
            for processes in (False, FORK)
        ]
        for _ in range(2):
            np.testing.assert_equal(*map(list, loaders))

    def test_workers_last_one_epoch_and_break_leaves_no_stale_results(self):
        compute = lambda number: (number, time.sleep(0.0002) or os.getpid())  # noqa: E731
        pids = set()
        with tfq.Loader(range(400), compute, 10, workers=2, processes=FORK) as loader:
            for _ in range(3):
                next(iter(loader))
                numbers, batch_pids = np.concatenate(list(loader), axis=1)
                assert_array_equal(numbers, range(400))
                assert len(set(batch_pids)) <= 2  # A worker that starts late may get no item.
                assert pids.isdisjoint(batch_pids)
                pids.update(batch_pids)
        assert not any(map(is_running, pids))

    def test_lazily_opened_dataset_state_stays_in_workers(self):
        class Lazy(list):
            def __getitem__(self, index):
                self.handle = threading.Lock()
                return super().__getitem__(index)

        loader = tfq.Loader(Lazy(range(6)), batch_size=6, processes=FORK)
        assert [batch.tolist() for batch in [*loader, *loader]] == [list(range(6))] * 2

    def test_memmap_is_not_copied(self, tmp_path):
        np.save(tmp_path / "rows.npy", np.arange(12).reshape(6, 2))
        rows = np.load(tmp_path / "rows.npy", mmap_mode="r")
        read = lambda number: (rows[number], str(rows.filename))  # noqa: E731
        [(values, names)] = tfq.Loader(range(6), read, 6, processes=FORK)
        assert_array_equal(values, rows)
        assert names[0].endswith("rows.npy")


@pytest.mark.anyio
async def test_async_feed_reads_async_source(anyio_backend):
    async def generate():
        for number in range(500):
            yield number

    queue = tfq.async_.wrap(make_int_queue(8))
    async with queue.feed(generate(), lambda number: -number, 2, processes=FORK):
        assert [number async for number in queue] == [-number for number in range(500)]
