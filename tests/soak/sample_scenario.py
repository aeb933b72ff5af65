"""The scenario of a `SampleStore`, whose workers fail, are cancelled, disconnected and killed."""

import gc
import random
import signal
import time
from collections import Counter
from contextlib import suppress
from functools import partial

import numpy as np
from samples.stores import COLUMNS, TASKS, combine_store_shards
from support.callers import HandleCaller, ThreadCaller, run_concurrently
from support.tcp_faults import REPLIES, REQUESTS, share_over_tcp
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from soak.scenarios import (
    PROCESS_CONTEXT,
    RETRYABLE_ERRORS,
    CancellingClient,
    DirectClient,
    SignalInterrupt,
    SignallingClient,
    identity,
)
from tfqueues.errors import AbortedError, CancelledError, OutOfRangeError, UnavailableError

GROUP_SIZE = 3
PRODUCER_COUNT = 3
GROUPS_PER_PRODUCER = 1000


def _hold_lease(handle, is_holding):
    with suppress(OutOfRangeError), handle.take_samples("score", 2):
        is_holding.value = True
        signal.pause()


class SampleScenario:
    """Checks that the trainer finishes each complete group once, with intact columns.

    Row `n` belongs to the group `n // GROUP_SIZE`. Its tokens and its reward are all `n`.

    Attributes:
        expected_groups: The groups that were put completely, and were not discarded.
        trained_groups: The groups whose lease the trainer is known to have finished.
        uncertain_groups: The groups whose lease was being finished when a connection was lost.
    """

    def __init__(self, store, width, seed):
        self.store, self.width, self.seed = store, width, seed
        self.expected_groups, self.trained_groups, self.uncertain_groups = [], [], []

    def run(self, clients, share, inject_faults=None):
        """Return the number of rows that were trained on."""
        rng = random.Random(self.seed)
        open_seconds = rng.random() / 5
        jobs = [
            partial(self._produce_groups, rng.choice(clients), n) for n in range(PRODUCER_COUNT)
        ]
        for index, task in enumerate(["score", "score", "train", "train"]):
            jobs.append(partial(self._consume_batches, rng.choice(clients), task, index))
        if share is tfq.share and rng.random() < 0.5:
            jobs.append(self._kill_lease_holder)
        jobs.append(lambda: (time.sleep(open_seconds), self.store.close()))
        jobs += [inject_faults] if inject_faults else []
        pending_jobs = ThreadCaller().start(run_concurrently, "__call__", *jobs)
        main_client = SignallingClient(rng.choice([identity, share]))
        self._consume_batches(main_client, rng.choice(list(TASKS)), "main")
        pending_jobs.future.result(3 * TIMEOUT_SECONDS)
        self._check_accounting()
        return GROUP_SIZE * len(self.trained_groups)

    def _call(self, client, rng, method, *args, **kwargs):
        timeouts = [0, rng.random() / 2000, 0.1]
        timeouts += [] if isinstance(client, SignallingClient) else [None, None]
        kwargs["timeout"] = rng.choice(timeouts)
        return client.call_method(rng, self.store, method, args, kwargs)

    def _get_length(self, number):
        return self.width + number % 5

    def _produce_groups(self, client, producer_index):
        rng = random.Random(f"{self.seed} put {producer_index}")
        for index in range(GROUPS_PER_PRODUCER):
            group = producer_index * GROUPS_PER_PRODUCER + index
            numbers = range(group * GROUP_SIZE, (group + 1) * GROUP_SIZE)
            rows = [np.full(self._get_length(number), number) for number in numbers]
            try:
                with self._call(client, rng, "admit_samples", GROUP_SIZE):
                    for part in rng.choice([[rows], [rows[:1], rows[1:]]]):
                        self._call(client, rng, "put_samples", {"response": part}, group)
                is_complete = True
            except RETRYABLE_ERRORS:
                is_complete = False
            except CancelledError:
                return
            if rng.random() < (0.1 if is_complete else 0.9):
                self.store.discard_group(group)
            elif is_complete:
                self.expected_groups.append(group)

    def _consume_batches(self, client, task, index):
        rng = random.Random(f"{self.seed} take {index}")
        while True:
            try:
                self._consume_batch(client, rng, task)
            except OutOfRangeError:
                return
            except (SignalInterrupt, AbortedError, *RETRYABLE_ERRORS):
                if isinstance(client, SignallingClient) and self.store.is_closed():
                    gc.collect(1)  # The traceback of an interrupted take can refer to its batch.

    def _consume_batch(self, client, rng, task):
        min_size = rng.choice([1, 1, 2 * GROUP_SIZE])
        batch = self._call(client, rng, "take_samples", task, 3 * GROUP_SIZE, min_size=min_size)
        try:
            numbers = [int(row[0]) for row in batch["response"]]
            for number, row in zip(numbers, batch["response"], strict=True):
                assert row.tolist() == [number] * self._get_length(number), "a row is torn"
            assert batch.groups == [number // GROUP_SIZE for number in numbers]
            if task == "score":
                args = batch.keys, {"reward": numbers}
                client.call_method(rng, self.store, "update_samples", args, {})
                self.store.update_samples(batch.keys, {"reward": [-1] * len(batch)})
            else:
                assert batch["reward"].tolist() == numbers
                assert set(Counter(batch.groups).values()) == {GROUP_SIZE}
            if rng.random() < 0.8:
                self._finish_batch(batch, batch.groups[::GROUP_SIZE] if task == "train" else [])
        finally:
            batch.release()

    def _finish_batch(self, batch, groups):
        try:
            batch.finish()
        except UnavailableError:
            self.uncertain_groups += groups
            raise
        self.trained_groups += groups

    def _kill_lease_holder(self):
        is_holding = PROCESS_CONTEXT.RawValue("b", False)
        args = tfq.share(self.store), is_holding
        process = PROCESS_CONTEXT.Process(target=_hold_lease, args=args)
        process.start()
        wait_until(lambda: is_holding.value or not process.is_alive())
        process.kill()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)
        process.close()

    def _check_accounting(self):
        assert len(set(self.trained_groups)) == len(self.trained_groups), "a group was repeated"
        lost_groups = set(self.expected_groups) - {*self.trained_groups, *self.uncertain_groups}
        assert not lost_groups, lost_groups
        wait_until(lambda: not self.store.statistics().admitted)
        statistics = self.store.statistics()
        assert (statistics.size, statistics.nbytes, statistics.leased) == (0, 0, 0), statistics
        assert statistics.added == statistics.finished + statistics.discarded, statistics


def _make_store(classes):
    return classes.SampleStore(24, COLUMNS, TASKS, group_size={"train": GROUP_SIZE})


def run_sample_scenario(rng, width, clients, classes=tfq):
    """Run the scenario on a store of `classes`, which is `tfqueues` or a namespace for Ray."""
    scenario = SampleScenario(_make_store(classes), width, rng.random())
    return scenario.run(clients, tfq.share if classes is tfq else identity)


def run_sharded_sample_scenario(rng, width, clients):
    store = combine_store_shards([tfq.share(_make_store(tfq)) for _ in range(3)])
    return SampleScenario(store, width, rng.random()).run(clients, tfq.share)


def run_sample_fault_scenario(rng, width, callers):
    """Run the scenario through a connection that is cut at random bytes."""
    store = _make_store(tfq)
    handle, fault_rng = share_over_tcp(store), random.Random(rng.random())

    def cut_connections():
        while not store.is_closed():
            direction = fault_rng.choice([REQUESTS, REPLIES])
            handle._endpoint.inject_fault(direction, fault_rng.randrange(4000 + 100 * width))
            time.sleep(fault_rng.random() / 50)

    clients = [
        DirectClient(lambda _: handle),
        *(CancellingClient(HandleCaller(caller, lambda _: handle)) for caller in callers),
    ]
    row_count = SampleScenario(store, width, rng.random()).run(clients, tfq.share, cut_connections)
    handle._endpoint.disconnect_owner()
    return row_count
