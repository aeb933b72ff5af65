"""`WorkerTask` and `TaskRunner`: what a local or Ray worker process does with a chunk of items."""

import itertools
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tfqueues._concurrency.thread_settings import ProcessSettings, get_process_settings
from tfqueues._kernels.waiting.sleeper import get_time
from tfqueues._specs.conversion import Array
from tfqueues._specs.element import ElementSpec
from tfqueues._transport.exceptions import SerializedException, serialize_exception
from tfqueues._transport.pickling import Encoder, Pickled, find_picklable_prefix
from tfqueues.resources.queues._kernels.packing import PackedElements, Packer
from tfqueues.runners._kernels.element_size import pack_within
from tfqueues.runners._kernels.sequencer import add_item_note
from tfqueues.runners._processes.seeding import GeneratorCollectingPickler, GeneratorSeeder
from tfqueues.runners._processes.thread_limits import get_thread_count_variables, limit_thread_pools

# If a chunk exceeds either limit, the results so far are returned, and the rest is sent again.
MAX_RESULT_SECONDS = 0.1
MAX_RESULT_BYTES = 32 << 20


@dataclass(frozen=True)
class WorkerTask:
    """The function of a feed, with the properties of its queue.

    Attributes:
        get_seed_key: Takes an index and its item, and returns the key that seeds the random
            generators for that item. With None, they are seeded once, from the operating system.
        thread_count_variables: The sizes of the worker's thread pools, from the feed's process.
    """

    fn: Callable[[Any], Any]
    spec: ElementSpec
    memory_limit: int | None
    many: bool
    get_seed_key: Callable[[int, Any], object] | None
    thread_count_variables: dict[str, str] = field(default_factory=get_thread_count_variables)

    def encode_task(self, shares_files: bool = False) -> Pickled:
        """Pickle the arguments of `TaskRunner`. For `shares_files`, see `Encoder`."""
        pickler = GeneratorCollectingPickler()
        pickler.shares_files = shares_files
        try:
            # Unpickling the settings applies them, so they precede the arrays that fn refers to.
            # The last two collections are complete by the time that the pickler reaches them.
            settings = get_process_settings()
            return pickler.encode((settings, self, pickler.generators, pickler.module_names))
        except Exception as error:
            error.add_note("while pickling fn, and all that it refers to, for the worker processes")
            raise


class ChunkResult(NamedTuple):
    """The response of a worker to a chunk.

    Attributes:
        elements: The results, or None if the worker could not start on the chunk.
        item_count: Number of leading items of the chunk that were computed.
        seconds: Time spent on those items.
        nbytes: Size of the results.
        failure: The exception that followed those items, if any.
        started_at: When the worker started on the chunk, by its own clock.
        process_id: The worker's process ID.
    """

    elements: PackedElements | None
    item_count: int
    seconds: float = 0.0
    nbytes: int = 0
    failure: SerializedException | None = None
    started_at: float = 0.0
    process_id: int = 0


class TaskRunner:
    """Runs a `WorkerTask` in the worker process."""

    def __init__(
        self,
        settings: ProcessSettings,
        task: WorkerTask,
        generators: list[Any],
        module_names: set[str],
    ) -> None:
        settings.apply_to_process()  # Again, because unpickling fn may have imported PyTorch.
        self.task = task
        self._seeder = GeneratorSeeder(generators, module_names)
        self._seeder.seed_generators(secrets.token_bytes(16))
        self._encoder = Encoder()
        limit_thread_pools(task.thread_count_variables)

    def make_packer(self, allocate: Callable[[int], Array] | None = None) -> Packer:
        """Return a new packer for the results. `allocate(nbytes)` provides its memory."""
        return Packer(self.task.spec, self.task.memory_limit, allocate)

    def compute(self, packer: Packer, start_index: int, items: list[Any]) -> Pickled:
        """Return the pickled fields of the `ChunkResult` for the items from `start_index` on."""
        fn, get_seed_key = self.task.fn, self.task.get_seed_key
        indices = itertools.count(start_index)

        def seed_and_call(item: Any) -> Any:
            assert get_seed_key is not None
            self._seeder.seed_generators(get_seed_key(next(indices), item))
            return fn(item)

        packer.clear()
        started_at = get_time()
        item_count, error = pack_within(
            packer,
            fn if get_seed_key is None else seed_and_call,
            items,
            self.task.many,
            started_at + MAX_RESULT_SECONDS,
            MAX_RESULT_BYTES,
        )
        if error is not None:
            add_item_note(error, start_index + item_count, self.task.spec.display_name)

        def encode_result(row_count: int) -> Pickled:
            failure = None if error is None else serialize_exception(error)
            elements, seconds = packer.get_elements(row_count), get_time() - started_at
            fields = elements, item_count, seconds, packer.nbytes, failure, started_at, os.getpid()
            return self._encoder.encode(fields)

        try:
            return encode_result(packer.count)
        except Exception:
            picklable_count, error = find_picklable_prefix(packer.count, encode_result)
            error.add_note("while pickling a result of fn in a worker process")
            return encode_result(picklable_count)
