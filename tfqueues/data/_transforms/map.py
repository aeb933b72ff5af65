"""The `map` and `prefetch` stages, and the stages that limit their threads."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from tfqueues.data._pipeline.blocks import ElementBlock, copy_user_value
from tfqueues.data._pipeline.context import Context, IndexMap, SeedState
from tfqueues.data._pipeline.parallel import ParallelCursor, ParallelOptions
from tfqueues.data._pipeline.stage import Cursor, ReadResult, Stage, Transform, add_stage_note
from tfqueues.data._pipeline.thread_limits import ThreadPool, limit_library_threads
from tfqueues.data._transforms.diagnostics import PassThrough, PassThroughCursor
from tfqueues.runners._kernels.element_size import estimate_bytes, map_within


@dataclass(frozen=True, eq=False)
class Map(Transform):
    kind = "map"
    tuning_fields = ("workers", "processes", "deterministic", "is_auto")
    shardable = True
    has_random_values = True
    fn: Callable[..., Any]
    random: SeedState | None = None
    """Set if `fn` has a parameter named `rng`."""
    workers: int = 0
    processes: Any = False
    deterministic: bool = True
    is_auto: bool = False

    def open(self, context: Context) -> Cursor:
        pool: ThreadPool | None = context.options.get("thread_pool")
        fn = self.fn
        for wrap_function in context.options.get("function_wrappers", ()):
            fn = wrap_function(fn)
        mapper = BlockMapper(
            fn,
            self.name,
            None if self.random is None else context.make_seed_sequence(self.random),
            context.get_index_map(self.random),
            None if self.processes else pool,
            context.options.get("library_thread_count"),
        )
        options = ParallelOptions(
            worker_count=self.workers if pool is None else min(self.workers, pool.num_threads),
            ordered=self.deterministic,
            processes=self.processes and context.shared.get_worker_pool(self.processes),
            is_auto=self.is_auto and pool is None,
        )
        return ParallelCursor(self, context, mapper, options)

    def cardinality(self) -> int:
        return self.input.cardinality()

    @property
    def is_elementwise(self) -> bool:
        return True


@dataclass(frozen=True)
class BlockMapper:
    """The `BlockFunction` of `map`, which may run on any thread or in any process."""

    fn: Callable[..., Any]
    stage_name: str
    seed_sequence: np.random.SeedSequence | None
    index_map: IndexMap
    pool: ThreadPool | None
    library_thread_count: int | None
    copies_retained_results: bool = True

    def with_seed_sequence(self, seed_sequence: np.random.SeedSequence | None) -> "BlockMapper":
        return replace(self, seed_sequence=seed_sequence)

    def __call__(self, first_index: int, elements: Iterator[Any], max_bytes: float) -> ReadResult:
        if self.pool is None and self.library_thread_count is None:
            return self._map_elements(first_index, elements, max_bytes)
        with ExitStack() as limits:
            if self.pool is not None:
                limits.enter_context(self.pool)
            if self.library_thread_count is not None:
                limits.enter_context(limit_library_threads(self.library_thread_count))
            return self._map_elements(first_index, elements, max_bytes)

    def _map_elements(self, index: int, elements: Iterator[Any], max_bytes: float) -> ReadResult:
        fn = self.fn
        if self.seed_sequence is not None:
            indices = map(self.index_map.__call__, itertools.count(index))
            fn = partial(_call_with_rng, fn, self.seed_sequence, indices)
        copy_result = copy_user_value if self.copies_retained_results else None
        parts: list[ElementBlock | Exception] = []
        while True:
            results: list[Any] = []
            try:
                map_within(results, fn, elements, max_bytes, copy_result)
            except Exception as error:
                index += len(results) + 1
                max_bytes -= estimate_bytes(results)
                parts += results, add_stage_note(error, self.stage_name, index - 1)
            else:
                return (*parts, results) if parts else results


def _call_with_rng(
    fn: Callable[..., Any], parent: np.random.SeedSequence, indices: Iterator[int], *args: Any
) -> Any:
    """Call `fn` with a generator that is derived from `parent` and the next element index."""
    child = np.random.SeedSequence(parent.entropy, spawn_key=(*parent.spawn_key, next(indices)))
    return fn(*args, rng=np.random.default_rng(child))


@dataclass(frozen=True, eq=False)
class Prefetch(Transform):
    kind = "prefetch"
    tuning_fields = ("buffer_size",)
    shardable = True
    buffer_size: int

    def open(self, context: Context) -> Cursor:
        worker_count = min(1, self.buffer_size)
        options = ParallelOptions(worker_count=worker_count, buffer_size=self.buffer_size)
        return ParallelCursor(self, context, None, options)

    def cardinality(self) -> int:
        return self.input.cardinality()

    @property
    def is_elementwise(self) -> bool:
        return True

    def scale_to_partition(self, count: int) -> Stage:
        return replace(self, buffer_size=0)  # One thread prefetches all partitions.


@dataclass(frozen=True, eq=False)
class WithThreadPool(PassThrough):
    kind = "with_thread_pool"
    tuning_fields = ("pool",)
    pool: ThreadPool | int
    """A shared pool, or the size of a pool that is created for each iteration."""

    def open(self, context: Context) -> Cursor:
        pool = ThreadPool(self.pool) if isinstance(self.pool, int) else self.pool
        return PassThroughCursor(self, context.with_options(thread_pool=pool))


@dataclass(frozen=True, eq=False)
class MaxIntraOpParallelism(PassThrough):
    kind = "max_intra_op_parallelism"
    tuning_fields = ("threads",)
    threads: int

    def open(self, context: Context) -> Cursor:
        return PassThroughCursor(self, context.with_options(library_thread_count=self.threads))
