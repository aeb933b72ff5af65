"""`RayWorkers`: a worker pool that runs the `fn` of a feed in Ray actors or tasks."""

import math
import secrets
import threading
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from tfqueues._transport.exceptions import serialize_exception
from tfqueues._transport.pickling import Encoder, Pickled
from tfqueues.remote._ray._cluster import Payload, decode_payload, encode_payload, get_connected_ray
from tfqueues.remote._ray._futures import start_remote_call, wait_for_any
from tfqueues.remote._ray._worker_state import save_random_states, save_thread_counts
from tfqueues.runners._processes.seeding import GeneratorSeeder
from tfqueues.runners._processes.task import ChunkResult, TaskRunner, WorkerTask


class RayWorkers:
    """Value for the `processes` parameter of a feed, `Loader` or `map` that runs `fn` on Ray.

    Args:
        tasks: Whether to run each chunk of items in a Ray task, instead of in long-lived actors.
        **options: Ray options of each actor or task, such as `num_gpus`.
    """

    def __init__(self, tasks: bool = False, **options: Any) -> None:
        self._uses_tasks, self._options = tasks, options

    def _make_worker_pool(self, keeps_workers: bool) -> "RayWorkerPool":
        return RayWorkerPool(self._uses_tasks, self._options, keeps_workers)


class _ChunkProcessor:
    """Runs in a Ray worker, and caches the runner of its most recent `WorkerTask`.

    With `is_shared`, other tasks use the worker too, so each chunk restores what it changes.
    """

    def __init__(self, is_shared: bool = False) -> None:
        self._is_shared = is_shared
        self._task_id = ""

    def process_chunk(self, task_id: str, task_references: list[Any], chunk: Payload) -> Payload:
        """The task's reference is wrapped in a list, so that Ray does not fetch it on each call."""
        with ExitStack() as stack:
            try:
                if task_id != self._task_id:
                    self._task_id = ""
                    self._arguments = decode_payload(get_connected_ray().get(task_references[0]))
                    self._seeder = GeneratorSeeder(*self._arguments[2:])
                if self._is_shared:
                    self._save_worker_state(stack)
                if self._is_shared or not self._task_id:
                    self._runner = TaskRunner(*self._arguments)
                if not self._task_id:
                    self._packer, self._task_id = self._runner.make_packer(), task_id
                start_index, items = decode_payload(chunk)
            except Exception as error:
                error.add_note("while unpickling fn or an item in a Ray worker")
                return encode_payload(
                    Encoder().encode(ChunkResult(None, 0, failure=serialize_exception(error)))
                )
            return encode_payload(self._runner.compute(self._packer, start_index, items))

    def _save_worker_state(self, stack: ExitStack) -> None:
        save_random_states(stack, self._seeder._generators)
        # A generator that `fn` creates by importing PyTorch has no state to return to.
        stack.callback(self._seeder.seed_generators, secrets.token_bytes(16))
        save_thread_counts(stack, self._arguments[1].thread_count_variables)


# The Ray tasks that run in one worker process share this cache.
_shared_chunk_processor = _ChunkProcessor(is_shared=True)


def _process_chunk(task_id: str, task_references: list[Any], chunk: Payload) -> Payload:
    return _shared_chunk_processor.process_chunk(task_id, task_references, chunk)


class _ActorWorker:
    def __init__(self, ray: Any, options: Mapping[str, Any]) -> None:
        self.actor = ray.remote(_ChunkProcessor).options(**options).remote()
        self.ready_future = self.actor.__ray_ready__.remote().future()
        self.pending_chunk_count = 0


class RayWorkerPool:
    """A `WorkerPool` of Ray actors, or with `uses_tasks`, of one Ray task for each chunk."""

    def __init__(self, uses_tasks: bool, options: Mapping[str, Any], keeps_workers: bool) -> None:
        self._ray = get_connected_ray()
        self._options = {"scheduling_strategy": "SPREAD", **options}
        self._remote_function = (
            self._ray.remote(_process_chunk).options(**self._options) if uses_tasks else None
        )
        self._keeps_workers = keeps_workers
        self._workers: list[_ActorWorker] = []
        self._client_count = 0
        self._lock = threading.Lock()

    def acquire_workers(
        self, worker_count: int, clients_per_worker: int, task: WorkerTask
    ) -> list["_RayWorkerClient"]:
        task_arguments = secrets.token_hex(8), [self._ray.put(encode_payload(task.encode_task()))]
        client_count = worker_count * clients_per_worker
        with self._lock:
            while self._remote_function is None and len(self._workers) < worker_count:
                self._workers.append(_ActorWorker(self._ray, self._options))
            self._client_count += client_count
        zero_copy = not task.spec.holds_objects
        return [_RayWorkerClient(self, task_arguments, zero_copy) for _ in range(client_count)]

    def run_remotely(self, *arguments: Any) -> Payload:
        """Return the result of `_ChunkProcessor.process_chunk(*arguments)` in a Ray worker."""
        if self._remote_function is not None:
            return self._wait_for_payload(start_remote_call(self._remote_function, *arguments))
        worker = self._acquire_least_loaded_worker()
        try:
            return self._wait_for_payload(start_remote_call(worker.actor.process_chunk, *arguments))
        except ChildProcessError:
            with self._lock:
                self._workers = [other for other in self._workers if other is not worker]
            raise
        finally:
            with self._lock:
                worker.pending_chunk_count -= 1

    def _acquire_least_loaded_worker(self) -> _ActorWorker:
        """Choose among the started actors. Others never start if the cluster lacks resources."""
        while workers := self._workers:
            with self._lock:
                if ready_workers := [worker for worker in workers if worker.ready_future.done()]:
                    worker = min(ready_workers, key=lambda worker: worker.pending_chunk_count)
                    worker.pending_chunk_count += 1
                    return worker
            wait_for_any([worker.ready_future for worker in workers], math.inf)
        raise ChildProcessError("All Ray workers have exited.")

    def _wait_for_payload(self, reference: Any) -> Payload:
        future = reference.future()
        try:
            wait_for_any([future], math.inf)
        except BaseException:
            if self._ray.is_initialized():
                self._ray.cancel(reference)
            raise
        if error := future.exception(0):
            raise ChildProcessError(f"A Ray worker was lost: {error}") from error
        payload: Payload = future.result()
        return payload

    def release_client(self) -> None:
        """Kill the actors after the last client is released, unless `keeps_workers` is true."""
        with self._lock:
            self._client_count -= 1
            if self._client_count or self._keeps_workers:
                return
        self.shutdown()

    def shutdown(self) -> None:
        with self._lock:
            workers, self._workers = self._workers, []
        for worker in workers if self._ray.is_initialized() else ():
            self._ray.kill(worker.actor)


class _RayWorkerClient:
    """A `WorkerClient` that sends each chunk to any worker of a `RayWorkerPool`."""

    def __init__(
        self, pool: RayWorkerPool, task_arguments: tuple[str, list[Any]], zero_copy: bool
    ) -> None:
        self._pool, self._task_arguments, self._zero_copy = pool, task_arguments, zero_copy
        self._encoder = Encoder()
        self.release = pool.release_client

    def encode(self, start_index: int, items: list[Any]) -> Pickled:
        return self._encoder.encode((start_index, items))

    def process_chunk(self, chunk: Pickled) -> ChunkResult:
        payload = self._pool.run_remotely(*self._task_arguments, encode_payload(chunk))
        return ChunkResult(*decode_payload(payload, self._zero_copy))
