"""Containers: separate namespaces for `shared_name`, and `reset_container`."""

import pytest
from support.queues import make_int_queue

import tfqueues as tfq
from tfqueues.errors import CancelledError, InvalidArgumentError, OutOfRangeError


def test_shared_name_is_scoped_to_its_container():
    outside = make_int_queue(2, 1, shared_name="numbers")
    with tfq.container("first"):
        inside, inside_alias = (
            make_int_queue(2, 2, shared_name="numbers"),
            make_int_queue(2, shared_name="numbers"),
        )
        with pytest.raises(InvalidArgumentError, match="class FIFOQueue, got Latest"):
            tfq.Latest(shared_name="numbers")
    assert (outside.dequeue(), inside_alias.dequeue(), len(inside)) == (1, 2, 0)


@pytest.mark.usefixtures("skip_ray_callers")
def test_reset_wakes_waiters_frees_names_and_ignores_other_containers(caller):
    unaffected = make_int_queue(1, shared_name="numbers")
    with tfq.container("trial"):
        queue, latest = make_int_queue(1, 7, shared_name="numbers"), tfq.Latest()
        producer, reader = caller.block(queue, "enqueue", 8), caller.block(latest, "get")
        tfq.reset_container("trial")
        assert not make_int_queue(5, shared_name="numbers").is_closed()
    for pending, error in (producer, CancelledError), (reader, OutOfRangeError):
        with pytest.raises(error):
            pending.result()
    assert (list(queue), unaffected.is_closed()) == ([7], False)


def test_default_container_holds_only_named_resources():
    named, unnamed = make_int_queue(1, shared_name="numbers"), make_int_queue(1)
    tfq.reset_container()
    assert (named.is_closed(), unnamed.is_closed()) == (True, False)
