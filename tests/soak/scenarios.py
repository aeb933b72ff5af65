"""Short randomized scenarios for a resource, a feed or a Batcher, with element accounting."""

import itertools
import multiprocessing
import os
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from traceback import walk_stack

import numpy as np
from support.callers import Interrupted, ThreadCaller, run_concurrently
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from soak.adapters import IDS_PER_PRODUCER, PRODUCER_COUNT
from tfqueues.data import Dataset
from tfqueues.errors import CancelledError, DeadlineExceededError, ProducerError, UnavailableError

PROCESS_CONTEXT = multiprocessing.get_context("forkserver")
# Every child process executes the imports of `soak.run`, so the server loads those modules once.
PROCESS_CONTEXT.set_forkserver_preload(
    [
        "soak.fault_scenarios",
        "soak.sample_scenario",
        "tfqueues.remote",
        "anyio.from_thread",
        "psutil",
    ]
)
# The producers with lower indices are threads.
MAIN_THREAD_INDEX = PRODUCER_COUNT - 2
PROCESS_PRODUCER_INDEX = PRODUCER_COUNT - 1
RETRYABLE_ERRORS = DeadlineExceededError, Interrupted, UnavailableError


def identity(value):
    return value


def is_importing(frame):
    """Return whether an import is running, in which an exception can leak CPython's import lock."""
    return any("importlib" in caller.f_code.co_filename for caller, _ in walk_stack(frame))


class SignalInterrupt(KeyboardInterrupt):
    """A signal interrupted a call, which may or may not have taken effect."""


class DirectClient:
    """Calls methods with no harness in between, so that the calls contend far more often."""

    def __init__(self, get_proxy=identity):
        self.get_proxy = get_proxy

    def call_method(self, rng, resource, method, args, kwargs):
        return getattr(self.get_proxy(resource), method)(*args, **kwargs)


class CancellingClient:
    """Calls methods through `caller`, and cancels 40% of the calls."""

    def __init__(self, caller):
        self.caller = caller

    def call_method(self, rng, resource, method, args, kwargs):
        pending = self.caller.start(resource, method, *args, **kwargs)
        if rng.random() < 0.4:
            pending.cancel()
        return pending.result()


class SignallingClient(DirectClient):
    """Calls methods on the main thread, and interrupts them at random times, as Ctrl-C does."""

    is_armed = has_interrupted = False

    def _handle_alarm(self, _signal_number, frame):
        if self.is_armed and not is_importing(frame):
            self.is_armed, self.has_interrupted = False, True
            raise SignalInterrupt

    def call_method(self, rng, resource, method, args, kwargs):
        call = partial(getattr(self.get_proxy(resource), method), *args, **kwargs)
        signal.signal(signal.SIGALRM, self._handle_alarm)
        self.has_interrupted = False
        try:
            # Some calls are exempt, because on a busy machine none would finish before its signal.
            self.is_armed = rng.random() < 0.8
            signal.setitimer(signal.ITIMER_REAL, 1e-6 + rng.random() ** 3 / 200)
            return call()
        except KeyboardInterrupt:
            # `ray.get` replaces the handler's exception with a plain `KeyboardInterrupt`.
            if self.has_interrupted:
                raise SignalInterrupt from None
            raise
        finally:
            self.is_armed = False


class ResourceScenario:
    """Runs producers and consumers on random clients, and closes the resource at a random time.

    Attributes:
        accepted_ids: The elements that the resource is known to have stored.
        uncertain_ids: The elements whose put was interrupted, and may have been stored.
        received_ids: The elements that consumers received.
        interrupted_take_sizes: For each interrupted take, the number of elements it may have lost.
    """

    def __init__(self, adapter, resource, seed):
        self.adapter, self.resource, self.seed = adapter, resource, seed
        self.accepted_ids, self.uncertain_ids, self.received_ids = [], [], []
        self.interrupted_take_sizes = []

    def run(self, clients, share, inject_faults=None, synchronize=None):
        """Return the number of elements received. `share` returns a handle for the resource.

        `inject_faults` runs beside the clients, and `synchronize` after them.
        """
        rng = random.Random(self.seed)
        open_seconds = rng.random() / 5
        main_client = SignallingClient(rng.choice([identity, share]))
        jobs = [
            partial(self._produce_elements, rng.choice(clients), index)
            for index in range(MAIN_THREAD_INDEX)
        ]
        jobs += [
            partial(self._consume_elements, rng.choice(clients), index)
            for index in range(rng.randint(1, 3))
        ]
        if share is tfq.share and rng.random() < 0.5:
            jobs.append(partial(self._produce_until_killed, share(self.resource), open_seconds / 4))
        jobs.append(partial(self._close_after_delay, open_seconds))
        jobs += [inject_faults] if inject_faults else []
        pending_jobs = ThreadCaller().start(run_concurrently, "__call__", *jobs)
        rng.choice([self._produce_elements, self._consume_elements])(main_client, MAIN_THREAD_INDEX)
        pending_jobs.future.result(3 * TIMEOUT_SECONDS)
        if synchronize:
            synchronize()
        wait_until(lambda: not getattr(self.resource.statistics(), "consumers_waiting", 0))
        self._drain_resource()
        self._check_accounting()
        return len(self.received_ids)

    def _call_with_random_timeout(self, client, rng, call, can_block):
        kwargs = {"timeout": rng.choice([None, None, 0, rng.random() / 2000])} if can_block else {}
        return client.call_method(rng, self.resource, *call, kwargs)

    def _produce_elements(self, client, producer_index):
        rng, adapter = random.Random(f"{self.seed} put {producer_index}"), self.adapter
        first_id = producer_index * IDS_PER_PRODUCER
        unused_ids = iter(range(first_id, first_id + IDS_PER_PRODUCER))
        put_errors = CancelledError, *RETRYABLE_ERRORS, *adapter.empty_errors
        while ids := list(itertools.islice(unused_ids, rng.choice([1, 1, adapter.max_put_size]))):
            try:
                for call in adapter.make_put_calls(ids):
                    self._call_with_random_timeout(client, rng, call, adapter.can_put_block)
                self.accepted_ids += ids
            except SignalInterrupt:
                self.uncertain_ids += ids
            except put_errors as error:
                cause = error.__cause__ if isinstance(error, Interrupted) else error
                self.accepted_ids += ids[: getattr(cause, "enqueued", 0)]
                if getattr(cause, "may_have_completed", False):
                    self.uncertain_ids += ids
                if self.resource.is_closed():
                    return

    def _consume_elements(self, client, consumer_index):
        rng, adapter = random.Random(f"{self.seed} take {consumer_index}"), self.adapter
        while adapter.take_removes_elements or not self.resource.is_closed():
            try:
                call = adapter.choose_take_call(rng)
                result = self._call_with_random_timeout(client, rng, call, adapter.can_take_block)
            except SignalInterrupt:
                self.interrupted_take_sizes.append(adapter.max_take_size)
            except RETRYABLE_ERRORS:
                pass
            except adapter.empty_errors:
                if self.resource.is_closed():
                    return
            else:
                self.received_ids += adapter.extract_ids(result)

    def _produce_until_killed(self, handle, delay_seconds):
        first_id = PROCESS_PRODUCER_INDEX * IDS_PER_PRODUCER
        next_id = PROCESS_CONTEXT.RawValue("q", first_id)
        process = PROCESS_CONTEXT.Process(
            target=_put_in_order, args=(self.adapter, handle, next_id)
        )
        process.start()
        wait_until(lambda: next_id.value > first_id or not process.is_alive())
        time.sleep(delay_seconds)
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        process.close()
        self.accepted_ids += range(first_id, next_id.value)
        self.uncertain_ids.append(next_id.value)

    def _close_after_delay(self, delay_seconds):
        time.sleep(delay_seconds)
        self.adapter.close_resource(self.resource, random.Random(self.seed))

    def _drain_resource(self):
        method, args = self.adapter.drain_call
        with suppress(*self.adapter.empty_errors):
            while self.adapter.take_removes_elements:
                result = getattr(self.resource, method)(*args, timeout=TIMEOUT_SECONDS)
                self.received_ids += self.adapter.extract_ids(result)

    def _check_accounting(self):
        counts, accepted_ids = Counter(self.received_ids), set(self.accepted_ids)
        unexpected_ids = counts.keys() - accepted_ids - set(self.uncertain_ids)
        assert not unexpected_ids, unexpected_ids
        if self.adapter.take_removes_elements:
            duplicate_ids = [element_id for element_id, count in counts.items() if count > 1]
            assert not duplicate_ids, duplicate_ids
            lost_ids = accepted_ids - counts.keys()
            assert len(lost_ids) <= sum(self.interrupted_take_sizes), lost_ids


def _put_in_order(adapter, handle, next_id):
    with suppress(CancelledError, *adapter.empty_errors):
        for element_id in range(next_id.value, next_id.value + IDS_PER_PRODUCER):
            for method, args in adapter.make_put_calls([element_id]):
                getattr(handle, method)(*args)
            next_id.value = element_id + 1


def _make_element(width, failing_index, index):
    if index == failing_index:
        raise LookupError(index)
    return np.int64(os.getpid()), np.full(width, index)


def run_feed_scenario(rng, width):
    """Check that a feed, a Loader or a map yields an intact prefix of its source in every case."""
    item_count, event_index = rng.randrange(1, 2000), rng.randrange(2000)
    event = rng.choice(["end", "break", "raise", "kill", "resume"])
    processes = "forkserver" if event == "kill" or rng.random() < 0.3 else False
    fn = partial(_make_element, width, event_index if event == "raise" else -1)
    workers = rng.randint(1, 3)
    received_count = 0

    def read_batches(batches, resumable=None):
        nonlocal received_count
        for process_ids, rows in batches:
            assert (rows == np.arange(received_count, received_count + len(rows))[:, None]).all()
            received_count += len(rows)
            if received_count - len(rows) <= event_index < received_count:
                if event == "break":
                    return
                if event == "kill":
                    with suppress(ProcessLookupError):
                        os.kill(process_ids[0], signal.SIGKILL)
                if event == "resume" and resumable is not None:
                    resumable.load_state_dict(resumable.state_dict())
        assert received_count == item_count

    batch_size, producer = rng.randint(1, 40), rng.choice(["feed", "loader", "map"])
    source = range(item_count)
    try:
        if producer == "feed" or event == "kill":
            queue = tfq.FIFOQueue(rng.randint(1, 50), ["int64"] * 2, [(), (width,)])
            with tfq.feed(queue, source, fn, workers, processes=processes) as feed:
                read_batches(queue.batches(batch_size), feed)
        elif producer == "loader":
            with tfq.Loader(source, fn, batch_size, workers=workers, processes=processes) as loader:
                read_batches(loader)
        else:
            with iter(Dataset.range(item_count).map(fn, workers).batch(batch_size)) as batches:
                read_batches(batches, batches)
    except (ProducerError, LookupError):
        is_in_failed_batch = event_index - batch_size < received_count <= event_index
        assert event == "kill" or (event == "raise" and is_in_failed_batch)
    return received_count


def run_batcher_scenario(rng, width, clients):
    """Check that each completed request receives the result for its own input."""

    def send_requests(client, client_index):
        client_rng, response_count = random.Random(f"{seed} {client_index}"), 0
        first_value = client_index * IDS_PER_PRODUCER
        for value in range(first_value, first_value + 40):
            args = (np.full(width, value),)
            kwargs = {"timeout": client_rng.choice([None, None, client_rng.random() / 500])}
            with suppress(DeadlineExceededError, Interrupted):
                row = client.call_method(client_rng, batcher, "call", args, kwargs)
                assert (row == -value).all()
                response_count += 1
        return response_count

    seed = rng.random()
    with tfq.async_.Batcher(np.negative, 4, 0.0005, backlog=5, concurrency=2) as batcher:
        response_counts = run_concurrently(
            *(partial(send_requests, rng.choice(clients), index) for index in range(PRODUCER_COUNT))
        )
        wait_until(lambda: not batcher.statistics().waiting)
    return sum(response_counts)
