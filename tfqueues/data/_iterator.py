"""`DatasetIterator`: one iteration over a dataset, with its state and statistics."""

import atexit
import os
import secrets
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any, Self

from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.statistics import register_observable
from tfqueues._utils.context_managers import ExitMixin
from tfqueues._utils.exit_hooks import register_finalizer
from tfqueues._utils.forks import ForkGuard
from tfqueues._utils.ranks import detect_rank
from tfqueues.data._pipeline.blocks import ElementBlock
from tfqueues.data._pipeline.captured_values import (
    check_captured_values,
    get_constant_values,
    record_initial_values,
)
from tfqueues.data._pipeline.context import Context, IterationCancelled, WorkerLost
from tfqueues.data._pipeline.ranks import discount_peek, register_peek_check
from tfqueues.data._pipeline.signature import check_pipeline_signature, get_pipeline_signature
from tfqueues.data._pipeline.stage import END, Stage, StageReader
from tfqueues.data._pipeline.state_codec import decode_state, encode_state
from tfqueues.data._pipeline.statistics import StageMeter, StageStatistics
from tfqueues.data._transforms.salts import compute_salts, get_pipeline_salt
from tfqueues.data._transforms.sharding import check_state_rank, needs_equal_iteration_counts
from tfqueues.errors import CancelledError, FailedPreconditionError, InvalidArgumentError
from tfqueues.resources.queues._kernels.recording import get_recorder
from tfqueues.runners._leases import LeaseScope
from tfqueues.sessions._device import CPU, Device

_STATE_FORMAT = "tfqueues.data.DatasetIterator/1"
# An iteration that is abandoned after at most this many elements is a peek, and not an epoch.
_MAX_PEEK_LENGTH = 8
_iterators: "weakref.WeakSet[DatasetIterator]" = weakref.WeakSet()


def open_pipeline(pipeline: Stage, context: Context) -> StageReader:
    """Return a reader of the plan of `pipeline`, and add a meter for each stage to `context`."""
    plan, meters = pipeline.build_plan(), context.shared.meters
    for stage in plan.walk():
        context.leases.registry.copies_values |= stage.runs_user_code
        meters[stage] = StageMeter(
            stage.name, stage.kind, [meters[upstream] for upstream in stage.inputs]
        )
    return StageReader(plan, context)


@contextmanager
def report_corrupt_state() -> Iterator[None]:
    """Convert the errors that a malformed state causes to `InvalidArgumentError`."""
    try:
        yield
    except InvalidArgumentError:
        raise
    except (AttributeError, LookupError, StopIteration, TypeError, ValueError) as error:
        raise InvalidArgumentError(f"The state is corrupt: {error!r}.") from error


class DatasetIterator(ExitMixin):
    """One iteration over a `Dataset`, as returned by `iter(dataset)`.

    Threads may share an iterator. After an element's error, it continues with the next element.
    Closing or dropping the iterator stops its workers and closes its files. Elements that it
    dequeued and did not return are restored to their queue.

    Args:
        pipeline: The last stage of the dataset.
    """

    # An error's traceback refers to running frames, and stages store errors. `weakref.finalize`
    # would refer to the stages, and so could keep the iterator alive forever. The methods that
    # run stages delete `self`, so that a dropped iterator is freed without a garbage collection.

    def __init__(self, pipeline: Stage) -> None:
        self._fork_guard = ForkGuard("The dataset iterator")
        self._pipeline = pipeline
        self._may_lease = pipeline.may_lease()
        self._lock: AbstractContextManager[Any] = threading.RLock()
        self._seed_states = pipeline.list_seed_states()
        self._signature: list[str] | None = None
        self._rank = detect_rank().rank
        self._get_received_batch_count: Callable[[], int] | None = None
        self._consumer_batch_size = 1
        discount_peek(self._seed_states)
        epoch = max((seed_state.iteration_count for seed_state in self._seed_states), default=0)
        seeds = [seed_state.entropy for seed_state in self._seed_states]
        record_initial_values(pipeline)
        context = self._make_context(epoch, secrets.randbits(63), seeds)
        self._install_reader(*self._open_pipeline(context))
        register_observable(self)

    def _make_context(
        self, epoch: int, entropy: int, seeds: list[int], is_salted: bool = True
    ) -> Context:
        """`is_salted` is false for a state of version 0.1, which had no salts."""
        salts = compute_salts(self._pipeline, self._rank) if is_salted and seeds else {}
        seeds_by_stage = {
            seed_state: (seed, *salts.get(seed_state, ()))
            for seed_state, seed in zip(self._seed_states, seeds, strict=True)
        }
        options = {"inner_salt": get_pipeline_salt(self._pipeline, self._rank)} if is_salted else {}
        return Context((epoch,), entropy, seeds_by_stage, options=options)

    def _open_pipeline(self, context: Context) -> tuple[StageReader, Context]:
        return open_pipeline(self._pipeline, context), context

    def _install_reader(self, reader: StageReader, context: Context) -> None:
        self._reader, self._context = reader, context
        self._leases = context.leases if self._may_lease else None
        self._is_interrupted = False
        self._start_position = reader.position
        self._started_at = get_time()
        self._close_once = threading.Lock()
        _iterators.add(self)
        if self._may_lease:
            _register_exit_hook(os.getpid())
        # Later iterations over the dataset continue from the count and seeds of this one.
        for seed_state in self._seed_states:
            seed_state.iteration_count = context.key[0] + 1
            seed_state.entropy = context.seeds[seed_state][0]
        if self._seed_states and needs_equal_iteration_counts(self._pipeline):
            register_peek_check(self._seed_states, self._is_peek)

    def _attach_consumer(self, get_batch_count: Callable[[], int], batch_size: int) -> None:
        """Declare a consumer that reads ahead, and passes on batches of `batch_size` elements.

        `get_batch_count` returns the number passed on since the iterator was created or loaded.
        """
        self._get_received_batch_count, self._consumer_batch_size = get_batch_count, batch_size

    def _is_peek(self) -> bool:
        reader, get_batch_count = self._reader, self._get_received_batch_count
        received_count = reader.position
        is_complete = reader.has_ended
        if get_batch_count is not None:
            received_count = get_batch_count() + self._start_position // self._consumer_batch_size
            is_complete &= (received_count + 1) * self._consumer_batch_size > reader.position
        if reader.stage.kind == "take" and received_count == 1:
            return True
        return not is_complete and received_count <= _MAX_PEEK_LENGTH

    @property
    def device(self) -> Device:
        """The device of the elements, which is the CPU. `prefetch_to_device` copies them."""
        return CPU

    @property
    def ignored_errors(self) -> int:
        """The number of errors that `ignore_errors` skipped since the start or the last load."""
        self._fork_guard.check_process()
        return self._context.shared.ignored_error_count

    def statistics(self) -> list[StageStatistics]:
        """Return a snapshot of the counters since the iteration began or resumed.

        Returns:
            The statistics of each stage, listed after those of its inputs.
        """
        self._fork_guard.check_process()
        seconds = get_time() - self._started_at
        # The copies of a stage in the partitions of `distribute` have the same meter.
        meters = dict.fromkeys(list(self._context.shared.meters.values()))
        return [meter.get_statistics(seconds) for meter in meters]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        try:
            with self._lock:
                rows = self._reader.rows
                if rows:
                    return rows.popleft()
                if self._may_lease and (recorder := get_recorder()) is not None:
                    return recorder.read_next(self)
                element = self._call_stages(self._leases, self._reader.read_element)
            if element is END:
                self._context.shared.shut_down_worker_pools()
                raise StopIteration
            return element
        finally:
            del self

    def _can_lease(self) -> bool:
        return self._may_lease

    def _next_into(self, consumer: LeaseScope) -> Any:
        """Return the next element, and move its leases to `consumer`."""
        with self._lock:
            return self._context.leases.call_with_consumer(consumer, self.__next__)

    def read(self, limit: int) -> ElementBlock:
        """Read several elements at once.

        Args:
            limit: The maximum number of elements.

        Returns:
            A sized iterable of 1 to `limit` elements, or an empty one at the end.

        Raises:
            CancelledError: The iterator was closed.
        """
        try:
            with self._lock:
                block: ElementBlock = self._call_stages(self._leases, self._reader.read, limit)
            if not block:
                self._context.shared.shut_down_worker_pools()
            return block
        finally:
            del self

    def prepare(self) -> None:
        """Wait until the next element, its error or the end is buffered, without consuming it.

        Raises:
            CancelledError: The iterator was closed.
        """
        with self._lock:
            self._call_stages(None, self._reader.fill_buffer)

    def _call_stages(self, leases: LeaseScope | None, fn: Any, *args: Any) -> Any:
        """Return `fn(*args)`. With `leases`, the consumer receives the result or the error."""
        if self._is_interrupted:
            raise FailedPreconditionError(
                "The iterator was interrupted inside a stage, and may have lost elements. "
                "Load an earlier state, or start a new iteration."
            )
        cancellation_token = self._context.cancellation_token
        try:
            if not cancellation_token.is_stopped:
                if leases is None:
                    return fn(*args)
                registry = leases.registry
                try:
                    result = fn(*args)
                except Exception:
                    leases.deliver(leases.pop_arrived())
                    raise
                if not registry.is_used or leases.deliver(leases.pop_arrived()):
                    return result
        except StopIteration as error:
            raise RuntimeError("A dataset's function raised StopIteration.") from error
        except IterationCancelled:
            self.close()
        except Exception:
            raise
        except BaseException as error:
            self._is_interrupted = True
            self.close()
            if isinstance(error, WorkerLost) and (cause := error.__cause__) is not None:
                raise cause from cause.__cause__
            raise
        finally:
            del self
        raise CancelledError("The dataset iterator was closed.")

    def state_dict(self) -> dict[str, Any]:
        """Return the state after the last element that was returned.

        The call waits for the elements that workers have started, and includes them.

        Returns:
            Plain data, which `tfqueues.save` can write and `torch.load` reads by default.

        Raises:
            FailedPreconditionError: A source cannot be resumed, a buffered object cannot be stored,
                or the iterator was interrupted inside a stage.
            CancelledError: The iterator was closed.
        """
        self._fork_guard.check_process()
        self._pipeline.check_resumable()
        with self._lock:
            context = self._context
            if context.leases.registry.is_used:
                raise FailedPreconditionError(
                    "The pipeline cannot be resumed: it has read from a queue."
                )
            state = {
                "format": _STATE_FORMAT,
                "pipeline": self._get_signature(),
                "captured_values": get_constant_values(self._pipeline),
                "epoch": context.key[0],
                "entropy": context.entropy,
                "seeds": [context.seeds[seed_state][0] for seed_state in self._seed_states],
                "rank": self._rank,
                "is_salted": "inner_salt" in context.options,
                "stages": self._call_stages(None, self._reader.state_dict),
            }
            encoded: dict[str, Any] = encode_state(state)
        return encoded

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a state, with any number of workers.

        Args:
            state: A result of `state_dict` for the same pipeline.

        Raises:
            InvalidArgumentError: `state` is corrupt, or belongs to another pipeline, shard or
                rank. The iterator is then unchanged.
        """
        self._fork_guard.check_process()
        if not isinstance(state, Mapping) or state.get("format") != _STATE_FORMAT:
            raise InvalidArgumentError(
                f"The argument is not a state in the format {_STATE_FORMAT}."
            )
        with report_corrupt_state():
            check_pipeline_signature(state["pipeline"], self._get_signature())
            check_captured_values(state.get("captured_values", {}), self._pipeline)
            check_state_rank(self._pipeline, state.get("rank", self._rank))
            state = decode_state(dict(state))
            context = self._make_context(
                state["epoch"], state["entropy"], state["seeds"], state.get("is_salted", False)
            )
            reader, context = self._open_pipeline(context)
            reader.load_state_dict(state["stages"])
        with self._lock:
            self.close()
            self._install_reader(reader, context)

    def _get_signature(self) -> list[str]:
        if self._signature is None:
            self._signature = get_pipeline_signature(self._pipeline)
        return self._signature

    def close(self) -> None:
        """Stop the workers and close the files. Any thread may call this method.

        Later reads raise `CancelledError`.
        """
        self._fork_guard.check_process()
        reader, context = self._reader, self._context
        if self._close_once.acquire(blocking=False):
            discount_peek(self._seed_states, self._is_peek)
            context.cancellation_token.stop()
            context.leases.registry.close()
            reader.rows.clear()
            try:
                reader.close()
            finally:
                context.leases.close()
                context.leases.registry.restore_abandoned()
            context.shared.shut_down_worker_pools()

    def __del__(self) -> None:
        if hasattr(self, "_close_once") and not self._fork_guard.is_inherited:
            self.close()

    def __enter__(self) -> Self:
        self._fork_guard.check_process()
        return self

    def _exit(self, error: BaseException | None) -> None:
        self.close()


class _InheritedLock(AbstractContextManager[None]):
    """Replaces an iterator's lock in a forked process, so that `__next__` needs no fork check."""

    def __init__(self, fork_guard: ForkGuard) -> None:
        self._fork_guard = fork_guard

    def __enter__(self) -> None:
        self._fork_guard.check_process()

    def __exit__(self, *exc_info: object) -> None:
        pass


def _replace_locks() -> None:
    for iterator in list(_iterators):
        iterator._lock = _InheritedLock(iterator._fork_guard)


os.register_at_fork(after_in_child=_replace_locks)


@cache
def _register_exit_hook(pid: int) -> None:
    """Restore leases when a `multiprocessing` child exits. It runs once for each `pid`."""
    register_finalizer(_iterators, lambda has_failed: _close_iterators()).atexit = False


@atexit.register
def _close_iterators() -> None:
    for iterator in list(_iterators):
        if not iterator._fork_guard.is_inherited:
            iterator.close()
