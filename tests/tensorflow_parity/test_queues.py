"""Random sequences of calls have the same outcomes on a tfqueues queue and a TensorFlow queue.

Calls that would block in TensorFlow are excluded, as are those where tfqueues differs by design.
"""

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
from numpy.testing import assert_array_equal

import tfqueues

tf = pytest.importorskip("tensorflow")

SETTINGS = settings(
    derandomize=True, database=None, deadline=None, max_examples=25, stateful_step_count=30
)
CLASS_NAMES = ["FIFOQueue", "PaddingFIFOQueue", "PriorityQueue", "RandomShuffleQueue"]
sizes = st.tuples(st.integers(0, 3), st.integers(0, 3))
priority_values = st.integers(-3, 3)


def get_outcome(queue, method, *arguments, **options):
    try:
        return getattr(queue, method)(*arguments, **options)
    except (tf.errors.OpError, tfqueues.errors.OpError) as error:
        return type(error).__name__, error.error_code


class QueueParityMachine(RuleBasedStateMachine):
    def __init__(self, class_name):
        super().__init__()
        self.class_name = class_name
        self.enqueued_count = self.min_after_dequeue = 0

    @initialize(
        capacity=st.sampled_from([9, -1, 3]),
        min_after_dequeue=st.integers(0, 2),
        seed=st.sampled_from([0, 2**31 - 1]) | st.integers(-(2**40), 2**40),
        has_names=st.booleans(),
        close_after=st.integers(0, 20),
    )
    def create(self, capacity, min_after_dequeue, seed, has_names, close_after):
        self.capacity, self.close_after = capacity if capacity > 0 else np.inf, close_after
        self.names = ["rank", "text", "data"] if has_names else None
        dtypes, shapes = [tf.int64, tf.string, tf.float32], [(), (), (2, 3)]
        options = {"names": self.names}
        if self.class_name == "PaddingFIFOQueue":
            shapes[2] = (None, None)
        elif self.class_name == "PriorityQueue":
            del dtypes[0], shapes[0]
        elif self.class_name == "RandomShuffleQueue":
            self.min_after_dequeue = min_after_dequeue
            options |= {"seed": seed}
        extra_arguments = [min_after_dequeue] if self.class_name == "RandomShuffleQueue" else []
        self.tfq_queue, self.tf_queue = (
            getattr(library, self.class_name)(capacity, *extra_arguments, dtypes, shapes, **options)
            for library in (tfqueues, tf.queue)
        )

    def compare_call(self, method, *arguments):
        # tfqueues runs first: if the call would block, it times out and the test fails.
        actual = get_outcome(self.tfq_queue, method, *arguments, timeout=0)
        assert not (isinstance(actual, tuple) and actual[0] == "DeadlineExceededError")
        expected = get_outcome(self.tf_queue, method, *arguments)
        assert type(actual) is type(expected)
        if isinstance(actual, dict):
            assert list(actual) == list(expected)
            actual, expected = list(actual.values()), list(expected.values())
        if isinstance(actual, list):
            for actual_component, expected_component in zip(actual, expected, strict=True):
                assert type(actual_component) is type(expected_component.numpy())
                assert_array_equal(actual_component, expected_component.numpy(), strict=True)
        else:
            assert actual == expected

    def make_rows(self, priorities, size):
        serial_numbers = np.arange(len(priorities)) + self.enqueued_count
        self.enqueued_count += len(priorities)
        shape = (len(priorities), *(size if self.class_name == "PaddingFIFOQueue" else (2, 3)))
        # The priorities are distinct, since TensorFlow breaks ties in heap order.
        return [
            np.array(priorities, np.int64) * 1000 + serial_numbers,
            np.array([b"%d\0" % number for number in serial_numbers], object),
            np.arange(np.prod(shape)).reshape(shape) / 3 + self.enqueued_count,
        ]

    def make_element(self, components):
        return dict(zip(self.names, components, strict=True)) if self.names else components

    def has_capacity(self, count):
        return self.tfq_queue.is_closed() or len(self.tfq_queue) + count <= self.capacity

    def can_dequeue(self, count):
        return self.tfq_queue.is_closed() or count <= max(
            len(self.tfq_queue) - self.min_after_dequeue, 0
        )

    @precondition(lambda self: self.has_capacity(1))
    @rule(priority=priority_values, size=sizes)
    def enqueue(self, priority, size):
        self.compare_call(
            "enqueue", self.make_element([rows[0] for rows in self.make_rows([priority], size)])
        )

    @rule(priorities=st.lists(priority_values, max_size=5), size=sizes)
    def enqueue_many(self, priorities, size):
        if self.has_capacity(len(priorities)):
            self.compare_call("enqueue_many", self.make_element(self.make_rows(priorities, size)))

    @precondition(lambda self: self.can_dequeue(1))
    @rule()
    def dequeue(self):
        self.compare_call("dequeue")

    @rule(method=st.sampled_from(["dequeue_many", "dequeue_up_to"]), n=st.integers(-1, 4))
    def dequeue_batch(self, method, n):
        # TensorFlow's priority queue discards a partial last batch.
        is_partial_batch = method == "dequeue_up_to" and 0 < len(self.tfq_queue) < n
        if self.can_dequeue(n) and not (is_partial_batch and self.class_name == "PriorityQueue"):
            self.compare_call(method, n)

    @precondition(
        lambda self: self.enqueued_count >= self.close_after and not self.tfq_queue.is_closed()
    )
    @rule(cancel=st.booleans())
    def close(self, cancel):
        self.compare_call("close", cancel)

    @invariant()
    def check_states_match(self):
        assert self.tfq_queue.size() == self.tf_queue.size().numpy()
        assert self.tfq_queue.is_closed() == self.tf_queue.is_closed().numpy()


@pytest.mark.parametrize("class_name", CLASS_NAMES)
def test_queue_matches_tensorflow(class_name):
    run_state_machine_as_test(lambda: QueueParityMachine(class_name), settings=SETTINGS)
