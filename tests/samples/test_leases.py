"""A lease ends with its block, its batch, its connection or its process."""

import gc
import pickle
import signal
import weakref

import anyio
import pytest
from support.callers import ThreadCaller, run_concurrently
from support.owners import run_child_process, run_owner_process, suspend_process
from support.scripts import run_in_forked_process
from support.tcp_faults import REPLIES, share_over_tcp
from support.waiting import TIMEOUT_SECONDS, wait_until

import tfqueues as tfq
from samples.stores import (
    combine_store_shards,
    get_numbers,
    make_responses,
    make_store,
    make_train_store,
    take_numbers,
)
from tfqueues.async_ import wrap
from tfqueues.errors import (
    AbortedError,
    DeadlineExceededError,
    FailedPreconditionError,
    OutOfRangeError,
    UnavailableError,
)

for_each_interface = pytest.mark.parametrize(
    "get_interface", [lambda store: store, tfq.share], ids=["local", "shared"]
)


def test_rows_and_admission_of_killed_process_go_to_others():
    store = make_train_store(4)
    store.put_samples(make_responses(1, 2))

    def hold_leases(handle):
        with handle.admit_samples(2), handle.take_samples("train"):
            signal.pause()

    with run_child_process(hold_leases, tfq.share(store)):
        wait_until(lambda: store.statistics().leased)
        taker = ThreadCaller().block(store, "take_samples", "train")
        producer = ThreadCaller().block(store, "admit_samples", 2)
    assert (get_numbers(taker.result()), producer.result().version) == ([1, 2], 0)


def test_worker_that_lost_its_connection_changes_nothing_twice():
    store = make_store()
    store.put_samples(make_responses(1, 2))
    handle = share_over_tcp(store)
    late_batch = handle.take_samples("score")
    handle._endpoint.end_partition()
    with store.take_samples("score", timeout=TIMEOUT_SECONDS) as batch:
        store.update_samples(batch.keys, {"reward": [1, 2]})
        handle.update_samples(late_batch.keys, {"reward": [-1, -1]})
        with pytest.raises(AbortedError, match="connection was lost"):
            late_batch.finish()
        assert store.statistics().leased == 2
    with store.take_samples("train") as batch:
        assert batch["reward"].tolist() == [1, 2]
    handle.update_samples(late_batch.keys, {"reward": [-1, -1]})
    assert store.statistics().nbytes == 0


def test_rows_whose_reply_is_cut_off_return():
    store = make_train_store()
    store.put_samples(make_responses(1, 2))
    handle = share_over_tcp(store)
    assert handle.size() == 2
    handle._endpoint.inject_fault(REPLIES, 30)
    with pytest.raises(UnavailableError):
        handle.take_samples("train")
    assert take_numbers(handle) == [1, 2]


def test_suspended_owner_does_not_delay_exception_of_block():
    with run_owner_process(lambda: tfq.share(make_train_store())) as (owner, handle):
        handle.put_samples(make_responses(1, 2))
        batch = handle.take_samples("train")
        with suspend_process(owner), pytest.raises(LookupError), batch:
            raise LookupError
        assert take_numbers(handle) == [1, 2]


@for_each_interface
def test_freed_batch_returns_its_rows_but_its_copies_do_not(get_interface):
    store = get_interface(make_train_store())
    store.put_samples(make_responses(1, 2, 3, 4))
    batches = [store.take_samples("train", 2)]
    pickle.loads(pickle.dumps(batches[0])).release()
    run_in_forked_process(batches.clear)()
    assert store.statistics().leased == 2
    batches.clear()
    with pytest.raises(FailedPreconditionError, match="freed unfinished"):
        store.take_samples("train")
    assert take_numbers(store) == [1, 2, 3, 4]


@for_each_interface
def test_loop_that_never_finishes_its_batches_gets_error_instead_of_same_rows(get_interface):
    store = get_interface(make_train_store())
    store.put_samples(make_responses(*range(6)))
    numbers = []
    for _ in range(2):
        batch = store.take_samples("train", 2)
        numbers += get_numbers(batch)
    with pytest.raises(FailedPreconditionError, match=r"'train' was freed unfinished.*finish"):
        store.take_samples("train", 2)
    assert (numbers, take_numbers(store)) == ([0, 1, 2, 3], [0, 1, 4, 5])


@for_each_interface
def test_freed_batch_raises_no_error_in_other_workers(get_interface):
    store = get_interface(make_train_store())
    store.put_samples(make_responses(1, 2))
    run_concurrently(lambda: get_numbers(store.take_samples("train")))
    assert take_numbers(store) == [1, 2]


@pytest.mark.parametrize(
    "get_interface",
    [lambda store: store, tfq.share, lambda store: combine_store_shards([tfq.share(store)])],
    ids=["local", "shared", "sharded"],
)
def test_take_from_closed_store_does_not_wait_for_its_callers_batch(get_interface):
    store = get_interface(make_train_store())
    store.put_samples(make_responses(1, 2))
    store.close()
    with store.take_samples("train"), pytest.raises(OutOfRangeError):
        store.take_samples("train", timeout=TIMEOUT_SECONDS)


def test_put_exceeds_capacity_once_if_waiting_taker_holds_all_rows():
    store = make_train_store(2)
    store.put_samples(make_responses(1, 2))
    with store.take_samples("train"):
        put = ThreadCaller().block(store, "put_samples", make_responses(3, 4))
        with store.take_samples("train", timeout=TIMEOUT_SECONDS):
            for method, argument in (
                ("take_samples", "train"),
                ("put_samples", make_responses(5, 6)),
            ):
                with pytest.raises(DeadlineExceededError):
                    getattr(store, method)(argument, timeout=0)
    assert len(put.result()) == 2


@pytest.mark.anyio
async def test_async_task_waits_for_lease_of_other_task_in_its_thread():
    store = wrap(make_train_store())
    await store.put_samples(make_responses(1, 2))
    await store.close()

    async def hold_batch(task_status):
        batch = await store.take_samples("train")
        task_status.started(get_numbers(batch))
        await anyio.wait_all_tasks_blocked()
        batch.release()

    async with anyio.create_task_group() as tasks:
        numbers = await tasks.start(hold_batch)
        async with await store.take_samples("train") as batch:
            assert get_numbers(batch) == numbers


@for_each_interface
@pytest.mark.anyio
@pytest.mark.usefixtures("tolerate_pauses")
async def test_async_block_finishes_or_returns_rows(get_interface):
    store = wrap(get_interface(make_train_store()))
    async with await store.admit_samples(2) as admission:
        await store.put_samples(make_responses(1, 2), version=admission.version)
    with pytest.raises(KeyError):
        async with await store.take_samples("train") as batch:
            batch["reward"]
    async with await store.take_samples("train", timeout=0) as batch:
        assert get_numbers(batch) == [1, 2]
    statistics = await store.statistics()
    assert (statistics.returned, statistics.finished, statistics.admitted) == (2, 2, 0)


@for_each_interface
def test_state_has_leased_rows_and_loading_ends_leases(get_interface):
    store = get_interface(make_train_store())
    store.put_samples(make_responses(1, 2))
    with pytest.raises(AbortedError, match="state was loaded"), store.take_samples("train"):
        store.load_state_dict(store.state_dict())
    assert take_numbers(store) == [1, 2]


def test_keys_of_earlier_store_do_not_match_rows_of_restored_one():
    store = make_store()
    state = store.state_dict()
    late_keys = store.put_samples(make_responses(1, 2))
    restored = make_store()
    restored.load_state_dict(state)
    restored.put_samples(make_responses(3, 4))
    restored.update_samples(late_keys, {"reward": [1, 2]})
    assert restored.ready_size("train") == 0


def test_store_inherited_through_fork_is_rejected():
    store = make_store()

    @run_in_forked_process
    def take_in_child():
        with pytest.raises(FailedPreconditionError, match="fork"):
            store.take_samples("score")

    take_in_child()


def test_objects_are_freed_with_their_rows_and_with_a_cycle_through_the_store():
    class Payload:
        pass

    store = tfq.SampleStore(4, {"item": (object, ())}, {"read": ["item"]})
    payloads = [Payload(), Payload()]
    payloads[1].store = store
    references = list(map(weakref.ref, payloads))
    store.put_samples({"item": payloads}, "a")
    del payloads
    store.take_samples("read", 1).finish()
    assert [reference() is None for reference in references] == [True, False]
    del store
    gc.collect()
    assert references[1]() is None
