"""After a fork, objects that own threads raise immediately, and the parent is unaffected."""

from support.scripts import run_script

SCRIPT = """
    import asyncio, gc, os, signal, sys, warnings
    import tfqueues as tfq

    warnings.simplefilter("ignore", DeprecationWarning)
    fed_queue, shared_queue = (tfq.FIFOQueue(4, "int64", [()]) for _ in range(2))
    handle, coordinator = tfq.share(shared_queue), tfq.Coordinator()
    runner = tfq.QueueRunner(fed_queue, [print])
    async_feed = tfq.async_.feed(fed_queue, range(3))
    unmanaged_writer = handle.writer()
    with (
        tfq.feed(fed_queue, range(100), abs, processes=True) as feed,
        handle.writer() as writer,
        tfq.async_.Batcher(lambda batch: batch + 1, 1) as batcher,
    ):
        unmanaged_writer.enqueue(1)
        if not (pid := os.fork()):
            signal.alarm(10)
            calls = [
                feed.join, feed.statistics, feed.state_dict, feed.__enter__,
                lambda: feed.load_state_dict({}),
                lambda: asyncio.run(async_feed.__aenter__()),
                lambda: asyncio.run(async_feed.join()),
                lambda: asyncio.run(async_feed.state_dict()),
                coordinator.join, coordinator.wait_for_stop, coordinator.should_stop,
                coordinator.request_stop, coordinator.clear_stop, runner.create_threads,
                writer.flush, writer.__enter__, lambda: writer.enqueue(1),
                batcher.statistics, lambda: batcher.call(1), lambda: asyncio.run(batcher(1)),
            ]
            for index, call in enumerate(calls):
                try:
                    call()
                except tfq.errors.FailedPreconditionError as error:
                    assert "fork" in str(error), error
                else:
                    sys.exit(f"Call {index} did not raise.")
            del unmanaged_writer
            gc.collect()
            handle.enqueue(2)
            sys.exit()
        assert os.waitpid(pid, 0)[1] == 0
        writer.enqueue(3)
        assert (list(fed_queue), batcher.call(1)) == (list(range(100)), 2)
    assert sorted(shared_queue.dequeue_many(3)) == [1, 2, 3] and len(shared_queue) == 0
"""


def test_inherited_objects_raise_and_parent_continues():
    result = run_script(SCRIPT)
    assert (result.returncode, result.stderr) == (0, "")
