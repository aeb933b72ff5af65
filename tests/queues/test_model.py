"""Model-based test: random sequences of non-blocking calls, on a queue and on a plain list."""

from collections import namedtuple

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from tfqueues import FIFOQueue, PaddingFIFOQueue, PriorityQueue, RandomShuffleQueue
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    OutOfRangeError,
    ProducerError,
    ResourceExhaustedError,
)

SETTINGS = settings(
    derandomize=True, database=None, deadline=None, max_examples=25, stateful_step_count=50
)
# The data of an element is `length` copies of its serial number.
Element = namedtuple("Element", "priority serial length")
LENGTHS = {"inline": 3, "slab": 300, "boxed": None}
priorities = st.integers(-1, 1)
lengths = st.integers(0, 4)
counts = st.integers(0, 4)


def count_element_bytes(length):
    return 16 + 8 * length


class QueueMachine(RuleBasedStateMachine):
    def __init__(self, queue_class, length):
        super().__init__()
        self.queue_class, self.length = queue_class, length
        self.stored, self.reservations, self.retained = [], [], []
        self.serial = self.dequeued = self.min_after_dequeue = 0
        self.closed, self.failure, self.deterministic = False, None, False

    @initialize(
        capacity=st.sampled_from([8, None, 3, 1]),
        limit_in_elements=st.sampled_from([None, 6, 2, 0.9]),
        min_after_dequeue=st.integers(0, 2),
        deterministic=st.booleans(),
        min_elements_before_close=st.integers(0, 40),
    )
    def create_queue(
        self,
        capacity,
        limit_in_elements,
        min_after_dequeue,
        deterministic,
        min_elements_before_close,
    ):
        self.capacity, self.min_elements_before_close = (
            capacity or np.inf,
            min_elements_before_close,
        )
        limit = limit_in_elements and int(limit_in_elements * count_element_bytes(self.length or 3))
        self.limit = limit or np.inf
        shapes = [(), (), (self.length,)]
        arguments = [["i8"] * 3, shapes]
        options = {"memory_limit": limit}
        if self.queue_class is PriorityQueue:
            arguments = [["i8"] * 2, shapes[1:]]
        elif self.queue_class is RandomShuffleQueue:
            self.min_after_dequeue, self.deterministic = (
                min(min_after_dequeue, self.capacity - 1),
                deterministic,
            )
            arguments.insert(0, self.min_after_dequeue)
            options |= {"seed": 1, "deterministic": deterministic}
        self.queue = self.queue_class(capacity, *arguments, **options)

    def create_element(self, priority, length):
        self.serial += 1
        return Element(priority, self.serial, self.length or length)

    def list_admitted_elements(self):
        return self.stored + [element for element, _, _ in self.reservations]

    def count_used_bytes(self):
        return sum(count_element_bytes(element.length) for element in self.list_admitted_elements())

    def get_expected_error(self, element):
        if count_element_bytes(element.length) > self.limit:
            return ResourceExhaustedError
        if self.closed:
            return CancelledError
        exceeds_limit = self.count_used_bytes() + count_element_bytes(element.length) > self.limit
        return (
            DeadlineExceededError
            if exceeds_limit or len(self.list_admitted_elements()) >= self.capacity
            else None
        )

    @rule(priority=priorities, length=lengths)
    def enqueue(self, priority, length):
        element = self.create_element(priority, length)
        data = np.full(element.length, element.serial)
        if error := self.get_expected_error(element):
            with pytest.raises(error):
                self.queue.enqueue((priority, element.serial, data), timeout=0)
        else:
            self.queue.enqueue((priority, element.serial, data), timeout=0)
            self.stored.append(element)
        data[:] = -1

    @rule(priority_values=st.lists(priorities, max_size=6), length=lengths)
    def enqueue_many(self, priority_values, length):
        elements = [self.create_element(priority, length) for priority in priority_values]
        serials = np.array([element.serial for element in elements], int)
        data = serials[:, None].repeat(self.length or length, 1)
        for index, element in enumerate(elements):
            if error := self.get_expected_error(element):
                # While a reservation is open, a batch is stored completely or not at all.
                stored_count = 0 if self.reservations else index
                del self.stored[len(self.stored) - index + stored_count :]
                with pytest.raises(error) as raised:
                    self.queue.enqueue_many((priority_values, serials, data), timeout=0)
                assert raised.value.enqueued == stored_count
                break
            self.stored.append(element)
        else:
            self.queue.enqueue_many((priority_values, serials, data), timeout=0)
        data[:] = -1

    @precondition(lambda self: len(self.reservations) < 2)
    @rule(priority=priorities, length=lengths)
    def reserve(self, priority, length):
        element = self.create_element(priority, length)
        shapes = [(), (), (element.length,)]
        if error := self.get_expected_error(element):
            with pytest.raises(error), self.queue.reserve(0, shapes=shapes):
                pass
        else:
            reservation = self.queue.reserve(0, shapes=shapes)
            slot = reservation.__enter__()
            assert not slot[2].any()
            slot[...] = priority, element.serial, [element.serial] * element.length
            self.reservations.append((element, reservation, slot))

    @precondition(lambda self: self.reservations)
    @rule(index=st.sampled_from([0, -1]), abort=st.booleans(), retain_view=st.booleans())
    def end_reservation(self, index, abort, retain_view):
        element, reservation, slot = self.reservations.pop(index)
        view = slot[2] if retain_view else np.empty(0)
        if abort:
            reservation.__exit__(OSError, OSError(), None)
        elif self.closed:
            with pytest.raises(CancelledError):
                reservation.__exit__(None, None, None)
        else:
            reservation.__exit__(None, None, None)
            self.stored.append(element)
        view[:] = -1
        self.retained.append((view, view.copy()))

    def list_candidates(self):
        if self.queue_class is RandomShuffleQueue:
            return self.stored[: self.min_after_dequeue + 1] if self.deterministic else self.stored
        if self.queue_class is PriorityQueue:
            return [min(self.stored, key=lambda element: element.priority)]
        return self.stored[:1]

    def check_dequeue(self, call, max_size, min_size, min_size_when_closed, retain_result):
        available = len(self.stored) - (0 if self.closed else self.min_after_dequeue)
        if max_size and available < (min_size_when_closed if self.closed else min_size):
            error = ProducerError if self.failure else OutOfRangeError
            if not self.closed:
                is_impossible = (min_size + self.min_after_dequeue) * count_element_bytes(
                    self.length or 0
                ) > self.limit
                error = ResourceExhaustedError if is_impossible else DeadlineExceededError
            with pytest.raises(error) as raised:
                call()
            assert raised.value.__cause__ is self.failure
            return
        priority_values, serials, data = call()
        assert len(priority_values) == len(serials) == len(data) == max(min(max_size, available), 0)
        width = self.length or 0
        for priority, serial, row in zip(priority_values, serials, data, strict=True):
            (element,) = (element for element in self.list_candidates() if element.serial == serial)
            self.stored.remove(element)
            assert priority == element.priority
            assert row.tolist() == [serial] * element.length + [0] * (len(row) - element.length)
            width = max(width, element.length)
        assert data.shape[1] == width
        self.dequeued += len(data)
        if retain_result:  # Other results are discarded, so that their memory is reused.
            data += 1000  # The consumer may modify its result.
            self.retained += [(array, array.copy()) for array in (serials, data)]

    @rule(retain_result=st.booleans())
    def dequeue(self, retain_result):
        self.check_dequeue(
            lambda: [component[None] for component in self.queue.dequeue(0)], 1, 1, 1, retain_result
        )

    @rule(n=counts, retain_result=st.booleans())
    def dequeue_many(self, n, retain_result):
        self.check_dequeue(lambda: self.queue.dequeue_many(n, 0), n, n, n, retain_result)

    @rule(n=counts, retain_result=st.booleans())
    def dequeue_up_to(self, n, retain_result):
        self.check_dequeue(lambda: self.queue.dequeue_up_to(n, 0), n, n, 1, retain_result)

    @rule(
        min_size=st.integers(1, 3),
        extra=counts,
        max_wait=st.sampled_from([0, 60]),
        retain_result=st.booleans(),
    )
    def dequeue_batch(self, min_size, extra, max_wait, retain_result):
        max_size = min_size + extra
        self.check_dequeue(
            lambda: self.queue.dequeue_batch(max_size, max_wait, min_size, 0),
            max_size,
            min_size,
            1,
            retain_result,
        )

    # Closing at any step would leave few steps for an open queue.
    @precondition(lambda self: self.serial >= self.min_elements_before_close)
    @rule(close_mode=st.sampled_from(["close", "cancel", "fail"]))
    def close_queue(self, close_mode):
        if close_mode == "close" and self.reservations and not self.closed:
            with pytest.raises(DeadlineExceededError):
                self.queue.close(timeout=0)
            return
        if close_mode == "fail":
            error = OSError()
            self.queue.fail(error)
            self.failure = self.failure or error
        else:
            self.queue.close(close_mode == "cancel", timeout=0)
        self.closed = True

    @invariant()
    def check_counters(self):
        statistics = self.queue.statistics()
        assert (len(self.queue), self.queue.is_closed()) == (len(self.stored), self.closed)
        assert (statistics.nbytes, statistics.dequeued) == (self.count_used_bytes(), self.dequeued)
        assert statistics.reserved == len(self.reservations)
        assert statistics.producers_waiting == statistics.consumers_waiting == 0

    @invariant()
    def check_retained_results(self):
        assert all(array.tobytes() == copy.tobytes() for array, copy in self.retained)

    def teardown(self):
        if hasattr(self, "queue"):
            self.close_queue("cancel")
            self.dequeue_up_to(len(self.stored) + 1, retain_result=False)
            self.check_retained_results()


@pytest.mark.parametrize(
    ("queue_class", "storage"),
    [(FIFOQueue, "inline"), (FIFOQueue, "slab"), (PaddingFIFOQueue, "boxed")]
    + [
        (queue_class, storage)
        for queue_class in (PriorityQueue, RandomShuffleQueue)
        for storage in LENGTHS
    ],
)
def test_queue_matches_list_model(queue_class, storage):
    run_state_machine_as_test(
        lambda: QueueMachine(queue_class, LENGTHS[storage]), settings=SETTINGS
    )
