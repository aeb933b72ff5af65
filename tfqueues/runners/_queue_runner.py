"""TensorFlow's `QueueRunner`: threads that repeat enqueue operations until the data ends."""

import threading
from collections.abc import Callable, Iterable
from functools import partial
from queue import SimpleQueue

from tfqueues._concurrency.threads import WorkerThread
from tfqueues._utils.forks import ForkGuard
from tfqueues.errors import CancelledError, InvalidArgumentError, OpError, OutOfRangeError
from tfqueues.resources import QueueBase
from tfqueues.runners._coordinator import Coordinator

Op = Callable[[], object]

_runners_by_collection: dict[str, list["QueueRunner"]] = {}


class QueueRunner:
    """Calls each enqueue operation repeatedly, on a thread of its own.

    An operation ends its thread by raising one of `queue_closed_exception_types`. `StopIteration`
    counts as `OutOfRangeError`. Any other exception fails the queue.

    Args:
        queue: The queue that the operations fill.
        enqueue_ops: Callables without arguments, each of which enqueues something.
        close_op: Called when all operations have ended. The default closes `queue`.
        cancel_op: Called when the coordinator requests a stop. The default closes `queue` and
            cancels its pending enqueues.
        queue_closed_exception_types: The `OpError` subclasses that signal the end of the data.
            The default is `OutOfRangeError`.

    Raises:
        InvalidArgumentError: `queue` is None, or `enqueue_ops` is empty.
        TypeError: An operation is not callable, or `queue_closed_exception_types` is invalid.
    """

    def __init__(
        self,
        queue: QueueBase | None = None,
        enqueue_ops: Iterable[Op] | None = None,
        close_op: Op | None = None,
        cancel_op: Op | None = None,
        queue_closed_exception_types: tuple[type[OpError], ...] | None = None,
    ) -> None:
        ops = list(enqueue_ops or ())
        if queue is None or not ops:
            raise InvalidArgumentError(
                "A QueueRunner needs a queue and at least one enqueue op, "
                f"got queue={queue!r} and enqueue_ops={ops!r}."
            )
        for op in (*ops, close_op or queue.close, cancel_op or queue.close):
            if not callable(op):
                raise TypeError(
                    f"Each op must be callable, as in lambda: queue.enqueue(x), got {op!r}."
                )
        end_types = queue_closed_exception_types
        if end_types is None:
            end_types = (OutOfRangeError,)
        if not (
            isinstance(end_types, tuple)
            and end_types
            and all(isinstance(cls, type) and issubclass(cls, OpError) for cls in end_types)
        ):
            raise TypeError(
                "queue_closed_exception_types must be a tuple of OpError classes, "
                f"got {end_types!r}."
            )
        self.queue = queue
        self.enqueue_ops = ops
        self.close_op: Op = close_op or queue.close
        self.cancel_op: Op = cancel_op or partial(queue.close, cancel_pending_enqueues=True)
        self.queue_closed_exception_types = end_types
        self.exceptions_raised: list[BaseException] = []
        """The exceptions of the latest threads, if they were created without a coordinator."""
        self._fork_guard = ForkGuard("The QueueRunner")
        self._lock = threading.Lock()
        self._thread_group: _ThreadGroup | None = None

    @property
    def name(self) -> str:
        """The name of the queue."""
        return self.queue.name

    def create_threads(
        self, coord: Coordinator | None = None, daemon: bool = True, start: bool = False
    ) -> list[threading.Thread]:
        """Create a thread for each enqueue operation.

        Args:
            coord: A coordinator, with which the threads register and to which they report their
                exceptions. One further thread then cancels the others on a stop request.
            daemon: Whether the threads are daemon threads.
            start: Whether to start the threads.

        Returns:
            The new threads, or an empty list if those of an earlier call have not finished.

        Raises:
            FailedPreconditionError: The runner was inherited through `fork`.
        """
        self._fork_guard.check_process()
        with self._lock:
            if self._thread_group is not None and self._thread_group.unfinished_count:
                return []
            self.exceptions_raised = []
            self._thread_group = _ThreadGroup(self, coord, daemon)
            threads: list[threading.Thread] = list(self._thread_group.threads)
        for thread in threads:
            if coord is not None:
                coord.register_thread(thread)
        for thread in threads if start else ():
            thread.start()
        return threads


class _ThreadGroup:
    """The threads of one call of `create_threads`."""

    def __init__(self, runner: QueueRunner, coord: Coordinator | None, daemon: bool) -> None:
        self.runner = runner
        self.coord = coord
        self.unfinished_count = len(runner.enqueue_ops)
        self.is_stopped = False
        self.has_closed_queue = False
        # Wakes the cancelling thread when the group ends without a stop request.
        self.end_listener: SimpleQueue[None] = SimpleQueue()
        name = f"QueueRunner-{runner.name}"
        self.workers = [
            WorkerThread(partial(self.repeat_op, op), self.stop, f"{name}-{index}", daemon)
            for index, op in enumerate(runner.enqueue_ops)
        ]
        self.threads = list(self.workers)
        if coord is not None:
            target = partial(self.cancel_on_stop, coord)
            self.threads.append(WorkerThread(target, self.stop, f"{name}-closer", daemon))

    def stop(self) -> None:
        self.is_stopped = True
        self.end_listener.put(None)

    def should_stop(self) -> bool:
        return self.is_stopped or (self.coord is not None and self.coord.should_stop())

    def repeat_op(self, op: Op) -> None:
        end_types: tuple[type[BaseException], ...] = self.runner.queue_closed_exception_types
        if issubclass(OutOfRangeError, end_types):
            end_types += (StopIteration,)
        try:
            while not self.should_stop():
                op()
        except end_types:
            pass
        except BaseException as error:
            self.report_error(error)
        finally:
            with self.runner._lock:
                self.unfinished_count -= 1
                is_last = self.unfinished_count == 0
            if is_last:
                self.close_queue()

    def report_error(self, error: BaseException) -> None:
        """Pass `error` to the coordinator, or else raise it, and fail the queue."""
        queue, coord, exceptions = self.runner.queue, self.coord, self.runner.exceptions_raised
        is_rejected = isinstance(error, CancelledError) and queue.is_closed()
        if self.should_stop() or (is_rejected and error.__cause__ in exceptions):
            return
        try:
            if coord is None:
                exceptions.append(error)
                raise error
            coord.request_stop(error)
        finally:
            if not (is_rejected or (coord and isinstance(error, coord._clean_stop_types))):
                queue.fail(error)

    def close_queue(self) -> None:
        try:
            if not self.should_stop():
                self.runner.close_op()
                self.has_closed_queue = True
        except BaseException as error:
            self.report_error(error)
        finally:
            self.end_listener.put(None)

    def cancel_on_stop(self, coord: Coordinator) -> None:
        coord._wait_with_listener(self.end_listener)
        error = coord._exception
        if self.has_closed_queue or self.is_stopped:
            return
        self.is_stopped = True
        try:
            if error is not None and not self.runner.queue.is_closed():
                self.runner.queue.fail(error)
            self.runner.cancel_op()
        finally:
            for worker in self.workers:
                worker.stop()


def add_queue_runner(qr: QueueRunner, collection: str = "queue_runners") -> None:
    """Register a runner for the next call of `start_queue_runners`.

    Args:
        qr: The runner.
        collection: Name of the collection to add the runner to.
    """
    _runners_by_collection.setdefault(collection, []).append(qr)


def start_queue_runners(
    coord: Coordinator | None = None,
    daemon: bool = True,
    start: bool = True,
    collection: str = "queue_runners",
) -> list[threading.Thread]:
    """Create the threads of the runners in a collection, and empty the collection.

    Args:
        coord: The coordinator of the threads, as for `QueueRunner.create_threads`.
        daemon: Whether the threads are daemon threads.
        start: Whether to start the threads.
        collection: Name of the collection that `add_queue_runner` added the runners to.

    Returns:
        The threads of all those runners.

    Raises:
        FailedPreconditionError: A runner was inherited through `fork`.
    """
    runners = _runners_by_collection.pop(collection, [])
    return [thread for runner in runners for thread in runner.create_threads(coord, daemon, start)]
