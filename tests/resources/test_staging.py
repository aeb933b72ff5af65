"""Staging areas and map staging areas, on the host."""

import asyncio
import os
import signal
import threading
import weakref

import numpy as np
import pytest
from support.callers import Interrupted, ThreadCaller, run_concurrently
from support.waiting import count_waiters, wait_until

import tfqueues as tfq
from tfqueues._kernels.waiting.resource import NonBlockingTimeout
from tfqueues._kernels.waiting.sleeper import get_thread_sleeper
from tfqueues.errors import (
    CancelledError,
    DeadlineExceededError,
    InvalidArgumentError,
    OutOfRangeError,
    ProducerError,
    ResourceExhaustedError,
)

ALL_INDICES = [0, 1]


def make_staging_area(*initial_values, **options):
    area = tfq.StagingArea(["int64"], [()], **options)
    for value in initial_values:
        area.put(value)
    return area


def make_map_area(*initial_keys, **options):
    area = tfq.MapStagingArea(["int64", "int64"], [(), ()], **options)
    for key in initial_keys:
        area.put(key, [key, -key], ALL_INDICES)
    return area


def test_elements_are_returned_in_order_as_lists_or_dicts():
    area = make_staging_area(1, 2)
    assert [area.peek(1), area.get(), area.get(), area.size()] == [[2], [1], [2], 0]
    named_area = tfq.StagingArea(["int32", "string"], names=["n", "s"])
    named_area.put({"s": "four", "n": 4})
    assert (named_area.statistics().nbytes, named_area.names) == (4 + 24 + 4, ["n", "s"])
    assert named_area.get() == {"n": 4, "s": b"four"}


def test_invalid_constructor_arguments_are_rejected():
    with pytest.raises(TypeError, match="must be a list"):
        tfq.StagingArea("int32")
    with pytest.raises(ValueError, match="capacity"):
        make_map_area(capacity=-1)


@pytest.mark.parametrize("values", [[1], [1, 2, 3], [1, [2]], {"a": 1}])
def test_put_requires_all_components(values):
    area = tfq.StagingArea(["int32", "int32"], [(), ()])
    with pytest.raises(InvalidArgumentError, match="StagingArea"):
        area.put(values)
    assert area.size() == 0


def test_unsatisfiable_peek_is_rejected():
    with pytest.raises(InvalidArgumentError):
        make_staging_area(1).peek(-1)
    for limit in {"capacity": 2}, {"memory_limit": 16}:
        assert make_staging_area(1, 2, **limit).peek(1) == [2]
        with pytest.raises(ResourceExhaustedError):
            make_staging_area(1, 2, **limit).peek(2)


@pytest.mark.parametrize("shape", [(4,), (5000,), (None,)])
def test_put_and_peek_copy_arrays(shape):
    area, map_area = tfq.StagingArea(["int64"], [shape]), tfq.MapStagingArea(["int64"], [shape])
    value = np.ones(shape[0] or 7, "int64")
    area.put(value)
    map_area.put(1, value, [0])
    value[:] = area.peek(0)[0][:] = map_area.peek(1)[0][:] = 0
    assert area.get()[0].all()
    assert map_area.get()[1][0].all()


def test_peek_copies_structured_scalar():
    value = np.zeros((), [("field", "int32")])
    area, map_area = tfq.StagingArea([value.dtype]), tfq.MapStagingArea([value.dtype])
    area.put([value])
    map_area.put(1, [value], [0])
    area.peek(0)[0]["field"] = map_area.peek(1)[0]["field"] = 7
    assert area.get()[0]["field"] == map_area.get()[1][0]["field"] == 0


def start_call(method, *args):
    """Start `method`, and return the pending call that an async proxy would wait for."""
    return method(*args, timeout=NonBlockingTimeout(None))


def test_get_result_does_not_alias_pending_peek():
    area = tfq.StagingArea(["int64"], [(5000,)])
    pending_peek = start_call(area.peek, 0)
    area.put(np.ones(5000, "int64"))
    assert pending_peek.attempt(get_thread_sleeper())
    area.get()[0][:] = 0
    assert pending_peek.result()[0].all()


def test_get_interrupted_after_commit_reinserts_element():
    area, map_area = make_staging_area(), make_map_area(ordered=True)
    calls = start_call(area.get), start_call(map_area.get, 1)
    area.put(1)
    map_area.put(1, [1, -1], ALL_INDICES)
    assert all(call.attempt(get_thread_sleeper()) for call in calls)
    area.put(2)
    map_area.put(1, [2, -2], ALL_INDICES)
    for call in calls:
        call.abandon(KeyboardInterrupt())
    assert [area.get(), area.get()] == [[1], [2]]
    assert [map_area.get(1), map_area.get(1)] == [(1, [1, -1]), (1, [2, -2])]
    assert map_area.statistics().nbytes == 0


BLOCKING_CALLS = [
    (lambda: make_staging_area(1, capacity=1), "put", 2),
    (make_staging_area, "get"),
    (lambda: make_staging_area(1), "peek", 1),
    (lambda: make_map_area(1, capacity=1), "put", 2, [2, 2], ALL_INDICES),
    (make_map_area, "get"),
    (lambda: make_map_area(1), "get", 2),
    (lambda: make_map_area(1), "peek", 2),
]
parametrize_blocking_calls = pytest.mark.parametrize(
    "case", BLOCKING_CALLS, ids=lambda case: case[1]
)


@parametrize_blocking_calls
def test_timeout_cancellation_or_close_changes_nothing(caller, case):
    make_area, *call = case
    area = make_area()
    initial_statistics = area.statistics()
    with pytest.raises(DeadlineExceededError):
        caller.call(area, *call, timeout=0.01)
    cancelled_call, *other_calls = (caller.block(area, *call) for _ in range(3))
    cancelled_call.cancel()
    with pytest.raises(Interrupted):
        cancelled_call.result()
    area.close()
    for other_call in other_calls:
        with pytest.raises(CancelledError if call[0] == "put" else OutOfRangeError):
            other_call.result()
    assert area.statistics() == initial_statistics


@pytest.mark.parametrize(
    "case", [*BLOCKING_CALLS, (lambda: tfq.Barrier(["int32"]), "take_many", 1)]
)
def test_sigint_changes_nothing(case):
    make_area, method, *args = case
    area = make_area()
    initial_statistics = area.statistics()

    def send_sigint():
        wait_until(lambda: count_waiters(area))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=send_sigint).start()
    with pytest.raises(KeyboardInterrupt):
        getattr(area, method)(*args)
    assert area.statistics() == initial_statistics


def test_stored_elements_are_returned_before_failure():
    for area in make_staging_area(1), make_map_area(1):
        with pytest.raises(KeyError), area:
            raise KeyError
        assert area.get() in ([1], (1, [1, -1]))
        with pytest.raises(ProducerError):
            area.get()


def test_error_after_close_does_not_fail_area():
    area = make_staging_area()
    area.close()
    with pytest.raises(KeyError), area:
        raise KeyError
    with pytest.raises(OutOfRangeError):
        area.get()


def test_blocked_peek_does_not_block_get(caller):
    area = make_staging_area()
    pending_peek, pending_get = caller.block(area, "peek", 1), caller.block(area, "get")
    area.put(1)
    assert pending_get.result() == [1]
    area.put(2)
    area.put(3)
    assert pending_peek.result() == [3]


def test_small_put_barges_past_large_put_and_clear_unblocks_it(caller):
    area = tfq.StagingArea(["uint8"], memory_limit=10)
    with pytest.raises(ResourceExhaustedError):
        area.put(np.zeros(11, "uint8"))
    area.put(np.zeros(6, "uint8"))
    large_put = caller.block(area, "put", np.zeros(8, "uint8"))
    area.put(np.zeros(4, "uint8"), timeout=0)
    area.clear()
    large_put.result()
    assert (area.statistics().nbytes, len(area.get()[0])) == (8, 8)


def test_large_put_does_not_block_small_puts_that_peek_needs(caller):
    area = tfq.StagingArea(["uint8"], memory_limit=100)
    area.put(np.zeros(50, "uint8"))
    area.put(np.zeros(50, "uint8"))
    large_put, small_put = (caller.block(area, "put", np.zeros(size, "uint8")) for size in (90, 1))
    area.get()
    assert len(area.peek(1, timeout=5)[0]) == 1
    small_put.result()
    pending_peek = caller.block(area, "peek", 41)
    for _ in range(40):  # Exceeds the barging budget of the large put.
        area.put(np.zeros(1, "uint8"), timeout=5)
    pending_peek.result()
    area.clear()
    large_put.result()


def test_gets_of_different_keys_complete_in_any_order(caller):
    area = make_map_area()
    pending_gets = [caller.block(area, "get", key) for key in range(4)]
    for key in 2, 3, 0, 1:
        area.put(key, [key], [1])
        area.put(key, 0, [0])
        assert pending_gets[key].result() == (key, [0, key])


def test_waiter_on_stopped_loop_does_not_block_other_calls():
    area, loop = make_map_area(), asyncio.new_event_loop()
    task = loop.create_task(tfq.async_.wrap(area).get())
    while not count_waiters(area):
        loop.run_until_complete(asyncio.sleep(0))
    pending_get = ThreadCaller().block(area, "get")
    area.put(1, [1, 1], ALL_INDICES)
    assert pending_get.result()[0] == 1
    for key in range(5000):  # Exceeds the barging budget of the stopped waiter.
        area.put(key, [1, 1], ALL_INDICES)
        assert area.get(timeout=5)[0] == key
    area.put(7, [1, 1], ALL_INDICES)
    assert loop.run_until_complete(task)[0] == 7
    loop.close()


@pytest.mark.parametrize("ordered", [False, True])
def test_keyless_get_returns_smallest_or_first_completed_key(ordered):
    keys = (np.random.default_rng(0).permutation(500) - 250).tolist()
    area = make_map_area(*keys, ordered=ordered)
    for key in keys[::3]:
        assert area.get(np.int64(key)) == (key, [key, -key])
    remaining_keys = [key for position, key in enumerate(keys) if position % 3]
    assert [area.get()[0] for _ in remaining_keys] == (
        sorted(remaining_keys) if ordered else remaining_keys
    )


@pytest.mark.parametrize(
    ("call", "error_type"),
    [
        (("put", 1, [0, 0], ALL_INDICES), InvalidArgumentError),
        (("put", 2, [0, 0], ALL_INDICES), InvalidArgumentError),
        (("put", 2, [0], [0]), InvalidArgumentError),
        (("put", 3, [0], [0]), ResourceExhaustedError),
        (("put", 3, [0, 0]), ValueError),
        (("put", 3, [0], ALL_INDICES), ValueError),
        (("put", 3, [0, 0], [1, 0]), InvalidArgumentError),
        (("put", 3, [0], [2]), IndexError),
        (("put", 3, [0], [-1]), InvalidArgumentError),
        (("put", 3, [0, 0.5], ALL_INDICES), TypeError),
        (("put", 1.0, [0], [0]), TypeError),
        (("put", [3], [0], [0]), InvalidArgumentError),
        (("put", 2**63, [0], [0]), InvalidArgumentError),
        (("get", 1, []), ValueError),
        (("get", 1, ["x"]), ValueError),
        (("get", 1, 0), TypeError),
        (("peek", 1, [0, "x"]), TypeError),
    ],
)
def test_rejected_call_changes_nothing(call, error_type):
    area = make_map_area(1, max_incomplete=1)
    area.put(2, [2], [0])
    initial_statistics = area.statistics()
    with pytest.raises(error_type, match="MapStagingArea"):
        getattr(area, call[0])(*call[1:])
    assert area.statistics() == initial_statistics
    area.put(2, [-2], [1])
    assert [area.get(), area.get()] == [(1, [1, -1]), (2, [2, -2])]


def test_get_of_removed_component_keeps_other_components():
    area = make_map_area(1)
    assert area.get(1, [1]) == (1, [-1])
    for method in area.get, area.peek:
        with pytest.raises(InvalidArgumentError, match="already removed"):
            method(1)
    assert [area.size(), area.get(indices=[0]), area.size()] == [1, (1, [1]), 0]


def test_named_components_are_selected_by_name():
    area = make_map_area(names=["a", "b"])
    for invalid_values in {"c": 1}, {}, [1, 2]:
        with pytest.raises(InvalidArgumentError):
            area.put(1, invalid_values)
    area.put(1, {"b": 2, "a": 1})
    area.put(2, {"b": 2})
    with pytest.raises(InvalidArgumentError):
        area.get(1, ["b", "a"])
    assert (area.peek(1, ["b"]), area.get(1)) == ({"b": 2}, (1, {"a": 1, "b": 2}))
    assert [(entry.key, entry.missing) for entry in area.incomplete()] == [(2, ["a"])]


def test_memory_limit_counts_all_components_until_removed():
    area = make_map_area(1, memory_limit=24)
    for _ in range(5):
        area.peek(1)
    with pytest.raises(DeadlineExceededError):
        area.put(2, [2, 2], ALL_INDICES, timeout=0)
    area.get(1, [0])
    area.put(2, [2, 2], ALL_INDICES, timeout=0)
    assert area.statistics().nbytes == 24


def test_entry_larger_than_memory_limit_is_rejected():
    area = make_map_area(memory_limit=15)
    area.put(1, [1], [0])
    with pytest.raises(ResourceExhaustedError):
        area.put(1, [1], [1])


def test_completing_put_waits_for_capacity_while_partial_puts_proceed(caller):
    area = make_map_area(1, capacity=1)
    area.put(2, [2], [0])
    completing_put = caller.block(area, "put", 2, [-2], [1])
    for key in range(10, 110):
        area.put(key, [0], [0], timeout=0)
    assert area.get()[0] == 1
    completing_put.result()
    assert area.get() == (2, [2, -2])


def test_expire_returns_values_and_unblocks_put(caller):
    area = make_map_area(memory_limit=16)
    area.put(1, [5], [1])
    blocked_put = caller.block(area, "put", 2, [2, 2], ALL_INDICES)
    [entry] = area.expire(0)
    blocked_put.result()
    assert (entry.key, entry.missing, entry.values) == (1, [0], {1: 5})


@pytest.mark.parametrize("ordered", [False, True])
def test_clear_releases_all_objects(ordered):
    area, value = tfq.MapStagingArea([object, object], ordered=ordered), threading.Event()
    area.put(1, [value, value], ALL_INDICES)
    area.put(2, [value], [0])
    assert area.peek(1)[0] is area.get(1, [0])[1][0] is value
    reference = weakref.ref(value)
    del value
    area.clear()
    assert (reference(), area.size(), area.incomplete()) == (None, 0, [])


def test_shared_name_shares_state():
    first = make_staging_area(1, shared_name="area")
    assert make_staging_area(shared_name="area").get() == [1]
    with pytest.raises(InvalidArgumentError, match="class"):
        make_map_area(shared_name="area")
    assert first.size() == 0


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("access_mode", ["fifo", "keyless", "keyed"])
def test_each_element_is_taken_exactly_once(access_mode):
    dtypes_and_shapes, element_count = (["int64", "int64"], [(), (300,)]), 3000
    capacity = 0 if access_mode == "keyed" else 3
    area = (tfq.StagingArea if access_mode == "fifo" else tfq.MapStagingArea)(
        *dtypes_and_shapes, capacity=capacity
    )

    def put_elements(producer_index):
        for index in range(element_count):
            element = [index, np.full(300, index)]
            if access_mode != "fifo":
                area.put(index, [element[producer_index]], [producer_index])
            elif index % 2 == producer_index:
                area.put(element)

    def get_elements(start):
        results = [
            area.get(*[index][: access_mode == "keyed"]) for index in range(start, element_count, 3)
        ]
        elements = results if access_mode == "fifo" else [values for _, values in results]
        assert all((row == index).all() for index, row in elements)
        return [index for index, _ in elements]

    consumers = (lambda start=start: get_elements(start) for start in range(3))
    results = run_concurrently(*consumers, lambda: put_elements(0), lambda: put_elements(1))
    assert sorted(np.concatenate(results[:3])) == list(range(element_count))
    assert area.statistics().nbytes == 0


@pytest.mark.parametrize("seed", range(20))
def test_map_readers_are_woken_as_competing_readers_join_and_leave(seed):
    async def run_operations():
        rng, area = np.random.default_rng(seed), tfq.async_.wrap(tfq.MapStagingArea(["int64"]))
        readers, stored_keys = {}, set()
        for _ in range(150):
            key, action = int(rng.integers(12)), rng.random()
            if action < 0.35:
                key = None if action < 0.03 else key
                readers[asyncio.ensure_future(area.get(key))] = key
            elif action < 0.5 and readers:
                list(readers)[key % len(readers)].cancel()
            elif key not in stored_keys:
                await area.put(key, [key], [0])
                stored_keys.add(key)
            if rng.random() < 0.7:
                continue
            for _ in range(40):
                await asyncio.sleep(0)
            for task in [task for task in readers if task.done()]:
                del readers[task]
                stored_keys -= set() if task.cancelled() else {task.result()[0]}
            assert not stored_keys & set(readers.values())
            assert not (stored_keys and None in readers.values())
            assert area.sync.size() == len(stored_keys)

    asyncio.run(run_operations())
